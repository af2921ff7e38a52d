"""Rounds weights to an even grid with a searched scale for each run of 32 rows, as MatMulNBits reads them."""

import numpy as np

from bitwright.records.batch import Array
from bitwright.tensor.rounding import to_codes
from bitwright.weights.gptq import Feedback

BLOCK = 32


def _scales(block: Array, pivots: Array, half: int) -> Array:
    """Signed, so that the largest weight lands on the side of the grid that has one more code."""
    extreme = np.take_along_axis(block, np.abs(block).argmax(axis=0)[None], 0)[0]
    best, least = np.ones_like(extreme), np.full(len(extreme), np.inf)
    for shrink in (1.06, 1.0, 0.95, 0.9, 0.84) if half < 128 else (1.0,):
        scale = (extreme * np.float32(-shrink / half)).astype(np.float16).astype(np.float32)
        scale[scale == 0] = 2.0**-24
        error = pivots @ np.square(to_codes(block, scale, -half, half - 1) * scale - block)
        best, least = np.where(error < least, scale, best), np.minimum(error, least)
    return np.asarray(best)


def round_blocks(weights: Array, bits: int, feedback: Feedback) -> tuple[Array, Array, np.float32]:
    """Signed codes, float16 scales by block and column, and the power of two that multiplies the scales."""
    half = 2 ** (bits - 1)
    unit = np.float32(2.0 ** (np.frexp(max(weights.max(), -weights.min(), 1e-25))[1] - 12))
    weights = weights / unit
    pivots = feedback.pivots / feedback.pivots.max()
    starts = range(0, len(weights), BLOCK)
    scales = np.stack([_scales(weights[i : i + BLOCK], pivots[i : i + BLOCK], half) for i in starts])
    codes = np.zeros(weights.shape, np.int8)

    def rounder(row: int, values: Array) -> Array:
        codes[row] = rounded = to_codes(values, scales[row // BLOCK], -half, half - 1)
        return np.asarray(rounded * scales[row // BLOCK])

    feedback.round(weights, rounder)
    return codes, scales.astype(np.float16), unit
