"""One affine mapping between real values and codes."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self, overload

import numpy as np
from numpy.typing import ArrayLike

from bitwright.support.errors import InputError
from bitwright.tensor.arrays import FLOAT32_MAX
from bitwright.tensor.checks import first_index, member, real_array
from bitwright.tensor.formats import Choice
from bitwright.tensor.rounding import to_codes

_SMALLEST_SCALE = float(np.finfo(np.float32).smallest_subnormal)


class _CodeType(NamedTuple):
    bits: int
    qmin: int
    qmax: int
    dtype: type[np.generic]


_CODE_TYPES = {
    "int8": _CodeType(8, -128, 127, np.int8),
    "uint8": _CodeType(8, 0, 255, np.uint8),
    "int4": _CodeType(4, -8, 7, np.int8),
    "uint4": _CodeType(4, 0, 15, np.uint8),
    "int16": _CodeType(16, -32768, 32767, np.int16),
    "uint16": _CodeType(16, 0, 65535, np.uint16),
    "float16": _CodeType(16, -65504, 65504, np.float16),
}


class QuantizationType(Choice):
    """The type of the codes that `QuantizationParams` gives.

    Attributes:
        INT8: Integers from -128 to 127.
        UINT8: Integers from 0 to 255.
        INT4: Integers from -8 to 7.
        UINT4: Integers from 0 to 15.
        INT16: Integers from -32,768 to 32,767.
        UINT16: Integers from 0 to 65,535.
        FLOAT16: Half-precision floats, which are not rounded to whole numbers.
    """

    __module__ = "bitwright"
    INT8 = "int8"
    UINT8 = "uint8"
    INT4 = "int4"
    UINT4 = "uint4"
    INT16 = "int16"
    UINT16 = "uint16"
    FLOAT16 = "float16"

    @property
    def bits(self) -> int:
        """The width of a code."""
        return _CODE_TYPES[self.value].bits

    @property
    def qmin(self) -> int:
        """The lowest code. For `FLOAT16` it is the lowest finite value."""
        return _CODE_TYPES[self.value].qmin

    @property
    def qmax(self) -> int:
        """The highest code. For `FLOAT16` it is the highest finite value."""
        return _CODE_TYPES[self.value].qmax

    @property
    def dtype(self) -> np.dtype:
        """The NumPy type that holds one code. A 4-bit code takes a byte."""
        return np.dtype(_CODE_TYPES[self.value].dtype)


@dataclass(frozen=True)
class QuantizationParams:
    """One affine mapping, `value = (code - zero_point) * scale`. Make one with `from_min_max`.

    Attributes:
        scale: The value of one step of the codes. It must be above 0 in float32.
        zero_point: The code that stands for 0. It may be any 32-bit integer.
        min: The least value of the range that the mapping was made for.
        max: The greatest.
        qtype: The type of the codes. The constructor also takes its name.

    Raises:
        InputError: A field breaks these rules or is not finite in float32, or `min` is above `max`.
    """

    __module__ = "bitwright"
    scale: float
    zero_point: int
    min: float
    max: float
    qtype: QuantizationType

    def __post_init__(self) -> None:
        scale = _finite_number(self.scale, "scale")
        if scale < _SMALLEST_SCALE:
            raise InputError(f"scale is {scale}. Pass one that is above 0 in float32.")
        low, high = _checked_range(self.min, self.max)
        zero_point = _finite_number(self.zero_point, "zero_point")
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
        """Make the mapping that covers a range.

        The range is taken as given, so the zero point may lie outside the codes. ONNX does not allow that:
        widen the range to hold 0 before writing one. A range of no width still represents its one value.

        Args:
            min: The least value to represent.
            max: The greatest.
            qtype: The type of the codes, or its name.
            symmetric: Whether to put 0 on the middle code, which is 0 itself for a signed type.

        Raises:
            InputError: `min` is above `max`, a bound is not finite in float32, or the zero point would be
                beyond 32 bits.
        """
        low, high = _checked_range(min, max)
        qtype = member(QuantizationType, qtype, "quantization type")
        scale, zero_point = _fit_mapping(low, high, qtype, symmetric)
        return cls(scale, zero_point, low, high, qtype)

    @classmethod
    def identity(cls) -> Self:
        """Make the mapping through which values pass at half precision."""
        return cls(1.0, 0, 0.0, 1.0, QuantizationType.FLOAT16)

    @overload
    def quantize(self, value: np.ndarray) -> np.ndarray: ...
    @overload
    def quantize(self, value: float) -> float: ...
    @overload
    def quantize(self, value: ArrayLike) -> np.ndarray | float: ...
    def quantize(self, value: ArrayLike) -> np.ndarray | float:
        """Turn values into codes, bit for bit as ONNX `QuantizeLinear` does.

        Args:
            value: A number, or an array of any shape. Values out of range saturate.

        Returns:
            A Python number for a number, and else an array of the same shape, of type `qtype.dtype`.

        Raises:
            InputError: A value is NaN, or is no real number.
        """
        array = _without_nan(value, "The value to quantize")
        if self.qtype is QuantizationType.FLOAT16:
            with np.errstate(over="ignore"):
                scaled = array.astype(np.float32) / np.float32(self.scale) + np.float32(self.zero_point)
            codes = np.clip(scaled, self.qtype.qmin, self.qtype.qmax)
        else:
            codes = to_codes(array, self.scale, self.qtype.qmin, self.qtype.qmax, self.zero_point)
        return _scalar_or_array(value, np.asarray(codes, self.qtype.dtype))

    @overload
    def dequantize(self, code: np.ndarray) -> np.ndarray: ...
    @overload
    def dequantize(self, code: float) -> float: ...
    @overload
    def dequantize(self, code: ArrayLike) -> np.ndarray | float: ...
    def dequantize(self, code: ArrayLike) -> np.ndarray | float:
        """Turn codes into the values that they stand for.

        Args:
            code: A number, or an array of any shape.

        Returns:
            A Python float for a number, and else a float32 array of the same shape.

        Raises:
            InputError: A code is NaN, or is no real number.
        """
        steps = _without_nan(code, "The code to dequantize").astype(np.float64) - self.zero_point
        with np.errstate(over="ignore"):
            values = np.clip(steps.astype(np.float32) * np.float32(self.scale), -FLOAT32_MAX, FLOAT32_MAX)
        return _scalar_or_array(code, np.asarray(values))


def _finite_number(value: float, name: str) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"{name} is {value!r}. Pass a number.") from error
    if not math.isfinite(number) or abs(number) > FLOAT32_MAX:
        raise InputError(f"{name} is {number}. Pass a number that is finite in float32.")
    return number


def _checked_range(given_min: float, given_max: float) -> tuple[float, float]:
    low = _finite_number(given_min, "min")
    high = _finite_number(given_max, "max")
    if low > high:
        raise InputError(f"min ({given_min}) is above max ({given_max}). Swap them.")
    return low, high


def _float32_scale(span: float, steps: int) -> float:
    if span == 0:
        return 1.0
    return max(float(np.float32(span / steps)), _SMALLEST_SCALE)


def _fit_mapping(low: float, high: float, qtype: QuantizationType, symmetric: bool) -> tuple[float, int]:
    """Return the scale and the zero point for a range."""
    if qtype is QuantizationType.FLOAT16:
        return 1.0, 0
    if symmetric:
        middle = (qtype.qmin + qtype.qmax + 1) // 2
        return _float32_scale(max(-low, high), qtype.qmax - middle), middle
    scale = _float32_scale(high - low, qtype.qmax - qtype.qmin)
    if low == high:  # the one value lies one step from 0
        scale = _float32_scale(abs(low), 1)
    steps_to_low = int(to_codes(low, scale, -FLOAT32_MAX, FLOAT32_MAX))
    return scale, qtype.qmin - steps_to_low


def _without_nan(values: ArrayLike, what: str) -> np.ndarray:
    array = real_array(values, what)
    is_nan = np.isnan(array)
    if is_nan.any():
        where = f" at index {first_index(is_nan)}" if array.ndim else ""
        raise InputError(f"{what} is NaN{where}. Replace it with a number.")
    return array


def _scalar_or_array(given: object, result: np.ndarray) -> np.ndarray | float:
    """Return the result as a Python number if the user gave a scalar."""
    if result.ndim or isinstance(given, np.ndarray):
        return result
    number: float = result.item()
    return number
