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

Array = NDArray[Any]

# Limits on what a damaged file can make us allocate, set by hand above what sound files need.
MAX_READ_BYTES = 2 << 30
MAX_ARRAYS = 1 << 17
_MAX_AXES = 32

UNNAMED = "arr_0"
"""What NumPy calls an array that was saved without a name."""

_READ_BLOCK_BYTES = 1 << 20
_PICKLE_MAGIC = b"\x80"
_HEADER_READERS = {
    (1, 0): npy.read_array_header_1_0,
    (2, 0): npy.read_array_header_2_0,
    (3, 0): npy.read_array_header_2_0,
}
_DAMAGE = (
    OSError,
    EOFError,
    ValueError,
    TypeError,
    SyntaxError,
    OverflowError,
    RuntimeError,
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    tokenize.TokenError,
)


@contextmanager
def _reading(name: str) -> Iterator[None]:
    """Turn whatever a missing or damaged file raises into an `InputError`."""
    try:
        yield
    except InputError:
        raise
    except (PermissionError, FileNotFoundError) as error:
        raise InputError(f"Cannot read {name}: {error.strerror}.") from error
    except _DAMAGE as error:
        raise InputError(
            f"{name} is truncated, corrupt or not a NumPy file ({error}). Save it again with numpy.savez."
        ) from error


class StoredArray:
    """An array in a file. Slicing it along axis 0 reads only those rows.

    Attributes:
        shape: From the file's header, as are `dtype` and `ndim`.
    """

    def __init__(self, open_file: Callable[[], IO[bytes]], size: int, name: str, owner: ExitStack) -> None:
        """Read the header.

        Args:
            open_file: Opens the .npy data at its start.
            size: The length of that data in bytes, with its header.
            name: What messages call the array.
            owner: Closes the stream that slicing keeps open.

        Raises:
            ValueError: The header is damaged, or promises more than the file holds.
        """
        self._open = open_file
        self._name = name
        self._owner = owner
        self._whole: Array | None = None
        with open_file() as file, warnings.catch_warnings(action="ignore"):
            version = npy.read_magic(file)
            if version not in _HEADER_READERS:
                raise ValueError(f"unknown format version {version}")
            self.shape, self._is_fortran_order, self.dtype = _HEADER_READERS[version](file)
            self._data_offset = file.tell()
        self.ndim = len(self.shape)
        if min(self.shape, default=0) < 0 or self.ndim > _MAX_AXES or self.dtype.subdtype:
            raise ValueError(f"impossible shape {self.shape}")
        if not self.dtype.hasobject and self._bytes_of(self.shape) > size - self._data_offset:
            raise ValueError(f"it is too short for the shape {self.shape}")

    def _bytes_of(self, shape: tuple[int, ...]) -> int:
        return math.prod(shape) * self.dtype.itemsize

    def _check_can_read(self, shape: tuple[int, ...], limit: float) -> None:
        if self.dtype.hasobject:
            raise InputError(
                f"{self._name} holds pickled Python objects, which are never loaded because they can run "
                "code. Save plain numeric arrays; for samples of different lengths, use a folder of .npz."
            )
        size = self._bytes_of(shape)
        if size > limit:
            raise InputError(
                f"{self._name} needs {size:,} bytes in one piece, over the limit of {limit:,}. "
                "Save it in C order with samples along axis 0, or as a folder of smaller .npz files."
            )

    def read(self, limit: float = MAX_READ_BYTES) -> Array:
        """Read a new copy of the whole array, checked against the archive's CRC.

        Args:
            limit: The most bytes to read.

        Raises:
            InputError: The array is over the limit, holds Python objects, or is damaged.
        """
        self._check_can_read(self.shape, limit)
        with _reading(self._name), self._open() as file, warnings.catch_warnings(action="ignore"):
            array = npy.read_array(file, allow_pickle=False)
            while file.read(_READ_BLOCK_BYTES):  # zipfile checks the CRC only at a member's end
                pass
            return array

    def whole(self) -> Array:
        """Return the whole array, read-only. It is read once, and kept for the next call."""
        if self._whole is None:
            self._whole = self.read()
            self._whole.flags.writeable = False
        return self._whole

    @cached_property
    def _stream(self) -> IO[bytes]:
        """A stream that stays open, since a compressed member can only be read from its start."""
        return self._owner.enter_context(self._open())

    def __getitem__(self, rows: slice) -> Array:
        """Read a contiguous run of rows, as a read-only array [rows, ...]."""
        if self._is_fortran_order:
            return self.whole()[rows]
        start, stop, _ = rows.indices(self.shape[0])
        row_shape = self.shape[1:]
        shape = (stop - start, *row_shape)
        self._check_can_read(shape, MAX_READ_BYTES)
        with _reading(self._name):
            self._stream.seek(self._data_offset + start * self._bytes_of(row_shape))
            raw = self._stream.read(self._bytes_of(shape))
            return np.frombuffer(raw, self.dtype).reshape(shape)


