"""Keeps ONNX Runtime from fusions that are slower than their parts."""

import onnx_ir as ir

from bitwright.graph.editor import Editor, is_op, users

FLOAT = ir.DataType.FLOAT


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
