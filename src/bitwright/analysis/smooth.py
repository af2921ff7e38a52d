"""Evens out activations' channels, folding the factors into neighbouring constants wherever it can."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from bitwright.calibration.activations import Statistics, row_weights
from bitwright.graph.channels import Group, find_groups
from bitwright.graph.editor import Editor
from bitwright.graph.prepare import Prepared
from bitwright.records.batch import Array
from bitwright.records.layer import Layer
from bitwright.threads import in_parallel
from bitwright.weights.smoothing import Reader, choose_factors

_WORTH_FOLDING = 1.1
_WORTH_A_MUL = 2.0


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
    readers = []
    for layer in layers:
        seen = statistics.channels(layer.inputs)
        quiet = row_weights(seen.sample)
        per_token = layer.kind == "matmul" and bool(quiet.min() < 1)  # no static range suits massive tokens
        sample = seen.sample * quiet[:, None]
        reader = Reader(
            prepared.matrix(layer), _channel_of_weights(layer), seen.low, seen.high, sample, per_token
        )
        readers.append(reader.thinned())
    peaks = [statistics.channels([name]).peak for name in tensors if name in statistics.tensors]
    return choose_factors(readers, np.max(peaks, axis=0), int(seen.count), worth)


def _fold(editor: Editor, group: Group, factors: Array) -> None:
    for name, axis in group.makers:
        array = editor.array(editor.values[name])
        editor.assign(
            editor.values[name], array / np.expand_dims(factors, [a for a in range(array.ndim) if a != axis])
        )
    for layer in group.readers:
        matrix = layer.to_matrix(editor.array(editor.values[layer.weight]))
        editor.assign(
            editor.values[layer.weight], layer.from_matrix(matrix * factors[_channel_of_weights(layer)])
        )


def smooth(prepared: Prepared, statistics: Statistics) -> tuple[Prepared, Statistics, dict[str, Array]]:
    """An equal float model, its statistics, and by layer source the factors that need a Mul of their own."""
    editor = Editor(prepared.proto, prepared.store)
    # Rescaled, a half-precision model's weights would no longer be stored in float16 without loss.
    groups = [] if prepared.half else find_groups(editor, prepared.layers)
    chosen = in_parallel(
        lambda g: _factors(prepared, statistics, g.readers, g.tensors, _WORTH_FOLDING), groups
    )
    folded: dict[str, Array] = {}
    for group, factors in zip(groups, list(chosen), strict=True):
        if factors is not None:
            _fold(editor, group, factors)
            folded |= dict.fromkeys(group.tensors, factors)
    prepared, statistics = replace(prepared, proto=editor.finish()), replace(statistics, factors=folded)
    grouped = {name for group in groups for name in group.tensors}
    sharing: dict[str, list[Layer]] = {}
    for layer in prepared.layers:
        if layer.kind == "matmul" and grouped.isdisjoint(layer.inputs):
            sharing.setdefault(layer.source, []).append(layer)
    explicit = in_parallel(
        lambda ls: _factors(prepared, statistics, ls, ls[0].inputs, _WORTH_A_MUL), sharing.values()
    )
    return (
        prepared,
        statistics,
        {s: found for s, found in zip(sharing, explicit, strict=True) if found is not None},
    )
