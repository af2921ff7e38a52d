"""Saving and loading named tensors: safetensors, GGUF and .npz."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from bitwright.errors import InputError
from bitwright.files import PathLike, atomic_write
from bitwright.tensor.files import gguf_file, npz_file, safetensors_file
from bitwright.tensor.files.archive import Archive, Entry, Tensor, reading
from bitwright.tensor.qtensor import NdArrayQTensor

_WRITERS = {".gguf": gguf_file.write, ".npz": npz_file.write}


def open_archive(path: PathLike) -> Archive:
    """List a file's tensors without loading any. The contents tell the format, whatever the name."""
    path = Path(path)
    with reading(path, "tensor"), path.open("rb") as file:
        start = file.read(9)
    if start.startswith(gguf_file.MAGIC):
        return gguf_file.read(path)
    if start[8:] != b"{" or start[4:8] != bytes(4):  # a safetensors header's length may look like anything
        if start.startswith(npz_file.MAGIC):
            return npz_file.read(path)
        if start.startswith((b"\x80", b"\x93NUMPY")):
            raise InputError(f"{path} is a pickle or a lone .npy array. Save it as safetensors or .npz.")
    return safetensors_file.read(path)


def write_archive(path: PathLike, entries: Mapping[str, Entry], metadata: Mapping[str, str]) -> None:
    """The name's ending picks the format: .gguf, .npz, or else safetensors."""
    with atomic_write(path) as file:
        _WRITERS.get(Path(path).suffix.lower(), safetensors_file.write)(file, entries, metadata)


def _entry(name: str, tensor: Any) -> Entry:
    if not isinstance(name, str):
        raise InputError(f"The tensor name {name!r} is not text. Use strings.")
    if isinstance(tensor, NdArrayQTensor):
        return Entry(tensor.shape, tensor.dtype, lambda: tensor, tensor.scheme)
    array = np.asarray(tensor)
    if array.dtype.hasobject:
        raise InputError(f"{name!r} is not an array of numbers. Convert it or leave it out.")
    return Entry(array.shape, array.dtype, array.view)


def save_tensors(path: PathLike, tensors: Mapping[str, Any]) -> None:
    """Write quantized tensors and plain arrays: as GGUF if `path` ends in .gguf, and else as safetensors."""
    if not isinstance(tensors, Mapping):
        raise InputError(f"tensors is a {type(tensors).__name__}. Pass a dict of names to tensors.")
    write_archive(path, {name: _entry(name, tensor) for name, tensor in tensors.items()}, {})


def _listing(names: Iterable[str]) -> str:
    known = [repr(name) for name in names]
    return ", ".join(known[:8]) + (f" and {len(known) - 8} more" if len(known) > 8 else "") or "none"


def load_tensors(path: PathLike, names: Iterable[str] | None = None) -> dict[str, Tensor]:
    """Open all of a file's tensors, or those named. Safetensors are memory-mapped, and read when used."""
    entries = open_archive(path).entries
    wanted = list(entries if names is None else [names] if isinstance(names, str) else names)
    for name in wanted:
        if name not in entries:
            raise InputError(f"{path} has no tensor {name!r} (it has {_listing(entries)}).")
    return {name: entries[name].load() for name in wanted}


def load_one(path: PathLike, name: str | None) -> NdArrayQTensor:
    packed = {key: entry for key, entry in open_archive(path).entries.items() if entry.scheme is not None}
    if name is None and len(packed) == 1:
        (name,) = packed
    if name not in packed:
        wanted = (
            "Name one of its quantized tensors"
            if name is None
            else f"{name!r} is not among its quantized tensors"
        )
        raise InputError(f"{path}: {wanted} (it has {_listing(packed)}).")
    tensor = packed[name].load()
    assert isinstance(tensor, NdArrayQTensor)
    return tensor
