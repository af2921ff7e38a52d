"""Opens and writes a tensor file of any format."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from bitwright.support.errors import InputError
from bitwright.support.files import PathLike, atomic_paths
from bitwright.support.npz import open_arrays
from bitwright.tensor.files import npz_file, safetensors_file
from bitwright.tensor.files.entries import Archive, Entry, GgufFields, reading, require
from bitwright.tensor.stored import Stored


@contextmanager
def open_archive(path: PathLike) -> Iterator[Archive]:
    """List a file's tensors without loading any. The contents tell the format, whatever the name."""
    path = Path(path)
    with reading(path, "tensor"), path.open("rb") as file:
        start = file.read(24)
        require(not start.startswith(b"version https://git-lfs"), "it is a Git LFS pointer, not the data")
        require(len(start) >= 10, "it is cut short")
    foreign = start[4:9] != b"\0\0\0\0{"  # a safetensors header's length may look like any magic number
    if foreign and start.startswith((b"\x80", b"\x93NUMPY")):
        raise InputError(f"{path} is a pickle or a lone .npy array. Save it as safetensors or .npz.")
    if start.startswith(b"GGUF"):
        from bitwright.tensor.files import gguf_file  # the gguf package is slow to import

        yield gguf_file.read(path)
    elif foreign and start.startswith(b"PK"):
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
    """The name's ending picks the format: .gguf with `gguf_fields`, .npz, or safetensors with `metadata`."""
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


def listing(names: Iterable[str]) -> str:
    known = [repr(name) for name in names]
    return ", ".join(known[:8]) + (f" and {len(known) - 8} more" if len(known) > 8 else "") or "none"


def load_quantized(path: PathLike, name: str | None) -> Stored:
    """A file's only quantized tensor, or the one named."""
    with open_archive(path) as archive:
        packed = [key for key, entry in archive.entries.items() if entry.scheme is not None]
        if name is None and len(packed) != 1:
            raise InputError(f"{path}: Name one of its quantized tensors (it has {listing(packed)}).")
        if name is not None and name not in packed:
            raise InputError(
                f"{path}: {name!r} is not among its quantized tensors (it has {listing(packed)})."
            )
        tensor = archive.entries[packed[0] if name is None else name].load()
    assert isinstance(tensor, Stored)
    return tensor
