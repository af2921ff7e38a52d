"""Hands arrays to another process."""

import zipfile

from bitwright.records import Tensors
from bitwright.support.npz import add_array
from bitwright.support.scratch import Scratch


def save_tensors(tensors: Tensors, scratch: Scratch) -> str:
    """Write tensors to a new .npz file that needs no pickle, and return its path."""
    path = scratch.new_path(".npz")
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in tensors.items():
            add_array(archive, name, array.astype(str) if array.dtype == object else array)
    return str(path)
