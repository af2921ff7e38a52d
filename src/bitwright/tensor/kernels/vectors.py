"""Lays out the vectors of a matrix-vector product as the direct kernels read them.

A vector is cut into units, and each is reordered to match the codes as they lie in registers. Where the codes
stand for whole numbers, so does the vector, with a scale for each group of 32: int8 codes, or for a float
vector, 23-bit fixed point split into digits. That takes fewer cycles than turning each weight into a float.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bitwright.tensor.kernels import instructions as cpu
from bitwright.tensor.kernels.codes import EXPONENT, MAGNITUDE
from bitwright.tensor.kernels.simd import Pointer, Value, choose, constant, routine, stack, steps, when
from bitwright.tensor.kernels.threads import vector_kernel

GROUP = 32
REGISTER = 4 * cpu.LANES  # bytes
_FRACTION_BITS = 21  # with the leading bit and the sign, all that lets a lane's sum fit in int32
_LARGEST = 2 ** (_FRACTION_BITS + 1) - 1  # a lane's four products with -128 must fit too
_FLOAT_RANGE = 2.0**-64, 2.0**64  # of a group's peak, so that products of scales stay normal numbers


class Digits(NamedTuple):
    """A unit of the vector has a line for each digit of 8 bits, lowest first, or one line of floats."""

    lines: int
    size: int
    """The bytes that hold a digit: 1 or 2, or 4 for a float. The highest digit may use them all."""
    line_bytes: int
    """A line of single bytes ends with a register of corrections for the weights' offset."""


def digits(lines: int, size: int, columns: int) -> Digits:
    return Digits(lines, size, size * columns + REGISTER * (size == 1))


class Form(NamedTuple):
    """What a kernel wants of a vector."""

    order: NDArray[np.int32]  # the column that each place of a unit holds
    groups: NDArray[np.int32]  # (unit * lane): each lane's group
    units: int
    digits: Digits
    offset: int  # added to each weight by the kernel, to make it unsigned
    gain: float  # how many times too large the weights are, as the kernel reads them


class Vectors(NamedTuple):
    """Prepared vectors, one a row."""

    digits: NDArray[np.int8]  # (vector, unit * line * line_bytes)
    scales: NDArray[np.float32]  # (vector, unit * lane)
    block_sums: NDArray[np.float32]  # (vector, block)
    number: int
    usable: bool  # whether the direct kernels can take the values


@routine("float32")
def _scale_group(form: Any, x: Pointer, count: Value, numbers: Pointer, half_sums: Pointer) -> Value:
    """Write a group's whole numbers, or its floats' bits. Returns their scale, or NaN if out of range."""
    values = x.load(GROUP, count)
    bits = (values.view("i4") & MAGNITUDE).fold(Value.at_least)
    peak, tiny = bits.view("f4"), float(np.finfo(np.float32).smallest_subnormal)
    power_of_two = (bits & EXPONENT).view("f4") * 2.0**-_FRACTION_BITS
    scale = form.digits.lines.equals(1).select(peak / 127, power_of_two).at_least(tiny)
    rounded = (values / scale).apply("rint").at_most(_LARGEST).at_least(-_LARGEST)
    numbers.store(form.digits.size.equals(4).select((values / form.gain).view("i4"), rounded.to("i4")))
    for half in range(2):
        (half_sums + half).store(
            rounded.shuffle(range(16 * half, 16 * half + 16)).fold(Value.__add__) * scale
        )
    in_range = (peak > _FLOAT_RANGE[0]) & (peak < _FLOAT_RANGE[1])
    return in_range.select(scale, bits.equals(0).select(peak, np.nan))


@routine()
def _write_unit(form: Any, numbers: Pointer, out: Pointer) -> None:
    """Reorder a unit's numbers and write them as signed digits."""
    (lines, size, line_bytes), columns = vars(form.digits).values(), form.order.size
    rest = stack("i4", GROUP * cpu.LANES)
    with steps(0, columns) as at:
        (rest + at).store((numbers + (form.order + at).load()).load())
    with steps(0, lines) as number:
        line, spare = out + number * line_bytes, (number + 1 < lines).select(constant(24, "i4"), 0)
        with when(size.equals(1)):
            (line + columns).store(constant([0] * REGISTER, "i1"))
        with steps(0, columns, 32) as at:
            left = (rest + at).load(32)
            digit = (left << spare) >> spare
            (rest + at).store((left - digit) >> 8)

            def as_bytes() -> None:
                (line + at).store(digit.to("i1"))
                place = line + columns + (at & (REGISTER - 1))
                negated = place.load(32).view(cpu.BYTE_SUM) * -1
                surplus = cpu.add_byte_products(negated, form.offset.to("u1").splat(32), digit.to("i1"))
                place.store((surplus * -1).view("i1"))

            def wider() -> None:
                with when(size.equals(2)):
                    (line.view("i2") + at).store(digit.to("i2"))
                with when(size.equals(4)):
                    (line.view("i4") + at).store(digit)

            choose(size.equals(1), as_bytes, wider)


@routine("int64")
def _to_cache_line(array: Pointer) -> Value:
    return (array.address() * -1) & 63


@vector_kernel(_nrt=True)
def prepare(x: NDArray[np.float32], form: Form, width: int) -> tuple[Any, ...]:
    """The fields of `Vectors` for `x` (vector, column), and blocks of this `width`, a multiple of 16."""
    count, columns = x.shape
    unit, stride = form.order.size, form.digits.lines * form.digits.line_bytes
    room = np.empty(count * form.units * stride + 63, np.int8)
    out = room[_to_cache_line(room) :]
    scales = np.empty((count, form.groups.size), np.float32)
    sums = np.zeros((count, (columns - 1) // width + 1), np.float32)
    numbers, half_sums = np.zeros(form.units * unit, np.int32), np.empty(2, np.float32)
    group_scales = np.zeros(numbers.size // GROUP, np.float32)
    for row in range(count):
        for at in range(0, columns, GROUP):
            scale = _scale_group(form, x[row, at:], columns - at, numbers[at:], half_sums)
            if np.isnan(scale):
                return out, scales, sums, count, False
            group_scales[at // GROUP] = scale / form.gain
            sums[row, at // width] += half_sums[0]
            sums[row, min(at + 16, columns - 1) // width] += half_sums[1]
        for lane in range(form.groups.size):
            scales[row, lane] = group_scales[form.groups[lane]]
        for u in range(form.units):
            _write_unit(form, numbers[u * unit :], out[(row * form.units + u) * stride :])
    return out, scales, sums, count, True
