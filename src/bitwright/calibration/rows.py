"""Takes from a tensor the rows that a layer multiplies by its weights."""

import math

import numpy as np

from bitwright.records import Array, Batch, Layer, Window

IDS = 0  # in place of a channel axis: the rows that a vocabulary is asked for
# Set by hand. A Hessian is of full rank, and steady, with several rows for each of its columns.
_ROWS_PER_WIDTH, _LEAST_ROWS = 6, 8192
_MOST_VALUES = 48_000_000  # of one Hessian's rows in memory


def positions(tensor: Array, axis: int, batch: Batch) -> Array:
    """[images, pixels, channels] or [1, positions, channels], from a tensor with its channels on `axis`."""
    if axis == 1:
        return tensor.reshape(*tensor.shape[:2], -1).swapaxes(1, 2)
    return _unpadded(tensor[..., None].astype(np.float32) if axis == IDS else tensor, batch)[None]


def _unpadded(tensor: Array, batch: Batch) -> Array:
    rows = tensor.reshape(-1, tensor.shape[-1])
    for mask in filter(np.any, batch.masks):
        if tensor.shape[:-1][:2] == mask.shape:
            return np.asarray(tensor[mask].reshape(-1, tensor.shape[-1]))
        if tensor.shape[:-1] == mask.shape[::-1]:
            return np.asarray(rows[mask.T.ravel()])
        if tensor.shape[:-1] == (mask.size,):
            return np.asarray(rows[mask.ravel()])
    return rows


def drawn(count: int, most: int, rng: np.random.Generator) -> Array:
    return np.arange(count) if count <= most else np.sort(rng.choice(count, most, replace=False))


def _patches(tensor: Array, window: Window, most: int, rng: np.random.Generator) -> Array:
    """From [batch, channels, ...] to some patches that a convolution sees, [count, group * tap * channel]."""
    spatial = len(window.kernel)
    padding = [(0, 0), *zip(window.pads[:spatial], window.pads[spatial:], strict=True), (0, 0)]
    spans = [(length - 1) * step + 1 for length, step in zip(window.kernel, window.dilations, strict=True)]
    padded = np.moveaxis(tensor, 1, -1)
    padded = np.pad(padded, padding) if any(window.pads) else padded
    if any(span > length for span, length in zip(spans, padded.shape[1:], strict=False)):
        return np.empty((0, math.prod(window.kernel) * tensor.shape[1]), np.float32)
    views = np.lib.stride_tricks.sliding_window_view(padded, spans, tuple(range(1, spatial + 1)))
    every = [slice(None, None, step) for step in (1, *window.strides, 1, *window.dilations)]
    views = views[tuple(every)]
    grid = views.shape[: spatial + 1]
    chosen = views[np.unravel_index(drawn(math.prod(grid), most, rng), grid)]
    grouped = chosen.reshape(len(chosen), window.groups, tensor.shape[1] // window.groups, -1)
    return np.asarray(grouped.swapaxes(2, 3).reshape(len(chosen), -1))


def finite(rows: Array) -> Array:
    return rows if np.isfinite(rows).all() else np.asarray(rows[np.isfinite(rows).all(axis=1)])


def most_rows(layer: Layer) -> int:
    return _MOST_VALUES // (layer.rows * (layer.window.groups if layer.window else 1))


def layer_rows(layer: Layer, tensor: Array, batch: Batch, batches: int, rng: np.random.Generator) -> Array:
    """[count, groups * rows]: this batch's share, of so many, in the rows that the layer's Hessian needs."""
    wanted = min(max(_ROWS_PER_WIDTH * layer.rows, _LEAST_ROWS), most_rows(layer))
    most = -(-wanted // (batches * len(layer.sites)))
    if layer.window:
        return _patches(tensor, layer.window, most, rng)
    rows = _unpadded(tensor, batch)
    return np.asarray(rows[drawn(len(rows), most, rng)])
