"""A tensor's mapping without its codes, and the checks on parts that users supply."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bitwright.support.errors import InputError
from bitwright.tensor import stored
from bitwright.tensor.checks import first_index, real_array
from bitwright.tensor.formats import QuantMode, QuantStore
from bitwright.tensor.qparams import QParams, QParamsArray, frozen
from bitwright.tensor.scheme import QuantScheme, Shape
from bitwright.tensor.stored import Stored


def checked_qparams(qparams: Sequence[QParams], scheme: QuantScheme, shape: Shape) -> QParamsArray:
    """The parameters as arrays in the scheme's grid and types, which must hold them."""
    grid = scheme.grid_shape(shape)
    if isinstance(qparams, QParamsArray):
        scales, zero_points = qparams.scales, qparams.zero_points
    elif isinstance(qparams, Sequence) and all(isinstance(each, QParams) for each in qparams):
        scales = real_array([each.scale for each in qparams], "The scales")
        zero_points = real_array([each.zero_point for each in qparams], "The zero points")
    else:
        raise InputError("qparams must be a sequence of QParams, one for each block.")
    if scales.size != np.prod(grid):
        raise InputError(
            f"There are {scales.size} scales for a grid of {grid} blocks. Pass one for each block."
        )
    with np.errstate(all="ignore"):
        narrow = scales.astype(scheme.scale.dtype, copy=False).reshape(grid)
        bad = ~np.isfinite(narrow) | ((narrow.astype(np.float32) == 0) & (scales.reshape(grid) != 0))
    if bad.any():
        raise InputError(f"The scale of block {first_index(bad)} is not a finite {scheme.scale.name} number.")
    zero_points = np.zeros(grid, np.int8) if zero_points is None else zero_points.reshape(grid)
    if scheme.mode is QuantMode.SYMMETRIC:
        if zero_points.any():
            raise InputError("A symmetric scheme has no zero points. Use the affine mode.")
        return QParamsArray(narrow)
    if not ((zero_points == np.rint(zero_points)) & (np.abs(zero_points.astype(np.float64)) < 2**31)).all():
        raise InputError("A zero point is not a 32-bit integer.")
    return QParamsArray(narrow, zero_points)


def checked_codes(codes: ArrayLike, scheme: QuantScheme, shape: Shape) -> NDArray[Any]:
    """A private copy of stored codes, every one of which the scheme can hold."""
    array, value = real_array(codes, "The codes"), scheme.value
    expected, dtype = stored.store_layout(scheme, shape)
    if array.shape != expected:
        raise InputError(f"The codes have shape {array.shape}. A tensor of shape {shape} stores {expected}.")
    with np.errstate(all="ignore"):
        copy = array.astype(dtype)
        bad = copy.astype(np.float64) != array if array.dtype != dtype else np.zeros(array.shape, bool)
    if scheme.store is QuantStore.NATIVE and value.is_float:
        bad = bad | ~np.isfinite(copy)
    elif scheme.store is QuantStore.NATIVE:
        low, high = (value.qmin, value.qmax) if value.is_integer else (0, 15)
        bad = bad | (copy < low) | (copy > high)
    if bad.any():
        where = first_index(np.asarray(bad))
        raise InputError(f"The code {array[where]} at index {where} is not one of {value.name} as {dtype}.")
    return frozen(copy)


@dataclass(frozen=True)
class QuantStrategy:
    """The mapping of one tensor, which can quantize and dequantize other data of its shape."""

    scheme: QuantScheme
    shape: Shape
    qparams: QParamsArray

    @property
    def level(self) -> str:
        return self.scheme.level

    @property
    def mode(self) -> QuantMode:
        return self.scheme.mode

    def quantize(self, x: ArrayLike) -> NDArray[Any]:
        """Codes for `x` under these scales, in the scheme's store. Values out of range saturate."""
        array = real_array(x, "The tensor")
        if array.shape != self.shape:
            raise InputError(f"The tensor has shape {array.shape}, and these scales are for {self.shape}.")
        return stored.quantize(array, self.scheme, self.qparams).codes

    def dequantize(self, codes: ArrayLike) -> NDArray[np.float32]:
        layout = stored.store_layout(self.scheme, self.shape)
        ready = isinstance(codes, np.ndarray) and (codes.shape, codes.dtype) == layout
        array = frozen(codes) if ready else checked_codes(codes, self.scheme, self.shape)
        return Stored(array, self.scheme, self.qparams, self.shape).dequantize()
