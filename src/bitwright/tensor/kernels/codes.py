"""Vector code between floats, codes and packed bytes, sixteen at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bitwright.tensor.kernels.instructions import look_up_floats
from bitwright.tensor.kernels.simd import Pointer, Value, choose, constant, steps, when

STEP = 16
INTEGER, FLOAT, TABLE = range(3)
MAGNITUDE = 0x7FFFFFFF
EXPONENT = 0x7F800000


class Format(NamedTuple):
    """A value type, as the kernels need it."""

    kind: int
    bits: int
    low: np.float32
    high: np.float32
    mantissa: int
    least_normal: np.float32
    table: NDArray[np.float32]
    """For `TABLE`: 16 ascending values, then the 15 thresholds above which the next one is taken."""


def is_equal(number: Value | int, other: int) -> Value | bool:
    return number.equals(other) if isinstance(number, Value) else number == other


def sweep(start: Value, stop: Value, body: Callable[[Value, Value | None], None]) -> None:
    """Call `body(at, None)` for each whole step, and `body(at, count)` for what is left."""
    whole = stop - ((stop - start) & (STEP - 1))
    with steps(start, whole, STEP) as at:
        body(at, None)
    with when(whole < stop):
        body(whole, stop - whole)


def _for_width(bits: Value | int, emit: Callable[[int], Any], widths: tuple[int, ...] = (8, 4, 2, 1)) -> Any:
    if len(widths) == 1 or isinstance(bits, int):
        return emit(bits if isinstance(bits, int) else widths[0])
    return choose(bits.equals(widths[0]), lambda: emit(widths[0]), lambda: _for_width(bits, emit, widths[1:]))


def _byte_count(count: Value | None, bits: int) -> Value | None:
    return None if count is None else (count * bits + 7) >> 3


def load_codes(row: Pointer, at: Value, count: Value | None, bits: Value | int) -> Value:
    """Codes from column `at` on, sign-extended to int32."""

    def load(width: int) -> Value:
        packed = (row + (at >> 3) * width).load(2 * width, _byte_count(count, width))
        if width == 8:
            return packed.view("i1").to("i4")
        starts = np.arange(STEP) * width
        words = packed.view("i4").shuffle(list(starts // 32)) if width == 4 else packed.view(f"i{2 * width}")
        return (words.to("i4") << constant(32 - width - starts % 32, "i4")) >> (32 - width)

    codes: Value = _for_width(bits, load)
    return codes


def store_codes(row: Pointer, at: Value, count: Value | None, bits: Value | int, codes: Value) -> None:
    """Store the low bits of each code, with zeros after the last."""
    if count is not None:
        codes = (constant(range(STEP), "i4") < count.at_most(STEP)).select(codes, 0)

    def store(width: int) -> None:
        packed, filled = codes.to("u1") & (2**width - 1), width
        while filled < 8:
            pairs = packed.view("u2")
            packed, filled = (pairs | (pairs >> (8 - filled))).to("u1"), 2 * filled
        (row + (at >> 3) * width).store(packed, _byte_count(count, width))

    _for_width(bits, store)


def _split(zero_point: Value) -> tuple[Value, Value]:
    """Two floats that add up to a 32-bit integer exactly."""
    small = zero_point & 255
    return (zero_point - small).to("f4"), small.to("f4")


def _by_kind(kind: Value | int, *emitters: Callable[[], Value]) -> Value:
    integer, small_float, table = emitters
    result: Value = choose(
        is_equal(kind, INTEGER), integer, lambda: choose(is_equal(kind, FLOAT), small_float, table)
    )
    return result


def encode(form: Any, kind: Value | int, x: Value, scale: Value, zero_point: Value | None) -> Value:
    """The rule of `rounding.to_codes`, on each kind of grid."""
    y = x / scale

    def integer() -> Value:
        codes = y.apply("rint")
        for part in () if zero_point is None else _split(zero_point):
            codes = codes + part
        return codes.at_least(form.low).at_most(form.high).to("i4")

    def small_float() -> Value:
        size, least = y.apply("fabs").at_most(form.high), form.least_normal.view("i4")
        dropped = constant(23, "i4") - form.mantissa
        binade = (size.view("i4") & EXPONENT).at_least(least)
        # Adding a power of two whose last bit is worth one step makes the processor do the rounding.
        magic = binade + (dropped << 23)
        codes = (size + magic.view("f4")).view("i4") - magic + ((binade - least) >> dropped)
        signed: Value = codes | ((y.view("u4") >> 31) << (form.bits - 1))
        return signed

    def table() -> Value:
        codes = constant([0] * STEP, "i4")
        for threshold in range(16, 31):
            codes = codes + (y > (form.table + threshold).load()).to("i4")
        return codes

    return _by_kind(kind, integer, small_float, table)


def decode(form: Any, kind: Value | int, codes: Value, scale: Value, zero_point: Value | None) -> Value:
    def integer() -> Value:
        if zero_point is None:
            return codes.to("f4")
        large, small = _split(zero_point)
        return codes.to("f4") - small - large

    def small_float() -> Value:
        one, least = constant(1, "i4"), form.least_normal.view("i4")
        size = codes & ((one << (form.bits - 1)) - 1)
        normal = (size << (constant(23, "i4") - form.mantissa)) + (least - (1 << 23))
        subnormal = size.to("f4") * (least - (form.mantissa << 23)).view("f4")
        value = (size < (one << form.mantissa)).select(subnormal.view("i4"), normal)
        signed: Value = value | ((codes >> (form.bits - 1)) << 31)
        return signed.view("f4")

    def table() -> Value:
        return look_up_floats(form.table.load(16), codes)

    values = _by_kind(kind, integer, small_float, table) * scale
    if zero_point is None:
        return values
    largest = float(np.finfo(np.float32).max)  # an affine grid may end half a step beyond the data
    return values.at_most(largest).at_least(-largest)


def round_float(x: Value, mantissa: Value, least_normal: Value) -> Value:
    """Round to a float type with fewer than 23 bits of mantissa, ties to even, ignoring its upper limit."""
    dropped = constant(23, "i4") - mantissa
    size = x.apply("fabs")
    bits, unit = size.view("i4"), constant(1, "i4") << dropped
    normal = (bits + ((unit >> 1) - 1) + ((bits >> dropped) & 1)) & (unit * -1)
    magic = (least_normal.view("i4") + (dropped << 23)).view("f4")
    return (size >= least_normal).select(normal.view("f4"), size + magic - magic).apply("copysign", x)
