"""Folds batch norms, and constant factors and offsets, into the Conv or MatMul before them."""

import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from bitwright.graph import walk
from bitwright.graph.editor import (
    Editor,
    Value,
    attribute,
    constant_shape,
    is_float_constant,
    is_op,
    name_of,
    operand,
    optional_operand,
    other_operand,
    sole_user,
    users,
)
from bitwright.records import Array

DEFAULT_EPSILON = 1e-5  # of the norms, in ONNX's specification


class _Affine(NamedTuple):
    """`x * factor + offset`, where both are [channels]."""

    factor: Array
    offset: Array


def absorb_affines(editor: Editor) -> None:
    """Fold what follows each Conv or MatMul with a weight of its own. A MatMul takes in factors only."""
    for node in editor.nodes():
        if not is_op(node, "Conv", "MatMul") or not _can_absorb(node):
            continue
        affine = _next_affine(editor, node)
        while affine is not None:
            _absorb(editor, node, affine)
            affine = _next_affine(editor, node)


def _can_absorb(node: ir.Node) -> bool:
    weight = operand(node, 1)
    bias = optional_operand(node, 2)
    if not is_float_constant(weight) or len(weight.uses()) > 1:
        return False
    if bias is not None and not is_float_constant(bias):
        return False
    rank = len(constant_shape(weight) or ())
    if is_op(node, "Conv"):
        return rank > 2
    return rank == 2


def _absorb(editor: Editor, node: ir.Node, affine: _Affine) -> None:
    weight = operand(node, 1)
    array = editor.array(weight)
    if is_op(node, "Conv"):
        by_output_channel = affine.factor.reshape(-1, *[1] * (array.ndim - 1))
        editor.assign(weight, (array * by_output_channel).astype(np.float32))
        _absorb_into_bias(editor, node, affine)
    else:
        editor.assign(weight, (array * affine.factor).astype(np.float32))
    result = node.outputs[0]
    editor.replace(users(result)[0].outputs[0], result)


def _absorb_into_bias(editor: Editor, conv: ir.Node, affine: _Affine) -> None:
    bias = optional_operand(conv, 2)
    total = affine.offset
    if bias is not None:
        total = editor.array(bias) * affine.factor + affine.offset
    new_bias = editor.stored(total.astype(np.float32))
    source = operand(conv, 1) if bias is None else bias
    editor.namer.hand_on(name_of(source), name_of(new_bias))
    conv.resize_inputs(3)
    conv.replace_input_with(2, new_bias)


def _next_affine(editor: Editor, node: ir.Node) -> _Affine | None:
    """What the only user of the node's result applies to it, if the node can take that in."""
    result = node.outputs[0]
    user = sole_user(result)
    if user is None or len(walk.present(user.outputs)) != 1:
        return None
    is_conv = is_op(node, "Conv")
    shape = constant_shape(operand(node, 1)) or ()
    channels = shape[0] if is_conv else shape[-1]

    if is_conv and is_op(user, "BatchNormalization") and user.inputs[0] is result:
        return _batch_norm(editor, user, channels)
    if not (is_op(user, "Mul") or (is_conv and is_op(user, "Add"))):
        return None
    vector = channel_vector(editor, other_operand(user, result), channels, spatial_axes=len(shape) - 2)
    if vector is None or not np.isfinite(vector).all():
        return None
    if is_op(user, "Mul"):
        return _Affine(vector, np.zeros(channels, np.float32))
    return _Affine(np.ones(channels, np.float32), vector)


def _batch_norm(editor: Editor, norm: ir.Node, channels: int) -> _Affine | None:
    if any(constant_shape(value) != (channels,) for value in norm.inputs[1:]):
        return None
    gain, offset, mean, variance = (editor.array(operand(norm, index)) for index in range(1, 5))
    epsilon = np.float32(attribute(norm, "epsilon", DEFAULT_EPSILON))
    factor = gain / np.sqrt(variance + epsilon)
    return _Affine(factor, offset - mean * factor)


def channel_vector(editor: Editor, value: Value, channels: int, spatial_axes: int) -> Array | None:
    """[channels]: a constant that broadcasts as one number for each channel, and adds no axis.

    `spatial_axes` follow the channel axis. A Conv's result also has a batch axis, which a MatMul's may lack.
    """
    shape = constant_shape(value)
    most_axes = spatial_axes + 2 if spatial_axes else 1
    if shape is None or not is_float_constant(value) or len(shape) > most_axes:
        return None
    size = math.prod(shape)
    runs_along_channels = len(shape) > spatial_axes and size == channels == shape[-1 - spatial_axes]
    if size == 1 or runs_along_channels:
        return np.broadcast_to(editor.array(value).reshape(-1), channels)
    return None
