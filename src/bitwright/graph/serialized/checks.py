"""Checks a user's file as it is read, before anything is built from it."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from bitwright.graph.serialized.contents import all_tensors, subgraphs
from bitwright.graph.serialized.tensor_data import (
    INLINE_BYTES,
    embed,
    is_external,
    move_to_store,
    placement,
    tensor_bytes,
)
from bitwright.support.errors import InputError
from bitwright.support.scratch import Scratch

MAX_FILE_BYTES = 2**31 - 1  # protobuf's own limit
# These bound the memory and the time that a damaged file can take. Set by hand, far over real models.
MAX_TENSOR_BYTES = 16 << 30
MAX_NODES = 1_000_000
MAX_NESTING = 24


def decode(raw: bytes, path: Path) -> onnx.ModelProto:
    """Parse the content of a file, and check its structure.

    Raises:
        InputError: If it is not a whole ONNX model, or is over a limit. The message names `path`.
    """
    try:
        model: onnx.ModelProto = onnx.ModelProto.FromString(raw)
    except DecodeError as error:
        raise InputError(
            f"Cannot parse {path}: it is truncated, corrupt or not an ONNX model. Export it again."
        ) from error
    if not model.graph.node or not model.graph.output or not model.opset_import:
        raise InputError(f"{path} is not a valid ONNX model: it has no graph or no opset. Export it again.")
    _check_structure(model, path)
    return model


def _check_structure(model: onnx.ModelProto, path: Path) -> None:
    """Count nodes and nesting as they will be once functions are inlined."""
    functions = {(function.domain, function.name): function for function in model.functions}
    nodes_in_function: dict[tuple[str, str], int] = {}

    def count(nodes: Sequence[onnx.NodeProto], depth: int) -> int:
        if depth > MAX_NESTING:
            raise InputError(f"{path} nests graphs or functions over the limit of {MAX_NESTING} deep.")
        total = len(nodes)
        for node in nodes:
            _check_names(node, path)
            total += sum(count(graph.node, depth + 1) for graph in subgraphs(node))
            operator = (node.domain, node.op_type)
            if operator in functions:
                if operator not in nodes_in_function:
                    nodes_in_function[operator] = count(functions[operator].node, depth + 1)
                total += nodes_in_function[operator]
        return total

    if count(model.graph.node, 0) > MAX_NODES:
        raise InputError(f"{path} is over the limit of {MAX_NODES:,} nodes.")


def _check_names(node: onnx.NodeProto, path: Path) -> None:
    """Protobuf hands over a string that is not UTF-8 as bytes."""
    names = (node.name, node.op_type, *node.input, *node.output)
    if not all(isinstance(name, str) for name in names):
        raise InputError(f"{path} is corrupt: a name in it is not UTF-8. Export it again.")


def check_and_store(model: onnx.ModelProto, path: Path, files: Mapping[str, Path], scratch: Scratch) -> str:
    """Check each tensor's data. Then, in place, move large tensors to the store and embed small ones.

    Args:
        model: As it was decoded.
        path: Its file, for messages.
        files: Where each of its external data files is.
        scratch: The store.

    Returns:
        A fingerprint of the tensors' data and of the main graph's nodes. Saved calibrations hold it.

    Raises:
        InputError: If a tensor is over the limit, or its data cannot be read or does not fit its shape.
    """
    digest = hashlib.sha256()
    for tensor in all_tensors(model):
        if tensor.data_type == onnx.TensorProto.STRING:
            continue
        raw = _checked_data(tensor, path, files)
        digest.update(raw)
        if len(raw) >= INLINE_BYTES:
            move_to_store(tensor, raw, scratch)
        elif is_external(tensor):
            embed(tensor, raw)
        del raw  # before the next one is read

    nodes = [(node.op_type, *node.input, *node.output) for node in model.graph.node]
    digest.update(repr(nodes).encode())
    return digest.hexdigest()


def _checked_data(tensor: onnx.TensorProto, path: Path, files: Mapping[str, Path]) -> bytes:
    try:
        return _read_data(tensor, files)
    except InputError:
        raise
    except (ValueError, TypeError, AssertionError) as error:
        raise InputError(
            f"{path} is truncated or corrupt: the data of tensor {tensor.name!r} does not fit its shape "
            f"{list(tensor.dims)}. Export or download it again, with its external data."
        ) from error
    except OSError as error:
        raise InputError(f"Cannot read the external data of {path}: {error.strerror}.") from error


def _read_data(tensor: onnx.TensorProto, files: Mapping[str, Path]) -> bytes:
    length = tensor_bytes(tensor)
    if length > MAX_TENSOR_BYTES:
        raise InputError(f"Tensor {tensor.name!r} is over the limit of {MAX_TENSOR_BYTES >> 30} GiB.")
    if min(tensor.dims, default=0) < 0:
        raise ValueError("An axis has a negative length.")

    if is_external(tensor):
        where = placement(tensor)
        raw = _read_stretch(files[where["location"]], int(where.get("offset", 0)), length)
    else:
        raw = tensor.raw_data or ir.serde.deserialize_tensor(tensor).tobytes()
    if len(raw) != length:
        raise ValueError(f"It has {len(raw)} bytes, and not {length}.")
    return raw


def _read_stretch(path: Path, offset: int, length: int) -> bytes:
    if not 0 <= offset <= path.stat().st_size - length:
        raise ValueError(f"It lies outside {path}.")
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(length)
