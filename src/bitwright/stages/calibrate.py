"""The calibration pass: a slice of the model at a time, over a stream of batches."""

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from bitwright.backends.onnx_runtime.session import Session
from bitwright.calibration import archive
from bitwright.calibration.activations import Calibrated, Moments, Origin, Sample, Statistics, sample_rows
from bitwright.calibration.rows import IDS, drawn, finite, layer_rows, positions
from bitwright.data.split import Split, joined
from bitwright.data.stress.base import Use
from bitwright.graph.editor import Editor, name_of
from bitwright.graph.prepare import Prepared
from bitwright.metrics.task import Task, decisions
from bitwright.model.running import record_feeds
from bitwright.model.slices import Slice, cut, exposing
from bitwright.recipes.kernels.conv import between
from bitwright.recipes.storage.graded import LEAST_ROWS
from bitwright.records import Array, Batch, Layer, Settings, Tensors
from bitwright.support.cache import Cache
from bitwright.support.cluster import world
from bitwright.support.errors import InputError
from bitwright.support.events import fall_back, track
from bitwright.support.files import PathLike
from bitwright.support.scratch import DiskCache
from bitwright.support.threads import in_parallel

_OBSERVED_SHARE = 2 / 3  # the rest of the calibration set is for probes and trial plans
_CHEAP_SHARE = 1 / 3  # of the allowance, which is spent even on more than ample data
Samples = dict[str, Sample | None]


def calibrate(
    prepared: Prepared,
    split: Split,
    task: Task,
    settings: Settings,
    cache: Cache,
    saved: Sequence[PathLike] = (),
) -> Calibrated:
    if saved:
        return _reuse(prepared, split, saved, settings.seed)
    batches = split.calibration
    share = batches[: max(int(len(batches) * _OBSERVED_SHARE), 1)]
    allowance, cheap = settings.work.calibration, int(_CHEAP_SHARE * settings.work.calibration / task.work)
    seen = task.affordable(share, allowance)[: task.ample and max(task.ample, cheap)]
    statistics, answers = cache.kept(
        "statistics",
        lambda: _collect(prepared, _with_stress(prepared, seen, task, settings), settings.seed),
        world(),
    )
    ids = tuple(int(i) for batch in seen for i in batch.ids)
    origin = Origin(split.fingerprint, settings.seed, ids, split.keys(seen))
    if len(seen) == len(batches):
        fall_back(__name__, "There is one batch to calibrate on, so plans are tried on that one too.")
    return Calibrated(statistics, (origin,), batches[len(seen) :] or batches, answers[-len(seen) :])


def _with_stress(
    prepared: Prepared, seen: Sequence[Batch], task: Task, settings: Settings
) -> Sequence[Batch]:
    """Stress samples and then the batches that they are made from, each ready to run alone.

    The longest come first, so that the other workers are kept busy meanwhile.
    """
    stress = task.stress_samples(seen, Use.CALIBRATION, settings.work.calibration, settings.seed)
    load = partial(Session.of, prepared.reference, prepared.scratch)
    derived: list[Batch] = []
    for name, batches in stress.items():
        state = task.state_of(name)
        every = max(2 * len(batches) // len(seen), 1) if state else 1  # some steps of a long stream will do
        derived += record_feeds(load, batches, state)[::every]
    return joined(derived, record_feeds(load, seen, task.state))


def _reuse(prepared: Prepared, split: Split, files: Sequence[PathLike], seed: int) -> Calibrated:
    """Saved calibrations in place of the pass."""
    found = archive.load(files, prepared.original.fingerprint, prepared.scratch)
    ours = [origin for origin in found.origins if origin.data == split.fingerprint]
    if other := {origin.seed for origin in ours} - {seed}:
        raise InputError(
            f"A calibration split this data with seed {min(other)}, so with seed {seed} it would have seen "
            "the held-out samples. Use one seed throughout."
        )
    layers, sources = [layer for layer in prepared.layers if layer.sites], found.statistics.sources
    fits = [sources[layer.source].mean.shape[1] == layer.rows for layer in layers if layer.source in sources]
    if layers and not (fits and all(fits)):
        raise InputError("The calibration does not fit the model's layers. Run `bitwright calibrate` again.")
    fresh = (at for at, batch in enumerate(split.calibration) if split.seen.isdisjoint(batch.ids.tolist()))
    if (start := next(fresh, None)) is None:
        fall_back(__name__, "The calibration saw some of every batch that plans are tried on.")
    return replace(found, unseen=split.calibration[start:])


@dataclass(frozen=True, eq=False)
class _Sampler:
    """What to take from each batch in one slice. Samples are keyed by batch, so ranks do not change them."""

    axes: dict[str, int]
    layers: list[Layer]
    """One for each source."""
    total_weight: float
    """Of all the batches. Each gives rows in proportion to its own."""
    seed: int
    rows_taken: DiskCache[tuple[int, int], list[Array]]
    """Where sampled rows wait, so that memory holds only those of the sources being multiplied out."""

    def _rng(self, key: str, index: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, zlib.crc32(key.encode()), index])

    def sample(self, name: str, tensor: Array, batch: Batch, index: int) -> Sample | None:
        if not tensor.size or (batch.stress and self.axes[name] == IDS):  # those tell how common a word is
            return None
        grid = positions(tensor, self.axes[name], batch)
        if not np.isfinite(extremes := (grid.min(axis=(0, 1)), grid.max(axis=(0, 1)))).all():
            if not (grid := finite(grid.reshape(-1, grid.shape[-1]))[None]).size:
                return None
            extremes = grid.min(axis=(0, 1)), grid.max(axis=(0, 1))
        count = math.prod(grid.shape[:2])
        most = math.ceil(sample_rows(grid.shape[2]) * batch.weight / self.total_weight)
        places = np.divmod(drawn(count, most, self._rng(name, index)), grid.shape[1])
        return Sample(*extremes, grid[places], np.array(count))

    def rows(self, layer: Layer, tensor: Array, batch: Batch, index: int) -> Array:
        shares = max(round(self.total_weight / batch.weight), 1)
        return finite(layer_rows(layer, tensor, batch, shares, self._rng(layer.source, index)))

    def take(self, tensors: Tensors, batch: Batch, index: int) -> Samples:
        for number, layer in enumerate(self.layers):
            seen = [name for name in dict.fromkeys(layer.inputs) if name in self.axes and tensors[name].size]
            self.rows_taken[number, index] = [self.rows(layer, tensors[name], batch, index) for name in seen]
        return {name: self.sample(name, tensors[name], batch, index) for name in self.axes}


