"""Vector code between floats, codes and packed bytes, sixteen at a time."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from bitwright.tensor.kernels.floats import EXPONENT_MASK, MANTISSA_BITS
from bitwright.tensor.kernels.instructions import look_up_floats
from bitwright.tensor.kernels.simd import Outcome, Pointer, Value, choose, constant

STEP = 16
"""How many codes are handled at once."""

# The kinds of value type.
INTEGER = 0
FLOAT = 1
TABLE = 2

TABLE_LEVELS = 16
_WIDTHS = (8, 4, 2, 1)
_FLOAT32_MAX = float(np.finfo(np.float32).max)


class Format(NamedTuple):
    """A value type, as the kernels need it."""

    kind: int  # INTEGER, FLOAT or TABLE
    bits: int
    low: np.float32  # the least value, at scale 1
    high: np.float32  # the greatest
    mantissa: int  # for FLOAT: the bits of the mantissa
    least_normal: np.float32  # for FLOAT: the smallest normal number
    table: NDArray[np.float32]
    """For `TABLE`: 16 ascending values, then the 15 thresholds above which the next one is taken."""


class FormatFields(Protocol):
    kind: Value
    bits: Value
    low: Value
    high: Value
    mantissa: Value
    least_normal: Value
    table: Pointer


def _for_width(
    bits: Value | int, emit: Callable[[int], Outcome], widths: tuple[int, ...] = _WIDTHS
) -> Outcome:
    """Emit code for a width that is known now, or else a branch for each width that it may turn out to be."""
    if isinstance(bits, int):
        return emit(bits)
    if len(widths) == 1:
        return emit(widths[0])
    return choose(bits.equals(widths[0]), lambda: emit(widths[0]), lambda: _for_width(bits, emit, widths[1:]))


def _byte_count(count: Value | None, bits: int) -> Value | None:
    if count is None:
        return None
    return (count * bits + 7) >> 3


def load_codes(row: Pointer, column: Value, count: Value | None, bits: Value | int) -> Value:
    """Read a step of packed codes, sign-extended to int32.

    Args:
        row: The bytes of a row.
        column: The first code to read, a multiple of `STEP`.
        count: How many codes are left in the row, or None if a whole step is.
        bits: What one code takes.
    """

    def load(width: int) -> Value:
        packed = (row + (column >> 3) * width).load(STEP * width // 8, _byte_count(count, width))
        if width == 8:
            return packed.view("i1").to("i4")
        first_bits = np.arange(STEP) * width
        if width == 4:
            words = packed.view("i4").shuffle((first_bits // 32).tolist())
        else:
            words = packed.view(f"i{packed.lanes}")  # one word holds every code
        # Each lane moves its code to the top, and back down with its sign.
        at_top = words.to("i4") << constant(32 - width - first_bits % 32, "i4")
        return at_top >> (32 - width)

    return _for_width(bits, load)


def store_codes(row: Pointer, column: Value, count: Value | None, bits: Value | int, codes: Value) -> None:
    """Undo `load_codes`: pack and write the low bits of each code, with zeros after the last."""
    if count is not None:
        in_row = constant(range(STEP), "i4") < count.at_most(STEP)
        codes = in_row.select(codes, 0)

    def store(width: int) -> None:
        packed = codes.to("u1") & (2**width - 1)
        used_bits = width
        while used_bits < 8:  # merge each two neighbouring bytes into one
            pairs = packed.view("u2")
            packed = (pairs | (pairs >> (8 - used_bits))).to("u1")
            used_bits *= 2
        (row + (column >> 3) * width).store(packed, _byte_count(count, width))

    _for_width(bits, store)


def _split(zero_point: Value) -> tuple[Value, Value]:
    """Split a 32-bit integer into a large and a small float that add up to it exactly."""
    small = zero_point & 255
    return (zero_point - small).to("f4"), small.to("f4")


def _equals(number: Value | int, other: int) -> Value | bool:
    if isinstance(number, Value):
        return number.equals(other)
    return number == other


def _by_kind(
    kind: Value | int,
    integer: Callable[[], Value],
    small_float: Callable[[], Value],
    table: Callable[[], Value],
) -> Value:
    def not_integer() -> Value:
        return choose(_equals(kind, FLOAT), small_float, table)

    return choose(_equals(kind, INTEGER), integer, not_integer)


def _encode_integer(form: FormatFields, scaled: Value, zero_point: Value | None) -> Value:
    codes = scaled.apply("rint")
    if zero_point is not None:
        large, small = _split(zero_point)
        codes = codes + large + small
    return codes.at_least(form.low).at_most(form.high).to("i4")


def _encode_float(form: FormatFields, scaled: Value) -> Value:
    magnitude = scaled.apply("fabs").at_most(form.high)
    least_normal = form.least_normal.view("i4")
    dropped = constant(MANTISSA_BITS, "i4") - form.mantissa
    binade = (magnitude.view("i4") & EXPONENT_MASK).at_least(least_normal)
    # Adding a power of two whose last bit is worth one step makes the processor do the rounding.
    magic = binade + (dropped << MANTISSA_BITS)
    steps_from_zero = (magnitude + magic.view("f4")).view("i4") - magic
    unsigned = steps_from_zero + ((binade - least_normal) >> dropped)
    sign = (scaled.view("u4") >> 31) << (form.bits - 1)
    return unsigned | sign


def _encode_table(form: FormatFields, scaled: Value) -> Value:
    codes = constant([0] * STEP, "i4")
    for position in range(TABLE_LEVELS, 2 * TABLE_LEVELS - 1):
        threshold = (form.table + position).load()
        codes = codes + (scaled > threshold).to("i4")
    return codes


def encode(
    form: FormatFields, kind: Value | int, values: Value, scale: Value, zero_point: Value | None
) -> Value:
    """Turn a step of floats into int32 codes, by the rule of `rounding.to_codes`.

    Args:
        form: The value type.
        kind: `form.kind`. If it is given as a Python int, only the code for that kind is emitted.
        values: The floats.
        scale: One scale, or one for each lane.
        zero_point: One for each lane, or None if the scheme is known to be symmetric.
    """
    scaled = values / scale
    return _by_kind(
        kind,
        integer=lambda: _encode_integer(form, scaled, zero_point),
        small_float=lambda: _encode_float(form, scaled),
        table=lambda: _encode_table(form, scaled),
    )


def _decode_integer(codes: Value, zero_point: Value | None) -> Value:
    if zero_point is None:
        return codes.to("f4")
    large, small = _split(zero_point)
    return codes.to("f4") - small - large


def _decode_float(form: FormatFields, codes: Value) -> Value:
    one = constant(1, "i4")
    least_normal = form.least_normal.view("i4")
    unsigned = codes & ((one << (form.bits - 1)) - 1)
    aligned = unsigned << (constant(MANTISSA_BITS, "i4") - form.mantissa)
    # An exponent of 1 must give the least normal number.
    normal = aligned + (least_normal - (1 << MANTISSA_BITS))
    subnormal = unsigned.to("f4") * (least_normal - (form.mantissa << MANTISSA_BITS)).view("f4")
    is_subnormal = unsigned < (one << form.mantissa)
    magnitude = is_subnormal.select(subnormal.view("i4"), normal)
    sign = (codes >> (form.bits - 1)) << 31
    return (magnitude | sign).view("f4")


def decode(
    form: FormatFields, kind: Value | int, codes: Value, scale: Value, zero_point: Value | None
) -> Value:
    """Turn a step of int32 codes into floats. The other arguments are those of `encode`."""
    levels = _by_kind(
        kind,
        integer=lambda: _decode_integer(codes, zero_point),
        small_float=lambda: _decode_float(form, codes),
        table=lambda: look_up_floats(form.table.load(TABLE_LEVELS), codes),
    )
    values = levels * scale
    if zero_point is None:
        return values
    # An affine grid may end half a step beyond the data, and so beyond float32.
    return values.at_most(_FLOAT32_MAX).at_least(-_FLOAT32_MAX)
