"""Evens out activations' channels, folding the factors into neighbouring constants wherever it can."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from bitwright import tuning
from bitwright.backends import Mode
from bitwright.calibration.activations import Statistics, row_weights
from bitwright.calibration.static import Activation
from bitwright.graph.analysis.channels import Group, find_groups
from bitwright.graph.editor import Editor
from bitwright.model.agreement import disagreement
from bitwright.model.prepared import Prepared
from bitwright.model.workload import Example
from bitwright.recipes.smoothed import Smoothed
from bitwright.records import Array, Layer
from bitwright.support.cache import Cache
from bitwright.support.events import fall_back, step
from bitwright.support.threads import in_parallel
from bitwright.weights.smoothing import Consumer, choose_factors


@step("smooth")
def smooth(prepared: Prepared, statistics: Statistics, example: Example, cache: Cache) -> Smoothed:
    """Move the activations' outliers into the weights (SmoothQuant, Xiao et al. 2022).

    Args:
        prepared: The float model.
        statistics: Of its activations.
        example: Shows that the smoothed model still computes the same.
        cache: Keeps the factors and the ranges between jobs.
    """
    folded, factors_folded, foldable = _fold_all(prepared, statistics, cache)
    rescaled = replace(statistics, factors=factors_folded)
    outputs = folded.open([graph.proto for graph in folded.graphs], Mode.BRIEF)(example.batch.inputs)
    change = disagreement(example.outputs, outputs, prepared.half)
    if change:  # it only looked foldable
        fall_back(__name__, f"{change} when smoothing was folded into the weights, so it is not folded.")
        folded = prepared
        rescaled = statistics
        foldable = set()

    factors = cache.kept("factors", lambda: _explicit_factors(folded, rescaled, foldable))
    ranges = cache.kept("ranges", lambda: _activations(folded, rescaled, factors))
    return Smoothed(folded, rescaled, factors, ranges)


def _channel_of_weights(layer: Layer) -> Array:
    """The input channel that each weight multiplies: [rows, columns], or [rows, 1] if all columns agree."""
    rows = np.arange(layer.rows)[:, None]
    if layer.window is None:
        return rows
    groups = layer.window.groups
    channels_per_group = layer.shape[1]
    within_group = rows % channels_per_group
    if groups == 1:
        return within_group
    group_of_column = np.arange(layer.columns) // (layer.columns // groups)
    return np.asarray(within_group + group_of_column * channels_per_group)


def _factors(
    prepared: Prepared, statistics: Statistics, layers: Sequence[Layer], tensors: Sequence[str], worth: float
) -> Array | None:
    """[channels]: one set for all of these tensors and their readers, if it cuts the error `worth` times."""
    if not all(set(layer.inputs) <= statistics.tensors.keys() for layer in layers):
        return None
    consumers = []
    for layer in layers:
        seen = statistics.sample(layer.inputs)
        damping = row_weights(seen.rows)
        is_product = layer.kind == "matmul"
        per_token = is_product and bool(damping.min() < 1)  # no static range suits massive tokens
        consumer = Consumer(
            prepared.matrix(layer),
            _channel_of_weights(layer),
            seen.low,
            seen.high,
            seen.rows * damping[:, None],
            per_token,
            is_product,
        )
        consumers.append(consumer.thinned())
    peaks = [statistics.sample([name]).peak for name in tensors if name in statistics.tensors]
    return choose_factors(consumers, np.max(peaks, axis=0), int(seen.count), worth)


def _fold(editor: Editor, group: Group, factors: Array) -> None:
    for name, axis in group.makers:
        value = editor.values[name]
        array = editor.array(value)
        other_axes = [other for other in range(array.ndim) if other != axis]
        editor.assign(value, array / np.expand_dims(factors, other_axes))
    for layer in group.readers:
        value = editor.values[layer.weight]
        matrix = layer.to_matrix(editor.array(value))
        editor.assign(value, layer.from_matrix(matrix * factors[_channel_of_weights(layer)]))


def _fold_all(
    prepared: Prepared, statistics: Statistics, cache: Cache
) -> tuple[Prepared, dict[str, Array], set[str]]:
    """Fold factors within each graph.

    Returns:
        An equal float model, the factors that each tensor was divided by, and all the tensors that could be
        rescaled for free.
    """

    def choose(group: Group) -> Array | None:
        return _factors(prepared, statistics, group.readers, group.tensors, tuning.WORTH_FOLDING)

    def choose_all(groups: Sequence[Group], stem: str) -> list[Array | None]:
        return cache.kept(("folded factors", stem), lambda: list(in_parallel(choose, groups)))

    edited = []
    folded: dict[str, Array] = {}
    foldable: set[str] = set()
    for graph in prepared.graphs:
        editor = Editor(graph.proto, prepared.scratch)
        # Rescaled, a half-precision model's weights would no longer be stored in float16 without loss.
        groups = [] if prepared.half else find_groups(editor, prepared.layers_of(graph))
        for group, factors in zip(groups, choose_all(groups, graph.role.stem), strict=True):
            foldable.update(group.tensors)
            if factors is not None:
                _fold(editor, group, factors)
                folded |= dict.fromkeys(group.tensors, factors)
        edited.append(editor.finish())
    return prepared.with_protos(edited), folded, foldable


def _explicit_factors(
    prepared: Prepared, statistics: Statistics, foldable: Collection[str]
) -> dict[str, Array]:
    """By layer source: the factors that are worth a Mul at run time."""
    readers: dict[str, list[Layer]] = {}
    for layer in prepared.layers:
        if layer.kind == "matmul" and not any(name in foldable for name in layer.inputs):
            readers.setdefault(layer.source, []).append(layer)

    def choose(layers: Sequence[Layer]) -> Array | None:
        is_wide = sum(layer.columns for layer in layers) > tuning.COLUMNS_THAT_HIDE_A_MUL
        worth = tuning.WORTH_FOLDING if is_wide else tuning.WORTH_A_MUL
        return _factors(prepared, statistics, layers, layers[0].inputs, worth)

    chosen = zip(readers, in_parallel(choose, readers.values()), strict=True)
    return {source: factors for source, factors in chosen if factors is not None}


def _activations(
    prepared: Prepared, statistics: Statistics, factors: Mapping[str, Array]
) -> dict[str, Activation]:
    """The range of each tensor, and of each layer source that has factors or several tensors."""
    tensors: dict[str, Sequence[str]] = {name: [name] for name in statistics.tensors}
    for layer in prepared.layers:
        needs_own_range = layer.source in factors or len(layer.sites) > 1
        if needs_own_range and tensors.keys() >= set(layer.inputs):
            tensors[layer.source] = layer.inputs

    def observe(key: str) -> Activation:
        sample = statistics.sample(tensors[key])
        return Activation.of(sample.divided(factors.get(key, np.float32(1))))

    return dict(zip(tensors, in_parallel(observe, tensors), strict=True))
