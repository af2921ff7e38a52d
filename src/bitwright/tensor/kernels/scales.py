"""Routines that find each block's extremes, and fit its scale and zero point to them.

The extremes wait in the cells that the results will take: the highest in `scales`, and for an affine block
the lowest in `zero_points`. They are held as integers that sort as the floats do. A symmetric block needs
only its greatest magnitude.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from bitwright.tensor.kernels.blocks import BlocksFields, first_cell
from bitwright.tensor.kernels.codes import STEP
from bitwright.tensor.kernels.floats import (
    INT32_MAX,
    INT32_MIN,
    MANTISSA_BITS,
    MANTISSA_MASK,
    floor_power_of_two,
    magnitude_bits,
    ordered,
    round_float,
)
from bitwright.tensor.kernels.simd import Pointer, Value, Variable, choose, constant, routine, steps, when

NO_ZERO_POINT = INT32_MIN
"""Marks a block whose zero point does not fit in 32 bits."""
_ORIGIN_LIMIT = 2**31 - 128  # leaves room in an int32 for the lowest code
_HALF_STEP = STEP // 2


class ScaleRule(NamedTuple):
    """How a block's extremes become a scale in the type that stores it."""

    divisor: np.float32  # a symmetric scale is the greatest magnitude over this
    mantissa: int  # the bits of the type's mantissa: 0 if it holds only powers of two
    least_normal: np.float32
    least: np.float32
    most: np.float32
    clamped: NDArray[np.int64]
    """Counts the scales that were raised to `least`, and those lowered to `most`."""


class ScaleRuleFields(Protocol):
    divisor: Value
    mantissa: Value
    least_normal: Value
    least: Value
    most: Value
    clamped: Pointer


class _Extreme(NamedTuple):
    """The highest or the lowest value of each block."""

    cells: Pointer
    combine: Callable[[Value, Value], Value]
    identity: int  # loses to every value


class _Measurement:
    """Emits the loops that measure a span of a row, for a symmetric or for an affine matrix."""

    def __init__(self, matrix: BlocksFields, row_values: Pointer, overwrite: Value, affine: bool) -> None:
        self.width = matrix.width
        self.row_values = row_values
        self.overwrite = overwrite
        self.affine = affine
        self.extremes = [_Extreme(matrix.scales.view("i4"), Value.at_least, INT32_MIN)]
        if affine:
            self.extremes.append(_Extreme(matrix.zero_points, Value.at_most, INT32_MAX))

    def _keys(self, column: Value, lanes: int, count: Value | None = None) -> Value:
        """Load values as the integers that are compared."""
        bits = (self.row_values + column).load(lanes, count)
        return ordered(bits) if self.affine else magnitude_bits(bits)

    def by_column(self, start: Value, stop: Value, start_cell: Value) -> None:
        """Measure blocks that are one column wide, a step of them at a time."""
        with steps(start, stop, STEP) as column:
            remaining = stop - column
            keys = self._keys(column, STEP, remaining)
            for extreme in self.extremes:
                cells = extreme.cells + start_cell + (column - start)
                combined = extreme.combine(keys, cells.load(STEP, remaining))
                cells.store(self.overwrite.select(keys, combined), remaining)

    def by_block(self, start: Value, stop: Value, start_cell: Value) -> None:
        """Measure wider blocks, one after another."""
        cell = Variable(start_cell)
        with steps(start, stop, self.width) as block_start:
            block_stop = (block_start + self.width).at_most(stop)
            self._one_block(block_start, block_stop, cell.value)
            cell.value = cell.value + 1

    def _one_block(self, start: Value, stop: Value, cell: Value) -> None:
        whole_end = stop - ((stop - start) & (STEP - 1))
        by_lane = [Variable(constant([extreme.identity] * _HALF_STEP, "i4")) for extreme in self.extremes]
        with steps(start, whole_end, STEP) as column:
            for lanes, extreme in zip(by_lane, self.extremes, strict=True):
                lower = self._keys(column, _HALF_STEP)
                upper = self._keys(column + _HALF_STEP, _HALF_STEP)
                lanes.value = extreme.combine(lanes.value, extreme.combine(lower, upper))
        for lanes, extreme in zip(by_lane, self.extremes, strict=True):
            best = Variable(lanes.value.fold(extreme.combine))
            with steps(whole_end, stop) as column:
                best.value = extreme.combine(best.value, self._keys(column, 1))
            with when(self.overwrite ^ True):
                best.value = extreme.combine(best.value, (extreme.cells + cell).load())
            (extreme.cells + cell).store(best.value)


