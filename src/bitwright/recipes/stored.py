"""Small storage with float compute, which works for any operator."""

import numpy as np
import onnx_ir as ir

from bitwright.graph.editor import Editor, Value, is_op, operand, other_operand, sole_user
from bitwright.recipes.context import Encoded
from bitwright.recipes.encoding import Encoding, IntegerEncoding
from bitwright.recipes.nbits import Blocks
from bitwright.records.batch import Array
from bitwright.records.layer import Layer, Site


def present(editor: Editor, sites: tuple[Site, ...]) -> list[tuple[Site, ir.Node]]:
    """The sites that this graph has, with their nodes. A slice may have only some."""
    nodes = [(site, editor.values[site.output].producer()) for site in sites if site.output in editor.values]
    return [(site, node) for site, node in nodes if node is not None]


def in_layout(editor: Editor, layer: Layer, matrix: Value) -> Value:
    """From the matrix back to the weight's own shape."""
    if len(layer.shape) != 2 or layer.columns != layer.shape[layer.order[1]]:
        matrix = editor.reshape(matrix, *(layer.shape[axis] for axis in layer.order))
    if list(layer.order) != sorted(layer.order):
        matrix = editor.op("Transpose", matrix, perm=np.argsort(layer.order).tolist())
    return matrix


def corrected_bias(editor: Editor, site: Site, encoded: Encoded) -> Array | None:
    bias = None if site.bias is None else editor.array(editor.values[site.bias])
    if encoded.shift is None:
        return bias
    return np.asarray(encoded.shift if bias is None else bias + encoded.shift, np.float32)


def rewrite_lookups(editor: Editor, layer: Layer, weights: Encoding, factors: Array | None = None) -> None:
    """Read an embedding from the one stored copy. A tied MatMul holds its rows as columns."""
    for _, node in present(editor, layer.lookups):
        if layer.kind == "table":
            rows = weights.rows(editor, operand(node, 1))
        elif isinstance(weights, IntegerEncoding | Blocks):
            rows = weights.columns(editor, operand(node, 1))
        else:
            continue
        editor.rename_like(rows, node)
        editor.replace(node.outputs[0], rows if factors is None else editor.op("Div", rows, factors))


def rewrite(editor: Editor, layer: Layer, encoded: Encoded) -> None:
    for site, node in present(editor, layer.sites if encoded.shift is not None else ()):
        bias = corrected_bias(editor, site, encoded)
        assert bias is not None
        if is_op(node, "Conv"):
            node.resize_inputs(3)
            node.replace_input_with(2, editor.constant(bias))
        elif add := sole_user(node.outputs[0]):
            add.replace_input_with(
                add.inputs.index(other_operand(add, node.outputs[0])), editor.constant(bias)
            )
    rewrite_lookups(editor, layer, encoded.weights)
    weight = editor.values[layer.weight]
    if weight.uses():
        value = in_layout(editor, layer, encoded.weights.floats(editor))
        weight.replace_all_uses_with(editor.cast(value, ir.DataType.DOUBLE) if layer.itemsize == 8 else value)
