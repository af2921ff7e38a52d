"""Walks over a graph and its subgraphs."""

from collections.abc import Iterable, Iterator

import onnx_ir as ir


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    """Return the graphs that are a node's own attributes, such as an If's branches."""
    graphs: list[ir.Graph] = []
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH and not attribute.is_ref():
            graphs.append(attribute.as_graph())
        elif attribute.type == ir.AttributeType.GRAPHS and not attribute.is_ref():
            graphs += attribute.as_graphs()
    return graphs


def nodes_below(nodes: Iterable[ir.Node]) -> Iterator[ir.Node]:
    """Yield each node, and right after it the nodes of its subgraphs at any depth."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from nodes_below(graph)


def all_nodes(model: ir.Model) -> Iterator[ir.Node]:
    """Yield the nodes of the main graph and then those of the model's functions, at any depth."""
    yield from nodes_below(model.graph)
    for function in model.functions.values():
        yield from nodes_below(function)


def present(values: Iterable[ir.Value | None]) -> list[ir.Value]:
    """Leave out the optional inputs or outputs that a node does without."""
    return [value for value in values if value is not None and value.name]


def names(values: Iterable[ir.Value | None]) -> list[str]:
    """Return the names of the values that are present."""
    return [value.name for value in values if value is not None and value.name]


def made_by(nodes: Iterable[ir.Node]) -> set[str]:
    """Return the names of these nodes' own results."""
    made: set[str] = set()
    for node in nodes:
        made.update(names(node.outputs))
    return made


def reads(node: ir.Node) -> list[ir.Value]:
    """List once each value that a node reads, or that is read or given as an output within its subgraphs."""
    inputs: list[ir.Value | None] = []
    results: list[ir.Value] = []
    for inner in nodes_below([node]):
        inputs += inner.inputs
        for graph in subgraphs(inner):
            results.extend(graph.outputs)
    return present(dict.fromkeys([*inputs, *results]))


def reads_from_outside(node: ir.Node) -> list[ir.Value]:
    """List what a node `reads`, without the values that belong to its own subgraphs."""
    own_graphs: set[ir.Graph] = set()
    for inner in nodes_below([node]):
        own_graphs.update(subgraphs(inner))
    return [value for value in reads(node) if value.graph not in own_graphs]


def in_flow_order(graph: ir.Graph) -> list[ir.Node]:
    """List a graph's own nodes in their order, mended where a tool left a node ahead of what it reads."""
    ordered = []
    entered: set[ir.Node] = set()
    pending = [(node, False) for node in reversed(graph)]
    while pending:
        node, is_ready = pending.pop()
        if is_ready:
            ordered.append(node)
        elif node not in entered:
            entered.add(node)
            pending.append((node, True))
            for value in reads(node):
                producer = value.producer()
                if producer is not None and producer.graph is graph:
                    pending.append((producer, False))
    return ordered


def needed(results: Iterable[ir.Value]) -> set[ir.Value]:
    """Return these values, and all that they are computed from."""
    reached: set[ir.Value] = set()
    pending = list(results)
    while pending:
        value = pending.pop()
        producer = value.producer()
        if value not in reached and producer is not None:
            pending += reads(producer)
        reached.add(value)
    return reached
