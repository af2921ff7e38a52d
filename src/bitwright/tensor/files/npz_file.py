"""NumPy's .npz archives, an array at a time and never through pickle."""

import lzma
import math
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any, BinaryIO

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from bitwright.errors import InputError
from bitwright.tensor.files.archive import Archive, DamagedError, Entry, checked_shape, reading, require

MAGIC = b"PK"
_MOST_DEFLATION = 1100  # deflate cannot shrink data further, so a larger claim is false
_FAULTS = (
    zipfile.BadZipFile, zlib.error, lzma.LZMAError, tokenize.TokenError,
    ValueError, EOFError, RuntimeError, SyntaxError, TypeError, OverflowError,
)  # fmt: skip


@contextmanager
def _faults(path: Path) -> Iterator[None]:
    with reading(path, ".npz"):
        try:
            yield
        except InputError:
            raise
        except _FAULTS as error:
            raise DamagedError(str(error).rstrip(".")) from error


def _describe(stream: IO[bytes]) -> tuple[Any, np.dtype[Any]]:
    reader = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = reader(stream)
    return shape, dtype


def _load(path: Path, zipped: zipfile.ZipFile, member: zipfile.ZipInfo) -> NDArray[Any]:
    with _faults(path), zipped.open(member) as stream:
        return npy.read_array(stream, allow_pickle=False)


def read(path: Path) -> Archive:
    entries = {}
    with _faults(path):
        zipped, room = zipfile.ZipFile(path), path.stat().st_size * _MOST_DEFLATION
        for member in zipped.infolist():
            if member.filename.endswith("data.pkl"):
                raise InputError(
                    f"{path} is a PyTorch pickle, which bitwright never opens. Save it as safetensors."
                )
            if member.is_dir() or member.filename.startswith("__MACOSX/"):
                continue
            name = member.filename.removesuffix(".npy")
            require(name not in entries, f"it holds {name!r} twice")
            with zipped.open(member) as stream:
                lengths, dtype = _describe(stream)
            if dtype.hasobject:
                raise InputError(
                    f"{path}: {name!r} holds pickled objects, which bitwright never opens. Leave it out."
                )
            shape = checked_shape(lengths, name)
            require(
                math.prod(shape) * dtype.itemsize <= min(member.file_size, room),
                f"it is cut short at {name!r}",
            )
            entries[name] = Entry(shape, dtype, partial(_load, path, zipped, member))
    return Archive(entries)


def write(file: BinaryIO, entries: Mapping[str, Entry], metadata: Mapping[str, str]) -> None:
    for name, entry in entries.items():
        if entry.scheme is not None:
            raise InputError(f"An .npz file cannot hold the quantized tensor {name!r}. Write safetensors.")
    with zipfile.ZipFile(file, "w") as zipped:
        for name, entry in entries.items():
            array = np.asarray(entry.load())
            if array.dtype.type.__module__ == "ml_dtypes":  # NumPy would read these back as raw bytes
                array = array.astype(np.float32)
            with zipped.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as stream:
                npy.write_array(stream, array, allow_pickle=False)
