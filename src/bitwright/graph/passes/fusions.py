"""Keeps ONNX Runtime from its slow paths: fusions that lose to their parts, and subnormal numbers."""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from bitwright.graph.editor import Editor, Value, attribute, is_op, name_of, operand, users

FLOAT = ir.DataType.FLOAT
_DEPTH = np.float32(50)  # exp(-50) is far below float32's precision, and far above its subnormal numbers


def avoid_skip_norms(editor: Editor) -> None:
    """SkipLayerNormalization takes five to eight times as long as Add and the norm. Sum is not fused."""
    for node in editor.graph.all_nodes():
        normed = is_op(node, "Add") and any(
            is_op(x, "LayerNormalization", "ReduceMean") for x in users(node.outputs[0])
        )
        if (
            normed
            and (node.outputs[0].dtype or FLOAT) == FLOAT
            and all(x is not None and x.const_value is None for x in node.inputs)
        ):
            node.op_type = "Sum"


def unmasked_shares(editor: Editor) -> dict[str, Value]:
    """For each Softmax over the last axis, by its output's name: the share of values with a square over 0."""
    softmaxes = [x.outputs[0] for x in editor.graph if is_op(x, "Softmax") and attribute(x, "axis", -1) == -1]
    signs = {name_of(x): editor.op("Sign", editor.op("Mul", x, x)) for x in softmaxes}
    return {name: editor.op("ReduceMean", x, keepdims=0) for name, x in signs.items()}


def floor_scores(editor: Editor, softmaxes: Collection[str]) -> None:
    """The runtime makes a masked score's probability subnormal, not zero, which is slow on Intel's cores."""
    for node in [x for x in editor.graph if is_op(x, "Softmax") and x.outputs[0].name in softmaxes]:
        floor = editor.op("Sub", editor.reduce("ReduceMax", scores := operand(node, 0), -1), _DEPTH)
        node.replace_input_with(0, editor.op("Max", scores, floor))
