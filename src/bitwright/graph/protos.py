"""Walks over a serialized graph and its subgraphs."""

from collections.abc import Callable, Iterable, Iterator, Mapping

import onnx

DEFAULT_DOMAINS = ("", "ai.onnx")


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def nodes_below(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from nodes_below(graph.node)


def all_nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    for owner in (model.graph, *model.functions):
        yield from nodes_below(owner.node)


def all_graphs(model: onnx.ModelProto) -> Iterator[onnx.GraphProto]:
    yield model.graph
    for node in all_nodes(model):
        yield from subgraphs(node)


def all_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Initializers and attribute tensors, at any depth."""
    for graph in all_graphs(model):
        yield from graph.initializer
        for sparse in graph.sparse_initializer:
            yield from (sparse.values, sparse.indices)
    for node in all_nodes(model):
        for attribute in node.attribute:
            if attribute.HasField("t"):
                yield attribute.t
            if attribute.HasField("sparse_tensor"):
                yield from (attribute.sparse_tensor.values, attribute.sparse_tensor.indices)
            yield from attribute.tensors


def reads(node: onnx.NodeProto) -> list[str]:
    """Every name that a node reads, its subgraphs' too."""
    names = [name for inner in nodes_below([node]) for name in inner.input]
    names += [out.name for inner in nodes_below([node]) for graph in subgraphs(inner) for out in graph.output]
    return [name for name in dict.fromkeys(names) if name]


def opset(model: onnx.ModelProto) -> int:
    return max((entry.version for entry in model.opset_import if entry.domain in DEFAULT_DOMAINS), default=0)


def is_external(tensor: onnx.TensorProto) -> bool:
    return bool(tensor.data_location == onnx.TensorProto.EXTERNAL)


def placement(tensor: onnx.TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def place(tensor: onnx.TensorProto, location: str, offset: int, length: int) -> None:
    """Make a tensor refer to a stretch of a file."""
    tensor.ClearField("raw_data")
    tensor.ClearField("external_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in (("location", location), ("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))


def embed(tensor: onnx.TensorProto, raw: bytes) -> None:
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")
    tensor.raw_data = raw


def copy_of(model: onnx.ModelProto) -> onnx.ModelProto:
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    return copy


def in_flow_order(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """The file's own order, mended where a tool left a node ahead of what it reads."""
    nodes = list(graph.node)
    makers = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    ordered: list[onnx.NodeProto] = []
    entered: set[int] = set()
    pending = [(index, False) for index in reversed(range(len(nodes)))]
    while pending:
        index, ready = pending.pop()
        if ready:
            ordered.append(nodes[index])
        elif index not in entered:
            entered.add(index)
            pending.append((index, True))
            pending += [(makers[name], False) for name in reads(nodes[index]) if name in makers]
    return ordered


def needed(graph: onnx.GraphProto, results: Iterable[str]) -> set[str]:
    """These names, and all that they are computed from."""
    found = set(results)
    for node in reversed(in_flow_order(graph)):
        found.update(() if found.isdisjoint(node.output) else reads(node))
    return found


def renamed(graph: onnx.GraphProto, rename: Callable[[str], str]) -> onnx.GraphProto:
    """A copy with new names for its tensors, at any depth."""
    (copy := onnx.GraphProto()).CopyFrom(graph)
    for each in (copy, *(inner for node in nodes_below(copy.node) for inner in subgraphs(node))):
        sparse = (tensor.values for tensor in each.sparse_initializer)
        for value in (*each.input, *each.output, *each.initializer, *each.value_info, *sparse):
            value.name = rename(value.name)
    for node in nodes_below(copy.node):
        for names in (node.input, node.output):
            names[:] = [name and rename(name) for name in names]
    return copy


def with_graph(model: onnx.ModelProto, graph: onnx.GraphProto) -> onnx.ModelProto:
    (copy := copy_of(model)).graph.CopyFrom(graph)
    return copy


def tagged(model: onnx.ModelProto) -> tuple[onnx.ModelProto, dict[str, str]]:
    """A copy with a tag for each name, and the tensors' tags.

    The optimizer builds new names out of old ones, and a tag can be found again in those.
    """
    tags = {"": ""}
    copy = with_graph(model, renamed(model.graph, lambda name: tags.setdefault(name, f"<t{len(tags)}>")))
    for number, node in enumerate(nodes_below(copy.graph.node)):
        node.name = f"<n{number}>"
    return copy, tags


def prefixed(model: onnx.ModelProto, prefix: str) -> onnx.ModelProto:
    """A copy with a prefix on the name of each tensor."""
    return with_graph(model, renamed(model.graph, lambda name: prefix + name))


def leading_to(model: onnx.ModelProto, results: Mapping[str, str]) -> onnx.ModelProto:
    """What computes some of the model's outputs, each under the new name that it maps to."""
    graph = model.graph
    names = needed(graph, results)
    nodes = [node for node in graph.node if not names.isdisjoint(node.output)]
    nodes += [onnx.helper.make_node("Identity", [old], [new]) for old, new in results.items()]
    weights = [tensor for tensor in graph.initializer if tensor.name in names]
    kept = [value for value in graph.output if value.name in results]
    outputs = [onnx.ValueInfoProto(name=results[value.name], type=value.type) for value in kept]
    return with_graph(model, onnx.helper.make_graph(nodes, graph.name, graph.input, outputs, weights))


def without_unread_inputs(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy that takes only the inputs which its outputs depend on."""
    copy = copy_of(model)
    names = needed(model.graph, [value.name for value in model.graph.output])
    del copy.graph.input[:]
    copy.graph.input.extend(value for value in model.graph.input if value.name in names)
    return copy


def exposing(model: onnx.ModelProto, names: Iterable[str]) -> onnx.ModelProto:
    """A copy with more outputs. This stops the runtime from fusing around them."""
    copy = copy_of(model)
    present = {value.name for value in model.graph.output}
    copy.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names if name not in present)
    return copy
