"""The calibration pass: a slice of the model at a time, over a stream of batches."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import TypeVar

import numpy as np

from bitwright.backends import REFERENCE, Session
from bitwright.calibration.activations import Moments, Sample, Statistics
from bitwright.calibration.rows import IDS
from bitwright.graph import serialized
from bitwright.graph.editor import Editor, name_of
from bitwright.graph.parts import exposing
from bitwright.model.prepared import Prepared
from bitwright.model.running import row_outputs
from bitwright.model.slices import Slice, cut
from bitwright.recipes.kernels.conv import between
from bitwright.recipes.storage.graded import LEAST_ROWS
from bitwright.records import Array, Batch, Tensors
from bitwright.stages.calibrate.sampler import Sampler, Samples
from bitwright.support.cluster import world
from bitwright.support.events import track
from bitwright.support.threads import in_parallel

T = TypeVar("T")


def collect(prepared: Prepared, batches: Sequence[Batch], seed: int) -> tuple[Statistics, list[Tensors]]:
    """Observe every tensor that a plan might quantize. Ranks share out the batches.

    Returns:
        The statistics, and for each batch those of the float model's outputs that are small.
    """
    scratch = prepared.scratch
    cluster = world()
    mine = cluster.share(len(batches))
    statistics = Statistics(scratch.cache(), scratch.cache())
    waiting = scratch.cache()  # each batch's activations between two slices
    rows_taken = scratch.cache()
    outputs = set(serialized.output_names(prepared.graphs[-1].proto))
    answers: dict[int, dict[str, Array]] = {index: {} for index in mine}
    total_weight = sum(batch.weight for batch in batches)

    def advance(part: Slice, session: Session, sampler: Sampler, index: int) -> Samples:
        batch = batches[index]
        tensors = dict(part.with_feeds(waiting.get(index, batch.inputs)))
        tensors |= session(tensors)
        answers[index] |= row_outputs({name: tensors[name] for name in outputs & tensors.keys()})
        waiting[index] = {name: tensors[name] for name in part.carried - part.finished}
        return sampler.take(tensors, batch, index)

    unobserved = _channel_axes(prepared)
    for part in track(cut(prepared), "calibrate"):
        at_hand = part.makes() | part.takes()
        axes = {name: unobserved.pop(name) for name in list(unobserved) if name in at_hand}
        readers = {layer.source: layer for layer in prepared.layers if axes.keys() & set(layer.inputs)}
        sampler = Sampler(axes, list(readers.values()), total_weight, seed, rows_taken)
        session = REFERENCE.load(exposing(part.proto, part.makes() & axes.keys()), scratch)

        own_samples = list(in_parallel(partial(advance, part, session, sampler), mine))
        _add_samples(statistics, axes, _of_all_ranks(own_samples))
        for_each = in_parallel if cluster.size == 1 else map  # collectives must go in order
        list(for_each(partial(_add_moments, statistics, sampler, mine), range(len(readers))))
    return statistics, _of_all_ranks(list(answers.values()))


def _of_all_ranks(own: Sequence[T]) -> list[T]:
    gathered: list[T] = []
    for of_rank in world().allgather(own):
        gathered += of_rank
    return gathered


def _channel_axes(prepared: Prepared) -> dict[str, int]:
    """Each tensor that a plan might quantize, with its channel axis."""
    axes = {}
    for graph in prepared.graphs:
        convs = [layer for layer in prepared.layers_of(graph) if layer.kind == "conv"]
        if not convs:
            continue
        for layer in convs:
            axes[layer.inputs[0]] = 1
            axes[layer.sites[0].end] = 1
        for _, result in between(Editor(graph.proto, prepared.scratch), convs):
            axes[name_of(result)] = 1
    for layer in prepared.layers:
        if layer.kind == "table" and layer.rows >= LEAST_ROWS:
            axes |= {site.input: IDS for site in layer.lookups}
    for layer in prepared.layers:
        if layer.kind == "matmul":
            axes |= dict.fromkeys(layer.inputs, -1)
    return axes


def _add_samples(statistics: Statistics, names: Iterable[str], by_batch: Sequence[Samples]) -> None:
    for name in names:
        parts = list(filter(None, (samples[name] for samples in by_batch)))
        widths = {len(part.low) for part in parts}
        if len(widths) == 1:
            statistics.tensors[name] = Sample.merge(parts)


def _add_moments(statistics: Statistics, sampler: Sampler, batches: Sequence[int], place: int) -> None:
    """Multiply out the Hessian of the sampler's layer at this place, from all ranks' rows."""
    layer = sampler.layers[place]
    parts: list[Array] = []
    for index in batches:
        parts += [rows for rows in sampler.rows_taken[place, index] if len(rows)]
    parts = _of_all_ranks(parts)
    if not parts:
        return
    rows = np.concatenate(parts)
    del parts
    moments = Moments.of(rows, layer.window.groups if layer.window else 1)
    if layer.source in statistics.sources:  # a shared weight with other uses in earlier slices
        moments = Moments.merge([statistics.sources[layer.source], moments])
    statistics.sources[layer.source] = moments
