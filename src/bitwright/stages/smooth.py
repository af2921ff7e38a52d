"""Evens out activations' channels, folding the factors into neighbouring constants wherever it can."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from bitwright.backends.onnx_runtime.session import Session, brief
from bitwright.calibration.activations import Statistics, row_weights
from bitwright.calibration.static import Activation
from bitwright.graph.analysis.channels import Group, find_groups
from bitwright.graph.editor import Editor
from bitwright.graph.passes.noise import freeze
from bitwright.graph.prepare import Prepared
from bitwright.metrics.task import Task
from bitwright.model.agreement import disagreement
from bitwright.recipes.smoothed import Smoothed
from bitwright.records import Array, Layer
from bitwright.support.cache import Cache
from bitwright.support.events import fall_back, step
from bitwright.support.threads import in_parallel
from bitwright.weights.smoothing import Consumer, choose_factors

# Set by hand: by how much factors must cut the estimated error, if they are free and if they cost a Mul.
_WORTH_FOLDING, _WORTH_A_MUL = 1.1, 2.0
_WIDE = 8192  # outputs, beside whose products a Mul is as good as free


def smooth(prepared: Prepared, statistics: Statistics, task: Task, cache: Cache) -> Smoothed:
    with step("smooth"):
        folded, scaled, grouped = _fold_all(prepared, statistics, cache)
        factors = cache.kept("factors", partial(_explicit_factors, folded, scaled, grouped))
        outputs = Session.of(freeze(folded.proto, folded.scratch), folded.scratch, chosen=brief())(
            task.batch.inputs
        )
        if change := disagreement(task.outputs, outputs, prepared.half):  # it only looked foldable
            fall_back(__name__, f"{change} when smoothing was folded into the weights, so it is not folded.")
            folded, scaled = prepared, statistics
        ranges = cache.kept("ranges", partial(_activations, folded, scaled, factors))
        return Smoothed(folded, scaled, factors, ranges)


def _channel_of_weights(layer: Layer) -> Array:
    """The input channel that each weight multiplies; one column if all columns agree."""
    if layer.window is None:
        return np.arange(layer.rows)[:, None]
    groups, width = layer.window.groups, layer.shape[1]
    first = np.arange(layer.columns) // (layer.columns // groups) * width if groups > 1 else 0
    return np.asarray((np.arange(layer.rows) % width)[:, None] + first)


def _factors(
    prepared: Prepared, statistics: Statistics, layers: Sequence[Layer], tensors: Sequence[str], worth: float
) -> Array | None:
    if not all(name in statistics.tensors for layer in layers for name in layer.inputs):
        return None
    consumers = []
    for layer in layers:
        seen = statistics.sample(layer.inputs)
        quiet = row_weights(seen.rows)
        per_token = layer.kind == "matmul" and bool(quiet.min() < 1)  # no static range suits massive tokens
        weights, channel, rows = (
            prepared.matrix(layer),
            _channel_of_weights(layer),
            seen.rows * quiet[:, None],
        )
        consumer = Consumer(weights, channel, seen.low, seen.high, rows, per_token, layer.kind == "matmul")
        consumers.append(consumer.thinned())
    peaks = [statistics.sample([name]).peak for name in tensors if name in statistics.tensors]
    return choose_factors(consumers, np.max(peaks, axis=0), int(seen.count), worth)


def _fold(editor: Editor, group: Group, factors: Array) -> None:
    for name, axis in group.makers:
        array = editor.array(value := editor.values[name])
        editor.assign(value, array / np.expand_dims(factors, [a for a in range(array.ndim) if a != axis]))
    for layer in group.readers:
        matrix = layer.to_matrix(editor.array(value := editor.values[layer.weight]))
        editor.assign(value, layer.from_matrix(matrix * factors[_channel_of_weights(layer)]))


def _fold_all(
    prepared: Prepared, statistics: Statistics, cache: Cache
) -> tuple[Prepared, Statistics, set[str]]:
    """An equal float model, its statistics, and the tensors that could be rescaled for free."""
    editor = Editor(prepared.proto, prepared.scratch)
    # Rescaled, a half-precision model's weights would no longer be stored in float16 without loss.
    groups = [] if prepared.half else find_groups(editor, prepared.layers)

    def choose(group: Group) -> Array | None:
        return _factors(prepared, statistics, group.readers, group.tensors, _WORTH_FOLDING)

    chosen = cache.kept("folded factors", lambda: list(in_parallel(choose, groups)))
    folded: dict[str, Array] = {}
    for group, factors in zip(groups, chosen, strict=True):
        if factors is not None:
            _fold(editor, group, factors)
            folded |= dict.fromkeys(group.tensors, factors)
    grouped = {name for group in groups for name in group.tensors}
    return replace(prepared, proto=editor.finish()), replace(statistics, factors=folded), grouped


def _explicit_factors(prepared: Prepared, statistics: Statistics, grouped: set[str]) -> dict[str, Array]:
    sharing: dict[str, list[Layer]] = {}
    for layer in prepared.layers:
        if layer.kind == "matmul" and grouped.isdisjoint(layer.inputs):
            sharing.setdefault(layer.source, []).append(layer)

    def choose(layers: Sequence[Layer]) -> Array | None:
        worth = _WORTH_FOLDING if sum(layer.columns for layer in layers) > _WIDE else _WORTH_A_MUL
        return _factors(prepared, statistics, layers, layers[0].inputs, worth)

    found = in_parallel(choose, sharing.values())
    return {source: factors for source, factors in zip(sharing, found, strict=True) if factors is not None}


def _activations(
    prepared: Prepared, statistics: Statistics, factors: dict[str, Array]
) -> dict[str, Activation]:
    tensors: dict[str, Sequence[str]] = {name: [name] for name in statistics.tensors}
    for layer in prepared.layers:
        if (layer.source in factors or layer.sites[1:]) and tensors.keys() >= set(layer.inputs):
            tensors[layer.source] = layer.inputs

    def observe(key: str) -> Activation:
        return Activation.of(statistics.sample(tensors[key]).divided(factors.get(key, np.float32(1))))

    return dict(zip(tensors, in_parallel(observe, tensors), strict=True))