def _watched_axes(prepared: Prepared) -> dict[str, int]:
    """Each tensor that a plan might quantize, with its channel axis."""
    convs = [layer for layer in prepared.layers if layer.kind == "conv"]
    passive = between(Editor(prepared.proto, prepared.scratch), convs)
    axes = {name: 1 for layer in convs for name in (layer.inputs[0], layer.sites[0].end)}
    axes |= {name_of(result): 1 for _, result in passive}
    vocabularies = [layer for layer in prepared.layers if layer.kind == "table" and layer.rows >= LEAST_ROWS]
    axes |= {site.input: IDS for layer in vocabularies for site in layer.lookups}
    return axes | {name: -1 for layer in prepared.layers if layer.kind == "matmul" for name in layer.inputs}


def _collect(prepared: Prepared, batches: Sequence[Batch], seed: int) -> tuple[Statistics, list[Tensors]]:
    """Ranks share out the batches. Between slices, each batch's activations wait on disk."""
    scratch, cluster, unseen = prepared.scratch, world(), _watched_axes(prepared)
    statistics = Statistics(scratch.cache(), scratch.cache())
    waiting, rows_taken, mine = scratch.cache(), scratch.cache(), cluster.share(len(batches))
    outputs = {value.name for value in prepared.proto.graph.output}
    total_weight = sum(batch.weight for batch in batches)
    answers = {index: dict[str, Array]() for index in mine}

    def step(part: Slice, sampler: _Sampler, session: Session, index: int) -> Samples:
        batch = batches[index]
        tensors = waiting[index] if index in waiting else dict(batch.inputs)
        tensors |= session(tensors)
        answers[index] |= decisions({name: tensors[name] for name in outputs & tensors.keys()})
        waiting[index] = {name: tensors[name] for name in part.carried - part.finished}
        return sampler.take(tensors, batch, index)

    def keep_moments(numbered: tuple[int, Layer]) -> None:
        number, layer = numbered
        ranks = cluster.allgather([x for index in mine for x in rows_taken[number, index] if len(x)])
        if any(ranks):
            rows = np.concatenate([part for rank in ranks for part in rank])
            del ranks
            moments = Moments.of(rows, layer.window.groups if layer.window else 1)
            if layer.source in statistics.sources:  # a shared weight with other uses in earlier slices
                moments = Moments.merge([statistics.sources[layer.source], moments])
            statistics.sources[layer.source] = moments

    for part in track(cut(prepared), "calibrate"):
        here = part.makes() | {value.name for value in part.proto.graph.input}
        axes = {name: unseen.pop(name) for name in list(unseen) if name in here}
        layers = {x.source: x for x in prepared.layers if not axes.keys().isdisjoint(x.inputs)}
        sampler = _Sampler(axes, list(layers.values()), total_weight, seed, rows_taken)
        session = Session.of(exposing(part.proto, part.makes() & axes.keys()), scratch)
        taken = cluster.allgather(list(in_parallel(partial(step, part, sampler, session), mine)))
        for name in axes:
            parts = [found for rank in taken for samples in rank if (found := samples[name])]
            if len({len(sample.low) for sample in parts}) == 1:
                statistics.tensors[name] = Sample.merge(parts)
        each = in_parallel if cluster.size == 1 else map  # collectives must go in order
        list(each(keep_moments, enumerate(sampler.layers)))
    return statistics, [found for rank in cluster.allgather(answers) for found in rank.values()]
