"""Keeps large tensors in the scratch store, so that a graph stays light whatever its weights weigh."""

import math

import numpy as np
import onnx
import onnx_ir as ir

from bitwright.records import Array
from bitwright.support.scratch import TENSOR_FILE, Scratch

INLINE_BYTES = 16 << 10  # four pages: under it, padding to a page would waste much of the file


def store_tensor(array: Array, scratch: Scratch) -> ir.TensorProtocol:
    tensor = ir.Tensor(np.asarray(array, order="C"))
    if array.nbytes < INLINE_BYTES:
        return tensor
    place = TENSOR_FILE, scratch.append(tensor.tobytes()), tensor.nbytes
    return ir.ExternalTensor(*place, tensor.dtype, shape=tensor.shape, name="", base_dir=scratch.folder)


def read_tensor(tensor: ir.TensorProtocol, scratch: Scratch) -> Array:
    """A copy, not a mapping, so that the memory is free again once the caller is done."""
    if not isinstance(tensor, ir.ExternalTensor):
        return np.asarray(tensor.numpy())
    path, shape = scratch.folder / TENSOR_FILE, tensor.shape.numpy()
    return np.fromfile(path, tensor.dtype.numpy(), math.prod(shape), offset=tensor.offset or 0).reshape(shape)


def tensor_bytes(tensor: onnx.TensorProto) -> int:
    if tensor.data_type == onnx.TensorProto.STRING:
        return sum(map(len, tensor.string_data))
    return math.ceil(math.prod(tensor.dims) * ir.DataType(tensor.data_type).bitwidth / 8)
