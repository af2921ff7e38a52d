"""Lists what a serialized model holds, and reads and stamps its header."""

from collections.abc import Iterable, Iterator

import onnx

_DEFAULT_DOMAINS = ("", "ai.onnx")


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
    """Yield the initializers and the attributes' tensors, at any depth."""
    for graph in all_graphs(model):
        yield from graph.initializer
        for sparse in graph.sparse_initializer:
            yield sparse.values
            yield sparse.indices
    for node in all_nodes(model):
        for attribute in node.attribute:
            if attribute.HasField("t"):
                yield attribute.t
            if attribute.HasField("sparse_tensor"):
                yield attribute.sparse_tensor.values
                yield attribute.sparse_tensor.indices
            yield from attribute.tensors


def copy_of(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a deep copy."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    return copy


def op_types(model: onnx.ModelProto) -> frozenset[str]:
    """Return the types of all operators, including those in subgraphs and functions."""
    return frozenset(node.op_type for node in all_nodes(model))


def input_names(model: onnx.ModelProto) -> list[str]:
    """Return the names of the main graph's inputs, in order."""
    return [value.name for value in model.graph.input]


def output_names(model: onnx.ModelProto) -> list[str]:
    """Return the names of the main graph's outputs, in order."""
    return [value.name for value in model.graph.output]


def opset(model: onnx.ModelProto) -> int:
    """Return the version of ONNX's own operators that the model imports, or 0 if it imports none."""
    versions = [entry.version for entry in model.opset_import if entry.domain in _DEFAULT_DOMAINS]
    return max(versions, default=0)


def metadata(model: onnx.ModelProto) -> dict[str, str]:
    """Return the model's metadata."""
    return {entry.key: entry.value for entry in model.metadata_props}


def add_metadata(model: onnx.ModelProto, key: str, value: str) -> None:
    """Add an entry after the model's own, in place."""
    model.metadata_props.add(key=key, value=value)


def lower_ir_version(model: onnx.ModelProto) -> None:
    """Stamp the model, in place, with the lowest IR version that it needs.

    Exporters stamp their own version, which older runtimes refuse though nothing in the file needs it.
    """
    has_newer_types = any(tensor.data_type > onnx.TensorProto.BFLOAT16 for tensor in all_tensors(model))
    if not has_newer_types and not model.functions:
        model.ir_version = onnx.helper.find_min_ir_version_for(list(model.opset_import), ignore_unknown=True)
