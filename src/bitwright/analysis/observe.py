"""The calibration pass: a slice of the model at a time, over a stream of batches."""

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bitwright.calibration.activations import Channels, Moments, Shelf, Statistics, sample_rows
from bitwright.cluster import Cluster
from bitwright.graph.editor import Editor, name_of
from bitwright.graph.prepare import Prepared
from bitwright.recipes.conv import between
from bitwright.records.batch import Array, Batch, Tensors
from bitwright.records.layer import Layer, Window
from bitwright.records.progress import Progress
from bitwright.runtime.session import Session
from bitwright.runtime.slices import Slice, exposing
from bitwright.threads import in_parallel

_ROWS_PER_WIDTH = 8
_LEAST_ROWS = 8192
_MOST_VALUES = 48_000_000
Taken = dict[str, Channels | None]


def _positions(tensor: Array, axis: int, batch: Batch) -> Array:
    """One row of channels for each position that is not padding."""
    if axis == 1:
        return np.moveaxis(tensor, 1, -1).reshape(-1, tensor.shape[1])
    mask, rows = batch.mask, tensor.reshape(-1, tensor.shape[-1])
    if mask is not None and mask.any():
        if tensor.shape[:-1][:2] == mask.shape:
            return np.asarray(tensor[mask].reshape(-1, tensor.shape[-1]))
        if tensor.shape[:-1] == mask.shape[::-1]:
            return np.asarray(rows[mask.T.ravel()])
        if tensor.shape[:-1] == (mask.size,):
            return np.asarray(rows[mask.ravel()])
    return rows


def _drawn(count: int, most: int, rng: np.random.Generator) -> Array:
    return np.arange(count) if count <= most else np.sort(rng.choice(count, most, replace=False))


