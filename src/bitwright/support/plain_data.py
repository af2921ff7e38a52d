"""Turns plain data into a tree for JSON and a set of arrays, and back, without pickle.

Plain data is None, a number, a string, a NumPy array or scalar, and any list, tuple, dict, `DiskCache` or
record of this package that holds only plain data. In the tree, whatever JSON has no type for is a pair of a
tag and its content.
"""

import sys
from collections.abc import Callable
from enum import Enum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bitwright.support.scratch import DiskCache, Scratch

Array = NDArray[Any]
StoreArray = Callable[[Array], str]
"""Stores an array, and returns the name that stands for it in the tree."""
LoadArray = Callable[[str], Array]
"""Returns the array that a name in the tree stands for."""

_PACKAGE = "bitwright"


def flatten(value: object, store: StoreArray) -> object:
    """Describe a value as a tree that `json.dumps` accepts.

    Args:
        value: Plain data.
        store: Is given each numeric array in the value.

    Raises:
        TypeError: The value holds something that is not plain data.
    """
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if isinstance(value, np.ndarray) and value.dtype.hasobject:
        return ["texts", [flatten(value.shape, store), flatten(value.ravel().tolist(), store)]]
    if isinstance(value, np.ndarray | np.generic):
        tag = "array" if kind is np.ndarray else "scalar"
        return [tag, store(np.asarray(value))]
    # Subclasses, such as named tuples, are records.
    if type(value) is list or type(value) is tuple:
        return [kind.__name__, [flatten(item, store) for item in value]]
    if type(value) is dict or type(value) is DiskCache:
        pairs = [[flatten(key, store), flatten(value[key], store)] for key in value]
        return [kind.__name__, pairs]
    if not _is_of_this_package(kind):
        raise TypeError(f"a {kind.__name__} is not plain data")
    return [f"{kind.__module__}:{kind.__name__}", flatten(_state_of(value), store)]


def rebuild(tree: object, load: LoadArray, scratch: Scratch) -> object:
    """Undo `flatten`.

    Args:
        tree: What `flatten` returned.
        load: Gives back the arrays that were stored.
        scratch: Holds the values of each `DiskCache`.

    Raises:
        TypeError: The tree names a class of another package. Other damage can also raise ValueError,
            LookupError, AttributeError or RecursionError.
    """
    if not isinstance(tree, list):
        return tree
    tag, content = tree
    if tag == "array":
        return load(content)
    if tag == "scalar":
        return load(content)[()]
    if tag == "texts":
        (_, shape), items = content
        return np.array(rebuild(items, load, scratch), object).reshape(shape)
    if tag == "list":
        return [rebuild(item, load, scratch) for item in content]
    if tag == "tuple":
        return tuple(rebuild(item, load, scratch) for item in content)
    if tag in ("dict", "DiskCache"):
        mapping: dict[object, object] | DiskCache[object, object] = {} if tag == "dict" else scratch.cache()
        for key, item in content:
            mapping[rebuild(key, load, scratch)] = rebuild(item, load, scratch)
        return mapping
    return _record_from(tag, rebuild(content, load, scratch))


def _is_of_this_package(kind: type) -> bool:
    return kind.__module__.partition(".")[0] == _PACKAGE


def _state_of(record: object) -> object:
    if isinstance(record, Enum):
        return record.value
    if isinstance(record, tuple):
        return tuple(record)
    return vars(record)


def _record_from(tag: str, state: object) -> object:
    """Make a record without calling its `__init__`. The tag is `module:Class`."""
    module, name = tag.split(":")
    kind = getattr(sys.modules[module], name)
    if not isinstance(kind, type) or not _is_of_this_package(kind):
        raise TypeError(f"{tag} is not one of our records")
    if issubclass(kind, Enum):
        return kind(state)
    if issubclass(kind, tuple) and isinstance(state, tuple):
        return tuple.__new__(kind, state)
    if not isinstance(state, dict):
        raise TypeError(f"{tag} has no fields")
    record: object = object.__new__(kind)
    vars(record).update(state)
    return record
