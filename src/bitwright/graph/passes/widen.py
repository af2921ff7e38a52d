"""Computes a half-precision model in float32, as ONNX Runtime's CPU kernels do anyway."""

import numpy as np
import onnx_ir as ir

from bitwright.graph.editor import Editor, is_op, name_of
from bitwright.graph.tensors import read_tensor

HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_TYPE_ATTRIBUTES = ("to", "dtype", "output_datatype")


def is_half(editor: Editor) -> bool:
    """Whether half precision holds most of the weights."""
    tensors = [v.const_value for v in editor.graph.initializers.values() if v.const_value is not None]
    half = sum(tensor.size for tensor in tensors if tensor.dtype in HALVES)
    return half > sum(tensor.size for tensor in tensors if tensor.dtype == ir.DataType.FLOAT)


def widen(editor: Editor) -> None:
    """Make every half-precision tensor float32, and cast at the inputs and outputs."""
    graph = editor.graph
    outer = {value: value.dtype for value in (*graph.inputs, *graph.outputs) if value.dtype in HALVES}
    inner = [value for below in graph.subgraphs() for value in (*below.inputs, *below.initializers.values())]
    for node in editor.nodes():
        inner += node.outputs
        for name, attr in list(node.attributes.items()):
            if name in _TYPE_ATTRIBUTES and attr.value in HALVES:
                node.attributes[name] = ir.AttrInt64(name, int(ir.DataType.FLOAT))
            elif attr.type == ir.AttributeType.TENSOR and attr.value.dtype in HALVES:
                wide = read_tensor(attr.value, editor.scratch).astype(np.float32)
                node.attributes[name] = ir.AttrTensor(name, ir.Tensor(wide))
    for value in (*graph.initializers.values(), *inner):
        if value.const_value is not None and value.const_value.dtype in HALVES:
            editor.assign(value, editor.array(value).astype(np.float32))
        elif value.dtype in HALVES:
            value.dtype = ir.DataType.FLOAT
    for value, dtype in outer.items():
        assert dtype is not None
        if value.is_graph_input():
            uses, widened = list(value.uses()), editor.cast(value)
            for use in uses:
                use.node.replace_input_with(use.idx, widened)
        else:
            name, narrowed = name_of(value), editor.cast(value, dtype)
            value.name = editor.fresh_name()
            narrowed.name, narrowed.dtype, narrowed.shape = name, dtype, value.shape
            graph.outputs[graph.outputs.index(value)] = narrowed
    for node in editor.nodes():  # a cast of a weight to what it now is would hide the weight
        source = node.inputs[0] if is_op(node, "Cast") else None
        if source is not None and source.const_value and source.dtype == node.attributes["to"].value:
            node.op_type = "Identity"
            node.attributes.clear()
    graph.sort()
