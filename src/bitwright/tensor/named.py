"""Saving and loading named tensors: safetensors, GGUF and .npz."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bitwright.support.errors import InputError
from bitwright.support.files import PathLike
from bitwright.tensor.files.archive import listing, open_archive, write_archive
from bitwright.tensor.files.entries import Entry
from bitwright.tensor.qtensor import NdArrayQTensor, unwrap, wrap
from bitwright.tensor.stored import Stored


def _entry(name: str, tensor: Any) -> Entry:
    if not isinstance(name, str):
        raise InputError(f"The tensor name {name!r} is not text. Use strings.")
    entry = Entry.of(unwrap(tensor) if isinstance(tensor, NdArrayQTensor) else np.asarray(tensor))
    if entry.dtype.hasobject:
        raise InputError(f"{name!r} is not an array of numbers. Convert it or leave it out.")
    return entry


def save_tensors(path: PathLike, tensors: Mapping[str, Any]) -> None:
    """Write quantized tensors and plain arrays: as GGUF if `path` ends in .gguf, and else as safetensors."""
    if not isinstance(tensors, Mapping):
        raise InputError(f"tensors is a {type(tensors).__name__}. Pass a dict of names to tensors.")
    write_archive(path, {name: _entry(name, tensor) for name, tensor in tensors.items()}, {})


def load_tensors(
    path: PathLike, names: Iterable[str] | None = None
) -> dict[str, NdArrayQTensor | NDArray[Any]]:
    """Open all of a file's tensors, or those named. Safetensors are memory-mapped, and read when used."""
    with open_archive(path) as archive:
        wanted = list(archive.entries if names is None else [names] if isinstance(names, str) else names)
        for name in wanted:
            if name not in archive.entries:
                raise InputError(f"{path} has no tensor {name!r} (it has {listing(archive.entries)}).")
        loaded = {name: archive.entries[name].load() for name in wanted}
    return {name: wrap(each) if isinstance(each, Stored) else each for name, each in loaded.items()}
