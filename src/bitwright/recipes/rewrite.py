"""Applies a recipe to each layer of a graph."""

from collections.abc import Mapping
from dataclasses import replace

import onnx

from bitwright.graph.editor import Editor
from bitwright.graph.passes.fusions import avoid_skip_norms, floor_scores
from bitwright.graph.passes.gates import spread
from bitwright.recipes.catalog import FLOAT, Choices
from bitwright.recipes.empty import keep_softmax_axes
from bitwright.recipes.encoder import Encoder
from bitwright.recipes.kernels.base import Encoded, Kernel
from bitwright.records import Layer
from bitwright.support.threads import in_parallel

_FRUGAL_BYTES = 10**9  # past this, a plan's weights in a graph and its copies would rule the memory used


def rewrite(
    model: onnx.ModelProto,
    choices: Choices,
    encoder: Encoder,
    *,
    fitted: Mapping[str, Encoded] | None = None,
    unpacked: bool = False,
    alone: bool = False,
) -> onnx.ModelProto:
    """`model` is the prepared model or a slice of it. `fitted` has layers that are encoded already.

    `unpacked` writes narrow weights as the int8 that they unfold to, which is equal and loads sooner.
    """

    def encode(layer: Layer) -> Encoded:
        encoded = (fitted or {}).get(layer.name) or encoder.encode(layer, choices[layer.name])
        return replace(encoded, weights=encoded.weights.unpacked()) if unpacked else encoded

    smoothed, prepared = encoder.smoothed, encoder.smoothed.prepared
    editor = Editor(model, prepared.scratch, prepared.original.nbytes > _FRUGAL_BYTES)
    layers = [layer for layer in prepared.layers if choices.get(layer.name, FLOAT) != FLOAT]
    encodings = list(in_parallel(encode, layers) if layers[1:] else map(encode, layers))
    joint: dict[Kernel, list[Encoded]] = {}
    for encoded in encodings:
        if (kernel := choices[encoded.layer.name].kernel).joint:
            joint.setdefault(kernel, []).append(encoded)
        else:
            kernel.write(editor, [encoded], smoothed, alone)
    for kernel, together in joint.items():
        kernel.write(editor, together, smoothed, alone)
    keep_softmax_axes(editor)
    floor_scores(editor, prepared.masked)
    if not encoder.target.portable:
        avoid_skip_norms(editor)
    if encoder.target.folds_in_stages:
        spread(editor)
    return editor.finish()
