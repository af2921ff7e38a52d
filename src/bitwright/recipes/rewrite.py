"""Applies a recipe to each layer of a graph."""

from collections.abc import Callable
from dataclasses import replace

import onnx

from bitwright.data.voice.config import sherpa_metadata
from bitwright.graph import serialized
from bitwright.graph.editor import Editor
from bitwright.graph.passes.fusions import leave_out_statistics
from bitwright.graph.passes.gates import spread
from bitwright.graph.prepare import MARK
from bitwright.model.prepared import PreparedGraph
from bitwright.recipes.catalog import FLOAT, Choices, Recipe
from bitwright.recipes.kernels.base import Encoded, Kernel
from bitwright.recipes.smoothed import Smoothed
from bitwright.recipes.targets import Target
from bitwright.records import Layer
from bitwright.support.threads import in_parallel

_FRUGAL_BYTES = 10**9  # past this, a plan's weights in a graph and its copies would rule the memory used

Encode = Callable[[Layer, Recipe], Encoded]
"""Gives a layer's weights as a recipe stores them."""
Graphs = dict[str, onnx.ModelProto]
"""A model's graphs by their files' stems, in the order that they run."""


def rewrite(
    model: onnx.ModelProto,
    choices: Choices,
    encode: Encode,
    smoothed: Smoothed,
    target: Target,
    alone: bool = False,
) -> onnx.ModelProto:
    """Write each chosen layer with its kernel, and then tune the graph for the target.

    Args:
        model: A prepared graph, or a slice of one.
        choices: Recipes for some of its layers. The others stay as they are.
        encode: Gives their weights.
        smoothed: The model that it is part of, with its activations' ranges.
        target: Where it will run.
        alone: Whether each layer stands in for a run of such layers, to be measured.
    """
    prepared = smoothed.prepared
    editor = Editor(model, prepared.scratch, prepared.model.nbytes > _FRUGAL_BYTES)
    layers = [layer for layer in prepared.layers if choices.get(layer.name, FLOAT) != FLOAT]
    for_each = in_parallel if len(layers) > 1 else map
    encodings = list(for_each(lambda layer: encode(layer, choices[layer.name]), layers))

    written_together: dict[Kernel, list[Encoded]] = {}
    for encoded in encodings:
        kernel = choices[encoded.layer.name].kernel
        if kernel.joint:
            written_together.setdefault(kernel, []).append(encoded)
        else:
            kernel.write(editor, [encoded], smoothed, alone)
    for kernel, group in written_together.items():
        kernel.write(editor, group, smoothed, alone)

    target.dialect.tune(editor, smoothed)
    if choices and not alone:
        target.dialect.finish(editor, smoothed)
    if target.folds_in_stages:
        spread(editor)
    leave_out_statistics(editor)
    return editor.finish()


def unpacking(encode: Encode) -> Encode:
    """Give narrow weights as the int8 that they unfold to, which computes the same and loads sooner."""

    def unpacked(layer: Layer, recipe: Recipe) -> Encoded:
        encoded = encode(layer, recipe)
        return replace(encoded, weights=encoded.weights.unpacked())

    return unpacked


def build_files(choices: Choices, encode: Encode, smoothed: Smoothed, target: Target) -> Graphs:
    """Build each graph of a plan as it will be saved, but that its float weights are in the scratch store."""
    graphs = {}
    for graph in smoothed.prepared.graphs:
        own = _choices_in(graph, choices, smoothed)
        model = graph.as_file(rewrite(graph.to_rewrite(), own, encode, smoothed, target))
        for key, value in _metadata(smoothed).items():
            if key not in serialized.metadata(model):
                serialized.add_metadata(model, key, value)
        serialized.lower_ir_version(model)
        graphs[graph.role.stem] = model
    return graphs


def _metadata(smoothed: Smoothed) -> dict[str, str]:
    """What a result says of itself, after the model's own metadata."""
    voice_config = smoothed.prepared.driver.options.voice_config
    for_clients = sherpa_metadata(voice_config) if voice_config else {}
    return {**for_clients, MARK: "quantized"}


def build_forced_pass(
    choices: Choices, encode: Encode, smoothed: Smoothed, target: Target
) -> list[onnx.ModelProto]:
    """Build what `Prepared.open` takes to run a plan teacher-forced."""
    versions = []
    for graph in smoothed.prepared.graphs:
        own = _choices_in(graph, choices, smoothed)
        versions.append(rewrite(graph.proto, own, unpacking(encode), smoothed, target))
    return versions


def _choices_in(graph: PreparedGraph, choices: Choices, smoothed: Smoothed) -> Choices:
    names = [layer.name for layer in smoothed.prepared.layers_of(graph)]
    return {name: choices[name] for name in names if name in choices}
