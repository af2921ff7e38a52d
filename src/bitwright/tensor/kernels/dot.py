"""Matrix-vector products straight from 8-bit and 4-bit codes, in integer arithmetic.

A row is read in units of 128 bytes, transposed in registers so that each of eight lanes holds 16 neighbouring
bytes. A lane lies in one group of 32 columns, which has one scale in the matrix and one in the vector. The
vector is reordered beforehand to match, as whole numbers: int8 codes, or for a float vector, 23-bit
fixed point split into digits. That takes fewer cycles than turning each weight into a float.
"""

from collections.abc import Callable
from functools import cache, reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bitwright.tensor.kernels import instructions as cpu
from bitwright.tensor.kernels.blocks import Blocks
from bitwright.tensor.kernels.codes import EXPONENT, MAGNITUDE
from bitwright.tensor.kernels.simd import (
    Pointer,
    Value,
    Variable,
    choose,
    constant,
    routine,
    stack,
    steps,
    when,
)
from bitwright.tensor.kernels.threads import Work, first_task, next_task, vector_kernel

GROUP = 32
BYTES, NIBBLES, E2M1 = range(3)
_UNIT_BYTES = 128
_STREAMS = {BYTES: 4, NIBBLES: 1, E2M1: 1}  # rows read side by side: one cannot keep the memory busy
_AHEAD = 4096  # bytes to prefetch, over all the streams: a page, chosen by hand
_DOUBLED_E2M1 = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12])
_OFFSETS = {BYTES: 0, NIBBLES: 8, E2M1: 12}  # added to each weight, to make it unsigned
FRACTION_BITS = 21  # with the leading bit and the sign, all that lets a lane's sum fit in int32
_WIDE_DIGIT = 11
_FLOAT_RANGE = 2.0**-64, 2.0**64  # of a group's peak, so that products of scales stay normal numbers


class Digits(NamedTuple):
    """How a unit of the vector is laid out: a line for each digit, lowest first."""

    lines: int
    bits: int
    line_bytes: int
    """A 4-bit line ends with the 16 corrections for the weights' offset."""


def _digits(layout: int, integer: int) -> Digits:
    if layout != BYTES:
        return Digits(1 if integer else 3, 8, 2 * _UNIT_BYTES + 32)
    return Digits(1, 8, _UNIT_BYTES) if integer else Digits(2, _WIDE_DIGIT, 2 * _UNIT_BYTES)


class Plan(NamedTuple):
    """Where everything goes, for one layout and one shape of row."""

    order: NDArray[np.int32]
    """The column that each place of a reordered unit holds."""
    groups: NDArray[np.int32]
    """For each unit, each lane's group."""
    first_blocks: NDArray[np.int32]
    blocks: NDArray[np.int32]
    """For each unit, each lane's block, counted from the unit's first."""
    units: int
    digits: Digits
    offset: int
    gain: float
    """How many times too large the weights are, as the kernel reads them."""


class Vectors(NamedTuple):
    """Reordered vectors, one a row."""

    digits: NDArray[np.int8]  # (vector, unit * line * line_bytes)
    scales: NDArray[np.float32]  # (vector, unit * lane)
    block_sums: NDArray[np.float32]  # (vector, block)
    number: int
    usable: bool  # whether these kernels can take the values


class Span(NamedTuple):
    """The rows that are read side by side: `first`, `first + gap` and so on, none of them past `last`."""

    first: int
    gap: int
    last: int


