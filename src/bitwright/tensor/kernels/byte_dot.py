"""A group of 8-bit codes times the vector's: int8, symmetric or affine, and FP8.

The codes are widened as they are read, which takes fewer cycles than transposing them.
"""

import numpy as np
from numpy.typing import NDArray

from bitwright.tensor.kernels import instructions as cpu
from bitwright.tensor.kernels.instructions import LANES
from bitwright.tensor.kernels.simd import Pointer, Value, constant
from bitwright.tensor.kernels.vectors import GROUP, Digits

E4M3_GAIN = 2.0**-8  # its exponent's bias is 7, and float16's is 15


def places(floats: bool) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """As `table_dot.places`. FP8 is read even columns first, and all the lanes share one scale."""
    return np.arange(GROUP).reshape(-1, 1 + floats).T.ravel(), np.zeros(1, np.int64)


def integer_sums(sources: list[Pointer], x: Pointer, digits: Digits) -> list[Value]:
    """`LANES` partial sums for each source of int8 codes."""
    lines = [(x + line * digits.line_bytes).view("i2") for line in range(digits.lines)]
    inputs = [[(line + at).load(2 * LANES) for at in range(0, GROUP, 2 * LANES)] for line in lines]
    sums = []
    for source in sources:
        words = [(source + at).view("i1").load(2 * LANES).to("i2") for at in range(0, GROUP, 2 * LANES)]
        total: Value | None = None
        for line in reversed(inputs):
            total = None if total is None else total << 8
            for weights, values in zip(words, line, strict=True):
                total = cpu.word_products(weights, values, total)
        assert total is not None
        sums.append(cpu.in_order(total.to("f4")))
    return sums


def _as_halves(codes: Value, e4m3: bool) -> list[Value]:
    """The even codes and the odd. E5M2 is a float16's high byte, and E4M3 is that with a 0 after the sign."""
    pairs = codes.view("i2")
    if not e4m3:
        return [pairs << 8, pairs & 0xFF00]
    return [cpu.pair_products(constant([128, 0] * 16, "u1"), codes) & 0xBF80, (pairs >> 1) & 0xBF80]


def float_sums(sources: list[Pointer], x: Pointer, e4m3: bool) -> list[Value]:
    """The same for FP8 codes and a vector of floats."""
    inputs = [(x.view("f4") + at).load(LANES) for at in range(0, GROUP, LANES)]
    sums = []
    for source in sources:
        halves = _as_halves(source.load(GROUP), e4m3)
        weights = [
            cpu.from_halves(h.shuffle(range(at, at + LANES))) for h in halves for at in range(0, 16, LANES)
        ]
        total = weights[0] * inputs[0]
        for weight, values in zip(weights[1:], inputs[1:], strict=True):
            total = weight.apply("fmuladd", values, total)
        sums.append(cpu.in_order(total))
    return sums
