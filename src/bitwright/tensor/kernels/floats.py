"""The bits of a float32, and vector code that works on them."""

from bitwright.tensor.kernels.simd import Value, constant

MANTISSA_BITS = 23
MANTISSA_MASK = 0x007FFFFF
EXPONENT_MASK = 0x7F800000
"""Also the bits of infinity: the magnitude of every finite float is below it."""
MAGNITUDE_MASK = 0x7FFFFFFF
INT32_MIN = -(2**31)
INT32_MAX = 2**31 - 1


def magnitude_bits(values: Value) -> Value:
    """Return the bits of each float's magnitude, as int32s that sort as the magnitudes do."""
    return values.view("i4") & MAGNITUDE_MASK


def floor_power_of_two(values: Value) -> Value:
    """Round each float's magnitude down to a power of two. Subnormal numbers become 0."""
    return (values.view("i4") & EXPONENT_MASK).view("f4")


def ordered(bits: Value) -> Value:
    """Map the bits of floats to int32s that sort as the floats do. Doing it twice gives the bits back."""
    return bits ^ ((bits >> 31) & MAGNITUDE_MASK)


def round_float(values: Value, mantissa: Value, least_normal: Value) -> Value:
    """Round float32 values to a narrower float type, with ties to even. Its upper limit is ignored.

    Args:
        values: The floats.
        mantissa: The bits of the type's mantissa, fewer than 23.
        least_normal: The type's smallest normal number.
    """
    dropped = constant(MANTISSA_BITS, "i4") - mantissa
    magnitude = values.apply("fabs")
    bits = magnitude.view("i4")
    step = constant(1, "i4") << dropped
    # Add just under half a step, and one more where the last kept bit is odd. Then clear the dropped bits.
    almost_half = bits + ((step >> 1) - 1)
    normal = (almost_half + ((bits >> dropped) & 1)) & (step * -1)
    # Adding a power of two whose last bit is worth one subnormal step makes the processor do the rounding.
    magic = (least_normal.view("i4") + (dropped << MANTISSA_BITS)).view("f4")
    is_normal = magnitude >= least_normal
    subnormal = magnitude + magic - magic
    return is_normal.select(normal.view("f4"), subnormal).apply("copysign", values)