def plan(layout: int, integer: bool, columns: int, width: int) -> Plan:
    digits, unit = _digits(layout, integer), _UNIT_BYTES * (1 if layout == BYTES else 2)
    units = -(-columns // unit)
    # Load, half, word, place in the word, plane. Planes are a byte's nibbles, or the bytes of an int16.
    places = np.arange(unit).reshape(4, 2, 4, 4 if digits.bits == 8 else 2, -1)
    starts = np.arange(units)[:, None] * unit + places[:, :, 0, 0, 0].T.ravel()
    blocks = np.minimum(starts, columns - 1) // width
    tables = places.transpose(2, 4, 1, 0, 3), starts // GROUP, blocks[:, 0], blocks - blocks[:, :1]
    order, groups, first_blocks, nearby = (np.array(table, np.int32).ravel() for table in tables)
    gain = 2.0 if layout == E2M1 else 1.0 if digits.bits == 8 else 256.0
    return Plan(order, groups, first_blocks, nearby, units, digits, _OFFSETS[layout], gain)


@routine("float32")
def scale_group(x: Pointer, count: Value, integer: Value, whole: Pointer, total: Pointer) -> Value:
    """Write a group as whole numbers and return their scale, or NaN if it cannot be done."""
    values = x.load(GROUP, count)
    bits = (values.view("i4") & MAGNITUDE).fold(Value.at_least)
    peak, tiny = bits.view("f4"), float(np.finfo(np.float32).smallest_subnormal)
    power_of_two = (bits & EXPONENT).view("f4") * 2.0**-FRACTION_BITS
    scale = integer.select(peak / 127, power_of_two).at_least(tiny)
    rounded = (values / scale).apply("rint")
    whole.store(rounded.to("i4"))
    total.store(total.load() + rounded.fold(Value.__add__) * scale)
    in_range = (peak > _FLOAT_RANGE[0]) & (peak < _FLOAT_RANGE[1])
    return in_range.select(scale, bits.equals(0).select(peak, np.nan))


@routine()
def _split_unit(how: Any, whole: Pointer, size: Value, out: Pointer) -> None:
    """Reorder a unit's whole numbers and write them as signed digits."""
    rest, bits = stack("i4", 2 * _UNIT_BYTES), how.digits.bits
    with steps(0, size) as at:
        (rest + at).store((whole + (how.order + at).load()).load())
    with steps(0, how.digits.lines) as number:
        line, correction = out + number * how.digits.line_bytes, Variable(constant([0] * 16, "i2"))
        spare = (number + 1 < how.digits.lines).select(constant(32, "i4") - bits, 0)
        with steps(0, size, 32) as at:
            left = (rest + at).load(32)
            digit = (left << spare) >> spare
            (rest + at).store((left - digit) >> bits)
            with when(bits > 8):
                (line.view("i2") + at).store(digit.to("i2"))
            with when(bits.equals(8)):
                (line + at).store(digit.to("i1"))
                correction.value -= cpu.pair_products(how.offset.to("u1").splat(32), digit.to("i1"))
        with when(how.offset > 0):
            (line + size).view("i2").store(correction.value)


@vector_kernel(_nrt=True)
def reorder(x: NDArray[np.float32], how: Plan, width: int) -> tuple[Any, ...]:
    """The fields of `Vectors` for `x` (vector, column), and blocks of this `width`."""
    count, columns = x.shape
    unit, stride = how.order.size, how.digits.lines * how.digits.line_bytes
    digits = np.empty((count, how.units * stride), np.int8)
    scales = np.empty((count, how.groups.size), np.float32)
    sums = np.zeros((count, (columns - 1) // width + 1), np.float32)
    whole = np.zeros(how.units * unit, np.int32)
    group_scales = np.zeros(whole.size // GROUP, np.float32)
    integer = how.digits.lines == 1
    for row in range(count):
        for at in range(0, columns, GROUP):
            scale = scale_group(x[row, at:], columns - at, integer, whole[at:], sums[row, at // width :])
            if np.isnan(scale):
                return digits, scales, sums, count, False
            group_scales[at // GROUP] = scale / how.gain
        for lane in range(how.groups.size):
            scales[row, lane] = group_scales[how.groups[lane]]
        for u in range(how.units):
            _split_unit(how, whole[u * unit :], unit, digits[row, u * stride :])
    return digits, scales, sums, count, True


def _transposed(loads: list[Value]) -> list[Value]:
    """A 4 by 4 transpose of 32-bit words, within each half."""
    a, b, c, d = (load.view("i4") for load in loads)
    mixed = [
        [p.shuffle([k, 8 + k, k + 1, 9 + k, k + 4, 12 + k, k + 5, 13 + k], q) for p, q in ((a, b), (c, d))]
        for k in (0, 2)
    ]
    return [
        p.view("i8").shuffle([k, 4 + k, k + 2, 6 + k], q.view("i8")).view("u1")
        for p, q in mixed
        for k in (0, 1)
    ]


def _byte_sums(words: list[Value], x: Pointer, digits: Digits) -> Value:
    if digits.lines == 1:
        products = (cpu.signed_pair_products(word, (x + 32 * i).load(32)) for i, word in enumerate(words))
        wide = (cpu.word_products(pairs, constant([1] * 16, "i2")) for pairs in products)
        return reduce(Value.__add__, wide).to("f4")
    planes = [plane for word in words for plane in (word.view("i2") << 8, word.view("i2") & -256)]
    sums: dict[int, Value] = {}
    for i, plane in enumerate(planes):
        for line in range(2):
            part = cpu.word_products(plane, (x + line * digits.line_bytes + 32 * i).view("i2").load(16))
            sums[line] = cpu.in_order(sums[line] + part if i else part)
    return sums[1].to("f4") * 2.0**digits.bits + sums[0].to("f4")


def _nibble_sums(layout: int, words: list[Value], x: Pointer, digits: Digits) -> Value:
    lines = [x + line * digits.line_bytes for line in range(digits.lines)]
    # These int16 sums may wrap on the way, but starting from the correction, they end in range.
    sums = [(line + 2 * _UNIT_BYTES).view("i2").load(16) for line in lines]
    for i, word in enumerate(words):
        packed = word ^ 0x88 if layout == NIBBLES else word
        for j, plane in enumerate((packed & 15, (packed.view("u2") >> 4).view("u1") & 15)):
            if layout == E2M1:
                plane = cpu.look_up_bytes(constant(_DOUBLED_E2M1 + _OFFSETS[E2M1], "u1"), plane)
            for n, line in enumerate(lines):
                sums[n] = cpu.in_order(sums[n] + cpu.pair_products(plane, (line + 64 * i + 32 * j).load(32)))
    wide = [cpu.word_products(total, constant([256 if n else 1] * 16, "i2")) for n, total in enumerate(sums)]
    return (wide[0] if digits.lines == 1 else wide[0] + wide[1] + (wide[2] << 8)).to("f4")


def _zero_point_term(matrix: Any, first_cell: Value, block_sums: Pointer) -> Value:
    total = Variable(constant([0] * 8, "f4"))
    with steps(0, matrix.affine.select(matrix.grid_columns, 0), 8) as at:
        scales, zero_points, sums = (
            (source + at).load(8, matrix.grid_columns - at)
            for source in (matrix.scales + first_cell, matrix.zero_points + first_cell, block_sums)
        )
        total.value = (scales * zero_points).apply("fmuladd", sums, total.value)
    return total.value


@routine()
def _dot_rows(
    layout: int, integer: int, matrix: Any, how: Any, x: Any, span: Any, vector: Value, out: Pointer
) -> None:
    """One vector's products with the rows of a `Span`."""
    digits, streams = _digits(layout, integer), _STREAMS[layout]
    rows, cells, totals = stack("i8", streams), stack("i8", streams), stack("f4", 8 * streams)
    with steps(0, streams) as stream:
        row = (span.first + stream * span.gap).at_most(span.last)
        (rows + stream).store(row)
        (cells + stream).store((matrix.grid_rows + row).load() * matrix.grid_columns)
        (totals + stream * 8).store(constant([0] * 8, "f4"))

    def sweep(guarded: bool) -> None:
        with steps(0, how.units) as u, steps(0, streams) as stream:
            byte = (rows + stream).load() * matrix.row_bytes + u * _UNIT_BYTES
            cell = (cells + stream).load() + (how.first_blocks + u).load()
            for line in (0, 64):
                (matrix.codes + byte + (_AHEAD // streams + line)).prefetch()
            room = [matrix.codes.size - byte - 32 * j if guarded else None for j in range(4)]
            loads = [(matrix.codes + byte + 32 * j).load(32, room[j]) for j in range(4)]
            nearby = (matrix.scales + cell).load(8, matrix.scales.size - cell if guarded else None)
            here = vector * how.units + u
            scales = cpu.look_up_floats(nearby, (how.blocks + u * 8).load(8)) * (x.scales + here * 8).load(8)
            words, unit = _transposed(loads), x.digits + here * (digits.lines * digits.line_bytes)
            sums = (
                _byte_sums(words, unit, digits)
                if layout == BYTES
                else _nibble_sums(layout, words, unit, digits)
            )
            (totals + stream * 8).store((totals + stream * 8).load(8) + sums * scales)

    # Reading on into the next row is harmless, since the vector is 0 there. Reading past the array is not.
    inside = matrix.codes.size >= (rows + (streams - 1)).load() * matrix.row_bytes + how.units * _UNIT_BYTES
    inside &= matrix.scales.size >= (cells + (streams - 1)).load() + matrix.grid_columns + 7
    choose(inside, lambda: sweep(False), lambda: sweep(True))
    with steps(0, streams) as stream:
        term = _zero_point_term(matrix, (cells + stream).load(), x.block_sums + vector * matrix.grid_columns)
        total = ((totals + stream * 8).load(8) - term).fold(Value.__add__)
        (out + (rows + stream).load() * x.number + vector).store(total)


@cache
def dot_kernel(layout: int, integer: int) -> Callable[..., None]:
    """The kernel for one layout and one type of vector, compiled when it is first needed."""
    streams = _STREAMS[layout]

    @vector_kernel(f"_{layout}_{integer}")
    def dot(work: Work, rows: int, matrix: Blocks, how: Plan, x: Vectors, out: NDArray[np.float32]) -> None:
        """`out` is (row, vector). A task is `rows` rows."""
        task = first_task(work)
        while task >= 0:
            top, last = task * rows, min((task + 1) * rows, len(out)) - 1
            gap = (last - top) // streams + 1
            for vector in range(x.number):
                for row in range(top, top + gap):
                    _dot_rows(layout, integer, matrix, how, x, Span(row, gap, last), vector, out)
            task = next_task(work)

    return dot
