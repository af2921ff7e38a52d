"""A merged decoder: one If, whose branches are the first step and the cached steps.

Laid side by side in one graph, the branches' operators are uses of the same weights like any others. The
graph is edited in that form, and each operator goes back into its branch at the end.
"""

import hashlib
from collections.abc import Iterable, Mapping

import numpy as np
import onnx
from onnx import helper, numpy_helper

from bitwright.graph import protos
from bitwright.graph.tensors import tensor_bytes
from bitwright.records import Tensors
from bitwright.support.errors import InputError
from bitwright.support.scratch import Scratch

FLAG = "use_cache_branch"
FIRST, CACHED = "f/", "c/"
"""What each branch's names begin with, once they lie side by side."""
_ABSENT = "no "
_PREFIXES = {"else_branch": FIRST, "then_branch": CACHED}


def is_merged(model: onnx.ModelProto) -> bool:
    last, outputs = model.graph.node[-1], [value.name for value in model.graph.output]
    branches = {x.name: len(x.g.output) for x in last.attribute}
    whole = list(last.output) == outputs and branches == dict.fromkeys(_PREFIXES, len(outputs))
    return last.op_type == "If" and list(last.input) == [FLAG] and whole


def is_cached_step(inputs: Tensors) -> bool:
    """Whether these inputs take a merged decoder's branch for cached steps."""
    return bool(np.any(inputs.get(FLAG, False)))


def _add_branch(flat: onnx.GraphProto, branch: onnx.GraphProto, prefix: str, results: Iterable[str]) -> None:
    made = {name for node in branch.node for name in node.output}
    taken, ends = (
        {x.name for x in (*flat.initializer, *flat.input)},
        dict(zip(results, branch.output, strict=True)),
    )
    names = {
        name: f"{prefix}.{name}" for name in made | ({x.name for x in branch.initializer} & taken) if name
    }
    names |= {value.name: prefix + result for result, value in ends.items() if value.name in made}
    own = protos.renamed(branch, lambda name: names.get(name, name))
    flat.node.extend(own.node)
    flat.initializer.extend(own.initializer)
    for result, value in zip(ends, own.output, strict=True):
        if value.name != prefix + result:
            flat.node.add(op_type="Identity", input=[value.name], output=[prefix + result])
        flat.output.add(name=prefix + result).type.CopyFrom(value.type)


def _pooled(graph: onnx.GraphProto, scratch: Scratch) -> onnx.GraphProto:
    """With each distinct initializer once."""
    pool, names = dict[object, onnx.TensorProto](), dict[str, str]()
    for tensor in graph.initializer:
        if place := protos.placement(tensor):
            raw = scratch.read(int(place["offset"]), int(place["length"]))
        else:
            raw = numpy_helper.to_array(tensor).tobytes()
        names[tensor.name] = pool.setdefault(
            (tensor.data_type, *tensor.dims, hashlib.sha256(raw).digest()), tensor
        ).name
    light = helper.make_graph(graph.node, graph.name, graph.input, graph.output, list(pool.values()))
    return protos.renamed(light, lambda name: names.get(name, name))


def side_by_side(merged: onnx.ModelProto, scratch: Scratch) -> onnx.ModelProto:
    (*common, switch), weights = merged.graph.node, merged.graph.initializer
    inputs = [value for value in merged.graph.input if all(value.name != x.name for x in weights)]
    flat = helper.make_graph(common, merged.graph.name, inputs, [], weights)
    for branch in switch.attribute:
        _add_branch(flat, branch.g, _PREFIXES[branch.name], switch.output)
    return protos.with_graph(merged, _pooled(flat, scratch))


def in_branches(flat: onnx.ModelProto, outputs: Iterable[onnx.ValueInfoProto]) -> onnx.ModelProto:
    """Undoes `side_by_side`. Constants stay outside the If, so that they are stored and unpacked once."""
    graph, model, branches = flat.graph, protos.copy_of(flat), {}
    varying = {value.name for value in graph.input}
    for node in graph.node:
        varying.update(() if varying.isdisjoint(protos.reads(node)) else node.output)
    varying.update(value.name for value in graph.output)
    ends = {prefix: [x for x in graph.output if x.name.startswith(prefix)] for prefix in (FIRST, CACHED)}
    needed = {prefix: protos.needed(graph, [x.name for x in values]) for prefix, values in ends.items()}

    def home(node: onnx.NodeProto) -> list[str]:
        return [x for x in needed if node.output[0] in varying and not needed[x].isdisjoint(node.output)]

    for key, prefix in _PREFIXES.items():
        branch = helper.make_graph([x for x in graph.node if home(x) == [prefix]], key, [], ends[prefix])
        made = {name for node in branch.node for name in node.output}
        for value in branch.output:
            if value.name not in made:
                branch.node.add(op_type="Identity", input=[value.name], output=[f"{value.name}/"])
                value.name += "/"
        branches[key] = branch
    del model.graph.node[:], model.graph.output[:], model.graph.value_info[:]
    model.graph.output.extend(outputs)
    model.graph.node.extend(node for node in graph.node if len(home(node)) != 1)
    switch = model.graph.node.add(op_type="If", input=[FLAG], output=[x.name for x in model.graph.output])
    switch.attribute.extend(helper.make_attribute(key, branch) for key, branch in branches.items())
    return model


def _absent(value: onnx.ValueInfoProto, inputs: Mapping[str, onnx.ValueInfoProto]) -> onnx.TensorProto:
    """What a cached step gives in place of the encoder's keys and values, which its caller keeps."""
    if (past := inputs.get(value.name.replace("present", "past_key_values"))) is None:
        raise InputError(
            f"The cached decoder neither gives nor takes {value.name!r}. Export both decoders again."
        )
    kind = past.type.tensor_type
    shape = [0, *(axis.dim_value or 1 for axis in kind.shape.dim[1:])]
    return numpy_helper.from_array(
        np.zeros(shape, helper.tensor_dtype_to_np_dtype(kind.elem_type)), _ABSENT + value.name
    )


def merge(first: onnx.ModelProto, cached: onnx.ModelProto, scratch: Scratch) -> onnx.ModelProto:
    """A merged decoder from the two that it would otherwise be."""
    weights = {tensor.name for model in (first, cached) for tensor in model.graph.initializer}
    inputs = {x.name: x for model in (first, cached) for x in model.graph.input if x.name not in weights}
    inputs |= {value.name: value for value in first.graph.input if value.name in inputs}
    flag = helper.make_tensor_value_info(FLAG, onnx.TensorProto.BOOL, [1])
    flat, results = (
        helper.make_graph([], "decoder", [*inputs.values(), flag], []),
        [x.name for x in first.graph.output],
    )
    for graph, prefix in ((first.graph, FIRST), (cached.graph, CACHED)):
        given = {value.name: value for value in graph.output}
        absent = [_absent(value, inputs) for value in first.graph.output if value.name not in given]
        given |= {
            x.name.removeprefix(_ABSENT): helper.make_tensor_value_info(x.name, x.data_type, x.dims)
            for x in absent
        }
        ends = [given[name] for name in results]
        _add_branch(
            flat, helper.make_graph(graph.node, "", [], ends, [*graph.initializer, *absent]), prefix, results
        )
    flat = _pooled(flat, scratch)
    both, before, later = (sum(map(tensor_bytes, x.initializer)) for x in (flat, first.graph, cached.graph))
    if both > before + later / 2 or protos.opset(first) != protos.opset(cached):
        raise InputError(
            "The two decoders' weights differ, so they are of different models. Export both again."
        )
    return in_branches(protos.with_graph(first, flat), first.graph.output)
