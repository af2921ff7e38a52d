"""Inputs that have a default value: an initializer of the same name, which a caller may override."""

import math

import onnx
import onnx_ir as ir

from bitwright.graph.editor import Editor, Value, is_op

_FIRST_IR_WITH_DEFAULTS = 4  # before it, every initializer had to be listed as an input
_PRODUCTS = ("MatMul", "Gemm", "Conv", "ConvTranspose", "Gather", "LSTM", "GRU", "RNN")
# The range of what these give does not follow the range of what they take.
_BOUNDED = (
    *("LayerNormalization", "RMSNormalization", "InstanceNormalization", "GroupNormalization"),
    *("LpNormalization", "Softmax", "Sigmoid", "Tanh", "Shape", "Size"),
)


def optional_inputs(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    """The inputs whose default a caller is meant to override, and not those that only stand for weights."""
    if model.ir_version < _FIRST_IR_WITH_DEFAULTS:
        return []
    graph = model.graph
    defaults = {tensor.name: tensor for tensor in graph.initializer}
    outputs = {value.name for value in graph.output}
    listed = [value for value in graph.input if value.name in defaults and value.name not in outputs]
    if _lists_its_weights(graph):
        return [value for value in listed if _has_free_axis(value)]
    return listed


def _lists_its_weights(graph: onnx.GraphProto) -> bool:
    """Most will do, by count and by size, since an optimizer does not list the weights that it makes."""
    inputs = {value.name for value in graph.input}
    matrices = [tensor for tensor in graph.initializer if sum(length > 1 for length in tensor.dims) > 1]
    sizes = [math.prod(tensor.dims) for tensor in matrices]
    listed_sizes = [math.prod(tensor.dims) for tensor in matrices if tensor.name in inputs]
    return 2 * len(listed_sizes) > len(sizes) and 2 * sum(listed_sizes) > sum(sizes)


def _has_free_axis(value: onnx.ValueInfoProto) -> bool:
    return any(not axis.HasField("dim_value") for axis in value.type.tensor_type.shape.dim)


def unlist_weights(model: ir.Model, optional: set[str]) -> None:
    """Take every initializer but the `optional` ones off the list of inputs."""
    graph = model.graph
    kept = [value for value in graph.inputs if not value.is_initializer() or value.name in optional]
    graph.inputs.clear()
    graph.inputs.extend(kept)


def read_defaults_once(editor: Editor) -> None:
    """Let one Identity at the start read each optional input.

    The model's later slices are then handed that node's result, and never wait for an input that is not fed.
    """
    for value in editor.defaults:
        uses = list(value.uses())
        copy = editor.op("Identity", value)
        for use in uses:
            use.node.replace_input_with(use.idx, copy)
        node = copy.producer()
        assert node is not None
        editor.graph.remove(node)
        editor.graph.insert_before(editor.graph[0], node)


def first_readers(editor: Editor) -> set[ir.Node]:
    """The first nodes with weights that each optional input reaches, unless a norm comes before them.

    Samples that leave the input at its default say nothing of the values that these nodes will get.
    """
    readers: set[ir.Node] = set()
    reached: set[Value] = set()
    pending = list(_from_defaults_alone(editor))
    while pending:
        value = pending.pop()
        if value in reached:
            continue
        reached.add(value)
        for use in value.uses():
            if is_op(use.node, *_PRODUCTS) and _has_weights(use.node):
                readers.add(use.node)
            elif not is_op(use.node, *_BOUNDED):
                pending += use.node.outputs
    return readers


def _from_defaults_alone(editor: Editor) -> set[Value]:
    """The optional inputs, and what is computed from nothing but them and constants."""
    found = set(editor.defaults)
    for node in editor.graph:
        variables = {value for value in node.inputs if value is not None and value.const_value is None}
        if variables and variables <= found and not is_op(node, "Shape", "Size"):
            found.update(node.outputs)
    return found


def _has_weights(node: ir.Node) -> bool:
    operands = node.inputs[:1] if is_op(node, "Gather") else node.inputs[:2]
    return any(value is not None and value.const_value is not None for value in operands)
