"""Opens and writes a tensor file of any format."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from bitwright.support.errors import InputError
from bitwright.support.files import PathLike, atomic_paths
from bitwright.support.npz import open_arrays
from bitwright.tensor.files import npz_file, safetensors_file
from bitwright.tensor.files.entries import Archive, Entry, GgufFields, explaining_errors, require
from bitwright.tensor.stored import Stored

_LFS_POINTER = b"version https://git-lfs"
_LEAST_FILE_BYTES = 10  # a safetensors file of no tensors: the header's length, and "{}"
_MOST_LISTED_NAMES = 8


@contextmanager
def open_archive(path: PathLike) -> Iterator[Archive]:
    """List a file's tensors without loading any. The contents tell the format, whatever the name.

    Raises:
        InputError: The file is missing or damaged, or is not safetensors, GGUF or .npz.
    """
    path = Path(path)
    with explaining_errors(path, "tensor"), path.open("rb") as file:
        start = file.read(len(_LFS_POINTER))
        require(start != _LFS_POINTER, "it is a Git LFS pointer, not the data")
        require(len(start) >= _LEAST_FILE_BYTES, "it is cut short")
    # A safetensors file starts with its header's length, whose low bytes may look like any magic number.
    is_safetensors = start[4:9] == b"\0\0\0\0{"
    if not is_safetensors and start.startswith((b"\x80", b"\x93NUMPY")):
        raise InputError(f"{path} is a pickle or a lone .npy array. Save it as safetensors or .npz.")
    if start.startswith(b"GGUF"):
        from bitwright.tensor.files import gguf_file  # the gguf package is slow to import

        yield gguf_file.read(path)
    elif not is_safetensors and start.startswith(b"PK"):
        with open_arrays(path, strict=True) as arrays:
            yield npz_file.read(path, arrays)
    else:
        yield safetensors_file.read(path)


def write_archive(
    path: PathLike,
    entries: Mapping[str, Entry],
    metadata: Mapping[str, str],
    gguf_fields: GgufFields | None = None,
) -> None:
    """Write a file atomically, loading one tensor at a time.

    Args:
        path: Its ending picks the format: .gguf, .npz, or else safetensors.
        entries: The tensors, by name.
        metadata: Written only to safetensors.
        gguf_fields: Written only to GGUF.

    Raises:
        InputError: The format cannot hold a tensor.
        OutputError: The file cannot be written.
    """
    with atomic_paths(path) as (temporary,):
        match Path(path).suffix.lower():
            case ".gguf":
                from bitwright.tensor.files import gguf_file

                gguf_file.write(temporary, entries, gguf_fields or {})
            case ".npz":
                npz_file.write(temporary, entries)
            case _:
                with temporary.open("wb") as file:
                    safetensors_file.write(file, entries, metadata)


def list_names(names: Iterable[str]) -> str:
    """Quote the first few names, for an error message."""
    quoted = [repr(name) for name in names]
    if not quoted:
        return "none"
    listed = ", ".join(quoted[:_MOST_LISTED_NAMES])
    if len(quoted) > _MOST_LISTED_NAMES:
        return f"{listed} and {len(quoted) - _MOST_LISTED_NAMES} more"
    return listed


def load_quantized(path: PathLike, name: str | None) -> Stored:
    """Load the quantized tensor of this name, or with no name, the file's only one."""
    with open_archive(path) as archive:
        quantized = [key for key, entry in archive.entries.items() if entry.scheme is not None]
        if name is None:
            if len(quantized) != 1:
                raise InputError(
                    f"{path}: Name one of its quantized tensors (it has {list_names(quantized)})."
                )
            name = quantized[0]
        elif name not in quantized:
            raise InputError(
                f"{path}: {name!r} is not among its quantized tensors (it has {list_names(quantized)})."
            )
        tensor = archive.entries[name].load()
    assert isinstance(tensor, Stored)
    return tensor
