"""One affine mapping between real values and codes."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike

from bitwright.support.errors import InputError
from bitwright.tensor.checks import first_index, member, real_array
from bitwright.tensor.formats import Choice
from bitwright.tensor.rounding import to_codes

_LARGEST = float(np.finfo(np.float32).max)
_SMALLEST = float(np.finfo(np.float32).smallest_subnormal)


class QuantizationType(Choice):
    """The type of a code. For `FLOAT16`, `qmin` and `qmax` are its largest finite values."""

    __module__ = "bitwright"
    INT8 = "int8"
    UINT8 = "uint8"
    INT4 = "int4"
    UINT4 = "uint4"
    INT16 = "int16"
    UINT16 = "uint16"
    FLOAT16 = "float16"

    @cached_property
    def _info(self) -> Any:
        info: Any = ml_dtypes.finfo if self is QuantizationType.FLOAT16 else ml_dtypes.iinfo
        return info(self.value)

    @property
    def bits(self) -> int:
        return int(self._info.bits)

    @property
    def qmin(self) -> int:
        return int(self._info.min)

    @property
    def qmax(self) -> int:
        return int(self._info.max)

    @property
    def dtype(self) -> np.dtype[Any]:
        """The NumPy type that holds one code."""
        return np.dtype(self.value.replace("4", "8"))


def _number(value: Any, name: str) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"{name} is {value!r}. Pass a number.") from error
    if not math.isfinite(number) or abs(number) > _LARGEST:
        raise InputError(f"{name} is {number}. Pass a number that is finite in float32.")
    return number


def _bounds(low: Any, high: Any) -> tuple[float, float]:
    bounds = _number(low, "min"), _number(high, "max")
    if bounds[0] > bounds[1]:
        raise InputError(f"min ({low}) is above max ({high}). Swap them.")
    return bounds


def _stored_scale(span: float, steps: int) -> float:
    return max(float(np.float32(span / steps)), _SMALLEST) if span else 1.0


def _mapping(low: float, high: float, qtype: QuantizationType, symmetric: bool) -> tuple[float, int]:
    if qtype is QuantizationType.FLOAT16:
        return 1.0, 0
    if symmetric:
        middle = (qtype.qmin + qtype.qmax + 1) // 2
        return _stored_scale(max(-low, high), qtype.qmax - middle), middle
    scale = _stored_scale(high - low, qtype.qmax - qtype.qmin) if low < high else _stored_scale(abs(low), 1)
    return scale, qtype.qmin - int(to_codes(low, scale, -_LARGEST, _LARGEST))


@dataclass(frozen=True)
class QuantizationParams:
    """`value = (code - zero_point) * scale`, for values from `min` to `max`."""

    __module__ = "bitwright"
    scale: float
    zero_point: int
    min: float
    max: float
    qtype: QuantizationType

    def __post_init__(self) -> None:
        scale = _number(self.scale, "scale")
        if scale < _SMALLEST:
            raise InputError(f"scale is {scale}. Pass one that is above 0 in float32.")
        low, high = _bounds(self.min, self.max)
        zero_point = _number(self.zero_point, "zero_point")
        if not zero_point.is_integer() or not -(2**31) <= zero_point < 2**31:
            raise InputError(
                f"The zero point {self.zero_point} is not a 32-bit integer. "
                f"Widen the range [{low}, {high}] towards 0, or subtract an offset from the data."
            )
        qtype = member(QuantizationType, self.qtype, "quantization type")
        vars(self).update(scale=scale, zero_point=int(zero_point), min=low, max=high, qtype=qtype)

    @classmethod
    def from_min_max(
        cls,
        min: float,
        max: float,
        qtype: QuantizationType | str = QuantizationType.INT8,
        symmetric: bool = False,
    ) -> Self:
        """The mapping that covers a range, taken as given: the zero point may lie outside the codes."""
        low, high = _bounds(min, max)
        qtype = member(QuantizationType, qtype, "quantization type")
        return cls(*_mapping(low, high, qtype, symmetric), low, high, qtype)

    @classmethod
    def identity(cls) -> Self:
        """Values pass through at half precision."""
        return cls(1.0, 0, 0.0, 1.0, QuantizationType.FLOAT16)

    def quantize(self, value: ArrayLike) -> Any:
        """Codes for values: a scalar for a scalar, an array for an array. Values out of range saturate."""
        array = _without_nan(value, "The value to quantize")
        low, high = self.qtype.qmin, self.qtype.qmax
        if self.qtype is QuantizationType.FLOAT16:
            with np.errstate(over="ignore"):
                scaled = array.astype(np.float32) / np.float32(self.scale) + np.float32(self.zero_point)
            codes = np.clip(scaled, low, high)
        else:
            codes = to_codes(array, self.scale, low, high, self.zero_point)
        return _same_kind(value, np.asarray(codes, self.qtype.dtype))

    def dequantize(self, code: ArrayLike) -> Any:
        """Float32 values for codes: a scalar for a scalar, an array for an array."""
        steps = _without_nan(code, "The code to dequantize").astype(np.float64) - self.zero_point
        with np.errstate(over="ignore"):
            values = np.clip(steps.astype(np.float32) * np.float32(self.scale), -_LARGEST, _LARGEST)
        return _same_kind(code, np.asarray(values))


def _without_nan(values: ArrayLike, what: str) -> np.ndarray[Any, Any]:
    array = real_array(values, what)
    if (bad := np.isnan(array)).any():
        where = f" at index {first_index(bad)}" if array.ndim else ""
        raise InputError(f"{what} is NaN{where}. Replace it with a number.")
    return array


def _same_kind(given: object, result: np.ndarray[Any, Any]) -> Any:
    return result if result.ndim or isinstance(given, np.ndarray) else result.item()
