"""Applies a recipe to each layer of a graph."""

from collections.abc import Iterator

import onnx

from bitwright.graph.editor import Editor
from bitwright.recipes import conv, matmul, stored
from bitwright.recipes.context import Context, Encoded
from bitwright.recipes.encoding import Int8
from bitwright.recipes.packed import PackedIntegers
from bitwright.recipes.plan import FLOAT
from bitwright.records.findings import Choices
from bitwright.records.layer import Layer
from bitwright.threads import in_parallel


def _encodings(choices: Choices, context: Context, unpacked: bool) -> Iterator[tuple[Layer, Encoded]]:
    def encode(layer: Layer) -> tuple[Layer, Encoded]:
        encoded = context.encoded(layer, choices[layer.name])
        if unpacked and isinstance(weights := encoded.weights, PackedIntegers):
            encoded = Encoded(Int8(weights.whole(), weights.scale), encoded.shift)
        return layer, encoded

    layers = [layer for layer in context.prepared.layers if choices.get(layer.name, FLOAT) != FLOAT]
    return in_parallel(encode, layers) if len(layers) > 1 else map(encode, layers)


def rewrite(
    model: onnx.ModelProto, choices: Choices, context: Context, *, unpacked: bool = False, alone: bool = False
) -> onnx.ModelProto:
    """`model` is the prepared model or a slice of it.

    `unpacked` writes narrow weights as the int8 that they unfold to, which is equal and loads sooner.
    """
    editor = Editor(model, context.prepared.store)
    encodings = list(_encodings(choices, context, unpacked))
    convs = []
    for layer, encoded in encodings:
        recipe = choices[layer.name]
        if not recipe.integer:
            stored.rewrite(editor, layer, encoded)
        elif layer.kind == "conv":
            convs.append((layer, encoded))
        else:
            matmul.rewrite(editor, layer, recipe, encoded, context)
    conv.rewrite(editor, convs, context, alone)
    return editor.finish()
