"""Deals with what onnx_ir cannot hold: the types of maps, and sparse tensors."""

import math
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from bitwright.graph.serialized.checks import MAX_FILE_BYTES
from bitwright.graph.serialized.contents import all_graphs, all_nodes
from bitwright.graph.serialized.tensor_data import INLINE_BYTES, move_to_store
from bitwright.support.errors import InputError
from bitwright.support.scratch import Scratch

MapTypes = dict[str, onnx.TypeProto]
"""The types of the outputs that hold maps, by the outputs' names."""


def _holds_map(kind: onnx.TypeProto) -> bool:
    if kind.HasField("sequence_type"):
        return _holds_map(kind.sequence_type.elem_type)
    if kind.HasField("optional_type"):
        return _holds_map(kind.optional_type.elem_type)
    return bool(kind.HasField("map_type"))


def sequence_outputs(model: onnx.ModelProto) -> list[str]:
    """Return the names of the outputs that are sequences, whether of tensors or of maps."""
    return [value.name for value in model.graph.output if value.type.HasField("sequence_type")]


def take_map_types(model: onnx.ModelProto) -> MapTypes:
    """Clear in place each type that holds a map, as ZipMap's does. The runtime infers them again.

    Returns:
        The types that were taken from the model's outputs.
    """
    taken = {}
    for output in model.graph.output:
        if _holds_map(output.type):
            taken[output.name] = onnx.TypeProto.FromString(output.type.SerializeToString())
    for graph in all_graphs(model):
        for value in (*graph.input, *graph.output, *graph.value_info):
            if _holds_map(value.type):
                value.ClearField("type")
    return taken


def with_map_types(model: onnx.ModelProto, types: MapTypes) -> onnx.ModelProto:
    """Give a model's outputs, in place, the types that `take_map_types` took, and return the model."""
    for output in model.graph.output:
        if output.name in types:
            output.type.CopyFrom(types[output.name])
    return model


def make_dense(model: onnx.ModelProto, path: Path, scratch: Scratch) -> None:
    """Replace sparse initializers and sparse Constants by dense ones, in place, as the runtime does at load.

    Args:
        model: With its large tensors in the store.
        path: Its file, for messages.
        scratch: The store.

    Raises:
        InputError: If a sparse tensor is corrupt, or would be too large.
    """
    for graph in all_graphs(model):
        for sparse in graph.sparse_initializer:
            graph.initializer.append(_dense(sparse, path, scratch))
        graph.ClearField("sparse_initializer")
    for node in all_nodes(model):
        for attribute in node.attribute:
            if attribute.name == "sparse_value":
                dense = _dense(attribute.sparse_tensor, path, scratch)
                attribute.CopyFrom(onnx.helper.make_attribute("value", dense))


def _dense(sparse: onnx.SparseTensorProto, path: Path, scratch: Scratch) -> onnx.TensorProto:
    name = sparse.values.name
    try:
        values = numpy_helper.to_array(sparse.values, str(scratch.folder))
        indices = numpy_helper.to_array(sparse.indices, str(scratch.folder))
        if math.prod(sparse.dims) * values.itemsize > MAX_FILE_BYTES:
            raise InputError(f"The sparse tensor {name!r} is over the limit of 2 GiB once it is dense.")
        array = np.zeros(tuple(sparse.dims), values.dtype)
        if indices.ndim == 1:
            array.reshape(-1)[indices] = values
        else:
            array[tuple(indices.T)] = values
        tensor = numpy_helper.from_array(array, name)
    except InputError:
        raise
    except (ValueError, TypeError, LookupError, NotImplementedError) as error:
        raise InputError(
            f"{path} is corrupt: the sparse tensor {name!r} does not fit its shape. Export it again."
        ) from error
    raw = tensor.raw_data
    if len(raw) >= INLINE_BYTES:
        move_to_store(tensor, raw, scratch)
    return tensor