def _array_members(archive: zipfile.ZipFile, path: Path, strict: bool) -> dict[str, zipfile.ZipInfo]:
    members = {}
    for member in archive.infolist():
        if strict and member.filename.endswith("data.pkl"):
            raise InputError(f"{path} is a PyTorch pickle, which is never loaded. Save it as safetensors.")
        if member.is_dir() or member.filename.startswith("__MACOSX/"):
            continue
        if not strict and not member.filename.endswith(".npy"):
            continue
        name = member.filename.removesuffix(".npy")
        if strict and name in members:
            raise ValueError(f"it holds {name!r} twice")
        members[name] = member
    if len(members) > MAX_ARRAYS:
        raise InputError(f"{path} has {len(members):,} arrays, over the limit of {MAX_ARRAYS:,}. Save fewer.")
    return members


def _find_arrays(path: Path, strict: bool, stack: ExitStack) -> dict[str, StoredArray]:
    with path.open("rb") as file:
        magic = file.read(len(npy.MAGIC_PREFIX))
    if not magic:
        raise InputError(f"{path} is empty. Save the samples again.")
    if magic.startswith(_PICKLE_MAGIC):
        raise InputError(f"{path} is a pickle, which is never loaded. Save it with numpy.savez.")
    if magic == npy.MAGIC_PREFIX:
        return {UNNAMED: StoredArray(lambda: path.open("rb"), path.stat().st_size, str(path), stack)}
    archive = stack.enter_context(zipfile.ZipFile(path))
    arrays = {}
    for name, member in _array_members(archive, path, strict).items():
        open_member = partial(archive.open, member)
        arrays[name] = StoredArray(open_member, member.file_size, f"{name!r} in {path}", stack)
    return arrays


@contextmanager
def open_arrays(path: Path, strict: bool = False) -> Iterator[dict[str, StoredArray]]:
    """Open a .npz or .npy file, whichever its content says it is, and read only its headers.

    Args:
        path: The file.
        strict: Whether every member must be an array, named only once. Otherwise, members whose names do not
            end in .npy are passed over.

    Yields:
        The arrays by name, which can be read until the block ends. That of a .npy file is named `UNNAMED`.

    Raises:
        InputError: The file is missing, empty, damaged or a pickle, or has over `MAX_ARRAYS` arrays.
    """
    with ExitStack() as stack:
        with _reading(str(path)):
            arrays = _find_arrays(path, strict, stack)
        yield arrays


def add_array(archive: zipfile.ZipFile, name: str, array: Array) -> None:
    """Write one array into an .npz file.

    Unlike `numpy.savez`, this takes any name, holds one array at a time and stamps no date.

    Args:
        archive: The file, open for writing.
        name: The array's name, without .npy.
        array: Of any shape, and of any type but Python objects.
    """
    with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
        np.save(member, array, allow_pickle=False)
