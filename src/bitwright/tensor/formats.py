"""Number formats. Each answers questions about itself."""

import math
from collections.abc import Callable
from enum import Enum
from functools import cached_property
from typing import Any

import ml_dtypes
import numpy as np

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
float_info: Callable[[Any], Any] = ml_dtypes.finfo


class Choice(Enum):
    def __repr__(self) -> str:
        return str(self)


class QuantValue(Choice):
    """What a code is. An `F` integer uses its full range, and an `S` one leaves out the lowest code."""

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
        return self.value.startswith("q")

    @cached_property
    def is_float(self) -> bool:
        return self.value in _FLOAT_TYPES

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        """The type of a code in the native store."""
        return np.dtype(_FLOAT_TYPES.get(self.value, np.int8 if self.is_integer else np.uint8))

    @cached_property
    def bits(self) -> int:
        if self.is_float:
            return int(float_info(self.dtype).bits)
        return int(self.value[1]) if self.is_integer else 4

    @cached_property
    def qmax(self) -> float:
        """The greatest value that a code stands for, at scale 1."""
        if self.is_float:
            return float(float_info(self.dtype).max)
        return (1 << self.bits - 1) - 1 if self.is_integer else 1.0

    @cached_property
    def qmin(self) -> float:
        return -self.qmax - (self.is_integer and self.value.endswith("f"))

    @cached_property
    def emax(self) -> int:
        """The exponent of the top binade, for UE8M0 scales. NF4 ends at 1, so its top is the one below."""
        return -1 if self is QuantValue.NF4 else math.floor(math.log2(self.qmax))


class _FloatType(Choice):
    @cached_property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(_FLOAT_TYPES[self.value])


class ScaleType(_FloatType):
    """The type that a scale is stored in."""

    __module__ = "bitwright"
    F32 = "f32"
    F16 = "f16"
    BF16 = "bf16"
    UE8M0 = "ue8m0"
    UE4M3 = "ue4m3"


class AccPrecision(_FloatType):
    """The type that products and sums keep their running total in."""

    __module__ = "bitwright"
    F32 = "f32"
    F16 = "f16"
    BF16 = "bf16"


class QuantStore(Choice):
    """One code an element, or codes packed into 32-bit words along the last axis."""

    __module__ = "bitwright"
    NATIVE = "native"
    U32 = "u32"


class QuantMode(Choice):
    __module__ = "bitwright"
    SYMMETRIC = "symmetric"
    AFFINE = "affine"


class Propagation(Choice):
    """Whether the result of arithmetic is a float array, or is quantized again."""

    __module__ = "bitwright"
    INHIBIT = "inhibit"
    PROPAGATE = "propagate"
