"""A merged decoder: one If, whose branches are the first step and the cached steps.

Laid side by side in one graph, the branches' operators are uses of the same weights like any others. The
graph is edited in that form, and each operator goes back into its branch at the end.
"""

import hashlib
from collections.abc import Mapping, Sequence

import numpy as np
import onnx
import onnx_ir as ir

from bitwright.graph import parts, serialized, walk
from bitwright.graph.editor import Value, name_of
from bitwright.graph.tensors import read_bytes
from bitwright.records import Tensors
from bitwright.support.errors import InputError
from bitwright.support.scratch import Scratch

FLAG = "use_cache_branch"
"""The input that picks the branch."""
FIRST = "f/"
"""Begins the names of the first step's tensors, once the branches lie side by side."""
CACHED = "c/"
"""Begins the names of a cached step's tensors."""
_PREFIXES = {"else_branch": FIRST, "then_branch": CACHED}
# Two decoders are of one model if the first also holds this share of the cached one's weights. Set by hand.
_LEAST_SHARED = 0.5


def is_merged(model: onnx.ModelProto) -> bool:
    """Tell whether all outputs of a model come from one last If on the input `FLAG`."""
    if FLAG not in serialized.input_names(model):
        return False
    graph = serialized.view(model).graph
    last = graph[-1]
    if last.op_type != "If" or walk.names(last.inputs) != [FLAG] or set(last.attributes) != set(_PREFIXES):
        return False
    counts = [len(branch.outputs) for branch in walk.subgraphs(last)]
    return list(last.outputs) == list(graph.outputs) and counts == [len(graph.outputs)] * len(_PREFIXES)


def is_cached_step(inputs: Tensors) -> bool:
    """Tell whether these inputs take a merged decoder's branch for cached steps."""
    return bool(np.any(inputs.get(FLAG, False)))


def side_by_side(merged: onnx.ModelProto, scratch: Scratch) -> onnx.ModelProto:
    """Lay a merged decoder's branches into its main graph, with each distinct weight once.

    Returns:
        A model without the If. It has each output twice: after `FIRST`, and after `CACHED`.
    """
    model = serialized.editable(merged)
    outer = model.graph
    switch = outer[-1]
    inputs = [value for value in outer.inputs if not value.is_initializer()]
    outer.remove(switch)
    nodes, weights = _dismantle(outer)

    flat = ir.Graph(
        inputs, [], nodes=nodes, initializers=weights, name=outer.name, opset_imports=model.opset_imports
    )
    for key, attribute in switch.attributes.items():
        branch = attribute.as_graph()
        results = dict(zip(walk.names(switch.outputs), branch.outputs, strict=True))
        _add_branch(flat, branch, _PREFIXES[key], results)
    _pool_weights(flat, scratch)
    parts.forget_types(flat)
    model.graph = flat
    return serialized.serialize(model)


def _dismantle(graph: ir.Graph) -> tuple[list[ir.Node], list[Value]]:
    """Empty a graph and return its nodes and initializers, still connected, for another graph to take."""
    nodes = list(graph)
    weights = list(graph.initializers.values())
    graph.inputs.clear()
    graph.outputs.clear()
    graph.initializers.clear()
    graph.remove(nodes)
    return nodes, weights


def _add_branch(flat: ir.Graph, branch: ir.Graph, prefix: str, results: Mapping[str, Value]) -> None:
    """Move a branch into `flat`. `results` are the branch's values for the decoder's outputs, by name."""
    nodes, weights = _dismantle(branch)
    taken = {*flat.initializers, *walk.names(flat.inputs)}
    for weight in weights:
        if weight.name in taken:
            weight.name = f"{prefix}.{weight.name}"
        flat.register_initializer(weight)

    made: set[Value] = set()
    for node in nodes:
        made.update(walk.present(node.outputs))
    for value in made:
        value.name = f"{prefix}.{value.name}"
    for name, value in results.items():
        if value in made:
            value.name = prefix + name
    flat.extend(nodes)

    for name, value in results.items():
        if value.name == prefix + name:
            flat.outputs.append(value)
        else:
            copy = parts.identity(value, prefix + name)
            flat.append(copy)
            flat.outputs.append(copy.outputs[0])


def _pool_weights(graph: ir.Graph, scratch: Scratch) -> None:
    """Keep only the first of each set of equal initializers."""
    pool: dict[tuple[ir.DataType, tuple[int, ...], bytes], Value] = {}
    for name, value in list(graph.initializers.items()):
        tensor = value.const_value
        assert tensor is not None
        digest = hashlib.sha256(read_bytes(tensor, scratch)).digest()
        first = pool.setdefault((tensor.dtype, tuple(tensor.shape.numpy()), digest), value)
        if first is not value:
            value.replace_all_uses_with(first)
            del graph.initializers[name]


