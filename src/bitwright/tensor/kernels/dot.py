"""Matrix-vector products straight from the codes.

Several rows are read side by side, a unit at a time. `byte_dot` or `table_dot` turns a unit into a register
of sums, each within one block of the matrix and one group of the vector. Their scales are applied here.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bitwright.tensor.kernels import byte_dot, table_dot, vectors
from bitwright.tensor.kernels.blocks import Blocks
from bitwright.tensor.kernels.instructions import LANES, look_up_floats
from bitwright.tensor.kernels.simd import Pointer, Value, Variable, constant, routine, steps, when
from bitwright.tensor.kernels.threads import Work, first_task, next_task, vector_kernel
from bitwright.tensor.kernels.vectors import GROUP, REGISTER, Digits, Form, Vectors

INT8, E4M3, E5M2, EVEN_LEVELS, WHOLE_LEVELS, FLOAT_LEVELS = range(6)
STREAMS = 4  # rows read side by side: one alone cannot keep the memory busy
_AHEAD = 1024  # bytes to prefetch in each stream; the best of 512 to 2,048 in benchmarks/tensors.py


class Layout(NamedTuple):
    """What a kernel is compiled for."""

    kind: int
    bits: int  # what a code takes in the store
    registers: int  # in a unit of `table_dot`, or 0 for `byte_dot`
    integer: int  # whether the vector is int8

    @property
    def unit_bytes(self) -> int:
        return self.registers * REGISTER or GROUP

    @property
    def floats(self) -> bool:
        return self.kind in (E4M3, E5M2, FLOAT_LEVELS)

    @property
    def digits(self) -> Digits:
        lines, size = (1, 4) if self.floats else (3, 1) if self.registers else (2, 2)
        return vectors.digits(1 if self.integer else lines, size, self.unit_bytes * 8 // self.bits)


class DataOptions(NamedTuple):
    """Where a kernel finds the parts of one matrix."""

    first_blocks: NDArray[np.int32]  # (unit): where its scales are loaded from
    blocks: NDArray[np.int32]  # (unit * lane): each lane's block, counted from there
    levels: NDArray[np.float32]  # (16), for `table_dot`
    last_rows: NDArray[np.uint8]
    """A padded copy of the rows from `padded_from` on. A row's last unit reads on past its end, which is
    harmless, since the vector is 0 there. Reading past the array is not."""
    padded_from: int


class Span(NamedTuple):
    """The rows that are read side by side: `first`, `first + gap` and so on, none of them past `last`."""

    first: int
    gap: int
    last: int


def layout_for(kind: int, matrix: Blocks, integer: bool) -> Layout | None:
    """None if no kernel takes these blocks, or this kind of code with an int8 vector."""
    by_table = kind in (EVEN_LEVELS, WHOLE_LEVELS, FLOAT_LEVELS)
    lane = GROUP // 2 if by_table and (matrix.bits == 8 or matrix.width % GROUP) else GROUP  # in columns
    layout = Layout(kind, matrix.bits, by_table * lane * matrix.bits // 32, int(integer))
    return None if matrix.width % lane or (integer and layout.floats) else layout


def plan(layout: Layout, matrix: Blocks, levels: NDArray[np.float32]) -> tuple[Blocks, DataOptions, Form]:
    """The operands for `dot_kernel` and `vectors.prepare`. `levels` are those of a code's low four bits."""
    order, lanes = (
        table_dot.places(layout.bits, layout.registers, layout.floats)
        if layout.registers
        else byte_dot.places(layout.floats)
    )
    units, rows = -(-matrix.columns // order.size), matrix.grid_rows.size
    starts = np.arange(units)[:, None] * order.size + lanes
    blocks = np.minimum(starts, matrix.columns - 1) // matrix.width
    # Scales are loaded a register at a time, which stays within the row's own if it has that many.
    first_blocks = np.minimum(blocks[:, 0], max(matrix.grid_columns - lanes.size, 0))
    if matrix.grid_columns < lanes.size:
        padded = np.pad(matrix.scales, (0, lanes.size))
        padded.flags.writeable = False
        matrix = matrix._replace(scales=padded)
    overrun = max(units * layout.unit_bytes - matrix.row_bytes, 0)
    padded_from = max(rows + -overrun // matrix.row_bytes, 0)
    last_rows = np.pad(matrix.codes[padded_from * matrix.row_bytes :], (0, overrun))

    gain, offset = byte_dot.E4M3_GAIN if layout.kind == E4M3 else 1.0, 0
    if layout.kind in (EVEN_LEVELS, WHOLE_LEVELS):
        gain = 1 / float(np.abs(levels[levels != 0]).min())
        offset = int(-gain * levels.min())
    tables = first_blocks, blocks - first_blocks[:, None], order, starts // GROUP
    firsts, steps_on, columns, groups = (table.astype(np.int32).ravel() for table in tables)
    reading = DataOptions(firsts, steps_on, levels * np.float32(gain) + offset, last_rows, padded_from)
    return matrix, reading, Form(columns, groups, units, layout.digits, offset, gain)


def _sums(layout: Layout, sources: list[Pointer], levels: Value, x: Pointer) -> list[Value]:
    if not layout.registers:
        if layout.floats:
            return byte_dot.float_sums(sources, x, layout.kind == E4M3)
        return byte_dot.integer_sums(sources, x, layout.digits)
    unit = layout.bits, layout.registers, levels, x
    if layout.floats:
        return [table_dot.float_sums(source, *unit) for source in sources]
    return [
        table_dot.integer_sums(source, *unit, layout.digits, layout.kind == EVEN_LEVELS) for source in sources
    ]


def _zero_point_term(matrix: Any, first_cell: Value, block_sums: Pointer) -> Value:
    total = Variable(constant([0] * LANES, "f4"))
    with steps(0, matrix.affine.select(matrix.grid_columns, 0), LANES) as at:
        scales, zero_points, sums = (
            (source + at).load(LANES, matrix.grid_columns - at)
            for source in (matrix.scales + first_cell, matrix.zero_points + first_cell, block_sums)
        )
        total.value = (scales * zero_points).apply("fmuladd", sums, total.value)
    return total.value


@routine()
def _dot_rows(
    kind: int,
    bits: int,
    registers: int,
    integer: int,
    matrix: Any,
    reading: Any,
    x: Any,
    span: Any,
    vector: Value,
    out: Pointer,
) -> None:
    """One vector's products with the rows of a `Span`."""
    layout, units = Layout(kind, bits, registers, integer), reading.first_blocks.size
    lanes, levels = LANES if registers else 1, reading.levels.load(16)
    rows = [(span.first + span.gap * stream).at_most(span.last) for stream in range(STREAMS)]
    cells = [(matrix.grid_rows + row).load() * matrix.grid_columns for row in rows]
    padded = reading.last_rows + reading.padded_from * matrix.row_bytes * -1
    starts = [
        matrix.codes.unless(row >= reading.padded_from, padded) + row * matrix.row_bytes for row in rows
    ]
    scales = [matrix.scales + cell for cell in cells]
    totals = [Variable(constant([0] * LANES, "f4")) for _ in rows]
    with steps(0, units) as unit:
        here, sources = vector * units + unit, [start + unit * layout.unit_bytes for start in starts]
        for source in sources:
            for line in range(0, layout.unit_bytes, 64):
                (source + (_AHEAD + line)).prefetch()
        first_block = (reading.first_blocks + unit).load()
        with when(matrix.affine):  # they are read in one burst at the row's end, which would wait for memory
            for cell in cells:
                (matrix.zero_points + cell + first_block).prefetch()
        sums = _sums(
            layout, sources, levels, x.digits + here * (layout.digits.lines * layout.digits.line_bytes)
        )
        for part, row_scales, total in zip(sums, scales, totals, strict=True):
            scale = (row_scales + first_block).load(lanes)
            if registers:
                scale = look_up_floats(scale, (reading.blocks + unit * lanes).load(lanes))
            if not layout.floats:
                part = part * (x.scales + here * lanes).load(lanes)
            total.value = part.apply("fmuladd", scale, total.value)
    for row, cell, total in zip(rows, cells, totals, strict=True):
        if not layout.floats:
            total.value -= _zero_point_term(matrix, cell, x.block_sums + vector * matrix.grid_columns)
        (out + row * x.number + vector).store(total.value.fold(Value.__add__))


@cache
def dot_kernel(kind: int, bits: int, registers: int, integer: int) -> Callable[..., None]:
    """The kernel for one `Layout`, compiled when it is first needed."""

    @vector_kernel(f"_{kind}_{bits}_{registers}_{integer}")
    def dot(
        work: Work, rows: int, matrix: Blocks, how: DataOptions, x: Vectors, out: NDArray[np.float32]
    ) -> None:
        """`out` is (row, vector). A task is `rows` rows."""
        task = first_task(work)
        while task >= 0:
            top, last = task * rows, min((task + 1) * rows, len(out)) - 1
            gap = (last - top) // STREAMS + 1
            for vector in range(x.number):
                for row in range(top, top + gap):
                    _dot_rows(
                        kind, bits, registers, integer, matrix, how, x, Span(row, gap, last), vector, out
                    )
            task = next_task(work)

    return dot
