"""What the metrics all do with an output's array: refuse bad values, skip padding, and find its samples."""

import math

import numpy as np
from numpy.typing import NDArray

from bitwright.records import Array, Batch

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]


class NotFiniteError(Exception):
    """A candidate's output cannot be scored."""


def require_finite(array: Array) -> Array:
    """Return the array as it is, or raise NotFiniteError if it holds a NaN or an infinity."""
    if not np.isfinite(array).all():
        raise NotFiniteError
    return array


def position_mask(batch: Batch, shape: tuple[int, ...]) -> Flags | None:
    """Return the batch's mask, [samples, positions], if an output of this shape has those axes first."""
    if batch.mask is not None and batch.mask.shape == shape[:2]:
        return batch.mask
    return None


def real_positions(batch: Batch, shape: tuple[int, ...]) -> Flags:
    """Flag the [samples, positions] of an output that are not padding: all of them, if no mask fits it."""
    mask = position_mask(batch, shape)
    if mask is None:
        return np.ones(shape[:2], bool)
    return mask


def real_places(batch: Batch, shape: tuple[int, ...]) -> Array:
    """List the flat indices of the values that are not padding, in an array of this shape."""
    count = math.prod(shape)
    mask = position_mask(batch, shape)
    if mask is None or not count:
        return np.arange(count)
    return np.flatnonzero(np.repeat(mask, count // mask.size))


def subsample(places: Array, most: int, batch: Batch) -> Array:
    """Draw `most` of the [places], in order and with replacement, if there are more.

    The batch's ids seed the draw, so both models are read at the same places.
    """
    if len(places) <= most:
        return places
    rng = np.random.default_rng(np.abs(batch.ids))
    drawn = rng.integers(0, len(places), most)
    return np.asarray(places[np.sort(drawn)])


def by_sample(array: Array, batch: Batch) -> Array:
    """Return the array with samples along axis 0. If that axis is something else, it is one sample."""
    if array.shape[:1] == (batch.size,):
        return array
    return array[np.newaxis]
