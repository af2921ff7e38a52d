"""The direct kernels: matrix-vector products straight from the codes.

Several rows are read side by side, a unit at a time. `byte_dot` or `table_dot` turns a unit into a register
of sums, each within one block of the matrix and one group of the vector. Their scales are applied here.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from bitwright.tensor.kernels import byte_dot, table_dot
from bitwright.tensor.kernels.blocks import Blocks, BlocksFields, first_cell
from bitwright.tensor.kernels.codes import TABLE_LEVELS
from bitwright.tensor.kernels.instructions import LANES, look_up_floats
from bitwright.tensor.kernels.simd import CACHE_LINE, Pointer, Value, Variable, constant, routine, steps, when
from bitwright.tensor.kernels.threads import Work, first_task, next_task, vector_kernel
from bitwright.tensor.kernels.vectors import GROUP, REGISTER, Digits, Vectors, VectorsFields, digits

# The kinds of code. `byte_dot` takes the first three, and `table_dot` the others.
INT8 = 0
E4M3 = 1
E5M2 = 2
EVEN_LEVELS = 3  # integers of four bits or fewer
WHOLE_LEVELS = 4  # levels that are multiples of the smallest: E2M1
FLOAT_LEVELS = 5  # any others: NF4

# How many rows are read side by side. Chosen by hand: one alone cannot keep the memory busy.
STREAMS = 4
# How many bytes ahead each row is prefetched. It is the best of 512 to 2,048 in benchmarks/tensors.py.
_PREFETCH_BYTES = 1024
# How many rows `table_dot` multiplies by each load of the vector. AVX2 has the registers for only one.
_ROWS_TOGETHER = 2 if LANES == 16 else 1


class Layout(NamedTuple):
    """What a kernel is compiled for."""

    kind: int
    bits: int  # what a code takes in the store
    registers: int  # in a unit of `table_dot`, or 0 for `byte_dot`
    int8_vector: int  # 1 or 0, since a routine's constants must be ints

    @property
    def uses_table(self) -> bool:
        return self.registers > 0

    @property
    def unit_bytes(self) -> int:
        """The bytes of codes in a unit."""
        return self.registers * REGISTER if self.uses_table else GROUP

    @property
    def floats(self) -> bool:
        """Whether the kernel multiplies floats rather than whole numbers."""
        return self.kind in (E4M3, E5M2, FLOAT_LEVELS)

    @property
    def digits(self) -> Digits:
        """How the kernel wants a unit of the vector."""
        columns = self.unit_bytes * 8 // self.bits
        if self.floats:
            return digits(lines=1, size=4, columns=columns)
        size = 1 if self.uses_table else 2
        if self.int8_vector:
            return digits(lines=1, size=size, columns=columns)
        lines = 3 if self.uses_table else 2
        return digits(lines=lines, size=size, columns=columns)


class Lookups(NamedTuple):
    """Where a kernel finds the parts of one matrix."""

    first_blocks: NDArray[np.int32]  # (unit): where its scales are loaded from
    lane_blocks: NDArray[np.int32]  # (unit * lane): each lane's block, counted from there
    levels: NDArray[np.float32]  # (16), for `table_dot`
    last_rows: NDArray[np.uint8]
    """A padded copy of the rows from `padded_from` on. A row's last unit reads on past its end, which is
    harmless, since the vector is 0 there. Reading past the array is not."""
    padded_from: int


class LookupsFields(Protocol):
    first_blocks: Pointer
    lane_blocks: Pointer
    levels: Pointer
    last_rows: Pointer
    padded_from: Value


class Streams(NamedTuple):
    """The rows that are read side by side: `first`, `first + gap` and so on, none of them past `last`."""

    first: int
    gap: int
    last: int


class StreamsFields(Protocol):
    first: Value
    gap: Value
    last: Value


def _unit_sums(layout: Layout, sources: list[Pointer], levels: Value, unit: Pointer) -> list[Value]:
    """Multiply a unit of each row by the vector's, which gives a register of sums for each."""
    if not layout.uses_table:
        if layout.floats:
            return byte_dot.float_sums(sources, unit, e4m3=layout.kind == E4M3)
        return byte_dot.integer_sums(sources, unit, layout.digits)
    even = layout.kind == EVEN_LEVELS
    sums = []
    for first in range(0, STREAMS, _ROWS_TOGETHER):
        rows = sources[first : first + _ROWS_TOGETHER]
        if layout.floats:
            sums += table_dot.float_sums(rows, layout.bits, layout.registers, levels, unit)
        else:
            sums += table_dot.integer_sums(
                rows, layout.bits, layout.registers, levels, unit, layout.digits, even
            )
    return sums


