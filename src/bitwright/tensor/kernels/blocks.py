"""A quantized matrix as the kernels see it, and the routines that encode and decode part of a row."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from bitwright.tensor.kernels import codes
from bitwright.tensor.kernels.codes import FLOAT, INTEGER, STEP, TABLE, Format, FormatFields
from bitwright.tensor.kernels.floats import EXPONENT_MASK, magnitude_bits
from bitwright.tensor.kernels.simd import (
    CACHE_LINE,
    Pointer,
    Value,
    Variable,
    choose,
    constant,
    routine,
    steps,
    when,
)

# How many values ahead the encoder prefetches. Chosen by hand as about what is measured at once, so that the
# next piece arrives while this one is encoded.
_PREFETCH_VALUES = 4096
# The kinds and stored widths that get a loop of their own, when they are symmetric.
_COMMON_FORMATS = ((INTEGER, 8), (INTEGER, 4), (FLOAT, 8), (FLOAT, 4), (TABLE, 4))


class Blocks(NamedTuple):
    """A quantized matrix whose rows are cut into blocks.

    The scales form a grid with a cell for each block. Row `r` takes its scales from row `grid_rows[r]` of it.
    """

    codes: NDArray[np.uint8]  # (row * row_bytes)
    scales: NDArray[np.float32]  # (grid row * grid_columns)
    zero_points: NDArray[np.int32]  # the same, or empty unless affine
    grid_rows: NDArray[np.int64]  # (row)
    columns: int
    row_bytes: int
    grid_columns: int
    width: int  # of a block
    bits: int  # what one code takes in `codes`
    affine: bool
    form: Format


class BlocksFields(Protocol):
    codes: Pointer
    scales: Pointer
    zero_points: Pointer
    grid_rows: Pointer
    columns: Value
    row_bytes: Value
    grid_columns: Value
    width: Value
    bits: Value
    affine: Value
    form: FormatFields


def first_cell(matrix: BlocksFields, row: Value) -> Value:
    """Return the index of a row's first scale."""
    return (matrix.grid_rows + row).load() * matrix.grid_columns


class _Step(NamedTuple):
    """Up to `STEP` neighbouring columns of a row, with what it takes to encode or decode them."""

    column: Value
    remaining: Value | None  # columns from here to the span's end, or None for a step known to be whole
    kind: Value | int
    bits: Value | int
    scale: Value
    zero_point: Value | None


