"""Raises an old model to the opset that quantization needs."""

import onnx_ir as ir

from bitwright.graph import serialized
from bitwright.graph.editor import attribute, is_op, name_of, operand

NEEDED_OPSET = 13  # the first with a scale for each channel


def raise_opset(model: ir.Model) -> ir.Model:
    """Return a conversion of the model to `NEEDED_OPSET`, or the model itself if its opset will do.

    Raises:
        InputError: If it cannot be converted.
    """
    if model.opset_imports.get("", 0) >= NEEDED_OPSET:
        return model
    _count_softmax_axes_from_end(model)
    converted = serialized.convert_opset(serialized.serialize(model), NEEDED_OPSET)
    return serialized.editable(converted)


def _count_softmax_axes_from_end(model: ir.Model) -> None:
    """A Softmax over axis -1 means the same at every opset, so the converter puts no reshaping around it."""
    ranks = serialized.inferred_ranks(serialized.serialize(model))
    for node in model.graph:
        if is_op(node, "Softmax", "LogSoftmax") and "axis" in node.attributes:
            rank = ranks.get(name_of(operand(node, 0)), 0)
            if attribute(node, "axis", -1) == rank - 1:
                node.attributes["axis"] = ir.AttrInt64("axis", -1)
