"""Matrix-vector products straight from 8-bit and 4-bit codes.

A row is read in units of four 32-byte loads. Each 32-bit lane of a load sums its own codes, and the vector is
reordered beforehand to match, so no code ever crosses a lane. Each half of a load lies in one group of 32
columns, which has one scale in the matrix and one in the vector.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bitwright.numerics.jit import round_code
from bitwright.numerics.kernels import instructions as cpu
from bitwright.numerics.kernels.blocks import Blocks
from bitwright.numerics.kernels.simd import Pointer, Value, Variable, choose, constant, routine, stack, steps
from bitwright.numerics.kernels.threads import Work, first_task, next_task, vector_kernel

GROUP = 32
BYTES, NIBBLES, E2M1 = range(3)
_UNIT_BYTES = 128
_AHEAD = 1024
_STREAMS = 4  # rows read side by side: one stream alone cannot keep the memory busy
_WHOLE_NUMBERS = {
    NIBBLES: np.r_[0:8, -8:0],
    E2M1: np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12]),  # doubled
}
_OFFSETS = {BYTES: 0, NIBBLES: 8, E2M1: 12}  # added to each whole number, to make it unsigned
# A 4-bit code becomes a float without a conversion: the float whose third byte is 0xC0 + n, and whose other
# bytes are 0, is (1.5 + n / 128) * 2**-126. What the 1.5 adds to each lane is known, and is taken off.
_FLOAT_ZERO = 0xC0
_FLOAT_STEPS = {NIBBLES: 8, E2M1: 4}
_TOO_LARGE = 1e37


class Plan(NamedTuple):
    """Where everything goes, for one layout and one shape of row."""

    order: NDArray[np.int32]
    """The column that each place of a reordered unit holds."""
    groups: NDArray[np.int32]
    """For each unit, the group of each half load: first the four lower halves, then the upper."""
    first_blocks: NDArray[np.int32]
    blocks: NDArray[np.int32]
    """Like `groups`, but blocks, counted from the unit's first."""
    units: int
    integer: bool
    offset: int
    before: float
    """What a float vector is multiplied by, once its group's magnitude is taken out."""
    after: float
    """What a lane's sum is multiplied by."""


class Vectors(NamedTuple):
    """Reordered vectors, one a row."""

    values: NDArray[np.float32]
    """Each unit has its floats or int8 codes, and then what to take off each of its 32 lanes."""
    scales: NDArray[np.float32]
    block_sums: NDArray[np.float32]


