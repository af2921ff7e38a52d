"""Number formats. Each answers questions about itself."""

import math
from collections.abc import Callable
from enum import Enum
from functools import cached_property

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

# NormalFloat4, from Dettmers et al., "QLoRA: Efficient Finetuning of Quantized LLMs", 2023.
NF4_TABLE = np.array(
    [
        -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
        -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
        0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
        0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
    ],
    np.float32,
)  # fmt: skip
_FLOAT_TYPES: dict[str, type[np.generic]] = {
    "f32": np.float32,
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "ue8m0": ml_dtypes.float8_e8m0fnu,
    "ue4m3": ml_dtypes.float8_e4m3fn,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e2m1": ml_dtypes.float4_e2m1fn,
}
float_info: Callable[[DTypeLike], np.finfo] = ml_dtypes.finfo
"""Works as `numpy.finfo` does, for the small floats too."""


class Choice(Enum):
    """An option that users may also give by name."""

    def __repr__(self) -> str:
        return str(self)


class QuantValue(Choice):
    """The number format of a tensor's codes.

    Attributes:
        Q8F: Integers from -128 to 127. F stands for the full range.
        Q8S: Integers from -127 to 127. S stands for a symmetric range.
        Q4F: Integers from -8 to 7.
        Q4S: Integers from -7 to 7.
        Q2F: Integers from -2 to 1.
        Q2S: Integers from -1 to 1.
        E4M3: 8-bit floats up to 448.
        E5M2: 8-bit floats up to 57,344.
        E2M1: 4-bit floats up to 6.
        NF4: Indices into QLoRA's table of 16 levels from -1 to 1.
    """

    __module__ = "bitwright"
    Q8F = "q8f"
    Q8S = "q8s"
    Q4F = "q4f"
    Q4S = "q4s"
    Q2F = "q2f"
    Q2S = "q2s"
    E4M3 = "e4m3"
    E5M2 = "e5m2"
    E2M1 = "e2m1"
    NF4 = "nf4"

    @cached_property
    def is_integer(self) -> bool:
        """Whether the codes are signed integers."""
        return self.value.startswith("q")

    @cached_property
    def is_float(self) -> bool:
        """Whether the codes are small floats. NF4's are neither floats nor integers."""
        return self.value in _FLOAT_TYPES

    @cached_property
    def dtype(self) -> np.dtype:
        """The type of a code in the native store."""
        if self.is_float:
            return np.dtype(_FLOAT_TYPES[self.value])
        if self.is_integer:
            return np.dtype(np.int8)
        return np.dtype(np.uint8)

    @cached_property
    def bits(self) -> int:
        """The bits that a code takes when it is packed."""
        if self.is_float:
            return int(float_info(self.dtype).bits)
        if self.is_integer:
            return int(self.value[1])
        return 4

    @cached_property
    def qmax(self) -> float:
        """The greatest value that a code stands for, at scale 1."""
        if self.is_float:
            return float(float_info(self.dtype).max)
        if self.is_integer:
            return (1 << (self.bits - 1)) - 1
        return 1.0

    @cached_property
    def qmin(self) -> float:
        """The least value that a code stands for, at scale 1."""
        if self.is_integer and self.value.endswith("f"):
            return -self.qmax - 1
        return -self.qmax

    @cached_property
    def emax(self) -> int:
        """The exponent of the format's top binade, from which UE8M0 scales are worked out."""
        if self is QuantValue.NF4:
            return -1  # it ends at 1, so its top binade is the one below
        return math.floor(math.log2(self.qmax))


class _FloatType(Choice):
    @cached_property
    def dtype(self) -> np.dtype:
        """The NumPy type, which `ml_dtypes` supplies where NumPy has none."""
        return np.dtype(_FLOAT_TYPES[self.value])


class ScaleType(_FloatType):
    """The type that a scale is stored in.

    Attributes:
        F32: float32.
        F16: float16, which holds scales from 2^-24 to 65,504.
        BF16: bfloat16.
        UE8M0: A power of two in one byte, as in the OCP MX formats.
        UE4M3: An 8-bit float, which holds scales from 2^-9 to 448.
    """

    __module__ = "bitwright"
    F32 = "f32"
    F16 = "f16"
    BF16 = "bf16"
    UE8M0 = "ue8m0"
    UE4M3 = "ue4m3"


class AccPrecision(_FloatType):
    """The type that products and sums keep their running total in.

    The narrow types simulate narrow hardware, and are slower: terms are added in index order, and the total
    is rounded after each addition.

    Attributes:
        F32: float32.
        F16: float16.
        BF16: bfloat16.
    """

    __module__ = "bitwright"
    F32 = "f32"
    F16 = "f16"
    BF16 = "bf16"


class QuantStore(Choice):
    """How a tensor's codes lie in memory.

    Attributes:
        NATIVE: One code a byte, in the tensor's shape.
        U32: Packed into 32-bit words along the last axis, the first code lowest. Each row is padded to
            whole words.
    """

    __module__ = "bitwright"
    NATIVE = "native"
    U32 = "u32"


class QuantMode(Choice):
    """Whether a block has a zero point as well as a scale.

    Attributes:
        SYMMETRIC: `value = code * scale`.
        AFFINE: `value = (code - zero_point) * scale`. The codes must be integers.
    """

    __module__ = "bitwright"
    SYMMETRIC = "symmetric"
    AFFINE = "affine"


class Propagation(Choice):
    """What arithmetic on a quantized tensor returns.

    Attributes:
        INHIBIT: A float array.
        PROPAGATE: A tensor that is quantized again, by the operand's scheme.
    """

    __module__ = "bitwright"
    INHIBIT = "inhibit"
    PROPAGATE = "propagate"
