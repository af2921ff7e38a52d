"""Arrays parked on disk, so that memory does not grow with the data."""

import tempfile
import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from bitwright.errors import OutputError
from bitwright.records.batch import Array


class Slot(NamedTuple):
    offset: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]


class Spool:
    """One nameless temporary file, which the system removes even if the process is killed."""

    def __init__(self) -> None:
        self.size = 0
        self._lock = threading.Lock()
        try:
            self._file = tempfile.TemporaryFile(prefix="bitwright-")  # noqa: SIM115
        except OSError as error:
            raise _no_room(error) from error

    def close(self) -> None:
        with suppress(OSError):  # a full disk fails the last flush too, and nothing here is wanted any more
            self._file.close()

    def put(self, array: Array) -> Slot:
        with self._lock:
            slot = Slot(self.size, array.dtype, array.shape)
            try:
                self._file.seek(self.size)
                self._file.write(array.tobytes())
                self._file.flush()
            except OSError as error:
                raise _no_room(error) from error
            self.size += array.nbytes
        return slot

    def get(self, slot: Slot) -> Array:
        array = np.empty(slot.shape, slot.dtype)
        with self._lock:
            self._file.seek(slot.offset)
            self._file.readinto(array.reshape(-1).view(np.uint8).data)
        return array

    def put_all(self, arrays: Mapping[str, Array]) -> dict[str, Slot]:
        return {name: self.put(array) for name, array in arrays.items()}

    def get_all(self, slots: Mapping[str, Slot]) -> dict[str, Array]:
        return {name: self.get(slot) for name, slot in slots.items()}


def _no_room(error: OSError) -> OutputError:
    return OutputError(
        f"Cannot keep the samples in the temporary folder: {error.strerror or error}. "
        "Free some space, or point TMPDIR at another folder."
    )