def plan(layout: int, integer: bool, columns: int, width: int) -> Plan:
    planes = 1 if layout == BYTES else 2
    unit = _UNIT_BYTES * planes
    units = -(-columns // unit)
    places = np.arange(unit).reshape(4, 8, 4, planes)  # load, lane, byte, nibble
    order = places.transpose((0, 3, 1, 2) if integer else (0, 3, 2, 1)).ravel()
    starts = np.arange(units)[:, None] * unit + places[:, ::4, 0, 0].T.ravel()
    blocks = np.minimum(starts, columns - 1) // width
    a, b, c, d = (
        np.array(v, np.int32).ravel() for v in (order, starts // GROUP, blocks[:, 0], blocks - blocks[:, :1])
    )
    if integer:
        before, after = 1.0, 0.5 if layout == E2M1 else 1.0
    else:  # a byte is converted from the top of its lane
        before, after = (2.0**-24, 1.0) if layout == BYTES else (2.0**126, 16.0)
    return Plan(a, b, c, d, units, integer, _OFFSETS[layout], before, after)


@routine()
def _store_float_offsets(x: Pointer) -> None:
    """By the very steps of the product, so that codes of 0 give exactly 0."""
    zeros = constant([_FLOAT_ZERO] * 32, "u1")
    for j, total in enumerate(_chains([[zeros, zeros]] * 4, x)):
        (x + (256 + 8 * j)).store(total)


@vector_kernel(_nrt=True)
def reorder(
    x: NDArray[np.float32], how: Plan, width: int, affine: bool
) -> tuple[NDArray[np.float32], NDArray[np.float32], NDArray[np.float32], bool]:
    """The fields of `Vectors` for the rows of `x`, and whether these kernels can take them."""
    count, columns = x.shape
    unit = how.order.size
    stride = (unit // 4 if how.integer else unit) + 32
    values = np.empty((count, how.units * stride), np.float32)
    scales = np.empty((count, how.groups.size), np.float32)
    sums = np.zeros((count, (columns - 1) // width + 1 if affine else 0), np.float32)
    scaled = np.zeros(how.units * unit, np.float32)
    group_scales = np.zeros(scaled.size // GROUP, np.float32)
    for row in range(count):
        for group in range((columns - 1) // GROUP + 1):
            part, into = x[row, group * GROUP : (group + 1) * GROUP], scaled[group * GROUP :]
            bits: Any = np.int32(0)
            for i in range(part.size):
                bits = max(bits, np.int32(np.float32(part[i]).view(np.int32) & 0x7FFFFFFF))
            peak = np.int32(bits).view(np.float32)
            if not peak < _TOO_LARGE:
                return values, scales, sums, False
            if how.integer:
                scale = max(peak / np.float32(127), np.float32(1e-45))
                for i in range(part.size):
                    into[i] = round_code(part[i], scale, -127, 127)
            else:  # a power of two, which costs no precision, keeps the sums far from overflow
                scale = np.int32(max(bits & 0x7F800000, 0x00800000)).view(np.float32)
                factor = how.before / np.float64(scale)
                for i in range(part.size):
                    into[i] = part[i] * factor
            group_scales[group] = scale * how.after
            if affine:
                total = 0.0
                for i in range(part.size):
                    total += into[i]
                sums[row, group * GROUP // width] += total * scale / how.before
        for i in range(how.groups.size):
            scales[row, i] = group_scales[how.groups[i]]
        for u in range(how.units):
            source, target = scaled[u * unit :], values[row, u * stride : (u + 1) * stride]
            if how.integer:
                small, corrections = target.view(np.int8), target.view(np.int32)[unit // 4 :]
                for i in range(unit):
                    small[i] = np.int8(source[np.uint32(how.order[i])])
                for lane in range(32 if how.offset else 0):
                    total = 0.0
                    for i in range(8):
                        total += source[8 * lane + i]
                    corrections[lane] = how.offset * total
            else:
                for i in range(unit):
                    target[i] = source[np.uint32(how.order[i])]
                if how.offset:
                    _store_float_offsets(target)
    return values, scales, sums, True


def _nibbles(packed: Value) -> list[Value]:
    return [packed & 15, (packed.view("u2") >> 4).view("u1") & 15]


def _integer_sums(layout: int, loads: list[Value], x: Pointer) -> list[Value]:
    codes, sums = x.view("i1"), []
    for j, packed in enumerate(loads):
        if layout == BYTES:
            sums.append(cpu.pair_sums(cpu.signed_pair_products(packed, (codes + 32 * j).load(32))))
            continue
        if layout == NIBBLES:
            planes = _nibbles(packed ^ 0x88)
        else:
            planes = [
                cpu.look_up_bytes(constant(_WHOLE_NUMBERS[layout] + _OFFSETS[layout], "u1"), p)
                for p in _nibbles(packed)
            ]
        low, high = (cpu.pair_products(p, (codes + 64 * j + 32 * i).load(32)) for i, p in enumerate(planes))
        sums.append(cpu.pair_sums(low + high) - (x.view("i4") + 64 + 8 * j).load(8))
    return [total.to("f4") for total in sums]


def _chains(planes: list[list[Value]], x: Pointer) -> list[Value]:
    """For each load, the sum in each lane of its bytes, read as floats, times the vector."""
    places = 4 * len(planes[0])
    sums: dict[int, Value] = {}
    byte = 3 if places == 4 else 2
    for place in range(places):
        moved = [i - byte + place % 4 if i % 4 == byte else 32 for i in range(32)]
        for j, load in enumerate(planes):
            lanes = load[place // 4].shuffle(moved, constant([0] * 32, "u1"))
            weights = lanes.view("i4").to("f4") if places == 4 else lanes.view("f4")
            inputs = (x + 8 * (places * j + place)).load(8)
            sums[j] = cpu.in_order(weights.apply("fmuladd", inputs, sums[j]) if place else weights * inputs)
    return list(sums.values())


def _float_sums(layout: int, loads: list[Value], x: Pointer) -> list[Value]:
    if layout == BYTES:
        return _chains([[packed] for packed in loads], x)
    table = constant(_FLOAT_ZERO + _FLOAT_STEPS[layout] * _WHOLE_NUMBERS[layout], "u1")
    planes = [[cpu.look_up_bytes(table, plane) for plane in _nibbles(packed)] for packed in loads]
    return [total - (x + (256 + 8 * j)).load(8) for j, total in enumerate(_chains(planes, x))]


def _zero_point_term(matrix: Any, first_cell: Value, block_sums: Pointer) -> Value:
    total = Variable(constant([0] * 8, "f4"))
    with steps(0, matrix.affine.select(matrix.grid_columns, 0), 8) as at:
        scales, zero_points, sums = (
            (source + at).load(8, matrix.grid_columns - at)
            for source in (matrix.scales + first_cell, matrix.zero_points + first_cell, block_sums)
        )
        total.value = (scales * zero_points).apply("fmuladd", sums, total.value)
    return total.value


class _Sizes(NamedTuple):
    codes: int
    scales: int
    vectors: int


@routine()
def _dot_rows(
    layout: int,
    integer: int,
    matrix: Any,
    how: Any,
    x: Any,
    sizes: Any,
    first: Value,
    gap: Value,
    last: Value,
    vector: Value,
    out: Pointer,
) -> None:
    """One vector's products with the rows `first`, `first + gap` and so on, none of them past `last`."""
    unit = _UNIT_BYTES * (1 if layout == BYTES else 2)
    stride = (unit // 4 if integer else unit) + 32
    rows, cells, totals = stack("i8", _STREAMS), stack("i8", _STREAMS), stack("f4", 8 * _STREAMS)
    with steps(0, _STREAMS) as stream:
        row = (first + stream * gap).at_most(last)
        (rows + stream).store(row)
        (cells + stream).store((matrix.grid_rows + row).load() * matrix.grid_columns)
        (totals + stream * 8).store(constant([0] * 8, "f4"))

    def sweep(guarded: bool) -> None:
        with steps(0, how.units) as u, steps(0, _STREAMS) as stream:
            byte = (rows + stream).load() * matrix.row_bytes + u * _UNIT_BYTES
            cell = (cells + stream).load() + (how.first_blocks + u).load()
            for line in (0, 64):
                (matrix.codes + byte + (_AHEAD + line)).prefetch()
            room = [sizes.codes - byte - 32 * j if guarded else None for j in range(4)]
            loads = [(matrix.codes + byte + 32 * j).load(32, room[j]) for j in range(4)]
            nearby = (matrix.scales + cell).load(8, sizes.scales - cell if guarded else None)
            here = vector * how.units + u
            scales = cpu.look_up_floats(nearby, (how.blocks + u * 8).load(8)) * (x.scales + here * 8).load(8)
            total = (totals + stream * 8).load(8)
            for j, part in enumerate(
                (_integer_sums if integer else _float_sums)(layout, loads, x.values + here * stride)
            ):
                total = part.apply("fmuladd", scales.shuffle([j] * 4 + [4 + j] * 4), total)
            (totals + stream * 8).store(total)

    # Reading on into the next row is harmless, since the vector is 0 there. Reading past the array is not.
    inside = sizes.codes >= (rows + (_STREAMS - 1)).load() * matrix.row_bytes + how.units * _UNIT_BYTES
    inside &= sizes.scales >= (cells + (_STREAMS - 1)).load() + matrix.grid_columns + 7
    choose(inside, lambda: sweep(False), lambda: sweep(True))
    with steps(0, _STREAMS) as stream:
        term = _zero_point_term(matrix, (cells + stream).load(), x.block_sums + vector * matrix.grid_columns)
        total = ((totals + stream * 8).load(8) - term).fold(Value.__add__)
        (out + (rows + stream).load() * sizes.vectors + vector).store(total)


@cache
def dot_kernel(layout: int, integer: int) -> Callable[..., None]:
    """The kernel for one layout and one type of vector, compiled when it is first needed."""

    @vector_kernel(f"_{layout}_{integer}")
    def dot(work: Work, rows: int, matrix: Blocks, how: Plan, x: Vectors, out: NDArray[np.float32]) -> None:
        sizes = _Sizes(matrix.codes.size, matrix.scales.size, out.shape[1])
        task = first_task(work)
        while task >= 0:
            top, last = task * rows, min((task + 1) * rows, out.shape[0]) - 1
            gap = (last - top) // _STREAMS + 1
            for vector in range(sizes.vectors):
                for row in range(top, top + gap):
                    _dot_rows(layout, integer, matrix, how, x, sizes, row, gap, last, vector, out)
            task = next_task(work)

    return dot
