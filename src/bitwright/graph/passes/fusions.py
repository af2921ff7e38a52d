"""Steers ONNX Runtime towards its good fusions, and away from slow ones and from subnormal numbers."""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from bitwright.graph import walk
from bitwright.graph.editor import (
    MICROSOFT,
    Editor,
    Value,
    attribute,
    is_op,
    name_of,
    operand,
    other_operand,
    sole_followers,
    users,
)

_SKIP_NORMS = ("SkipLayerNormalization", "SkipSimplifiedLayerNormalization")
# How far a score may lie under the largest of its row. exp(-50) is far below float32's precision, and far
# above its subnormal numbers.
_SCORE_DEPTH = np.float32(50)


def regroup_gelus(editor: Editor) -> None:
    """Spell `x * (0.5 * (1 + erf))` as `x * (1 + erf) * 0.5`, which the runtime fuses into one Gelu."""
    for node in editor.nodes():
        if not is_op(node, "Erf"):
            continue
        followers = sole_followers(node, "Add", "Mul", "Mul")
        if followers is None:
            continue
        add, halving, gating = followers
        one_plus_erf = add.outputs[0]
        half = other_operand(halving, one_plus_erf)
        activation = other_operand(gating, halving.outputs[0])
        if half.const_value is not None and activation.const_value is None:
            gated = editor.op("Mul", activation, one_plus_erf)
            editor.replace(gating.outputs[0], editor.op("Mul", gated, half))


def avoid_skip_norms(editor: Editor) -> None:
    """Spell an Add before a norm as Sum, which the runtime does not fuse.

    SkipLayerNormalization takes five to eight times as long as the Add and the norm.
    """
    for node in walk.nodes_below(editor.graph):
        if not is_op(node, "Add"):
            continue
        total = node.outputs[0]
        is_normed = any(is_op(user, "LayerNormalization", "ReduceMean") for user in users(total))
        is_float = (total.dtype or ir.DataType.FLOAT) == ir.DataType.FLOAT
        adds_activations = all(value is not None and value.const_value is None for value in node.inputs)
        if is_normed and is_float and adds_activations:
            node.op_type = "Sum"


def unmasked_shares(editor: Editor) -> dict[str, Value]:
    """Add nodes that measure how much of each Softmax over the last axis is not masked.

    Returns:
        By the name of the Softmax's output, a scalar: the share of its values whose square is over 0.
    """
    is_unmasked = {}
    for node in list(editor.graph):
        if is_op(node, "Softmax") and attribute(node, "axis", -1) == -1:
            probabilities = node.outputs[0]
            squares = editor.op("Mul", probabilities, probabilities)
            is_unmasked[name_of(probabilities)] = editor.op("Sign", squares)
    return {name: editor.op("ReduceMean", signs, keepdims=0) for name, signs in is_unmasked.items()}


def floor_scores(editor: Editor, softmaxes: Collection[str]) -> None:
    """Put a floor under the scores of each Softmax whose output has one of these names.

    The runtime makes a masked score's probability subnormal, not zero, which is slow on Intel's cores.
    """
    for node in list(editor.graph):
        if is_op(node, "Softmax") and node.outputs[0].name in softmaxes:
            scores = operand(node, 0)
            largest = editor.reduce("ReduceMax", scores, -1)
            floor = editor.op("Sub", largest, _SCORE_DEPTH)
            node.replace_input_with(0, editor.op("Max", scores, floor))


def leave_out_statistics(editor: Editor) -> None:
    """Unname the means and deviations of fused norms that nothing reads, or the runtime computes them."""
    for node in editor.nodes():
        if node.domain == MICROSOFT and node.op_type in _SKIP_NORMS:
            for value in node.outputs[1:3]:
                if not value.uses() and not value.is_graph_output():
                    value.name = ""