def into_branches(flat: ir.Graph, outputs: Sequence[Value]) -> None:
    """Undo `side_by_side`, in place. Constants stay outside the If, to be stored and unpacked only once.

    Args:
        flat: The graph, with its nodes in order.
        outputs: The decoder's outputs, as values that belong to no graph.
    """
    varying = set(flat.inputs)
    for node in flat:
        # A DequantizeLinear is never folded, and is only fused with a product in the same graph.
        if node.op_type == "DequantizeLinear" or not varying.isdisjoint(walk.reads(node)):
            varying.update(node.outputs)
    varying.update(flat.outputs)

    results = {}
    needing = {}
    for key, prefix in _PREFIXES.items():
        results[key] = [value for value in flat.outputs if name_of(value).startswith(prefix)]
        needing[key] = walk.needed(results[key])
    own_nodes: dict[str, list[ir.Node]] = {key: [] for key in _PREFIXES}
    for node in flat:
        keys = [key for key in _PREFIXES if not needing[key].isdisjoint(node.outputs)]
        if node.outputs[0] in varying and len(keys) == 1:
            own_nodes[keys[0]].append(node)

    parts.forget_types(flat)
    flat.outputs.clear()
    branches = {key: _split_off(flat, key, own_nodes[key], results[key]) for key in _PREFIXES}
    flag = next(value for value in flat.inputs if value.name == FLAG)
    flat.append(ir.node("If", [flag], branches, outputs=outputs, name=""))
    flat.outputs.extend(outputs)


def _split_off(flat: ir.Graph, name: str, nodes: Sequence[ir.Node], results: Sequence[Value]) -> ir.Graph:
    """Move nodes out of `flat` into a branch. A branch must make each of its outputs itself."""
    flat.remove(nodes)
    branch = ir.Graph([], [], nodes=nodes, name=name)
    for value in results:
        if value.producer() in nodes:
            branch.outputs.append(value)
        else:
            copy = parts.identity(value, f"{value.name}/")
            branch.append(copy)
            branch.outputs.append(copy.outputs[0])
    return branch


def merge(first_step: onnx.ModelProto, cached_step: onnx.ModelProto, scratch: Scratch) -> onnx.ModelProto:
    """Make a merged decoder from the decoders for the first step and for a cached step.

    Raises:
        InputError: If the two are not of one model.
    """
    model = serialized.editable(first_step)
    first = model.graph
    cached = serialized.editable(cached_step).graph
    most_bytes = _weight_bytes(first) + (1 - _LEAST_SHARED) * _weight_bytes(cached)
    names = walk.names(first.outputs)
    inputs = _share_inputs(first, cached)
    first_results = _results(first, names, inputs)
    cached_results = _results(cached, names, inputs)
    for step in (first, cached):  # a value can be the input or the output of only one graph
        step.inputs.clear()
        step.outputs.clear()

    flag = ir.Value(name=FLAG, type=ir.TensorType(ir.DataType.BOOL), shape=ir.Shape([1]))
    flat = ir.Graph([*inputs.values(), flag], [], nodes=[], name="decoder", opset_imports=model.opset_imports)
    _add_branch(flat, first, FIRST, first_results)
    _add_branch(flat, cached, CACHED, cached_results)
    _pool_weights(flat, scratch)
    if _weight_bytes(flat) > most_bytes or serialized.opset(first_step) != serialized.opset(cached_step):
        raise InputError(
            "The two decoders' weights differ, so they are of different models. Export both again."
        )

    into_branches(flat, serialized.declared_outputs(first_step))
    model.graph = flat
    return serialized.serialize(model)


def _weight_bytes(graph: ir.Graph) -> int:
    tensors = [value.const_value for value in graph.initializers.values()]
    return sum(tensor.nbytes for tensor in tensors if tensor is not None)


def _share_inputs(first: ir.Graph, cached: ir.Graph) -> dict[str, Value]:
    """Make the cached step read the first step's input where both have one, and return all by name."""
    weights = {*first.initializers, *cached.initializers}
    inputs: dict[str, Value] = {}
    for value in (*first.inputs, *cached.inputs):
        if value.name not in weights:
            shared = inputs.setdefault(name_of(value), value)
            for use in list(value.uses()):
                use.node.replace_input_with(use.idx, shared)
    return inputs


def _results(step: ir.Graph, names: Sequence[str], inputs: Mapping[str, Value]) -> dict[str, Value]:
    """A step's value for each of the merged decoder's outputs. What it lacks is added as an empty weight."""
    given = {name_of(value): value for value in step.outputs}
    for name in names:
        if name not in given:
            given[name] = _empty_cache(name, inputs)
            step.register_initializer(given[name])
    return {name: given[name] for name in names}


def _empty_cache(output: str, inputs: Mapping[str, Value]) -> Value:
    """What a cached step gives in place of the encoder's keys and values, which its caller keeps."""
    past = inputs.get(output.replace("present", "past_key_values"))
    if past is None or past.dtype is None:
        raise InputError(
            f"The cached decoder neither gives nor takes {output!r}. Export both decoders again."
        )
    shape = [0]
    for axis in list(past.shape or ())[1:]:
        if isinstance(axis, int) and axis > 0:
            shape.append(axis)
        else:
            shape.append(1)
    tensor = ir.Tensor(np.zeros(shape, past.dtype.numpy()))
    return ir.Value(name=f"no {output}", type=past.type, shape=tensor.shape, const_value=tensor)
