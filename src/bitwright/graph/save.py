"""Turns a model that leans on the store into one that stands alone, and writes it."""

import glob
import secrets
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import onnx
from google.protobuf.message import EncodeError

from bitwright.graph import protos
from bitwright.graph.load import MAX_FILE_BYTES
from bitwright.graph.tensors import INLINE_BYTES
from bitwright.support.errors import InputError
from bitwright.support.files import atomic_paths
from bitwright.support.scratch import PAGE, Scratch


def embed_weights(model: onnx.ModelProto, scratch: Scratch) -> onnx.ModelProto:
    for tensor in filter(protos.is_external, protos.all_tensors(model)):
        where = protos.placement(tensor)
        protos.embed(tensor, scratch.read(int(where.get("offset", 0)), int(where["length"])))
    return model


def standalone_bytes(model: onnx.ModelProto) -> int:
    """The size of the model's file once its weights are embedded, to within a few bytes a tensor."""
    outside = [protos.placement(t) for t in protos.all_tensors(model) if protos.is_external(t)]
    return int(model.ByteSize()) + sum(int(where["length"]) for where in outside)


def data_file(path: Path) -> Path:
    """The name that Optimum and transformers.js ask for."""
    return path.with_name(f"{path.name}_data")


def _in_one_file(model: onnx.ModelProto) -> bytes | None:
    if sum(len(tensor.raw_data) for tensor in protos.all_tensors(model)) > MAX_FILE_BYTES:
        return None
    with suppress(EncodeError, ValueError):  # protobuf's ways of saying that it is too large
        raw: bytes = model.SerializeToString(deterministic=True)
        return raw if len(raw) <= MAX_FILE_BYTES else None
    return None


def save(model: onnx.ModelProto, path: Path, beside: Mapping[Path, bytes]) -> None:
    """Write the model and the files `beside` it, all or none. The model is moved into place last.

    Its weights go to a data file only if it is too large for one file.
    """
    if (raw := _in_one_file(model)) is not None:
        _write({**beside, path: raw})
        return
    data = data_file(path)
    if link := next(filter(Path.is_symlink, (path, data)), None):
        raise InputError(f"{link} is a link, and this model needs a data file beside it. Name a plain file.")
    with atomic_paths(data, path) as (weights, graph):
        light = _write_weights(model, weights)
        graph.write_bytes(pointing_at(light, data))
        if data.exists() and path.exists():
            # Two files cannot be replaced at once. While they are, `path` is the new model on a third.
            spare = data.with_name(f"{data.name}.{secrets.token_hex(4)}.spare")
            _write({spare: weights, **beside, path: pointing_at(light, spare)})
        else:
            _write(beside)
    for spare in path.parent.glob(f"{glob.escape(data.name)}.????????.spare"):
        spare.unlink()


def _write(contents: Mapping[Path, bytes | Path]) -> None:
    with atomic_paths(*contents) as temporary:
        for target, raw in zip(temporary, contents.values(), strict=True):
            if isinstance(raw, Path):
                shutil.copy(raw, target)  # onnx refuses a data file that is a hard link
            else:
                target.write_bytes(raw)


def _write_weights(model: onnx.ModelProto, path: Path) -> onnx.ModelProto:
    light = protos.copy_of(model)
    with path.open("wb") as file:
        for tensor in (tensor for graph in protos.all_graphs(light) for tensor in graph.initializer):
            if len(raw := tensor.raw_data) >= INLINE_BYTES:
                file.write(bytes(-file.tell() % PAGE))
                protos.place(tensor, path.name, file.tell(), len(raw))
                file.write(raw)
    return light


def pointing_at(light: onnx.ModelProto, data: Path) -> bytes:
    """The file of a model whose external data is all in `data`, beside it."""
    for tensor in filter(protos.is_external, protos.all_tensors(light)):
        where = protos.placement(tensor)
        protos.place(tensor, data.name, int(where["offset"]), int(where["length"]))
    raw: bytes = light.SerializeToString(deterministic=True)
    return raw
