"""A NumPy file, or a Python value such as a dict or a tuple of tensors, as arrays by name."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bitwright.records import Array
from bitwright.support.errors import InputError
from bitwright.support.npz import UNNAMED, StoredArray, open_arrays

Rows = Array | StoredArray
GROUP_NAMES = ("query_id", "qid", "group")


@dataclass(frozen=True, eq=False)
class NamedArrays:
    where: str
    arrays: Mapping[str, Rows]
    is_batch: bool  # one of many, which may be meant to run as it is, rather than all the data


def size_in_bytes(arrays: Mapping[str, Rows]) -> int:
    return sum(math.prod(rows.shape) * rows.dtype.itemsize for rows in arrays.values())


def whole(rows: Rows) -> Array:
    return rows.whole() if isinstance(rows, StoredArray) else rows


def from_files(paths: Sequence[Path]) -> Iterator[NamedArrays]:
    for path in paths:
        with open_arrays(path) as arrays:
            yield NamedArrays(str(path), arrays, len(paths) > 1)


def _is_array(value: object) -> bool:
    return hasattr(value, "__array__") and hasattr(value, "shape")


def is_whole(value: object, inputs: int) -> bool:
    """Whether this is all the data, and not batches: a dict, an array, or a tuple of inputs and labels."""
    if isinstance(value, tuple) and 0 < len(value) <= inputs + 1 and _is_array(value[-1]):
        value = value[0]
    return isinstance(value, Mapping) or _is_array(value)


def _array(value: Any, name: str, where: str) -> Array:
    if hasattr(value, "detach"):  # a torch tensor, perhaps on a GPU, or of a type that NumPy lacks
        value = value.detach().cpu()
        value = (value.float() if "bfloat" in str(value.dtype) else value).numpy()
    try:
        array = np.asarray(value)
    except (ValueError, TypeError) as error:
        raise InputError(
            f"{name!r} in {where} is not an array with one shape. "
            "Give samples of different lengths as separate batches."
        ) from error
    if array.dtype.hasobject and not all(isinstance(item, str) for item in array.flat):
        raise InputError(f"{name!r} in {where} holds Python objects. Give plain numeric arrays.")
    return array.astype(str) if array.dtype.hasobject else array


def from_value(value: Any, names: Collection[str], batch: int | None = None) -> NamedArrays:
    """A dict, an array, or a tuple of the inputs in order and then the labels. `batch` is its number."""
    where, label = "the data" if batch is None else f"batch {batch}", dict[str, Any]()
    if isinstance(value, tuple | list) and value and isinstance(value[0], Mapping) and len(value) <= 2:
        value, label = value[0], dict(zip(["label"], value[1:], strict=False))
    if isinstance(value, Mapping):
        named = {str(key): item for key, item in value.items()} | label
    elif isinstance(value, tuple | list) and value and _is_array(value[0]):
        named = {f"arr_{place}": item for place, item in enumerate(value)}
    elif _is_array(value) or isinstance(value, list):
        named = {UNNAMED: value}
    else:
        raise InputError(f"{where} is of type {type(value).__name__}. Give a dict of arrays, or an array.")
    used = {*names, "label", "labels", *(f"arr_{place}" for place in range(len(names) + 1))}
    # Other entries (file names, say) may be anything. Their keys are kept for error messages.
    arrays = {key: _array(item, key, where) if key in used else np.empty(0) for key, item in named.items()}
    for key in named.keys() & GROUP_NAMES:
        with suppress(InputError):  # the reader warns of ids that it cannot use
            arrays[key] = _array(named[key], key, where)
    return NamedArrays(where, arrays, batch is not None)
