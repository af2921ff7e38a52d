"""Reads .npy and .npz files, whole or a few rows at a time, and writes .npz. Nothing is pickled."""

import lzma
import math
import tokenize
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from bitwright.support.errors import InputError

# Limits on what a damaged file can make us allocate, set by hand above what sound files need.
MAX_READ_BYTES = 2 << 30
MAX_ARRAYS = 1 << 17
UNNAMED = "arr_0"
"""What NumPy calls an array that was saved without a name."""

_DAMAGE = (
    *(OSError, EOFError, ValueError, TypeError, SyntaxError, OverflowError, RuntimeError),
    *(zipfile.BadZipFile, zlib.error, lzma.LZMAError, tokenize.TokenError),
)


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except _DAMAGE as error:
        if isinstance(error, PermissionError | FileNotFoundError):
            raise InputError(f"Cannot read {name}: {error.strerror}.") from error
        raise InputError(
            f"{name} is truncated, corrupt or not a NumPy file ({error}). Save it again with numpy.savez."
        ) from error


class StoredArray:
    """An array in a file. Slicing it along axis 0 reads only those rows."""

    def __init__(self, open_file: Callable[[], IO[bytes]], size: int, name: str, owner: ExitStack) -> None:
        self._open, self._name, self._owner = open_file, name, owner
        with open_file() as file, warnings.catch_warnings(action="ignore"):
            if (version := npy.read_magic(file)) not in ((1, 0), (2, 0), (3, 0)):
                raise ValueError(f"unknown format version {version}")
            header = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
            self.shape, self._fortran, self.dtype = header(file)
            self.ndim, self._start = len(self.shape), file.tell()
        self._whole: NDArray[Any] | None = None
        if min(self.shape, default=0) < 0 or self.ndim > 32 or self.dtype.subdtype:
            raise ValueError(f"impossible shape {self.shape}")
        if not self.dtype.hasobject and math.prod(self.shape) * self.dtype.itemsize > size - self._start:
            raise ValueError(f"it is too short for the shape {self.shape}")

    def _checked_size(self, shape: tuple[int, ...], limit: float) -> int:
        if self.dtype.hasobject:
            raise InputError(
                f"{self._name} holds pickled Python objects, which are never loaded because they can run "
                "code. Save plain numeric arrays; for samples of different lengths, use a folder of .npz."
            )
        if (size := math.prod(shape) * self.dtype.itemsize) > limit:
            raise InputError(
                f"{self._name} needs {size:,} bytes in one piece, over the limit of {limit:,}. "
                "Save it in C order with samples along axis 0, or as a folder of smaller .npz files."
            )
        return size

    def read(self, limit: float = MAX_READ_BYTES) -> NDArray[Any]:
        """A new copy of the whole array, checked against the archive's CRC."""
        self._checked_size(self.shape, limit)
        with _reading(self._name), self._open() as file, warnings.catch_warnings(action="ignore"):
            array = npy.read_array(file, allow_pickle=False)
            while file.read(1 << 20):  # zipfile checks the CRC only at a member's end
                pass
            return array

    def whole(self) -> NDArray[Any]:
        """The same, read-only and kept for the next call."""
        if self._whole is None:
            self._whole = self.read()
            self._whole.flags.writeable = False
        return self._whole

    @cached_property
    def _stream(self) -> IO[bytes]:
        """Stays open, since a compressed member can only be read from its start."""
        return self._owner.enter_context(self._open())

    def __getitem__(self, rows: slice) -> NDArray[Any]:
        if self._fortran:
            return self.whole()[rows]
        start, stop, _ = rows.indices(self.shape[0])
        shape = stop - start, *self.shape[1:]
        size = self._checked_size(shape, MAX_READ_BYTES)
        with _reading(self._name):
            self._stream.seek(self._start + start * math.prod(shape[1:]) * self.dtype.itemsize)
            return np.frombuffer(self._stream.read(size), self.dtype).reshape(shape)


def _members(archive: zipfile.ZipFile, path: Path, strict: bool) -> dict[str, zipfile.ZipInfo]:
    members = {}
    for member in archive.infolist():
        name = member.filename.removesuffix(".npy")
        if strict and member.filename.endswith("data.pkl"):
            raise InputError(f"{path} is a PyTorch pickle, which is never loaded. Save it as safetensors.")
        if member.is_dir() or name.startswith("__MACOSX/") or (name == member.filename and not strict):
            continue
        if strict and name in members:
            raise ValueError(f"it holds {name!r} twice")
        members[name] = member
    if len(members) > MAX_ARRAYS:
        raise InputError(f"{path} has {len(members):,} arrays, over the limit of {MAX_ARRAYS:,}. Save fewer.")
    return members


@contextmanager
def open_arrays(path: Path, strict: bool = False) -> Iterator[dict[str, StoredArray]]:
    """The arrays of a .npz or .npy file, whichever its content says it is.

    Members not named .npy are passed over, unless `strict` demands that each is an array, named only once.
    """
    with ExitStack() as stack:
        with _reading(str(path)):
            with path.open("rb") as file:
                magic = file.read(6)
            if not magic:
                raise InputError(f"{path} is empty. Save the samples again.")
            if magic.startswith(b"\x80"):
                raise InputError(f"{path} is a pickle, which is never loaded. Save it with numpy.savez.")
            if magic == npy.MAGIC_PREFIX:
                arrays = {
                    UNNAMED: StoredArray(lambda: path.open("rb"), path.stat().st_size, str(path), stack)
                }
            else:
                archive = stack.enter_context(zipfile.ZipFile(path))
                arrays = {
                    key: StoredArray(partial(archive.open, info), info.file_size, f"{key!r} in {path}", stack)
                    for key, info in _members(archive, path, strict).items()
                }
        yield arrays


def add_array(archive: zipfile.ZipFile, name: str, array: NDArray[Any]) -> None:
    """Write one array into an .npz file that is open for writing.

    Unlike `numpy.savez`, this takes any name, holds one array at a time and stamps no date.
    """
    with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
        np.save(member, array, allow_pickle=False)