@routine()
def measure_span(
    matrix: BlocksFields, row: Value, start: Value, stop: Value, values: Pointer, overwrite: Value
) -> None:
    """Gather the extremes of the blocks in columns `start` to `stop` of a row.

    `values` holds the floats of the whole matrix. Unless `overwrite`, what the cells hold already counts too.
    """
    row_values = values.view("i4") + row * matrix.columns
    start_cell = first_cell(matrix, row) + start // matrix.width

    def measure(affine: bool) -> None:
        measurement = _Measurement(matrix, row_values, overwrite, affine)
        choose(
            matrix.width.equals(1),
            lambda: measurement.by_column(start, stop, start_cell),
            lambda: measurement.by_block(start, stop, start_cell),
        )

    choose(matrix.affine, lambda: measure(affine=True), lambda: measure(affine=False))


def _storable(rule: ScaleRuleFields, scale: Value, peak: Value) -> Value:
    """Round scales to their type, and keep them within its range. A block whose `peak` is 0 gets 1."""
    needs_rounding = (rule.mantissa > 0) & (rule.mantissa < MANTISSA_BITS)
    rounded = choose(
        needs_rounding, lambda: round_float(scale, rule.mantissa, rule.least_normal), lambda: scale
    )
    too_small = (peak > 0) & (rounded < rule.least)
    too_large = rounded > rule.most
    with when((too_small | too_large).to("i4").fold(Value.__or__) > 0):
        for counter, is_clamped in enumerate((too_small, too_large)):
            (rule.clamped + counter).atomic_add(is_clamped.to("i4").fold(Value.__add__))
    return (peak > 0).select(rounded.at_least(rule.least).at_most(rule.most), 1)


@routine()
def fit_cells(matrix: BlocksFields, rule: ScaleRuleFields, start: Value, stop: Value) -> None:
    """Replace the extremes in cells `start` to `stop` with scales and zero points."""
    with steps(start, stop, _HALF_STEP) as cell:
        remaining = stop - cell
        scales = matrix.scales + cell
        zero_points = matrix.zero_points + cell
        high = ordered(scales.view("i4").load(_HALF_STEP, remaining)).view("f4")
        only_powers_of_two = rule.mantissa.equals(0)

        def symmetric() -> None:
            peak = only_powers_of_two.select(floor_power_of_two(high), high)
            scales.store(_storable(rule, peak / rule.divisor, high), remaining)

        def affine() -> None:
            low = ordered(zero_points.load(_HALF_STEP, remaining)).view("f4")
            step_size = ((high.to("f8") - low) / (matrix.form.high - matrix.form.low)).to("f4")
            exact = (low < high).select(step_size, low.apply("fabs"))
            next_power_of_two = floor_power_of_two(exact.view("i4") + MANTISSA_MASK)
            wanted = only_powers_of_two.select(next_power_of_two, exact)
            scale = _storable(rule, wanted, high.at_least(low * -1))
            origin = (low / scale).apply("rint")
            fits = origin.apply("fabs") < _ORIGIN_LIMIT
            scales.store(scale, remaining)
            zero_point = matrix.form.low.to("i4") - fits.select(origin, 0).to("i4")
            zero_points.store(fits.select(zero_point, NO_ZERO_POINT), remaining)

        choose(matrix.affine, affine, symmetric)
