"""Spells a GroupNorm with a group for each channel as the InstanceNormalization that it is.

Exporters write it as a Reshape, a norm, a Reshape back, a Mul and an Add. In a model of raw sound, such as
wav2vec2, that keeps a third copy of the largest tensor alive.
"""

import onnx_ir as ir

from bitwright.graph.editor import (
    Editor,
    Value,
    attribute,
    constant_shape,
    is_float_constant,
    is_op,
    operand,
    other_operand,
    sole_followers,
)
from bitwright.graph.passes.affines import DEFAULT_EPSILON, channel_vector


def join_group_norms(editor: Editor) -> None:
    """Join each such GroupNorm that follows a Conv into one node."""
    for norm in editor.nodes():
        if is_op(norm, "InstanceNormalization") and all(map(is_float_constant, _own_affine(norm))):
            _join(editor, norm)


def _own_affine(norm: ir.Node) -> tuple[Value, Value]:
    return operand(norm, 1), operand(norm, 2)


def _join(editor: Editor, norm: ir.Node) -> None:
    conv = _conv_before(editor, norm)
    followers = sole_followers(norm, "Reshape", "Mul", "Add")
    if conv is None or followers is None:
        return
    features = conv.outputs[0]
    back, times, plus = followers
    if not _is_shape_of(operand(back, 1), features):
        return

    channels, _, *kernel = constant_shape(operand(conv, 1)) or ()
    factor = channel_vector(editor, other_operand(times, back.outputs[0]), channels, len(kernel))
    offset = channel_vector(editor, other_operand(plus, times.outputs[0]), channels, len(kernel))
    if factor is None or offset is None:
        return
    own_factor, own_offset = map(editor.array, _own_affine(norm))
    joined = editor.op(
        "InstanceNormalization",
        features,
        own_factor * factor,
        own_offset * factor + offset,
        epsilon=attribute(norm, "epsilon", DEFAULT_EPSILON),
    )
    editor.replace(plus.outputs[0], joined)


def _conv_before(editor: Editor, norm: ir.Node) -> ir.Node | None:
    """The Conv whose result the norm reads as [samples, channels, all else]."""
    grouping = operand(norm, 0).producer()
    if grouping is None or not is_op(grouping, "Reshape") or constant_shape(operand(grouping, 1)) is None:
        return None
    conv = operand(grouping, 0).producer()
    if conv is None or not is_op(conv, "Conv"):
        return None
    weight_shape = constant_shape(operand(conv, 1))
    if weight_shape is None or editor.array(operand(grouping, 1)).tolist() != [0, weight_shape[0], -1]:
        return None
    return conv


def _is_shape_of(shape: Value, tensor: Value) -> bool:
    node = shape.producer()
    if node is None or not is_op(node, "Shape") or operand(node, 0) is not tensor:
        return False
    return attribute(node, "start", 0) == 0 and "end" not in node.attributes
