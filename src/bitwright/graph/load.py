"""Reads a user's model, checks it, and moves its weights into the store."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from bitwright.graph import protos
from bitwright.graph.analysis.endings import Types, last_operators, take_map_types
from bitwright.graph.analysis.missing import tested_for_infinity, tested_for_nan
from bitwright.graph.analysis.outcomes import rounded_measures, selections, skip_connections
from bitwright.graph.external import data_files
from bitwright.graph.passes.defaults import optional_inputs
from bitwright.graph.tensors import INLINE_BYTES, tensor_bytes
from bitwright.records import Signature, TensorSpec
from bitwright.support.errors import InputError
from bitwright.support.scratch import TENSOR_FILE, Scratch

MAX_FILE_BYTES = 2**31 - 1  # protobuf's own limit
MAX_TENSOR_BYTES = 16 << 30
MAX_NODES = 1_000_000
MAX_NESTING = 24
_TYPED_FIELDS = ("float_data", "int32_data", "int64_data", "double_data", "uint64_data")


@dataclass(frozen=True, eq=False)
class Loaded:
    """One graph as the user gave it, with its large tensors in the store."""

    proto: onnx.ModelProto
    signature: Signature
    nbytes: int
    files: tuple[Path, ...]
    fingerprint: str
    graph_files: tuple[Path, ...]
    """Those of the files that a runtime is given."""
    map_types: Types = field(default_factory=dict)
    """Of the outputs that hold maps. `proto` leaves them out, and a saved result gets them back."""


def load(path: Path, scratch: Scratch) -> Loaded:
    model = parse(path)
    files = data_files(model, path)
    digest = hashlib.sha256()
    for tensor in protos.all_tensors(model):
        digest.update(_move(tensor, path, files, scratch))
    model = protos.copy_of(model)  # a parsed message frees its memory only as a whole
    digest.update(repr([(node.op_type, *node.input, *node.output) for node in model.graph.node]).encode())
    everything = (path, *dict.fromkeys(files.values()))
    nbytes = sum(file.stat().st_size for file in everything)
    signature = signature_of(model, path)
    return Loaded(model, signature, nbytes, everything, digest.hexdigest(), (path,), take_map_types(model))


def parse(path: Path) -> onnx.ModelProto:
    """The file's own content, without its external data."""
    try:
        size = path.stat().st_size
        if size > MAX_FILE_BYTES:
            raise InputError(
                f"{path} is over ONNX's limit of 2 GiB for one file. Save it with external data."
            )
        if size == 0:
            raise InputError(f"{path} is empty (0 bytes). Export or download the model again.")
        raw = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read the model {path}: {error.strerror}. Check the path.") from error
    if raw.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not an ONNX model. Run `git lfs pull`.")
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
    counted: dict[tuple[str, str], int] = {}

    def count(nodes: list[onnx.NodeProto], depth: int) -> int:
        if depth > MAX_NESTING:
            raise InputError(f"{path} nests graphs or functions over the limit of {MAX_NESTING} deep.")
        total = len(nodes)
        for node in nodes:
            if not all(
                isinstance(text, str) for text in (node.name, node.op_type, *node.input, *node.output)
            ):
                raise InputError(f"{path} is corrupt: a name in it is not UTF-8. Export it again.")
            total += sum(count(list(graph.node), depth + 1) for graph in protos.subgraphs(node))
            if (key := (node.domain, node.op_type)) in functions:
                if key not in counted:
                    counted[key] = count(list(functions[key].node), depth + 1)
                total += counted[key]
        return total

    if count(list(model.graph.node), 0) > MAX_NODES:
        raise InputError(f"{path} is over the limit of {MAX_NODES:,} nodes.")


def _move(tensor: onnx.TensorProto, path: Path, files: dict[str, Path], scratch: Scratch) -> bytes:
    """Check a tensor, leave it inline if it is small and in the store if not, and return its bytes."""
    if tensor.data_type == onnx.TensorProto.STRING:
        return b""
    damaged = InputError(
        f"{path} is truncated or corrupt: the data of tensor {tensor.name!r} does not fit its shape "
        f"{list(tensor.dims)}. Export or download it again, with its external data."
    )
    try:
        length = tensor_bytes(tensor)
        if length > MAX_TENSOR_BYTES:
            raise InputError(f"Tensor {tensor.name!r} is over the limit of {MAX_TENSOR_BYTES >> 30} GiB.")
        if min(tensor.dims, default=0) < 0:
            raise damaged
        if protos.is_external(tensor):
            where = protos.placement(tensor)
            source, offset = files[where["location"]], int(where.get("offset", 0))
            if not 0 <= offset <= source.stat().st_size - length:
                raise damaged
            with source.open("rb") as file:
                file.seek(offset)
                raw = file.read(length)
        else:
            raw = tensor.raw_data or ir.serde.deserialize_tensor(tensor).tobytes()
    except InputError:
        raise
    except (ValueError, TypeError, AssertionError) as error:
        raise damaged from error
    except OSError as error:
        raise InputError(f"Cannot read the external data of {path}: {error.strerror}.") from error
    if len(raw) != length:
        raise damaged
    if length >= INLINE_BYTES:
        for name in _TYPED_FIELDS:
            tensor.ClearField(name)
        protos.place(tensor, TENSOR_FILE, scratch.append(raw), length)
    elif protos.is_external(tensor):
        protos.embed(tensor, raw)
    return raw


def signature_of(model: onnx.ModelProto, path: Path) -> Signature:
    graph = model.graph
    weights, last_ops = {tensor.name for tensor in graph.initializer}, last_operators(graph)
    rounded = rounded_measures(graph)
    selected = selections(graph)
    skips = skip_connections(graph)
    with_nan = tested_for_nan(model)
    with_infinity = tested_for_infinity(model)

    def spec(value: onnx.ValueInfoProto) -> TensorSpec:
        kind = value.type.tensor_type
        try:
            dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type))
        except KeyError as error:
            raise InputError(
                f"Input {value.name!r} of {path} is not a tensor, and only tensors can be fed. "
                "Export the model with tensor inputs."
            ) from error
        axes = tuple(d.dim_value if d.dim_value > 0 else d.dim_param or None for d in kind.shape.dim)
        shape = axes if kind.HasField("shape") else None
        return TensorSpec(
            value.name,
            dtype,
            shape,
            last_op=last_ops.get(value.name, ""),
            rounded=value.name in rounded,
            selected=value.name in selected,
            skips_from=skips.get(value.name, frozenset()),
            takes_nan=value.name in with_nan,
            takes_infinity=value.name in with_infinity,
        )

    known = set(onnx.TensorProto.DataType.values()) - {onnx.TensorProto.UNDEFINED}
    inputs = tuple(spec(value) for value in graph.input if value.name not in weights)
    outputs = tuple(spec(value) for value in graph.output if value.type.tensor_type.elem_type in known)
    lists = (value.name for value in graph.output if value.type.HasField("sequence_type"))
    sequences = tuple(TensorSpec(name, np.dtype(object), None, last_ops[name]) for name in lists)
    if not inputs or not (outputs or sequences):
        raise InputError(
            f"{path} has no tensor {'outputs' if inputs else 'inputs'}, so nothing can be measured."
        )
    operators = frozenset(node.op_type for node in protos.all_nodes(model))
    optional = tuple(spec(x) for x in optional_inputs(model) if x.type.tensor_type.elem_type in known)
    return Signature(inputs, outputs, sequences, operators, optional)
