"""Reads .npy and .npz files a few rows at a time, and never unpickles."""

import lzma
import math
import tokenize
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from bitwright.errors import InputError
from bitwright.records.batch import Array

MAX_READ_BYTES = 2 << 30
MAX_ARRAYS = 4096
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

    def __init__(self, file: IO[bytes], size: int, name: str) -> None:
        self._file, self._name = file, name
        version = npy.read_magic(file)
        if version not in ((1, 0), (2, 0), (3, 0)):
            raise ValueError(f"unknown format version {version}")
        header = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
        with warnings.catch_warnings(action="ignore"):
            self.shape, self._fortran, self.dtype = header(file)
        self.ndim = len(self.shape)
        self._start, self._size = file.tell(), size
        self._whole: Array | None = None
        if min(self.shape, default=0) < 0 or self.ndim > 32 or self.dtype.subdtype:
            raise ValueError(f"impossible shape {self.shape}")
        if not self.dtype.hasobject and math.prod(self.shape) * self.dtype.itemsize > size - self._start:
            raise ValueError(f"it is too short for the shape {self.shape}")

    def _read(self, first: int, shape: tuple[int, ...]) -> Array:
        if self.dtype.hasobject:
            raise InputError(
                f"{self._name} holds pickled Python objects, which are never loaded because they can run "
                "code. Save plain numeric arrays; for samples of different lengths, use a folder of .npz."
            )
        size = math.prod(shape) * self.dtype.itemsize
        if size > MAX_READ_BYTES:
            raise InputError(
                f"{self._name} needs {size:,} bytes in one piece, over the limit of {MAX_READ_BYTES:,}. "
                "Save it in C order with samples along axis 0, or as a folder of smaller .npz files."
            )
        with _reading(self._name):
            self._file.seek(self._start + first * self.dtype.itemsize)
            flat = np.frombuffer(self._file.read(size), self.dtype)
            return flat.reshape(shape, order="F" if self._fortran else "C")

    def whole(self) -> Array:
        if self._whole is None:
            self._whole = self._read(0, self.shape)
        return self._whole

    def __getitem__(self, rows: slice) -> Array:
        if self._fortran:
            return self.whole()[rows]
        start, stop, _ = rows.indices(self.shape[0])
        return self._read(start * math.prod(self.shape[1:]), (stop - start, *self.shape[1:]))


@contextmanager
def open_arrays(path: Path) -> Iterator[dict[str, StoredArray]]:
    """The arrays of a .npz or .npy file, whichever its content says it is."""
    with ExitStack() as stack:
        with _reading(str(path)):
            file = stack.enter_context(path.open("rb"))
            magic = file.read(6)
            file.seek(0)
            if not magic:
                raise InputError(f"{path} is empty. Save the samples again.")
            if magic.startswith(b"\x80"):
                raise InputError(f"{path} is a pickle, which is never loaded. Save it with numpy.savez.")
            if magic == b"\x93NUMPY":
                arrays = {UNNAMED: StoredArray(file, path.stat().st_size, str(path))}
            else:
                archive = stack.enter_context(zipfile.ZipFile(file))
                members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
                if len(members) > MAX_ARRAYS:
                    raise InputError(
                        f"{path} has {len(members):,} arrays, over the limit of {MAX_ARRAYS:,}. "
                        "Save one array for each model input."
                    )
                arrays = {}
                for member in members:
                    key, opened = member.filename[:-4], stack.enter_context(archive.open(member))
                    arrays[key] = StoredArray(opened, member.file_size, f"{key!r} in {path}")
        yield arrays
