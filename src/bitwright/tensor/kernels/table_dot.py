"""Multiplies a unit of codes of four bits or fewer by the vector's values, by looking up each code's level.

A unit is one, two or four registers, transposed so that each 32-bit lane holds neighbouring codes, which
share a scale. Small whole levels are looked up as bytes and multiplied as integers, and any others as floats.
"""

from collections.abc import Callable, Iterator
from functools import reduce
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from bitwright.tensor.kernels import instructions as cpu
from bitwright.tensor.kernels.instructions import LANES
from bitwright.tensor.kernels.simd import Pointer, Value, constant
from bitwright.tensor.kernels.vectors import REGISTER, Digits

T = TypeVar("T")

# How many sums of floats are kept apart, so that no multiplication waits for the one before. Set by hand.
_CHAINS = 4


def _transposed(registers: list[T], shuffle: Callable[[T, list[int], T], T]) -> list[T]:
    """Give register `k` word `k` of each run of `len(registers)` words. No word leaves its 128 bits.

    `shuffle` works as `Value.shuffle` does, so the same steps can move either codes or their column numbers.
    """
    even_words = []
    for first in range(0, LANES, 4):
        even_words += [first, first + 2, LANES + first, LANES + first + 2]
    odd_words = [word + 1 for word in even_words]
    rounds = len(registers).bit_length() - 1
    for _ in range(rounds):
        pairs = list(zip(registers[::2], registers[1::2], strict=True))
        evens = [shuffle(left, even_words, right) for left, right in pairs]
        odds = [shuffle(left, odd_words, right) for left, right in pairs]
        registers = evens + odds
    return registers


def _shuffle_arrays(left: np.ndarray, lanes: list[int], right: np.ndarray) -> np.ndarray:
    return np.concatenate([left, right])[lanes]


def places(bits: int, registers: int, floats: bool) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Work out the order in which the kernel meets the columns of a unit.

    Args:
        bits: What a code takes in the store.
        registers: How many registers a unit's codes fill.
        floats: Whether the kernel is `float_sums` rather than `integer_sums`.

    Returns:
        The column that each place of the vector must hold, (place), and each lane's first column, (lane).
    """
    # The axes are register, lane, byte and place in the byte.
    as_loaded = np.arange(registers * REGISTER * 8 // bits).reshape(registers, LANES, 4, -1)
    columns = np.array(_transposed(list(as_loaded), _shuffle_arrays))
    reading_order = (0, 3, 2, 1) if floats else (0, 3, 1, 2)
    return columns.transpose(reading_order).ravel(), columns[0, :, 0, 0]


def _planes(codes: Pointer, bits: int, registers: int) -> Iterator[Value]:
    """Yield registers with a code in the low bits of each byte, and anything above it."""
    loaded = [(codes + REGISTER * register).load(REGISTER).view("u4") for register in range(registers)]
    for words in _transposed(loaded, Value.shuffle):
        for shift in range(0, 8, bits):
            yield words >> shift


def _planes_of_rows(sources: list[Pointer], bits: int, registers: int) -> Iterator[tuple[Value, ...]]:
    """Yield each plane of all the rows together, so that one load of the vector serves them all."""
    return zip(*(_planes(codes, bits, registers) for codes in sources), strict=True)


def _joined_digits(sums: list[Value]) -> Value:
    """Add up the sums for each digit of the vector, lowest first, as floats."""
    low = cpu.widened(sums[0], 0)
    if len(sums) == 1:
        return low.to("f4")
    middle = cpu.widened(sums[1], 8)
    high = cpu.widened(sums[2], 8)  # it cannot shift by all 16 bits
    return (low + middle + (high << 8)).to("f4")


def integer_sums(
    sources: list[Pointer],
    bits: int,
    registers: int,
    levels: Value,
    unit: Pointer,
    digits: Digits,
    even: bool,
) -> list[Value]:
    """Multiply units of codes whose levels are whole numbers by a unit of the vector.

    Args:
        sources: The unit's bytes in each of several rows.
        bits: What a code takes in the store.
        registers: How many registers the unit's codes fill.
        levels: The 16 levels, each within 15 of the offset that made them unsigned.
        unit: The vector's digits, as int8.
        digits: How they are laid out.
        even: Whether the levels are evenly spaced. Then the codes are integers, and flipping the sign bit
            adds the offset.

    Returns:
        For each source, each lane's sum as a float.
    """
    table = levels.to("u1")
    sign_bit = table.lane(0)  # code 0 stands for the offset alone
    lines = [unit + number * digits.line_bytes for number in range(digits.lines)]
    # These sums may wrap on the way, but starting from the correction, they end in range.
    corrections = [
        (line + (digits.line_bytes - REGISTER)).load(REGISTER).view(cpu.BYTE_SUM) for line in lines
    ]
    sums = [list(corrections) for _ in sources]
    for plane_number, planes in enumerate(_planes_of_rows(sources, bits, registers)):
        inputs = [(line + REGISTER * plane_number).load(REGISTER) for line in lines]
        for row_sums, plane in zip(sums, planes, strict=True):
            code_bytes = plane.view("u1")
            if even:
                weights = (code_bytes ^ sign_bit) & (sign_bit * 2 - 1)
            else:
                weights = cpu.look_up_bytes(table, code_bytes & 15)
            for number, values in enumerate(inputs):
                row_sums[number] = cpu.in_order(cpu.add_byte_products(row_sums[number], weights, values))
    return [_joined_digits(row_sums) for row_sums in sums]


def float_sums(
    sources: list[Pointer], bits: int, registers: int, levels: Value, unit: Pointer
) -> list[Value]:
    """Do as `integer_sums` does, for any 16 `levels` and a unit of floats."""
    chains = _CHAINS // len(sources)
    sums = [[constant([0] * LANES, "f4")] * chains for _ in sources]
    for plane_number, planes in enumerate(_planes_of_rows(sources, bits, registers)):
        inputs = [(unit.view("f4") + (4 * plane_number + byte) * LANES).load(LANES) for byte in range(4)]
        for row_sums, plane in zip(sums, planes, strict=True):
            for byte, weights in enumerate(cpu.look_up_by_byte(levels, plane)):
                chain = byte % chains
                row_sums[chain] = cpu.in_order(weights.apply("fmuladd", inputs[byte], row_sums[chain]))
    return [reduce(Value.__add__, row_sums) for row_sums in sums]
