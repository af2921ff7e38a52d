"""NumPy's .npz archives, an array at a time."""

import logging
import zipfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import numpy as np

from bitwright.support.errors import InputError
from bitwright.support.npz import StoredArray, add_array
from bitwright.tensor.files.entries import Archive, Entry, checked_shape, explaining_errors, require

_MOST_DEFLATION = 1100  # deflate cannot shrink data further, so a larger claim is false
_log = logging.getLogger(__name__)


def read(path: Path, arrays: Mapping[str, StoredArray]) -> Archive:
    """Describe the arrays of an .npz file that is open."""
    entries = {}
    with explaining_errors(path, ".npz"):
        most_bytes = path.stat().st_size * _MOST_DEFLATION
        for name, array in arrays.items():
            if array.dtype.hasobject:
                array.read()  # which refuses pickled objects, and says why
            entry = Entry(checked_shape(array.shape, name), array.dtype, partial(array.read, most_bytes))
            require(entry.least_bytes <= most_bytes, f"it is cut short at {name!r}")
            entries[name] = entry
    return Archive(entries)


def write(path: Path, entries: Mapping[str, Entry]) -> None:
    """Load and write one array at a time. Quantized tensors are refused."""
    for name, entry in entries.items():
        if entry.scheme is not None:
            raise InputError(f"An .npz file cannot hold the quantized tensor {name!r}. Write safetensors.")
    with zipfile.ZipFile(path, "w") as zipped:
        for name, entry in entries.items():
            array = np.asarray(entry.load())
            if array.dtype.type.__module__ == "ml_dtypes":  # NumPy would read these back as raw bytes
                _log.info("%r is written as float32, not %s.", name, array.dtype)
                array = array.astype(np.float32)
            add_array(zipped, name, array)
