"""Saves and loads named tensors: safetensors, GGUF and .npz."""

from collections.abc import Iterable, Mapping

import numpy as np
from numpy.typing import ArrayLike

from bitwright.support.errors import InputError
from bitwright.support.files import PathLike
from bitwright.tensor.files.archive import list_names, open_archive, write_archive
from bitwright.tensor.files.entries import Entry
from bitwright.tensor.qtensor import NdArrayQTensor, unwrap, wrap
from bitwright.tensor.stored import Stored


def save_tensors(path: PathLike, tensors: Mapping[str, NdArrayQTensor | ArrayLike]) -> None:
    """Write quantized tensors and plain arrays to one file.

    Args:
        path: The file to write. It is GGUF if the name ends in .gguf, an archive of plain arrays if it ends
            in .npz, and else safetensors. GGUF holds only the schemes that `quantize_gguf` gives.
        tensors: The tensors, by name.

    Raises:
        InputError: The format cannot hold a tensor, or its name. Nothing is written.
        OutputError: The file cannot be written.
    """
    if not isinstance(tensors, Mapping):
        raise InputError(f"tensors is a {type(tensors).__name__}. Pass a dict of names to tensors.")
    entries = {name: _entry(name, tensor) for name, tensor in tensors.items()}
    write_archive(path, entries, metadata={})


def _entry(name: str, tensor: NdArrayQTensor | ArrayLike) -> Entry:
    if not isinstance(name, str):
        raise InputError(f"The tensor name {name!r} is not text. Use strings.")
    if isinstance(tensor, NdArrayQTensor):
        return Entry.of(unwrap(tensor))
    array = np.asarray(tensor)
    if array.dtype.hasobject:
        raise InputError(f"{name!r} is not an array of numbers. Convert it or leave it out.")
    return Entry.of(array)


def load_tensors(
    path: PathLike, names: Iterable[str] | None = None
) -> dict[str, NdArrayQTensor | np.ndarray]:
    """Open the tensors of a safetensors, GGUF or .npz file.

    Safetensors are memory-mapped and read when used, so do not overwrite the file in place meanwhile.

    Args:
        path: The file. Its contents tell the format, whatever its name.
        names: The tensors to open, or the name of one. By default all are opened.

    Returns:
        An `NdArrayQTensor` for each quantized tensor and an array for each other, by name.

    Raises:
        InputError: The file is missing or damaged, lacks a name, or holds a wanted tensor in a GGUF type
            other than a plain one, Q8_0, Q4_0 or MXFP4.
    """
    if isinstance(names, str):
        names = [names]
    tensors: dict[str, NdArrayQTensor | np.ndarray] = {}
    with open_archive(path) as archive:
        wanted = list(archive.entries if names is None else names)
        for name in wanted:
            if name not in archive.entries:
                raise InputError(f"{path} has no tensor {name!r} (it has {list_names(archive.entries)}).")
        for name in wanted:
            tensor = archive.entries[name].load()
            tensors[name] = wrap(tensor) if isinstance(tensor, Stored) else tensor
    return tensors
