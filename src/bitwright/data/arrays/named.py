"""A NumPy file, or a Python value such as a dict or a tuple of tensors, as arrays by name."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bitwright.records import Array
from bitwright.support.errors import InputError
from bitwright.support.npz import UNNAMED, StoredArray, open_arrays

Rows = Array | StoredArray
"""An array in memory, or one in a file that is read a slice at a time."""
GROUP_NAMES = ("query_id", "qid", "group")
LABEL_NAMES = ("label", "labels")


@dataclass(frozen=True, eq=False)
class NamedArrays:
    """The arrays of one file, dict or batch."""

    where: str
    """What messages call them."""
    arrays: Mapping[str, Rows]
    is_batch: bool
    """Whether they are one of many, and so may be meant to run as they are, rather than all the data."""


def positional_name(place: int) -> str:
    """Return what `numpy.savez` calls an array that was given without a name."""
    return f"arr_{place}"


def size_in_bytes(arrays: Mapping[str, Rows]) -> int:
    """Add up the sizes of the arrays, without reading them."""
    return sum(math.prod(rows.shape) * rows.dtype.itemsize for rows in arrays.values())


def whole(rows: Rows) -> Array:
    """Return all of an array, reading it if it is in a file."""
    return rows.whole() if isinstance(rows, StoredArray) else rows


def from_files(paths: Sequence[Path]) -> Iterator[NamedArrays]:
    """Open .npz and .npy files in turn. Each one's arrays can be read until the next is asked for."""
    for path in paths:
        with open_arrays(path) as arrays:
            yield NamedArrays(str(path), arrays, is_batch=len(paths) > 1)


def _is_array(value: object) -> bool:
    return hasattr(value, "__array__") and hasattr(value, "shape")


def is_whole(value: object, inputs: int) -> bool:
    """Tell whether a value is all the data, rather than batches of it.

    It is if it is a dict, an array, or a tuple of arrays for a model's number of `inputs` and the labels.
    """
    if isinstance(value, tuple) and 0 < len(value) <= inputs + 1 and _is_array(value[-1]):
        value = value[0]
    return isinstance(value, Mapping) or _is_array(value)


def _as_array(value: object, name: str, where: str) -> Array:
    if hasattr(value, "detach"):  # a torch tensor, perhaps on a GPU, or of a type that NumPy lacks
        tensor = value.detach().cpu()
        if "bfloat" in str(tensor.dtype):
            tensor = tensor.float()
        value = tensor.numpy()
    try:
        array = np.asarray(value)
    except (ValueError, TypeError) as error:
        raise InputError(
            f"{name!r} in {where} is not an array with one shape. "
            "Give samples of different lengths as separate batches."
        ) from error
    if not array.dtype.hasobject:
        return array
    if not all(isinstance(item, str) for item in array.flat):
        raise InputError(f"{name!r} in {where} holds Python objects. Give plain numeric arrays.")
    return array.astype(str)


def _entries(value: object, where: str) -> dict[str, object]:
    """The parts of a value by name, not yet as arrays."""
    if isinstance(value, Mapping):
        return {str(key): item for key, item in value.items()}
    if isinstance(value, tuple | list) and value:
        if isinstance(value[0], Mapping) and len(value) <= 2:
            entries = _entries(value[0], where)
            if len(value) == 2:
                entries["label"] = value[1]
            return entries
        if _is_array(value[0]):
            return {positional_name(place): item for place, item in enumerate(value)}
    if _is_array(value) or isinstance(value, list):
        return {UNNAMED: value}
    raise InputError(f"{where} is of type {type(value).__name__}. Give a dict of arrays, or an array.")


def from_value(value: object, names: Collection[str], batch: int | None = None) -> NamedArrays:
    """Convert a Python value to NumPy arrays by name.

    Args:
        value: A dict, an array, or a tuple of the inputs (in order, or as a dict) and then the labels.
        names: The model's inputs.
        batch: The value's number, if it is one of many batches.

    Returns:
        The arrays. An entry that nothing reads, such as a list of file names, may be anything: it becomes
        an empty array, so that error messages can still name it.

    Raises:
        InputError: If the value has another form, or an entry that is read is no array.
    """
    where = "the data" if batch is None else f"batch {batch}"
    entries = _entries(value, where)
    used_names = {*names, *LABEL_NAMES, *map(positional_name, range(len(names) + 1))}
    arrays = {}
    for name, item in entries.items():
        arrays[name] = _as_array(item, name, where) if name in used_names else np.empty(0)
    for name in entries.keys() & GROUP_NAMES:
        with suppress(InputError):  # the reader warns of ids that it cannot use
            arrays[name] = _as_array(entries[name], name, where)
    return NamedArrays(where, arrays, is_batch=batch is not None)
