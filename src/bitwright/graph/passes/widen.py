"""Computes a half-precision model in float32, as ONNX Runtime's CPU kernels do anyway."""

import numpy as np
import onnx_ir as ir

from bitwright.graph.editor import Editor, Value, is_op
from bitwright.graph.tensors import read_tensor

_HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_TYPE_ATTRIBUTES = ("to", "dtype", "output_datatype")


def is_half(editor: Editor) -> bool:
    """Tell whether more of the weights are in half precision than in float32."""
    values = editor.graph.initializers.values()
    tensors = [value.const_value for value in values if value.const_value is not None]
    in_half = sum(tensor.size for tensor in tensors if tensor.dtype in _HALVES)
    in_float = sum(tensor.size for tensor in tensors if tensor.dtype == ir.DataType.FLOAT)
    return in_half > in_float


def widen(editor: Editor) -> None:
    """Make every half-precision tensor float32, and cast at the inputs and outputs."""
    graph = editor.graph
    half_ends: dict[Value, ir.DataType] = {}
    for value in (*graph.inputs, *graph.outputs):
        if value.dtype is not None and value.dtype in _HALVES:
            half_ends[value] = value.dtype

    for node in editor.nodes():
        _widen_attributes(editor, node)
    for value in _inner_values(editor):
        if value.const_value is not None and value.const_value.dtype in _HALVES:
            editor.assign(value, editor.array(value).astype(np.float32))
        elif value.dtype in _HALVES:
            value.dtype = ir.DataType.FLOAT

    for value, dtype in half_ends.items():
        if value.is_graph_input():
            _cast_input(editor, value)
        else:
            _cast_output(editor, value, dtype)
    _drop_idle_casts(editor)
    graph.sort()


def _inner_values(editor: Editor) -> list[Value]:
    """All values at any depth, but for the main graph's inputs."""
    values = list(editor.graph.initializers.values())
    for subgraph in editor.graph.subgraphs():
        values.extend(subgraph.inputs)
        values.extend(subgraph.initializers.values())
    for node in editor.nodes():
        values += node.outputs
    return values


def _widen_attributes(editor: Editor, node: ir.Node) -> None:
    for name, attribute in list(node.attributes.items()):
        if name in _TYPE_ATTRIBUTES and attribute.value in _HALVES:
            node.attributes[name] = ir.AttrInt64(name, int(ir.DataType.FLOAT))
        elif attribute.type == ir.AttributeType.TENSOR and attribute.value.dtype in _HALVES:
            wide = read_tensor(attribute.value, editor.scratch).astype(np.float32)
            node.attributes[name] = ir.AttrTensor(name, ir.Tensor(wide))


def _cast_input(editor: Editor, value: Value) -> None:
    uses = list(value.uses())
    widened = editor.cast(value)
    for use in uses:
        use.node.replace_input_with(use.idx, widened)


def _cast_output(editor: Editor, value: Value, dtype: ir.DataType) -> None:
    narrowed = editor.cast(value, dtype)
    narrowed.name = editor.give_up_name(value)
    narrowed.dtype = dtype
    narrowed.shape = value.shape
    outputs = editor.graph.outputs
    outputs[outputs.index(value)] = narrowed


def _drop_idle_casts(editor: Editor) -> None:
    """A cast of a weight to the type that it now has would hide the weight."""
    for node in editor.nodes():
        if not is_op(node, "Cast"):
            continue
        source = node.inputs[0]
        if source is None or source.const_value is None:
            continue
        if source.dtype == node.attributes["to"].value:
            node.op_type = "Identity"
            node.attributes.clear()
