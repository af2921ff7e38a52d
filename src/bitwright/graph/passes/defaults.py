"""Inputs that have a default value: an initializer of the same name, which a caller may override."""

import math

import onnx_ir as ir

from bitwright.graph.editor import Editor, Value, constant_shape, is_op

_FIRST_IR_WITH_DEFAULTS = 4  # before it, every initializer had to be listed as an input
_PRODUCTS = ("MatMul", "Gemm", "Conv", "ConvTranspose", "Gather", "LSTM", "GRU", "RNN")
# The range of what these give does not follow the range of what they take.
_BOUNDED = (
    *("LayerNormalization", "RMSNormalization", "InstanceNormalization", "GroupNormalization"),
    *("LpNormalization", "Softmax", "Sigmoid", "Tanh", "Shape", "Size"),
)


def optional_inputs(model: ir.Model) -> list[Value]:
    """List the inputs whose default a caller is meant to override, but not those that stand for weights."""
    if model.ir_version < _FIRST_IR_WITH_DEFAULTS:
        return []
    listed = [value for value in model.graph.inputs if value.is_initializer() and not value.is_graph_output()]
    if _lists_its_weights(model.graph):
        return [value for value in listed if _has_free_axis(value)]
    return listed


def _lists_its_weights(graph: ir.Graph) -> bool:
    """Most will do, by count and by size, since an optimizer does not list the weights that it makes."""
    sizes = []
    listed_sizes = []
    for value in graph.initializers.values():
        shape = constant_shape(value) or ()
        long_axes = [length for length in shape if length > 1]
        if len(long_axes) > 1:
            sizes.append(math.prod(shape))
            if value.is_graph_input():
                listed_sizes.append(math.prod(shape))
    return 2 * len(listed_sizes) > len(sizes) and 2 * sum(listed_sizes) > sum(sizes)


def _has_free_axis(value: Value) -> bool:
    return value.shape is not None and not value.shape.is_static()


def unlist_weights(model: ir.Model) -> None:
    """Take every initializer off the list of inputs, but for the `optional_inputs`."""
    graph = model.graph
    optional = optional_inputs(model)
    kept = [value for value in graph.inputs if not value.is_initializer() or value in optional]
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
    """Find the first nodes with weights that each optional input reaches, unless a norm comes before them.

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
    derived = set(editor.defaults)
    for node in editor.graph:
        variables = {value for value in node.inputs if value is not None and value.const_value is None}
        if variables and variables <= derived and not is_op(node, "Shape", "Size"):
            derived.update(node.outputs)
    return derived


def _has_weights(node: ir.Node) -> bool:
    operands = node.inputs[:1] if is_op(node, "Gather") else node.inputs[:2]
    return any(value is not None and value.const_value is not None for value in operands)