def _zero_point_term(matrix: BlocksFields, row_cell: Value, block_sums: Pointer) -> Value:
    """Return, as partial sums, what an affine row's zero points take off its product."""
    total = Variable(constant([0] * LANES, "f4"))
    blocks = matrix.affine.select(matrix.grid_columns, 0)
    with steps(0, blocks, LANES) as block:
        sources = (matrix.scales + row_cell, matrix.zero_points + row_cell, block_sums)
        remaining = matrix.grid_columns - block
        scales, zero_points, sums = ((source + block).load(LANES, remaining) for source in sources)
        total.value = (scales * zero_points).apply("fmuladd", sums, total.value)
    return total.value


def _row_starts(matrix: BlocksFields, lookups: LookupsFields, rows: list[Value]) -> list[Pointer]:
    """Find each row's codes, in the matrix or in the padded copy of its last rows."""
    padded_origin = lookups.last_rows + lookups.padded_from * matrix.row_bytes * -1
    starts = []
    for row in rows:
        origin = matrix.codes.unless(row >= lookups.padded_from, padded_origin)
        starts.append(origin + row * matrix.row_bytes)
    return starts


@routine()
def _dot_rows(
    kind: int,
    bits: int,
    registers: int,
    int8_vector: int,
    matrix: BlocksFields,
    lookups: LookupsFields,
    vectors: VectorsFields,
    streams: StreamsFields,
    vector: Value,
    out: Pointer,
) -> None:
    """Write the products of one vector with the rows of `streams` to `out` (row, vector)."""
    layout = Layout(kind, bits, registers, int8_vector)
    units = lookups.first_blocks.size
    scale_lanes = LANES if layout.uses_table else 1
    levels = lookups.levels.load(TABLE_LEVELS)
    rows = [(streams.first + streams.gap * stream).at_most(streams.last) for stream in range(STREAMS)]
    row_cells = [first_cell(matrix, row) for row in rows]
    row_starts = _row_starts(matrix, lookups, rows)
    row_scales = [matrix.scales + cell for cell in row_cells]
    totals = [Variable(constant([0] * LANES, "f4")) for _ in rows]
    with steps(0, units) as unit:
        vector_unit = vector * units + unit
        sources = [start + unit * layout.unit_bytes for start in row_starts]
        for source in sources:
            for offset in range(0, layout.unit_bytes, CACHE_LINE):
                (source + (_PREFETCH_BYTES + offset)).prefetch()
        first_block = (lookups.first_blocks + unit).load()
        with when(matrix.affine):  # they are read in one burst at the row's end, which would wait for memory
            for cell in row_cells:
                (matrix.zero_points + cell + first_block).prefetch()
        unit_digits = vectors.digits + vector_unit * (layout.digits.lines * layout.digits.line_bytes)
        unit_sums = _unit_sums(layout, sources, levels, unit_digits)
        for sums, scales, total in zip(unit_sums, row_scales, totals, strict=True):
            scale = (scales + first_block).load(scale_lanes)
            if layout.uses_table:
                scale = look_up_floats(scale, (lookups.lane_blocks + unit * scale_lanes).load(scale_lanes))
            if not layout.floats:
                sums = sums * (vectors.scales + vector_unit * scale_lanes).load(scale_lanes)
            total.value = sums.apply("fmuladd", scale, total.value)
    for row, cell, total in zip(rows, row_cells, totals, strict=True):
        if not layout.floats:
            total.value -= _zero_point_term(matrix, cell, vectors.block_sums + vector * matrix.grid_columns)
        (out + row * vectors.number + vector).store(total.value.fold(Value.__add__))


@cache
def dot_kernel(kind: int, bits: int, registers: int, int8_vector: int) -> Callable[..., None]:
    """Return the kernel for the `Layout` with these fields. It is compiled when it is first called."""

    @vector_kernel(f"_{kind}_{bits}_{registers}_{int8_vector}")
    def dot(
        work: Work,
        task_rows: int,
        matrix: Blocks,
        lookups: Lookups,
        vectors: Vectors,
        out: NDArray[np.float32],
    ) -> None:
        """Write the matrix times each vector to `out` (row, vector)."""
        task = first_task(work)
        while task >= 0:
            top = task * task_rows
            last = min((task + 1) * task_rows, len(out)) - 1
            gap = (last - top) // STREAMS + 1
            for vector in range(vectors.number):
                for row in range(top, top + gap):
                    streams = Streams(row, gap, last)
                    _dot_rows(
                        kind, bits, registers, int8_vector, matrix, lookups, vectors, streams, vector, out
                    )
            task = next_task(work)

    return dot
