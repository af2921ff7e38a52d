"""The edits of a graph that several kernels make."""

import numpy as np
import onnx_ir as ir

from bitwright.graph.editor import Editor, Value, is_op, operand, other_operand, sole_user
from bitwright.recipes.empty import reshaped
from bitwright.recipes.kernels.base import Encoded
from bitwright.records import Array, Site
from bitwright.tensor.params import QuantizationParams
from bitwright.weights.rotation import BLOCK, FACTORS

SMALLEST_PEAK = np.float32(1e-20)
"""Stands in for the peak of activations that are all zeros, which would be divided by it."""


def sites_in_graph(editor: Editor, sites: tuple[Site, ...]) -> list[tuple[Site, ir.Node]]:
    """List the sites that this graph has, each with its node. A slice of a graph may have only some."""
    present = []
    for site in sites:
        output = editor.values.get(site.output)
        if output is None:
            continue
        node = output.producer()
        if node is not None:
            present.append((site, node))
    return present


def corrected_bias(editor: Editor, site: Site, encoded: Encoded) -> Array | None:
    """Return a site's bias, [columns], plus the mean output that rounding took away, if it has either."""
    if site.bias is None:
        return encoded.shift
    bias = editor.array(editor.values[site.bias])
    if encoded.shift is None:
        return bias
    return np.asarray(bias + encoded.shift, np.float32)


def correct_biases(editor: Editor, encoded: Encoded) -> None:
    """Put the corrected bias in its place: a Conv's input, or an operand of the Add after a MatMul."""
    layer = encoded.layer
    cached_sites = tuple(site for site in layer.cached_sites if site.bias)
    for site, node in sites_in_graph(editor, layer.sites + cached_sites):
        bias = corrected_bias(editor, site, encoded)
        assert bias is not None
        if is_op(node, "Conv"):
            node.resize_inputs(3)
            node.replace_input_with(2, editor.constant(bias))
            continue
        product = node.outputs[0]
        add = sole_user(product)
        if add:
            place = add.inputs.index(other_operand(add, product))
            add.replace_input_with(place, editor.constant(bias))


def scale_and_zero_point(editor: Editor, params: QuantizationParams) -> tuple[Value, Value]:
    """Add the two constants that map an activation to uint8."""
    scale = editor.constant(np.float32(params.scale))
    zero_point = editor.constant(np.uint8(params.zero_point))
    return scale, zero_point


def rotation(editor: Editor, activations: Value) -> Value:
    """Add the nodes that rotate [..., channels], as `weights.rotation.rotate` does."""

    def hadamard_matrix() -> Value:
        outer, inner = FACTORS
        kronecker_product = editor.op("Mul", outer[:, None, :, None], inner[:, None])
        return editor.reshape(kronecker_product, BLOCK, BLOCK)

    blocks = editor.reshape(activations, -1, BLOCK)
    rotated = editor.op("MatMul", blocks, editor.once("hadamard", hadamard_matrix))
    return reshaped(editor, rotated, editor.op("Shape", activations))


def write_lookups(editor: Editor, encoded: Encoded) -> None:
    """Make a layer's Gather nodes read their embeddings from the one stored copy of its weights."""
    for _, gather in sites_in_graph(editor, encoded.layer.lookups):
        indices = operand(gather, 1)
        embeddings: Value | None
        if encoded.layer.kind == "table":
            embeddings = encoded.weights.rows(editor, indices)
        else:  # a MatMul that is tied to the embeddings holds them as its columns
            embeddings = encoded.weights.columns(editor, indices)
        if embeddings is None:
            continue
        editor.rename_like(embeddings, gather)
        if encoded.rotated:  # the rotation is its own inverse
            embeddings = rotation(editor, embeddings)
        if encoded.factors is not None:
            embeddings = editor.op("Div", embeddings, encoded.factors)
        editor.replace(gather.outputs[0], embeddings)
