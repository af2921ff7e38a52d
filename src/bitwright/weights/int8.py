"""Rounds weights to the int8 codes that integer kernels read.

Without VNNI, x86 kernels add the products of rows 2i and 2i+1 with uint8 activations in 16 bits. That sum
cannot saturate if the two codes add up to at most 128 either way, which is what `paired` enforces.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from bitwright.records import Array
from bitwright.tensor.kernels.jit import inline, kernel, round_code
from bitwright.tensor.qparams import QParamsArray
from bitwright.tensor.qtensor import NdArrayQTensor
from bitwright.tensor.scheme import QuantScheme
from bitwright.weights.gptq import Gptq, feed

LARGEST_CODE = 127
"""The largest magnitude of a code. -128 is not used."""
PAIR_LIMIT = 128
"""The largest magnitude of the sum of two paired codes."""
_SMALLEST_SCALE = 1e-30  # keeps a column of zeros from a division by zero


def _column_peaks(matrix: Array) -> Array:
    peaks: Array = np.maximum(matrix.max(axis=0), -matrix.min(axis=0))
    return peaks


@dataclass(frozen=True, eq=False)
class Grid:
    """The int8 grid of each column.

    Attributes:
        scale: float32 [columns]: the value of one step.
        paired: Whether the codes of rows 2i and 2i+1 must add up to at most `PAIR_LIMIT` either way.
    """

    scale: Array
    paired: bool

    @classmethod
    def around(cls, weights: Array, paired: bool, least: Array | float = 0.0) -> "Grid":
        """Return the finest grid that holds some weights without clipping.

        Args:
            weights: [rows, columns].
            paired: Whether the sums of paired rows must fit too.
            least: A floor for the scales: one number, or [columns].
        """
        scale = _column_peaks(weights) / LARGEST_CODE
        if paired and len(weights) > 1:
            pair_sums = weights[:-1:2] + weights[1::2]
            scale = np.maximum(scale, _column_peaks(pair_sums) / PAIR_LIMIT)
        floor = np.maximum(least, _SMALLEST_SCALE)
        return cls(np.maximum(scale, floor).astype(np.float32), paired)


@inline
def code_range(partner: int) -> tuple[np.float32, np.float32]:
    """Return the least and the greatest code that may be paired with the code `partner`."""
    low = max(-LARGEST_CODE, -PAIR_LIMIT - partner)
    high = min(LARGEST_CODE, PAIR_LIMIT - partner)
    return np.float32(low), np.float32(high)


@inline
def partner_codes(codes: Array, row: int, paired: bool) -> Array:
    """Return the codes, [columns], that share a sum with those of a row that is about to be rounded.

    Rows of `codes`, [rows, columns], hold zeros until they are rounded. So a row that has no partner is given
    its own codes, which leave it the whole range.
    """
    neighbour = row ^ 1
    partner_row = neighbour if paired and neighbour < len(codes) else row
    partners: Array = codes[partner_row]
    return partners


@kernel
def _round_rows(
    scale: Array, paired: bool, codes: Array, rows: Array, targets: Array, errors: Array, spread: Array
) -> None:
    """A `Rounder`, once its first three arguments are bound. It fills in `codes`."""
    for step in range(len(rows)):
        values = feed(targets, errors, spread, step)
        row_codes = codes[rows[step]]
        row_errors = errors[step]
        partners = partner_codes(codes, rows[step], paired).copy()
        for column in range(len(values)):
            low, high = code_range(partners[column])
            code = round_code(values[column], scale[column], low, high)
            row_codes[column] = np.int8(code)
            row_errors[column] -= code * scale[column]


def by_column(codes: Array, scale: Array) -> NdArrayQTensor:
    """Make the quantized tensor of int8 `codes`, [rows, columns], and their `scale`, [columns]."""
    return NdArrayQTensor(codes, QuantScheme("q8f", block=(-1, 1)), QParamsArray(scale))


def round_int8(weights: Array, grid: Grid, gptq: Gptq) -> NdArrayQTensor:
    """Round weights to int8, with a scale for each column.

    Args:
        weights: [rows, columns].
        grid: The scales, and whether rows are paired.
        gptq: The order of the rows, and how their errors are passed on.

    Returns:
        A tensor of [rows, columns].
    """
    codes = np.zeros(weights.shape, np.int8)
    gptq.round(weights, partial(_round_rows, grid.scale, grid.paired, codes))
    return by_column(codes, grid.scale)


@kernel
def _round_rows_finely(
    step_size: Array, largest: float, codes: Array, rows: Array, targets: Array, errors: Array, spread: Array
) -> None:
    """Like `_round_rows`, for codes of up to 16 bits that are not paired."""
    for step in range(len(rows)):
        values = feed(targets, errors, spread, step)
        for column in range(len(values)):
            code = round_code(values[column], step_size[column], np.float32(-largest), np.float32(largest))
            codes[rows[step], column] = np.int16(code)
            errors[step, column] -= code * step_size[column]


def round_finely(weights: Array, scale: Array, steps: int, gptq: Gptq) -> Array:
    """Round [rows, columns] to int16 codes, on a grid with so many steps for each of an int8 `scale`."""
    codes = np.zeros(weights.shape, np.int16)
    step_size = scale / np.float32(steps)
    gptq.round(weights, partial(_round_rows_finely, step_size, float(steps * LARGEST_CODE), codes))
    return codes
