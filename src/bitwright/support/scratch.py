"""The one scratch store: what a job keeps on disk, so that memory grows with neither model nor data."""

import errno
import itertools
import pickle
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from bitwright.support.errors import BitwrightError, OutputError

K = TypeVar("K")
V = TypeVar("V")

TENSOR_FILE = "weights.bin"
PAGE = 4096  # ONNX Runtime maps external data, and does not copy it, if it starts on a page
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Scratch:
    """A private folder. Graphs in it name `TENSOR_FILE` as their external data.

    Attributes:
        folder: Where it is.
        tensor_bytes: The length of the tensor file.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.tensor_bytes = 0
        self._lock = threading.Lock()
        self._numbers = itertools.count()

    def new_path(self, suffix: str = "") -> Path:
        """Return a path in the folder that no other call returns. Nothing is made there."""
        return self.folder / f"{next(self._numbers)}{suffix}"

    def append(self, raw: bytes) -> int:
        """Add bytes to the tensor file, from the start of a page, and return their offset."""
        with self._lock, (self.folder / TENSOR_FILE).open("ab") as file:
            padding = -file.tell() % PAGE
            file.write(bytes(padding))
            offset = file.tell()
            file.write(raw)
            self.tensor_bytes = file.tell()
        return offset

    def read(self, offset: int, length: int) -> bytes:
        """Read `length` bytes of the tensor file, from an offset that `append` returned."""
        with (self.folder / TENSOR_FILE).open("rb") as file:
            file.seek(offset)
            return file.read(length)

    def cache(self) -> "DiskCache[Any, Any]":
        """Return a new, empty mapping that keeps its values in this folder."""
        return DiskCache(self)


class DiskCache(Mapping[K, V]):
    """A dict whose values are read back from disk each time. Only this job wrote what it unpickles."""

    def __init__(self, scratch: Scratch) -> None:
        self._scratch = scratch
        self._paths: dict[K, Path] = {}

    def __setitem__(self, key: K, value: V) -> None:
        path = self._paths.get(key) or self._scratch.new_path()
        with path.open("wb") as file:
            pickle.dump(value, file, protocol=5)  # which writes arrays without a copy
        self._paths[key] = path

    def __getitem__(self, key: K) -> V:
        with self._paths[key].open("rb") as file:
            value: V = pickle.load(file)
        return value

    def __contains__(self, key: object) -> bool:
        return key in self._paths

    def __iter__(self) -> Iterator[K]:
        return iter(self._paths)

    def __len__(self) -> int:
        return len(self._paths)


@contextmanager
def open_scratch() -> Iterator[Scratch]:
    """Yield a store in the temporary folder, and remove it however the block ends.

    Raises:
        OutputError: The disk filled up during the block.
    """
    try:
        with tempfile.TemporaryDirectory(prefix="bitwright-") as folder:
            yield Scratch(Path(folder))
    except OSError as error:
        if isinstance(error, BitwrightError) or error.errno not in _DISK_FULL:
            raise
        raise OutputError(
            f"The disk under {tempfile.gettempdir()} is full. Free about five times the model's size, "
            "or point TMPDIR at a folder with room."
        ) from error
