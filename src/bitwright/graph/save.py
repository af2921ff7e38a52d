"""Turns a model that leans on the store into one that stands alone, and writes it."""

import glob
import secrets
import shutil
from collections.abc import Mapping
from pathlib import Path

import onnx
from google.protobuf.message import EncodeError

from bitwright.graph import serialized
from bitwright.graph.serialized import MAX_FILE_BYTES
from bitwright.support.errors import InputError
from bitwright.support.files import atomic_paths
from bitwright.support.scratch import Scratch


def embed_weights(model: onnx.ModelProto, scratch: Scratch) -> onnx.ModelProto:
    """Read the model's tensors from the store into the model itself, in place, and return the model."""
    for tensor in serialized.external_tensors(model):
        where = serialized.placement(tensor)
        serialized.embed(tensor, scratch.read(int(where.get("offset", 0)), int(where["length"])))
    return model


def standalone_bytes(model: onnx.ModelProto) -> int:
    """Return the size of the model's file once its weights are embedded, to within a few bytes a tensor."""
    placements = map(serialized.placement, serialized.external_tensors(model))
    return int(model.ByteSize()) + sum(int(where["length"]) for where in placements)


def data_file(path: Path) -> Path:
    """Return the path of a model's data file, under the name that Optimum and transformers.js ask for."""
    return path.with_name(f"{path.name}_data")


def save(model: onnx.ModelProto, path: Path, beside: Mapping[Path, bytes]) -> None:
    """Write a model and some other files, all or none. The model is moved into place last.

    Args:
        model: With its weights embedded. They go to a data file only if it is too large for one file.
        path: Its file.
        beside: The contents of the other files.

    Raises:
        InputError: If it needs a data file, and that or `path` is a link.
    """
    raw = _in_one_file(model)
    if raw is None:
        _save_with_data_file(model, path, beside)
    else:
        _write({**beside, path: raw})


def pointing_at(light: onnx.ModelProto, data: Path) -> bytes:
    """Make all external tensors of a model refer to the file `data` beside it, and return its bytes."""
    for tensor in serialized.external_tensors(light):
        where = serialized.placement(tensor)
        serialized.place(tensor, data.name, int(where["offset"]), int(where["length"]))
    raw: bytes = light.SerializeToString(deterministic=True)
    return raw


def _in_one_file(model: onnx.ModelProto) -> bytes | None:
    """The content of the model's file, or None if it is too large for one."""
    if serialized.embedded_bytes(model) > MAX_FILE_BYTES:
        return None
    try:
        raw: bytes = model.SerializeToString(deterministic=True)
    except (EncodeError, ValueError):  # protobuf's ways of saying that it is too large
        return None
    return raw if len(raw) <= MAX_FILE_BYTES else None


def _save_with_data_file(model: onnx.ModelProto, path: Path, beside: Mapping[Path, bytes]) -> None:
    data = data_file(path)
    for target in (path, data):
        if target.is_symlink():
            raise InputError(
                f"{target} is a link, and this model needs a data file beside it. Name a plain file."
            )

    with atomic_paths(data, path) as (new_data, new_graph):
        light = serialized.move_to_file(model, new_data)
        new_graph.write_bytes(pointing_at(light, data))
        if data.exists() and path.exists():
            # Two files cannot be replaced at once. While they are, `path` is the new model on a third.
            spare = data.with_name(f"{data.name}.{secrets.token_hex(4)}.spare")
            _write({spare: new_data, **beside, path: pointing_at(light, spare)})
        else:
            _write(beside)
    for spare in path.parent.glob(f"{glob.escape(data.name)}.????????.spare"):
        spare.unlink()


def _write(contents: Mapping[Path, bytes | Path]) -> None:
    """Write each file from its bytes, or as a copy of another file."""
    with atomic_paths(*contents) as temporaries:
        for temporary, content in zip(temporaries, contents.values(), strict=True):
            if isinstance(content, Path):
                shutil.copy(content, temporary)  # onnx refuses a data file that is a hard link
            else:
                temporary.write_bytes(content)
