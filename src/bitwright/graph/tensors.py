"""Keeps large tensors in the scratch store, so that a graph stays light whatever its weights weigh."""

import math

import numpy as np
import onnx_ir as ir

from bitwright.graph.serialized import INLINE_BYTES
from bitwright.graph.serialized.tensor_data import tensor_bytes as tensor_bytes
from bitwright.records import Array
from bitwright.support.scratch import TENSOR_FILE, Scratch


def store_tensor(array: Array, scratch: Scratch) -> ir.TensorProtocol:
    """Make a tensor of an array of any shape. A large one is written to the store, and only refers to it."""
    tensor = ir.Tensor(np.asarray(array, order="C"))
    if array.nbytes < INLINE_BYTES:
        return tensor
    offset = scratch.append(tensor.tobytes())
    return ir.ExternalTensor(
        TENSOR_FILE, offset, tensor.nbytes, tensor.dtype, shape=tensor.shape, name="", base_dir=scratch.folder
    )


def read_tensor(tensor: ir.TensorProtocol, scratch: Scratch) -> Array:
    """Return a tensor's values, in its shape.

    A tensor in the store is copied, not mapped, so that the memory is free again once the caller is done.
    """
    if not isinstance(tensor, ir.ExternalTensor):
        return np.asarray(tensor.numpy())
    shape = tensor.shape.numpy()
    path = scratch.folder / TENSOR_FILE
    flat = np.fromfile(path, tensor.dtype.numpy(), math.prod(shape), offset=tensor.offset or 0)
    return flat.reshape(shape)


def read_bytes(tensor: ir.TensorProtocol, scratch: Scratch) -> bytes:
    """Return bytes that are equal for equal tensors of one type and shape, even for packed ones or text."""
    if isinstance(tensor, ir.ExternalTensor):
        return scratch.read(tensor.offset or 0, tensor.nbytes)
    if isinstance(tensor, ir.StringTensor):
        return repr(list(tensor.string_data())).encode()
    return tensor.tobytes()
