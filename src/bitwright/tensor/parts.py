"""Checks the codes and scales that users and files supply."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from bitwright.support.errors import InputError
from bitwright.tensor.arrays import Shape, frozen
from bitwright.tensor.checks import first_index, real_array
from bitwright.tensor.formats import NF4_TABLE, QuantMode, QuantStore, ScaleType
from bitwright.tensor.qparams import QParams, QParamsArray
from bitwright.tensor.scheme import QuantScheme
from bitwright.tensor.stored import store_layout


def checked_qparams(qparams: Sequence[QParams], scheme: QuantScheme, shape: Shape) -> QParamsArray:
    """Convert the parameters of a tensor of this shape to the scheme's grid and types.

    Raises:
        InputError: There is not one for each block, or the scheme cannot hold one of them.
    """
    grid = scheme.grid_shape(shape)
    scales, zero_points = _as_arrays(qparams)
    if scales.size != math.prod(grid):
        raise InputError(
            f"There are {scales.size} scales for a grid of {grid} blocks. Pass one for each block."
        )
    stored_scales = _checked_scales(scales.reshape(grid), scheme.scale)
    zero_points = np.zeros(grid, np.int8) if zero_points is None else zero_points.reshape(grid)
    if scheme.mode is QuantMode.SYMMETRIC:
        if zero_points.any():
            raise InputError("A symmetric scheme has no zero points. Use the affine mode.")
        return QParamsArray(stored_scales)
    is_whole = zero_points == np.rint(zero_points)
    in_range = np.abs(zero_points.astype(np.float64)) < 2**31
    if not (is_whole & in_range).all():
        raise InputError("A zero point is not a 32-bit integer.")
    return QParamsArray(stored_scales, zero_points)


def _as_arrays(qparams: Sequence[QParams]) -> tuple[np.ndarray, np.ndarray | None]:
    if isinstance(qparams, QParamsArray):
        return qparams.scales, qparams.zero_points
    if not isinstance(qparams, Sequence) or not all(isinstance(block, QParams) for block in qparams):
        raise InputError("qparams must be a sequence of QParams, one for each block.")
    scales = real_array([block.scale for block in qparams], "The scales")
    zero_points = real_array([block.zero_point for block in qparams], "The zero points")
    return scales, zero_points


def _checked_scales(scales: np.ndarray, scale_type: ScaleType) -> np.ndarray:
    with np.errstate(all="ignore"):
        stored = scales.astype(scale_type.dtype, copy=False)
        underflowed = (stored.astype(np.float32) == 0) & (scales != 0)
        bad = ~np.isfinite(stored) | underflowed
    if bad.any():
        raise InputError(f"The scale of block {first_index(bad)} is not a finite {scale_type.name} number.")
    return stored


def checked_codes(codes: ArrayLike, scheme: QuantScheme, shape: Shape) -> np.ndarray:
    """Make a private, read-only copy of the stored codes of a tensor of this shape.

    Raises:
        InputError: They are not shaped as the scheme stores them, or one is no code of the scheme.
    """
    given = real_array(codes, "The codes")
    store_shape, store_type = store_layout(scheme, shape)
    if given.shape != store_shape:
        raise InputError(
            f"The codes have shape {given.shape}. A tensor of shape {shape} stores {store_shape}."
        )
    with np.errstate(all="ignore"):
        copy = given.astype(store_type)
        bad = np.zeros(given.shape, bool)
        if given.dtype != store_type:
            bad = copy.astype(np.float64) != given
    value = scheme.value
    if scheme.store is QuantStore.NATIVE:
        if value.is_float:
            bad = bad | ~np.isfinite(copy)
        elif value.is_integer:
            bad = bad | (copy < value.qmin) | (copy > value.qmax)
        else:
            bad = bad | (copy >= len(NF4_TABLE))
    if bad.any():
        index = first_index(np.asarray(bad))
        raise InputError(
            f"The code {given[index]} at index {index} is not one of {value.name} as {store_type}."
        )
    return frozen(copy)
