"""The Flatten and the Reshape that raising a model to opset 13 puts around a Softmax."""

import onnx
import onnx_ir as ir

from bitwright.graph import serialized
from bitwright.graph.editor import Editor, Value, attribute, is_op, name_of, operand, sole_user
from bitwright.support.scratch import Scratch

_RESHAPE_HAS_RANK_SINCE = 14  # the opset from which ONNX infers the rank of a Reshape to a computed shape


def softmax_wrapped_by(flatten: ir.Node) -> tuple[ir.Node, Value] | None:
    """Match a Flatten, a Softmax and a Reshape back, and return the Softmax and the original shape."""
    if not is_op(flatten, "Flatten") or attribute(flatten, "axis", 1) < 1:
        return None
    softmax = sole_user(flatten.outputs[0])
    if softmax is None or not is_op(softmax, "Softmax", "LogSoftmax") or attribute(softmax, "axis", -1) != -1:
        return None
    reshape = sole_user(softmax.outputs[0])
    if reshape is None or not is_op(reshape, "Reshape"):
        return None
    shape = operand(reshape, 1).producer()
    if shape is None or not is_op(shape, "Shape") or operand(shape, 0) is not operand(flatten, 0):
        return None
    return softmax, shape.outputs[0]


def unwrap_softmaxes(model: onnx.ModelProto, scratch: Scratch) -> onnx.ModelProto:
    """Remove the wrapping of each Softmax that is known to run over the last axis alone. No name is added."""
    editor = Editor(model, scratch)
    wrapped = {node: softmax_wrapped_by(node) for node in editor.graph}
    if not any(wrapped.values()):
        return model
    version = max(editor.opset, _RESHAPE_HAS_RANK_SINCE)
    ranks = serialized.inferred_ranks(serialized.convert_opset(model, version))

    for flatten, match in wrapped.items():
        if match is None:
            continue
        softmax, _ = match
        scores = operand(flatten, 0)
        if ranks.get(name_of(scores)) != attribute(flatten, "axis", 1) + 1:
            continue
        probabilities = softmax.outputs[0]
        (reshape,) = probabilities.consumers()
        softmax.replace_input_with(0, scores)
        reshape.outputs[0].replace_all_uses_with(probabilities, replace_graph_outputs=True)
        probabilities.name = reshape.outputs[0].name
        probabilities.shape = reshape.outputs[0].shape
        editor.graph.remove(reshape, safe=True)
    return editor.finish()
