"""Rounds weights to an even grid with a searched scale for each run of rows, as MatMulNBits reads them.

The operator has no width of 6 bits, so such a matrix is rounded to 8-bit codes of which a quarter need not be
stored. Its columns are cut into four quarters. A code of the last, the guest, is a multiple of 4. Its three
pairs of bits are the two lowest bits of the codes at the same place in the other quarters, its hosts. Each
host is then rounded to the nearest code that ends in those bits, and these lie 4 apart too.
"""

from functools import partial

import numpy as np

from bitwright.records import Array
from bitwright.tensor.kernels.jit import kernel, round_code
from bitwright.tensor.qparams import QParamsArray
from bitwright.tensor.qtensor import NdArrayQTensor
from bitwright.tensor.rounding import to_codes
from bitwright.tensor.scheme import QuantScheme
from bitwright.weights.gptq import Gptq, feed

HOSTED_BITS = 6
HOSTS = 3
"""The codes whose low bits hold one more."""
GUEST_BITS_PER_HOST = 2
_HOSTED_STEP = 1 << GUEST_BITS_PER_HOST  # between the 8-bit codes that one weight may have

_LONG_BLOCK = 64  # rows. It saves a quarter of a bit beside the usual length, and is faster to multiply
_USUAL_BLOCK = 32
# The multiples of the scale that just holds a block, which are tried at 4 bits. Set by hand.
_SHRINKS = (1.06, 1.0, 0.95, 0.9, 0.84)
# Weights are scaled to peak just under 2 to this power, so that their scales lie well inside float16's range.
_PEAK_EXPONENT = 12
_SMALLEST_PEAK = 1e-25  # stands in for the peak of a matrix of zeros
_SMALLEST_FLOAT16 = 2.0**-24


def rows_per_block(rows: int) -> int:
    """Return how many of a matrix's rows share a scale: more, if that leaves no block to be padded."""
    return _LONG_BLOCK if rows % _LONG_BLOCK == 0 else _USUAL_BLOCK


def code_bits(bits: int) -> int:
    """Return the width of the codes that the operator is given, for weights of this width."""
    return 8 if bits == HOSTED_BITS else bits


def _search_scales(block: Array, row_importance: Array, bits: int) -> Array:
    """Return the float16 values, [columns], that leave the least weighted error in [block, columns].

    Scales are signed, so that each column's peak gets the negative side, which has one more code.
    """
    half = 2 ** (bits - 1)
    peak_rows = np.abs(block).argmax(axis=0)
    signed_peaks = np.take_along_axis(block, peak_rows[None], 0)[0]
    best_scales = np.ones_like(signed_peaks)
    least_errors = np.full(len(signed_peaks), np.inf)
    shrinks = _SHRINKS if bits < 8 else (1.0,)
    for shrink in shrinks:
        scales = (signed_peaks * np.float32(-shrink / half)).astype(np.float16).astype(np.float32)
        scales[scales == 0] = _SMALLEST_FLOAT16
        restored = to_codes(block, scales, -half, half - 1) * scales
        errors = row_importance @ np.square(restored - block)
        best_scales = np.where(errors < least_errors, scales, best_scales)
        least_errors = np.minimum(errors, least_errors)
    return np.asarray(best_scales)


@kernel
def _round_rows(
    scales: Array,
    block_rows: int,
    half: int,
    codes: Array,
    rows: Array,
    targets: Array,
    errors: Array,
    spread: Array,
) -> None:
    """A `Rounder`, once its first four arguments are bound. It fills in `codes`, from -half to half - 1."""
    for step, row in enumerate(rows):
        values = feed(targets, errors, spread, step)
        scale = scales[row // block_rows]
        for column in range(len(values)):
            code = round_code(values[column], scale[column], -half, half - 1)
            codes[row, column] = np.int8(code)
            errors[step, column] -= code * scale[column]


@kernel
def _round_hosted_rows(
    scales: Array, block_rows: int, codes: Array, rows: Array, targets: Array, errors: Array, spread: Array
) -> None:
    """Like `_round_rows`, for 8-bit codes of which the last quarter is spelt by the others' low bits."""
    half = 2 ** (HOSTED_BITS - 1)
    quarter = codes.shape[1] // (HOSTS + 1)
    for step, row in enumerate(rows):
        values = feed(targets, errors, spread, step)
        scale = scales[row // block_rows]
        for guest in range(HOSTS * quarter, len(values)):
            coarse = round_code(values[guest], _HOSTED_STEP * scale[guest], -half, half - 1)
            codes[row, guest] = np.int8(_HOSTED_STEP * coarse)
        for host in range(HOSTS):
            shift = GUEST_BITS_PER_HOST * (HOSTS - host)
            for place in range(quarter):
                column = host * quarter + place
                unsigned_guest = np.int32(codes[row, HOSTS * quarter + place]) + 128
                low_bits = np.float32((unsigned_guest >> shift) % _HOSTED_STEP)
                rest = values[column] - low_bits * scale[column]
                coarse = round_code(rest, _HOSTED_STEP * scale[column], -half, half - 1)
                codes[row, column] = np.int8(_HOSTED_STEP * coarse + low_bits)
        for column in range(len(values)):
            errors[step, column] -= codes[row, column] * scale[column]


def round_blocks(
    weights: Array, bits: int, gptq: Gptq, block_rows: int = _USUAL_BLOCK
) -> tuple[NdArrayQTensor, np.float32]:
    """Round weights with a float16 scale for each `block_rows` rows of each column.

    Args:
        weights: [rows, columns]. At 6 bits, the columns are a multiple of 4.
        bits: 4, 6 or 8 for each weight.
        gptq: The order of the rows, and how their errors are passed on.
        block_rows: The rows that share a scale.

    Returns:
        The transposed tensor, [columns, rows], and the power of two that its scales must be multiplied by.
    """
    peak = max(weights.max(), -weights.min(), _SMALLEST_PEAK)
    _, exponent = np.frexp(peak)
    unit = np.float32(2.0 ** (exponent - _PEAK_EXPONENT))
    row_importance = gptq.pivots / gptq.pivots.max()
    blocks = [slice(start, start + block_rows) for start in range(0, len(weights), block_rows)]
    width = code_bits(bits)
    scales = np.stack(
        [_search_scales(weights[block] / unit, row_importance[block], width) for block in blocks]
    )
    codes = np.zeros(weights.shape, np.int8)
    if bits == HOSTED_BITS:
        gptq.round(weights, partial(_round_hosted_rows, scales * unit, block_rows, codes))
    else:
        gptq.round(weights, partial(_round_rows, scales * unit, block_rows, 2 ** (bits - 1), codes))
    scheme = QuantScheme(f"q{width}f", "f16", block=(1, block_rows))
    return NdArrayQTensor(codes.T, scheme, QParamsArray(scales.T)), unit
