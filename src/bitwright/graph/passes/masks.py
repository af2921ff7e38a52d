"""Raises the huge negative numbers that mask attention's scores, which no narrow type can hold."""

import numpy as np
import onnx
import onnx_ir as ir

from bitwright.graph.editor import Editor, Value, is_float_constant, is_op
from bitwright.records import Array
from bitwright.support.scratch import Scratch

SHALLOWEST_MASK = 1e4
"""How far under 0 a number must lie to be taken for a mask. This is BERT's own."""
# What a mask passes through on its way to a Softmax.
_CARRYING = (
    *("Add", "Sub", "Mul", "Where", "Max", "Min", "Cast", "Identity", "Trilu", "Concat", "Pad", "ScatterND"),
    *("Expand", "Tile", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Gather"),
)


def with_masks_at(model: onnx.ModelProto, depth: float, scratch: Scratch) -> onnx.ModelProto | None:
    """Set each masking number to `-depth`. No name is added.

    Returns:
        The new model, or None if it has no such number.
    """
    editor = Editor(model, scratch)
    is_changed = False
    for value in _before_softmaxes(editor):
        node = value.producer()
        if is_float_constant(value) and _holds_mask(editor.array(value)):
            editor.assign(value, _raised(editor.array(value), depth))
            is_changed = True
        elif node is not None and is_op(node, "ConstantOfShape") and "value" in node.attributes:
            filling = node.attributes["value"].as_tensor().numpy()
            if _holds_mask(filling):
                node.attributes["value"] = ir.AttrTensor("value", ir.Tensor(_raised(filling, depth)))
                is_changed = True
    return editor.finish() if is_changed else None


def _before_softmaxes(editor: Editor) -> list[Value]:
    """The values that reach a Softmax without passing through a product."""
    pending = [node.inputs[0] for node in editor.graph if is_op(node, "Softmax")]
    reached: dict[Value, None] = {}
    while pending:
        value = pending.pop()
        if value is None or value in reached:
            continue
        reached[value] = None
        node = value.producer()
        if node is not None and is_op(node, *_CARRYING):
            pending += node.inputs
    return list(reached)


def _holds_mask(array: Array) -> bool:
    return array.dtype == np.float32 and bool((array <= -SHALLOWEST_MASK).any())


def _raised(array: Array, depth: float) -> Array:
    return np.where(array <= -SHALLOWEST_MASK, np.float32(-depth), array)
