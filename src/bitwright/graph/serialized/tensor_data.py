"""Moves the data of a serialized model's tensors into it and out of it."""

import math
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

import onnx
import onnx_ir as ir

from bitwright.graph.serialized.contents import all_graphs, all_tensors, copy_of
from bitwright.support.scratch import PAGE, TENSOR_FILE, Scratch

# A smaller tensor stays inside its graph. This is four pages: under it, padding to a page would waste much
# of a data file.
INLINE_BYTES = 16 << 10
_TYPED_FIELDS = ("float_data", "int32_data", "int64_data", "double_data", "uint64_data")


def tensor_bytes(tensor: onnx.TensorProto) -> int:
    """Return the bytes that a tensor of this type and shape holds, wherever its data is."""
    if tensor.data_type == onnx.TensorProto.STRING:
        return sum(map(len, tensor.string_data))
    bits = math.prod(tensor.dims) * ir.DataType(tensor.data_type).bitwidth
    return math.ceil(bits / 8)


def embedded_bytes(model: onnx.ModelProto) -> int:
    """Return the bytes of raw tensor data inside the model itself."""
    return sum(len(tensor.raw_data) for tensor in all_tensors(model))


def is_external(tensor: onnx.TensorProto) -> bool:
    return bool(tensor.data_location == onnx.TensorProto.EXTERNAL)


def external_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Yield the tensors whose data is in another file."""
    return filter(is_external, all_tensors(model))


def placement(tensor: onnx.TensorProto) -> dict[str, str]:
    """Return where an external tensor's data is: its `location`, and perhaps its `offset` and `length`."""
    return {entry.key: entry.value for entry in tensor.external_data}


def place(tensor: onnx.TensorProto, location: str, offset: int, length: int) -> None:
    """Make a tensor refer to a stretch of a file, and drop its own raw data."""
    tensor.ClearField("raw_data")
    tensor.ClearField("external_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in (("location", location), ("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))


def embed(tensor: onnx.TensorProto, raw: bytes) -> None:
    """Make a tensor hold these bytes itself."""
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")
    tensor.raw_data = raw


def move_to_store(tensor: onnx.TensorProto, raw: bytes, scratch: Scratch) -> None:
    """Put a tensor's bytes into the scratch store, and make the tensor refer to them."""
    for field in _TYPED_FIELDS:
        tensor.ClearField(field)
    place(tensor, TENSOR_FILE, scratch.append(raw), len(raw))


def move_to_file(model: onnx.ModelProto, path: Path) -> onnx.ModelProto:
    """Write the model's large initializers to a data file, and return a copy that refers to that file."""
    light = copy_of(model)
    with path.open("wb") as file:
        for graph in all_graphs(light):
            for tensor in graph.initializer:
                raw = tensor.raw_data
                if len(raw) >= INLINE_BYTES:
                    padding = -file.tell() % PAGE
                    file.write(bytes(padding))
                    place(tensor, path.name, file.tell(), len(raw))
                    file.write(raw)
    return light


def with_weights(
    model: onnx.ModelProto, names: Collection[str], tensor_of: Callable[[str], ir.TensorProtocol]
) -> onnx.ModelProto:
    """Copy a model, with other data in some of its initializers.

    Args:
        model: What is copied.
        names: Of the initializers to change. They keep their types and shapes.
        tensor_of: Gives the tensor for one name. It is asked for one at a time, to save memory.
    """
    copy = copy_of(model)
    for tensor in copy.graph.initializer:
        if tensor.name in names:
            name = tensor.name
            tensor.Clear()
            ir.serde.serialize_tensor_into(tensor, tensor_of(name))
            tensor.name = name
    return copy


def with_initializers_of(model: onnx.ModelProto, source: onnx.ModelProto) -> onnx.ModelProto:
    """Copy a model, with each initializer that `source` also has taken from there."""
    replacements = {tensor.name: tensor for tensor in source.graph.initializer}
    copy = copy_of(model)
    for tensor in copy.graph.initializer:
        if tensor.name in replacements:
            tensor.CopyFrom(replacements[tensor.name])
    return copy
