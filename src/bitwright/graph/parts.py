"""Changes the boundary of a graph, or the names in it, and leaves its operators as they are."""

from collections.abc import Callable, Iterable, Mapping

import onnx
import onnx_ir as ir

from bitwright.graph import serialized, walk
from bitwright.graph.editor import name_of


def rename(graph: ir.Graph, new_name: Callable[[str], str]) -> None:
    """Rename each tensor of a graph at any depth. Initializers keep their order."""
    graphs = [graph, *graph.subgraphs()]
    initializers = {inner: list(inner.initializers.values()) for inner in graphs}
    values: list[ir.Value | None] = []
    for inner in graphs:
        values += [*inner.inputs, *inner.outputs, *initializers[inner]]
        for node in inner:
            values += [*node.inputs, *node.outputs]
        inner.initializers.clear()  # they are kept by name, and a new name may be another's old one

    for value in walk.present(dict.fromkeys(values)):
        value.name = new_name(name_of(value))
    for inner in graphs:
        for value in initializers[inner]:
            inner.register_initializer(value)


def tag_names(graph: ir.Graph) -> dict[str, str]:
    """Rename each node to a tag such as `<n12>`, and each tensor to one such as `<t12>`.

    A runtime's optimizer builds new names out of old ones, and a tag can be found again in those.

    Returns:
        The tensors' tags, by their former names.
    """
    tags: dict[str, str] = {}
    rename(graph, lambda name: tags.setdefault(name, f"<t{len(tags) + 1}>"))
    for number, node in enumerate(walk.nodes_below(graph)):
        node.name = f"<n{number}>"
    return tags


def forget_types(nodes: Iterable[ir.Node]) -> None:
    """Drop what is noted about the results of these nodes, unless they are outputs of their graph."""
    for node in nodes:
        for value in node.outputs:
            if not value.is_graph_output():
                value.type = None
                value.shape = None
                value.doc_string = None
                value.metadata_props.clear()


def identity(source: ir.Value, name: str) -> ir.Node:
    """Make a node that gives a value, with its type, under another name. It belongs to no graph yet."""
    result = ir.Value(name=name, type=source.type, shape=source.shape)
    return ir.node("Identity", [source], outputs=[result], name="")


def keep_outputs(graph: ir.Graph, new_names: Mapping[str, str]) -> None:
    """Cut a graph down to what computes some of its outputs. It keeps all of its inputs.

    Args:
        graph: It is changed in place.
        new_names: From the name of each output to keep, to the name that it gets.
    """
    outputs = {name_of(value): value for value in graph.outputs if value.name in new_names}
    needed = walk.needed(outputs.values())
    renamed = [name for name, new_name in new_names.items() if new_name != name]
    renaming = {name: identity(outputs[name], new_names[name]) for name in renamed}
    results = outputs | {name: node.outputs[0] for name, node in renaming.items()}

    graph.outputs.clear()
    graph.remove([node for node in graph if needed.isdisjoint(node.outputs)])
    for name, value in list(graph.initializers.items()):
        if value not in needed:
            del graph.initializers[name]
    graph.extend(renaming.values())
    graph.outputs.extend(results.values())
    forget_types(graph)


def drop_unread_inputs(graph: ir.Graph) -> None:
    """Keep only the inputs that the graph's outputs depend on."""
    needed = walk.needed(graph.outputs)
    read = [value for value in graph.inputs if value in needed]
    graph.inputs.clear()
    graph.inputs.extend(read)


def exposing(proto: onnx.ModelProto, names: Iterable[str]) -> onnx.ModelProto:
    """Copy a model with these tensors as more outputs. This stops the runtime from fusing around them."""
    model = serialized.editable(proto)
    values = ir.convenience.create_value_mapping(model.graph)
    for name in names:
        if not values[name].is_graph_output():
            model.graph.outputs.append(values[name])
    return serialized.serialize(model)
