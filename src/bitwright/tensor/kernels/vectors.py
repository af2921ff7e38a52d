"""Lays out the vectors of a matrix-vector product as the direct kernels read them.

A vector is cut into units, and each is reordered to match the codes as they lie in registers. Where the codes
stand for whole numbers, so does the vector, with a scale for each group of 32: int8 codes, or for a float
vector, 23-bit fixed point split into digits. That takes fewer cycles than turning each weight into a float.
"""

from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from bitwright.tensor.kernels import instructions as cpu
from bitwright.tensor.kernels.floats import floor_power_of_two, magnitude_bits
from bitwright.tensor.kernels.simd import (
    CACHE_LINE,
    Pointer,
    Value,
    choose,
    constant,
    routine,
    stack,
    steps,
    when,
)
from bitwright.tensor.kernels.threads import vector_kernel

GROUP = 32
"""How many neighbouring values of a vector share a scale."""
HALF_GROUP = GROUP // 2
REGISTER = 4 * cpu.LANES
"""The bytes in a register."""
_FRACTION_BITS = 21  # with the leading bit and the sign, all that lets a lane's sum fit in int32
_LARGEST_NUMBER = 2 ** (_FRACTION_BITS + 1) - 1  # a lane's four products with -128 must fit too
_INT8_MAX = 127
# A group's peak must lie between these, so that products of scales stay normal numbers.
_LEAST_PEAK = 2.0**-64
_GREATEST_PEAK = 2.0**64
_SMALLEST_FLOAT32 = float(np.finfo(np.float32).smallest_subnormal)


class Digits(NamedTuple):
    """A unit of the vector has a line for each digit of 8 bits, lowest first, or one line of floats."""

    lines: int
    size: int
    """The bytes that hold a digit: 1 or 2, or 4 for a float. The highest digit may use them all."""
    line_bytes: int
    """A line of single bytes ends with a register of corrections for the weights' offset."""


class DigitsFields(Protocol):
    lines: Value
    size: Value
    line_bytes: Value


def digits(lines: int, size: int, columns: int) -> Digits:
    """Describe the lines of a unit that has this many columns."""
    correction_bytes = REGISTER if size == 1 else 0
    return Digits(lines, size, size * columns + correction_bytes)


class VectorFormat(NamedTuple):
    """How a kernel wants a vector laid out."""

    order: NDArray[np.int32]  # the column that each place of a unit holds
    groups: NDArray[np.int32]  # (unit * lane): each lane's group
    units: int
    digits: Digits
    offset: int  # added to each weight by the kernel, to make it unsigned
    gain: float  # how many times too large the weights are, as the kernel reads them


class VectorFormatFields(Protocol):
    order: Pointer
    digits: DigitsFields
    offset: Value
    gain: Value


class Vectors(NamedTuple):
    """Prepared vectors, one a row."""

    digits: NDArray[np.int8]  # (vector, unit * line * line_bytes)
    scales: NDArray[np.float32]  # (vector, unit * lane)
    block_sums: NDArray[np.float32]  # (vector, block): the sum of the values that meet each block
    number: int  # of vectors
    usable: bool  # whether the direct kernels can take the values


class VectorsFields(Protocol):
    digits: Pointer
    scales: Pointer
    block_sums: Pointer
    number: Value


@routine("float32")
def _scale_group(
    form: VectorFormatFields, group: Pointer, count: Value, numbers: Pointer, half_sums: Pointer
) -> Value:
    """Write a group's whole numbers, or its floats' bits, and the sums of its two halves.

    Returns the scale of the whole numbers, or NaN if the group's peak is out of range.
    """
    values = group.load(GROUP, count)
    peak_bits = magnitude_bits(values).fold(Value.at_least)
    peak = peak_bits.view("f4")
    fixed_point_scale = floor_power_of_two(peak_bits) * 2.0**-_FRACTION_BITS
    has_one_digit = form.digits.lines.equals(1)
    scale = has_one_digit.select(peak / _INT8_MAX, fixed_point_scale).at_least(_SMALLEST_FLOAT32)
    rounded = (values / scale).apply("rint").at_most(_LARGEST_NUMBER).at_least(-_LARGEST_NUMBER)
    stays_float = form.digits.size.equals(4)
    numbers.store(stays_float.select((values / form.gain).view("i4"), rounded.to("i4")))
    for half in range(2):
        lanes = rounded.shuffle(range(HALF_GROUP * half, HALF_GROUP * (half + 1)))
        (half_sums + half).store(lanes.fold(Value.__add__) * scale)
    in_range = (peak > _LEAST_PEAK) & (peak < _GREATEST_PEAK)
    zero_or_nan = peak_bits.equals(0).select(peak, np.nan)
    return in_range.select(scale, zero_or_nan)