def _patches(tensor: Array, window: Window, most: int, rng: np.random.Generator) -> Array:
    """Some of the patches that a convolution sees, ordered by group, tap and channel."""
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
    chosen = views[np.unravel_index(_drawn(math.prod(grid), most, rng), grid)]
    grouped = chosen.reshape(len(chosen), window.groups, tensor.shape[1] // window.groups, -1)
    return np.asarray(grouped.swapaxes(2, 3).reshape(len(chosen), -1))


def _finite(rows: Array) -> Array:
    return rows if np.isfinite(rows).all() else np.asarray(rows[np.isfinite(rows).all(axis=1)])


@dataclass(frozen=True, eq=False)
class _Watch:
    """What to take from each batch in one slice. Samples are keyed by batch, so ranks do not change them."""

    axes: dict[str, int]
    layers: list[Layer]
    """One for each source."""
    batches: int
    seed: int
    shelf: Shelf
    """Where sampled rows wait, so that memory holds only those of the sources being multiplied out."""

    def _rng(self, key: str, index: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, zlib.crc32(key.encode()), index])

    def channels(self, name: str, tensor: Array, batch: Batch, index: int) -> Channels | None:
        if not tensor.size or not len(rows := _finite(_positions(tensor, self.axes[name], batch))):
            return None
        most = -(-sample_rows(rows.shape[1]) // self.batches)
        sample = rows[_drawn(len(rows), most, self._rng(name, index))]
        return Channels(rows.min(axis=0), rows.max(axis=0), sample, np.array(len(rows)))

    def rows(self, layer: Layer, tensor: Array, batch: Batch, index: int) -> Array:
        width = layer.rows * (layer.window.groups if layer.window else 1)
        wanted = min(max(_ROWS_PER_WIDTH * layer.rows, _LEAST_ROWS), _MOST_VALUES // width)
        most, rng = -(-wanted // (self.batches * len(layer.sites))), self._rng(layer.source, index)
        if layer.window:
            return _finite(_patches(tensor, layer.window, most, rng))
        rows = _positions(tensor, -1, batch)
        return _finite(rows[_drawn(len(rows), most, rng)])

    def take(self, tensors: Tensors, batch: Batch, index: int) -> Taken:
        for number, layer in enumerate(self.layers):
            seen = [name for name in layer.inputs if name in self.axes and tensors[name].size]
            self.shelf.put(
                f"{number} {index}", {name: self.rows(layer, tensors[name], batch, index) for name in seen}
            )
        return {name: self.channels(name, tensors[name], batch, index) for name in self.axes}

    def taken_rows(self, number: int, indices: range) -> list[Array]:
        return [
            rows for index in indices for rows in self.shelf.get(f"{number} {index}").values() if len(rows)
        ]


def _watched_axes(prepared: Prepared) -> dict[str, int]:
    """Each tensor that a plan might quantize, with its channel axis."""
    convs = [layer for layer in prepared.layers if layer.kind == "conv"]
    passive = between(Editor(prepared.proto, prepared.store), convs)
    axes = {name: 1 for layer in convs for name in (layer.inputs[0], layer.sites[0].end)}
    axes |= {name_of(result): 1 for _, result in passive}
    return axes | {name: -1 for layer in prepared.layers if layer.kind == "matmul" for name in layer.inputs}


def _keep_moments(shelf: Shelf, layer: Layer, rows: Array) -> None:
    moments = Moments.of(rows, layer.window.groups if layer.window else 1)
    if layer.source in shelf:  # a shared weight whose other uses were in earlier slices
        moments = Moments.merge([Moments(**shelf.get(layer.source)), moments])
    shelf.put(layer.source, vars(moments))


def observe(
    prepared: Prepared,
    slices: Sequence[Slice],
    batches: Sequence[Batch],
    seed: int,
    cluster: Cluster,
    progress: Progress,
) -> Statistics:
    """Ranks share out the batches. Between slices, each batch's activations wait on disk."""
    store = prepared.store
    statistics = Statistics.within(store.new_path(""))
    waiting, unseen, mine = Shelf(store.new_path("")), _watched_axes(prepared), cluster.share(len(batches))
    sampled = Shelf(store.new_path(""))
    for number, part in enumerate(slices):
        progress("calibrate", number, len(slices))
        here = part.makes() | {value.name for value in part.proto.graph.input}
        axes = {name: unseen.pop(name) for name in list(unseen) if name in here}
        layers = {
            layer.source: layer for layer in prepared.layers if not axes.keys().isdisjoint(layer.inputs)
        }
        watch = _Watch(axes, list(layers.values()), len(batches), seed, sampled)
        session = Session.of(exposing(part.proto, part.makes() & axes.keys()), store)

        def step(index: int, part: Slice = part, watch: _Watch = watch, session: Session = session) -> Taken:
            batch = batches[index]
            tensors = waiting.get(str(index)) if str(index) in waiting else dict(batch.inputs)
            tensors |= session(tensors)
            waiting.put(str(index), {name: tensors[name] for name in part.carried - part.finished})
            return watch.take(tensors, batch, index)

        taken = [result for rank in cluster.allgather(list(in_parallel(step, mine))) for result in rank]
        _keep(statistics, watch, taken, cluster)
    progress("calibrate", len(slices), len(slices))
    return statistics


def _keep(statistics: Statistics, watch: _Watch, taken: list[Taken], cluster: Cluster) -> None:
    for name in watch.axes:
        parts = [found for channels in taken if (found := channels[name])]
        if len({len(part.low) for part in parts}) == 1:
            statistics.tensors.put(name, vars(Channels.merge(parts)))

    def keep(number: int) -> None:
        ranks = cluster.allgather(watch.taken_rows(number, cluster.share(watch.batches)))
        if any(ranks):
            rows = np.concatenate([part for rank in ranks for part in rank])
            del ranks
            _keep_moments(statistics.sources, watch.layers[number], rows)

    numbers = range(len(watch.layers))
    list(in_parallel(keep, numbers) if cluster.size == 1 else map(keep, numbers))  # collectives go in order
