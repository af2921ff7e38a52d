"""Takes from a tensor the rows that a layer multiplies by its weights."""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from bitwright.records import Array, Batch, Layer, Window

IDS = 0
"""In place of a channel axis: the tensor holds the ids of the rows that a vocabulary is asked for."""
# The rows that a Hessian gets for each of its columns. Several make it steady and of full rank. Set by hand.
_ROWS_PER_WIDTH = 6
# The rows that even a narrow Hessian gets. Set by hand.
_LEAST_ROWS = 8192
# The most values of one Hessian's rows in memory. Set by hand.
_MOST_VALUES = 48_000_000


def positions(tensor: Array, axis: int, batch: Batch) -> Array:
    """Lay out a tensor with its channels last, and without the positions that are padding.

    Args:
        tensor: An activation of `batch`.
        axis: Where its channels are: 1, as in an image, or -1. With `IDS` it has none, and is given one.
        batch: Its masks say which positions are padding.

    Returns:
        [images, pixels, channels] if `axis` is 1, and otherwise [1, positions, channels].
    """
    if axis == 1:
        return tensor.reshape(*tensor.shape[:2], -1).swapaxes(1, 2)
    if axis == IDS:
        tensor = tensor[..., None].astype(np.float32)
    return _unpadded(tensor, batch)[None]


def _unpadded(tensor: Array, batch: Batch) -> Array:
    """Go from [..., channels] to [positions, channels], without padding if a mask fits the leading axes."""
    leading_shape = tensor.shape[:-1]
    channels = tensor.shape[-1]
    rows = tensor.reshape(-1, channels)
    for mask in batch.masks:
        if not mask.any():
            continue
        if leading_shape[:2] == mask.shape:  # [samples, length, ...]
            return np.asarray(tensor[mask].reshape(-1, channels))
        if leading_shape == mask.shape[::-1]:  # [length, samples]
            return np.asarray(rows[mask.T.ravel()])
        if leading_shape == (mask.size,):  # [samples * length]
            return np.asarray(rows[mask.ravel()])
    return rows


def drawn(count: int, most: int, rng: np.random.Generator) -> Array:
    """Draw `most` different indices below `count`, or take all if there are no more. They come sorted."""
    if count <= most:
        return np.arange(count)
    return np.sort(rng.choice(count, most, replace=False))


def _patches(tensor: Array, window: Window, most: int, rng: np.random.Generator) -> Array:
    """Draw some of the patches that a convolution sees in `tensor`, [images, channels, ...].

    Returns:
        [count, groups * taps * channels of a group].
    """
    channels = tensor.shape[1]
    spatial_axes = len(window.kernel)
    images = np.moveaxis(tensor, 1, -1)
    if any(window.pads):
        spatial_pads = zip(window.pads[:spatial_axes], window.pads[spatial_axes:], strict=True)
        images = np.pad(images, [(0, 0), *spatial_pads, (0, 0)])
    spans = [
        (taps - 1) * dilation + 1 for taps, dilation in zip(window.kernel, window.dilations, strict=True)
    ]
    if any(span > length for span, length in zip(spans, images.shape[1:], strict=False)):
        return np.empty((0, math.prod(window.kernel) * channels), np.float32)

    # A view of [images, *places, channels, *taps].
    patches = sliding_window_view(images, spans, tuple(range(1, spatial_axes + 1)))
    steps = (1, *window.strides, 1, *window.dilations)
    patches = patches[tuple(slice(None, None, step) for step in steps)]

    grid = patches.shape[: spatial_axes + 1]
    chosen = patches[np.unravel_index(drawn(math.prod(grid), most, rng), grid)]
    grouped = chosen.reshape(len(chosen), window.groups, channels // window.groups, -1)
    return np.asarray(grouped.swapaxes(2, 3).reshape(len(chosen), -1))


def finite(rows: Array) -> Array:
    """Leave out of `rows`, [count, width], those that hold a NaN or an infinity."""
    is_finite = np.isfinite(rows)
    if is_finite.all():
        return rows
    return np.asarray(rows[is_finite.all(axis=1)])


def most_rows(layer: Layer) -> int:
    """Return how many rows of a layer's input may be in memory at once."""
    groups = layer.window.groups if layer.window else 1
    return _MOST_VALUES // (layer.rows * groups)


def layer_rows(layer: Layer, tensor: Array, batch: Batch, batches: int, rng: np.random.Generator) -> Array:
    """Draw one batch's share of the rows that a layer's Hessian needs.

    Args:
        layer: A matrix product or a convolution.
        tensor: Its input at one site: [..., channels], or [images, channels, ...] for a convolution.
        batch: The batch that gave the tensor.
        batches: The number of batches that share out the rows.
        rng: Draws the rows.

    Returns:
        [count, groups * layer.rows].
    """
    needed = max(_ROWS_PER_WIDTH * layer.rows, _LEAST_ROWS)
    total = min(needed, most_rows(layer))
    share = -(-total // (batches * len(layer.sites)))  # rounded up
    if layer.window:
        return _patches(tensor, layer.window, share, rng)
    rows = _unpadded(tensor, batch)
    return np.asarray(rows[drawn(len(rows), share, rng)])