class _RowWalk:
    """Emits a loop along a span of a row, which calls `visit` for each step with that step's scales."""

    def __init__(
        self, matrix: BlocksFields, row: Value, start: Value, stop: Value, visit: Callable[[_Step], None]
    ) -> None:
        self.matrix = matrix
        self.start = start
        self.stop = stop
        self.visit = visit
        first_block = start // matrix.width
        self.cell = Variable(first_cell(matrix, row) + first_block)
        self.block_end = Variable((first_block + 1) * matrix.width)
        self.steps_fit_blocks = (matrix.width & (STEP - 1)).equals(0)

    def emit(self, formats: Sequence[tuple[int, int]] = _COMMON_FORMATS) -> None:
        """Emit a loop for each of these formats, and a general one for any other."""
        if not formats:
            self._general_loop()
            return
        kind, bits = formats[0]
        is_simple = self.steps_fit_blocks & (self.matrix.affine ^ True)
        matches = is_simple & self.matrix.form.kind.equals(kind) & self.matrix.bits.equals(bits)
        choose(matches, lambda: self._specialized_loop(kind, bits), lambda: self.emit(formats[1:]))

    def _advance(self, column: Value) -> Value:
        """Return the cell of a column, which lies in the current block or the next."""
        crossed = column >= self.block_end.value
        self.cell.value = self.cell.value + crossed
        self.block_end.value = crossed.select(self.block_end.value + self.matrix.width, self.block_end.value)
        return self.cell.value

    def _specialized_loop(self, kind: int, bits: int) -> None:
        def take_step(column: Value, remaining: Value | None) -> None:
            scale = (self.matrix.scales + self._advance(column)).load()
            self.visit(_Step(column, remaining, kind, bits, scale, None))

        whole_end = self.stop - ((self.stop - self.start) & (STEP - 1))
        with steps(self.start, whole_end, STEP) as column:
            take_step(column, None)
        with when(whole_end < self.stop):
            take_step(whole_end, self.stop - whole_end)

    def _general_loop(self) -> None:
        with steps(self.start, self.stop, STEP) as column:
            remaining = self.stop - column
            scales, zero_points = self._lane_qparams(column, remaining)
            self.visit(_Step(column, remaining, self.matrix.form.kind, self.matrix.bits, scales, zero_points))

    def _lane_qparams(self, column: Value, remaining: Value) -> tuple[Value, Value]:
        """Load a scale and a zero point for each lane of a step, whatever the width of the blocks."""
        matrix = self.matrix
        scales = Variable(constant([1] * STEP, "f4"))
        zero_points = Variable(constant([0] * STEP, "i4"))

        def fetch(cell: Value, load: Callable[[Pointer, Value], Value]) -> None:
            scales.value = load(matrix.scales + cell, scales.value)
            with when(matrix.affine):
                zero_points.value = load(matrix.zero_points + cell, zero_points.value)

        def within_one_block() -> None:
            fetch(self._advance(column), lambda source, _: source.load().splat(STEP))

        def one_block_a_lane() -> None:
            fetch(self.cell.value + (column - self.start), lambda source, _: source.load(STEP, remaining))

        def lane_by_lane() -> None:
            with steps(0, remaining.at_most(STEP)) as lane:
                onwards = constant(range(STEP), "i4") >= lane
                fetch(self._advance(column + lane), lambda source, old: onwards.select(source.load(), old))

        def across_blocks() -> None:
            choose(matrix.width.equals(1), one_block_a_lane, lane_by_lane)

        choose(self.steps_fit_blocks, within_one_block, across_blocks)
        return scales.value, zero_points.value


@routine()
def decode_span(
    matrix: BlocksFields, row: Value, start: Value, stop: Value, out: Pointer, offset: Value
) -> None:
    """Write the values of columns `start` (a multiple of 16) to `stop` of a row, from `out[offset]` on."""
    source = matrix.codes + row * matrix.row_bytes
    target = out + (offset - start)

    def decode_step(step: _Step) -> None:
        loaded = codes.load_codes(source, step.column, step.remaining, step.bits)
        values = codes.decode(matrix.form, step.kind, loaded, step.scale, step.zero_point)
        (target + step.column).store(values, step.remaining)

    _RowWalk(matrix, row, start, stop, decode_step).emit()


@routine("boolean")
def encode_span(matrix: BlocksFields, row: Value, start: Value, stop: Value, values: Pointer) -> Value:
    """Write the codes of columns `start` (a multiple of 16) to `stop` of a row.

    `values` holds the floats of the whole matrix. Returns whether those of this span were all finite.
    """
    source = values + row * matrix.columns
    target = matrix.codes + row * matrix.row_bytes
    peak_bits = Variable(constant([0] * STEP, "i4"))

    def encode_step(step: _Step) -> None:
        (source + step.column + _PREFETCH_VALUES).prefetch()
        loaded = (source + step.column).load(STEP, step.remaining)
        peak_bits.value = peak_bits.value.at_least(magnitude_bits(loaded))
        encoded = codes.encode(matrix.form, step.kind, loaded, step.scale, step.zero_point)
        codes.store_codes(target, step.column, step.remaining, step.bits, encoded)

    _RowWalk(matrix, row, start, stop, encode_step).emit()
    return peak_bits.value.fold(Value.at_least) < EXPONENT_MASK


@routine()
def prefetch_span(matrix: BlocksFields, row: Value, start: Value, stop: Value) -> None:
    """Prefetch the codes of columns `start` to `stop` of a row, and their first scale."""
    first_byte = (start * matrix.bits) >> 3
    end_byte = (stop * matrix.bits) >> 3
    with steps(first_byte, end_byte + (CACHE_LINE - 1), CACHE_LINE) as byte:
        (matrix.codes + row * matrix.row_bytes + byte).prefetch()
    (matrix.scales + first_cell(matrix, row) + start // matrix.width).prefetch()
