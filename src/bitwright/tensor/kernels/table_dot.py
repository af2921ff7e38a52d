"""A unit of codes of four bits or fewer times the vector's, by looking up the level that each stands for.

A unit is one, two or four registers, transposed so that each 32-bit lane holds neighbouring codes, which
share a scale. Small whole levels are looked up as bytes and multiplied as integers, and any others as floats.
"""

from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from bitwright.tensor.kernels import instructions as cpu
from bitwright.tensor.kernels.instructions import LANES
from bitwright.tensor.kernels.simd import Pointer, Value, constant
from bitwright.tensor.kernels.vectors import REGISTER, Digits

T = TypeVar("T")


def _transposed(registers: list[T], pick: Callable[[T, list[int], T], T]) -> list[T]:
    """Register `k` gets word `k` of each run of `len(registers)` words. No word leaves its 128 bits."""
    for _ in range(len(registers).bit_length() - 1):
        evens = [first + step for first in range(0, LANES, 4) for step in (0, 2, LANES, LANES + 2)]
        pairs = list(zip(registers[::2], registers[1::2], strict=True))
        registers = [pick(a, [lane + odd for lane in evens], b) for odd in (0, 1) for a, b in pairs]
    return registers


def places(bits: int, registers: int, floats: bool) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The column of a unit that each place of the vector must hold, and each lane's first column."""
    loaded = list(np.arange(registers * REGISTER * 8 // bits).reshape(registers, LANES, 4, -1))
    columns = np.array(_transposed(loaded, lambda a, lanes, b: np.concatenate([a, b])[lanes]))
    # The axes are register, lane, byte and place in the byte.
    return columns.transpose((0, 3, 2, 1) if floats else (0, 3, 1, 2)).ravel(), columns[0, :, 0, 0]


def _planes(codes: Pointer, bits: int, registers: int) -> Iterator[Value]:
    """Registers with a code in the low bits of each byte, and anything above it."""
    loaded = [(codes + REGISTER * i).load(REGISTER).view("u4") for i in range(registers)]
    for words in _transposed(loaded, Value.shuffle):
        yield from (words >> shift for shift in range(0, 8, bits))


def integer_sums(
    codes: Pointer, bits: int, registers: int, levels: Value, x: Pointer, digits: Digits, even: bool
) -> Value:
    """Each lane's sum. The 16 `levels` are whole, and lie within 15 of the offset that made them unsigned.

    If they are `even`ly spaced, the codes are integers, and flipping the sign bit adds the offset.
    """
    table = levels.to("u1")
    sign = table.lane(constant(0, "i4"))
    lines = [x + line * digits.line_bytes for line in range(digits.lines)]
    # These sums may wrap on the way, but starting from the correction, they end in range.
    sums = [(line + (digits.line_bytes - REGISTER)).load(REGISTER).view(cpu.BYTE_SUM) for line in lines]
    for i, plane in enumerate(_planes(codes, bits, registers)):
        low = plane.view("u1")
        weights = (low ^ sign) & (sign * 2 - 1) if even else cpu.look_up_bytes(table, low & 15)
        for n, line in enumerate(lines):
            inputs = (line + REGISTER * i).load(REGISTER)
            sums[n] = cpu.in_order(cpu.add_byte_products(sums[n], weights, inputs))
    wide = [cpu.widened(total, 8 if n else 0) for n, total in enumerate(sums)]
    return (wide[0] if digits.lines == 1 else wide[0] + wide[1] + (wide[2] << 8)).to("f4")


def float_sums(codes: Pointer, bits: int, registers: int, levels: Value, x: Pointer) -> Value:
    """Each lane's sum, for any 16 `levels`."""
    sums = [constant([0] * LANES, "f4")] * 4
    for i, plane in enumerate(_planes(codes, bits, registers)):
        for k, weights in enumerate(cpu.look_up_by_byte(levels, plane)):
            values = (x.view("f4") + (4 * i + k) * LANES).load(LANES)
            sums[k] = cpu.in_order(weights.apply("fmuladd", values, sums[k]))
    return (sums[0] + sums[1]) + (sums[2] + sums[3])
