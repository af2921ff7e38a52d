"""Reads a user's model, checks it, and moves its weights into the store."""

from dataclasses import dataclass, field
from pathlib import Path

import onnx

from bitwright.graph import serialized
from bitwright.graph.analysis.signature import signature_of
from bitwright.graph.external import data_files
from bitwright.graph.serialized.checks import MAX_TENSOR_BYTES as MAX_TENSOR_BYTES
from bitwright.records import Signature
from bitwright.support.errors import InputError
from bitwright.support.scratch import Scratch


@dataclass(frozen=True, eq=False)
class Loaded:
    """One graph as the user gave it, with its large tensors in the store."""

    proto: onnx.ModelProto
    signature: Signature
    nbytes: int
    """The size of its files."""
    files: tuple[Path, ...]
    """Its ONNX file, and then its data files."""
    fingerprint: str
    """A digest of its weights and nodes."""
    graph_files: tuple[Path, ...]
    """Those of the files that a runtime is given."""
    map_types: serialized.MapTypes = field(default_factory=dict)
    """Of the outputs that hold maps. `proto` leaves them out, and a saved result gets them back."""


def load(path: Path, scratch: Scratch) -> Loaded:
    """Read an ONNX file with its external data.

    Args:
        path: The file.
        scratch: Takes its large tensors.

    Raises:
        InputError: If it is missing, corrupt or over a limit, or does not take and give tensors.
    """
    model = parse(path)
    external = data_files(model, path)
    fingerprint = serialized.check_and_store(model, path, external, scratch)
    serialized.make_dense(model, path, scratch)
    model = serialized.copy_of(model)  # a parsed message frees its memory only as a whole

    files = (path, *dict.fromkeys(external.values()))
    nbytes = sum(file.stat().st_size for file in files)
    signature = signature_of(model, path)
    map_types = serialized.take_map_types(model)
    return Loaded(model, signature, nbytes, files, fingerprint, (path,), map_types)


def parse(path: Path) -> onnx.ModelProto:
    """Read an ONNX file's own content, without its external data.

    Raises:
        InputError: If it is missing, corrupt or over a limit.
    """
    try:
        size = path.stat().st_size
        if size > serialized.MAX_FILE_BYTES:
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
    return serialized.decode(raw, path)
