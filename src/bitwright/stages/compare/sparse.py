"""Spells sparse constants out, as the runtime does at load. onnx-ir cannot hold them."""

import math

import numpy as np
import onnx
import onnx_ir as ir

from bitwright.graph.load import MAX_TENSOR_BYTES
from bitwright.graph.tensors import read_tensor, store_tensor
from bitwright.support.errors import InputError
from bitwright.support.scratch import Scratch


def with_dense_constants(model: onnx.ModelProto, scratch: Scratch) -> onnx.ModelProto:
    """Return a copy of a loaded model in which each sparse initializer and Constant is dense.

    Raises:
        InputError: If one of them is corrupt, or too large once it is dense.
    """
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    _densify_graph(copy.graph, scratch)
    for function in copy.functions:
        for node in function.node:
            _densify_node(node, scratch)
    return copy


def _densify_graph(graph: onnx.GraphProto, scratch: Scratch) -> None:
    graph.initializer.extend(_dense(sparse, scratch) for sparse in graph.sparse_initializer)
    graph.ClearField("sparse_initializer")
    for node in graph.node:
        _densify_node(node, scratch)


def _densify_node(node: onnx.NodeProto, scratch: Scratch) -> None:
    for attribute in node.attribute:
        if attribute.HasField("sparse_tensor"):
            attribute.CopyFrom(onnx.helper.make_attribute("value", _dense(attribute.sparse_tensor, scratch)))
        if attribute.HasField("g"):
            _densify_graph(attribute.g, scratch)


def _dense(sparse: onnx.SparseTensorProto, scratch: Scratch) -> onnx.TensorProto:
    values = read_tensor(ir.serde.deserialize_tensor(sparse.values), scratch)
    indices = read_tensor(ir.serde.deserialize_tensor(sparse.indices), scratch)
    if math.prod(sparse.dims) * values.itemsize > MAX_TENSOR_BYTES:
        raise InputError(f"Tensor {sparse.values.name!r} is over the limit of {MAX_TENSOR_BYTES >> 30} GiB.")
    try:
        dense = np.zeros(tuple(sparse.dims), values.dtype)
        if indices.ndim == 1:  # places in the flattened tensor
            dense.reshape(-1)[indices] = values
        else:  # [values, axes]
            dense[tuple(indices.T)] = values
    except (IndexError, ValueError) as error:
        raise InputError(
            f"The sparse tensor {sparse.values.name!r} is corrupt: its indices do not fit its values and its "
            f"shape {list(sparse.dims)}. Export the model again."
        ) from error
    tensor = ir.serde.serialize_tensor(store_tensor(dense, scratch))
    tensor.name = sparse.values.name
    return tensor
