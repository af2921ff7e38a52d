"""Rounds weights to an even grid with a searched scale for each run of 32 rows, as MatMulNBits reads them."""

from functools import partial

import numpy as np

from bitwright.records import Array
from bitwright.tensor.kernels.jit import kernel, round_code
from bitwright.tensor.qparams import QParamsArray
from bitwright.tensor.qtensor import NdArrayQTensor
from bitwright.tensor.rounding import to_codes
from bitwright.tensor.scheme import QuantScheme
from bitwright.weights.gptq import Gptq, feed

BLOCK = 32  # as in GGUF's Q4_0
_SHRINKS = (1.06, 1.0, 0.95, 0.9, 0.84)  # of the scale that just holds a block: a short search, set by hand


def _scales(block: Array, pivots: Array, half: int) -> Array:
    """[columns] for [BLOCK, columns]. Signed, so that the peak gets the side with one more code."""
    extreme = np.take_along_axis(block, np.abs(block).argmax(axis=0)[None], 0)[0]
    best, least = np.ones_like(extreme), np.full(len(extreme), np.inf)
    for shrink in _SHRINKS if half < 128 else (1.0,):
        scale = (extreme * np.float32(-shrink / half)).astype(np.float16).astype(np.float32)
        scale[scale == 0] = 2.0**-24
        error = pivots @ np.square(to_codes(block, scale, -half, half - 1) * scale - block)
        best, least = np.where(error < least, scale, best), np.minimum(error, least)
    return np.asarray(best)


@kernel
def _round_rows(
    scales: Array, half: int, codes: Array, rows: Array, wanted: Array, errors: Array, spread: Array
) -> None:
    for step, row in enumerate(rows):
        values, scale = feed(wanted, errors, spread, step), scales[row // BLOCK]
        for n in range(len(values)):
            code = round_code(values[n], scale[n], -half, half - 1)
            codes[row, n] = np.int8(code)
            errors[step, n] -= code * scale[n]


def round_blocks(weights: Array, bits: int, gptq: Gptq) -> tuple[NdArrayQTensor, np.float32]:
    """From [rows, columns] to its transpose in blocks, and the power of two that multiplies their scales."""
    half = 2 ** (bits - 1)
    unit = np.float32(2.0 ** (np.frexp(max(weights.max(), -weights.min(), 1e-25))[1] - 12))
    weights = weights / unit
    pivots = gptq.pivots / gptq.pivots.max()
    starts = range(0, len(weights), BLOCK)
    scales = np.stack([_scales(weights[i : i + BLOCK], pivots[i : i + BLOCK], half) for i in starts])
    codes = np.zeros(weights.shape, np.int8)
    gptq.round(weights, partial(_round_rows, scales, half, codes))
    scheme = QuantScheme(f"q{bits}f", "f16", block=(1, BLOCK))
    return NdArrayQTensor(codes.T, scheme, QParamsArray(scales.T)), unit