def _store_digits(form: VectorFormatFields, line: Pointer, place: Value, digit: Value) -> None:
    """Store a group of int32 digits in a line, at the size that the line holds them."""
    size = form.digits.size

    def as_bytes() -> None:
        (line + place).store(digit.to("i1"))
        # The kernel adds the offset to each weight, so its sums start from minus the offset times the digits.
        corrections = line + form.order.size + (place & (REGISTER - 1))
        surplus = corrections.load(GROUP).view(cpu.BYTE_SUM) * -1
        surplus = cpu.add_byte_products(surplus, form.offset.to("u1").splat(GROUP), digit.to("i1"))
        corrections.store((surplus * -1).view("i1"))

    def as_words() -> None:
        with when(size.equals(2)):
            (line.view("i2") + place).store(digit.to("i2"))
        with when(size.equals(4)):
            (line.view("i4") + place).store(digit)

    choose(size.equals(1), as_bytes, as_words)


@routine()
def _write_unit(form: VectorFormatFields, numbers: Pointer, out: Pointer) -> None:
    """Reorder a unit's numbers and write them as signed digits."""
    columns = form.order.size
    remainders = stack("i4", GROUP * cpu.LANES)
    with steps(0, columns) as place:
        column = (form.order + place).load()
        (remainders + place).store((numbers + column).load())
    with steps(0, form.digits.lines) as line_number:
        line = out + line_number * form.digits.line_bytes
        # A digit is the low byte with its sign, except that the highest takes all that remains.
        unused_bits = (line_number + 1 < form.digits.lines).select(constant(24, "i4"), 0)
        with when(form.digits.size.equals(1)):
            (line + columns).store(constant([0] * REGISTER, "i1"))
        with steps(0, columns, GROUP) as place:
            remainder = (remainders + place).load(GROUP)
            digit = (remainder << unused_bits) >> unused_bits
            (remainders + place).store((remainder - digit) >> 8)
            _store_digits(form, line, place, digit)


@routine("int64")
def _bytes_to_cache_line(array: Pointer) -> Value:
    return (array.address() * -1) & (CACHE_LINE - 1)


@vector_kernel(_nrt=True)
def prepare(
    vectors: NDArray[np.float32], form: VectorFormat, block_width: int
) -> tuple[NDArray[np.int8], NDArray[np.float32], NDArray[np.float32], int, bool]:
    """Lay out vectors for a direct kernel.

    Args:
        vectors: (vector, column).
        form: The layout that the kernel reads.
        block_width: That of the matrix's blocks, a multiple of 16.

    Returns:
        The fields of `Vectors`.
    """
    count, columns = vectors.shape
    unit_columns = form.order.size
    unit_bytes = form.digits.lines * form.digits.line_bytes
    padded = np.empty(count * form.units * unit_bytes + (CACHE_LINE - 1), np.int8)
    out = padded[_bytes_to_cache_line(padded) :]
    scales = np.empty((count, form.groups.size), np.float32)
    block_sums = np.zeros((count, (columns - 1) // block_width + 1), np.float32)
    numbers = np.zeros(form.units * unit_columns, np.int32)
    half_sums = np.empty(2, np.float32)
    group_scales = np.zeros(numbers.size // GROUP, np.float32)
    for row in range(count):
        for start in range(0, columns, GROUP):
            scale = _scale_group(form, vectors[row, start:], columns - start, numbers[start:], half_sums)
            if np.isnan(scale):
                return out, scales, block_sums, count, False
            group_scales[start // GROUP] = scale / form.gain
            block_sums[row, start // block_width] += half_sums[0]
            middle = min(start + HALF_GROUP, columns - 1)
            block_sums[row, middle // block_width] += half_sums[1]
        for lane in range(form.groups.size):
            scales[row, lane] = group_scales[form.groups[lane]]
        for unit in range(form.units):
            _write_unit(form, numbers[unit * unit_columns :], out[(row * form.units + unit) * unit_bytes :])
    return out, scales, block_sums, count, True
