"""Converts between the serialized form and onnx_ir."""

from collections.abc import Iterator

import onnx
import onnx_ir as ir

from bitwright.graph.serialized.contents import all_tensors, copy_of
from bitwright.graph.serialized.unsupported import take_map_types

UnreadableError = ir.serde.SerdeError
"""Raised for a malformed model, such as one that makes a tensor twice or holds text that is not UTF-8."""


def view(proto: onnx.ModelProto) -> ir.Model:
    """Open a model for reading. The result shares its tensors with `proto`, so it must not be changed.

    A value that holds a map has no type in the result.

    Raises:
        UnreadableError: If the model is malformed.
    """
    try:
        return ir.serde.deserialize_model(proto)
    except UnreadableError:  # maps are too rare to search every model for them first
        without_maps = copy_of(proto)
        take_map_types(without_maps)
        return ir.serde.deserialize_model(without_maps)


def editable(proto: onnx.ModelProto) -> ir.Model:
    """Open a copy of a model for change. On a `view`, renaming an initializer would rename it in `proto`.

    Raises:
        UnreadableError: If the model is malformed.
    """
    return view(copy_of(proto))


def serialize(model: ir.Model) -> onnx.ModelProto:
    """Freeze a model.

    Raises:
        UnreadableError: If it holds text that is not UTF-8.
    """
    proto = ir.serde.serialize_model(model)
    _drop_repeated_types(proto.graph)
    return proto


def serialize_part(part: ir.GraphView, whole: ir.Model) -> onnx.ModelProto:
    """Freeze some nodes of a model as a model of their own, with the opsets of the whole."""
    opsets = [onnx.helper.make_opsetid(domain, version) for domain, version in whole.opset_imports.items()]
    proto = onnx.ModelProto(ir_version=whole.ir_version, opset_import=opsets)
    # onnx_ir's annotations do not let its own GraphView pass for a GraphViewProtocol.
    ir.serde.serialize_graph_into(proto.graph, part)  # type: ignore[arg-type]
    _drop_repeated_types(proto.graph)
    return proto


def _drop_repeated_types(graph: onnx.GraphProto) -> None:
    """onnx_ir lists a type in `value_info` even where an initializer or an output has a place for it."""
    declared = {value.name for value in (*graph.initializer, *graph.output)}
    inner = [info for info in graph.value_info if info.name not in declared]
    del graph.value_info[:]
    graph.value_info.extend(inner)


def declared_outputs(proto: onnx.ModelProto) -> list[ir.Value]:
    """Return new values with the names and types of the model's outputs. They belong to no graph."""
    return [ir.serde.deserialize_value_info_proto(info, None) for info in proto.graph.output]


def initializers(proto: onnx.ModelProto) -> dict[str, ir.TensorProtocol]:
    """Return the main graph's initializers by name, without reading its nodes or copying any data."""
    return {tensor.name: ir.serde.deserialize_tensor(tensor) for tensor in proto.graph.initializer}


def tensors(proto: onnx.ModelProto) -> Iterator[ir.TensorProtocol]:
    """Yield the initializers and the attributes' tensors at any depth, without copying any data."""
    return map(ir.serde.deserialize_tensor, all_tensors(proto))
