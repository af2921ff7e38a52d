"""Multiplies a group of 8-bit codes by the vector's values: int8, symmetric or affine, and FP8.

The codes are widened as they are read, which takes fewer cycles than transposing them.
"""

import numpy as np
from numpy.typing import NDArray

from bitwright.tensor.kernels import instructions as cpu
from bitwright.tensor.kernels.instructions import LANES
from bitwright.tensor.kernels.simd import Pointer, Value, constant
from bitwright.tensor.kernels.vectors import GROUP, HALF_GROUP, Digits

E4M3_GAIN = 2.0**-8
"""What reading E4M3 as float16 multiplies it by: its exponent's bias is 7, and float16's is 15."""
_E4M3_IN_HALF = 0xBF80  # the bits of a float16 that an E4M3 code fills
_HIGH_BYTE = 0xFF00
_WORDS = 2 * LANES  # the int16s in a register


def places(floats: bool) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Do as `table_dot.places` does. FP8 is read even columns first, and all the lanes share one scale."""
    order = np.arange(GROUP)
    if floats:
        order = np.concatenate([order[::2], order[1::2]])
    return order, np.zeros(1, np.int64)


def integer_sums(sources: list[Pointer], unit: Pointer, digits: Digits) -> list[Value]:
    """Multiply groups of int8 codes by a unit of the vector.

    Args:
        sources: A group of codes in each of several rows.
        unit: The vector's digits, as int16.
        digits: How they are laid out.

    Returns:
        `LANES` partial sums for each source, as floats.
    """
    starts = range(0, GROUP, _WORDS)
    lines = []
    for number in range(digits.lines):
        line = (unit + number * digits.line_bytes).view("i2")
        lines.append([(line + start).load(_WORDS) for start in starts])
    sums = []
    for source in sources:
        weights = [(source + start).view("i1").load(_WORDS).to("i2") for start in starts]
        total: Value | None = None
        for registers in reversed(lines):  # Horner's rule, from the highest digit
            if total is not None:
                total = total << 8
            for weight, values in zip(weights, registers, strict=True):
                total = cpu.word_products(weight, values, total)
        assert total is not None
        sums.append(cpu.in_order(total.to("f4")))
    return sums


def _as_halves(codes: Value, e4m3: bool) -> tuple[Value, Value]:
    """Return the even codes and the odd as the bits of float16s.

    E5M2 is a float16's high byte, and E4M3 is that with a 0 after the sign.
    """
    pairs = codes.view("i2")
    if not e4m3:
        return pairs << 8, pairs & _HIGH_BYTE
    # Multiplying the even bytes by 128 shifts them by 7 bits and extends their sign, in one instruction.
    even = cpu.pair_products(constant([128, 0] * HALF_GROUP, "u1"), codes) & _E4M3_IN_HALF
    odd = (pairs >> 1) & _E4M3_IN_HALF
    return even, odd


def float_sums(sources: list[Pointer], unit: Pointer, e4m3: bool) -> list[Value]:
    """Do as `integer_sums` does, for E4M3 or else E5M2 codes, and a unit of floats."""
    inputs = [(unit.view("f4") + start).load(LANES) for start in range(0, GROUP, LANES)]
    sums = []
    for source in sources:
        weights = []
        for halves in _as_halves(source.load(GROUP), e4m3):
            for start in range(0, HALF_GROUP, LANES):
                weights.append(cpu.from_halves(halves.shuffle(range(start, start + LANES))))
        total = weights[0] * inputs[0]
        for weight, values in zip(weights[1:], inputs[1:], strict=True):
            total = weight.apply("fmuladd", values, total)
        sums.append(cpu.in_order(total))
    return sums
