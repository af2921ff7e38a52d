"""Keeps costly results between runs, each under a digest of everything that it depends on.

An entry is a zip of arrays, with a JSON tree that says how they fit together. Nothing is unpickled, and one
that cannot be read is computed again.
"""

import hashlib
import json
import logging
import sys
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from enum import Enum
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from bitwright.support.cluster import SOLO, Cluster
from bitwright.support.errors import InputError, OutputError
from bitwright.support.events import fall_back, recording, warn
from bitwright.support.files import PathLike, atomic_write, make_folder
from bitwright.support.npz import add_array, open_arrays
from bitwright.support.scratch import DiskCache, Scratch

T = TypeVar("T")
Array = NDArray[Any]
_PACKAGE = "bitwright"
_TREE = "tree"
_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple}


def _flatten(value: Any, put: Callable[[Array], str]) -> Any:
    """A tree for JSON, whose arrays go to `put`. Raises TypeError for what is not plain data."""
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if isinstance(value, np.ndarray) and value.dtype.hasobject:
        return ["texts", [_flatten(x, put) for x in (value.shape, value.ravel().tolist())]]
    if isinstance(value, np.ndarray | np.generic):
        return ["array" if kind is np.ndarray else "scalar", put(np.asarray(value))]
    if kind in _SEQUENCES.values():
        return [kind.__name__, [_flatten(item, put) for item in value]]
    if kind in (dict, DiskCache):
        return [kind.__name__, [[_flatten(key, put), _flatten(value[key], put)] for key in value]]
    if kind.__module__.partition(".")[0] != _PACKAGE:
        raise TypeError(f"a {kind.__name__} is not plain data")
    state = (
        value.value if isinstance(value, Enum) else tuple(value) if isinstance(value, tuple) else vars(value)
    )
    return [f"{kind.__module__}:{kind.__name__}", _flatten(state, put)]


def _rebuild(tree: Any, get: Callable[[str], Array], scratch: Scratch) -> Any:
    if not isinstance(tree, list):
        return tree
    tag, content = tree
    if tag in ("array", "scalar"):
        return get(content) if tag == "array" else get(content)[()]
    if tag == "texts":
        return np.array(_rebuild(content[1], get, scratch), object).reshape(content[0][1])
    if tag in _SEQUENCES:
        return _SEQUENCES[tag](_rebuild(item, get, scratch) for item in content)
    if tag in ("dict", "DiskCache"):
        found: Any = {} if tag == "dict" else scratch.cache()
        for key, item in content:
            found[_rebuild(key, get, scratch)] = _rebuild(item, get, scratch)
        return found
    module, name = tag.split(":")
    kind, state = getattr(sys.modules[module], name), _rebuild(content, get, scratch)
    if not isinstance(kind, type) or kind.__module__.partition(".")[0] != _PACKAGE:
        raise TypeError(f"{tag} is not one of our records")
    if issubclass(kind, Enum | tuple):
        return kind(state) if issubclass(kind, Enum) else tuple.__new__(kind, state)
    vars(made := object.__new__(kind)).update(state)
    return made


def digest(*facts: Any) -> str:
    def put(array: Array) -> str:
        content = hashlib.sha256(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        return f"{array.dtype.str}{array.shape}{content.hexdigest()}"

    return hashlib.sha256(json.dumps(_flatten(facts, put)).encode()).hexdigest()


@cache
def code_digest() -> str:
    """Of this package's source, so that no other version's results are used."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


def entry_path(folder: PathLike, key: str) -> Path:
    """Where a cache in `folder` keeps the result with this key."""
    return Path(folder, f"{key}.entry")


@dataclass(frozen=True)
class Cache:
    """Without a folder, it keeps nothing."""

    scratch: Scratch
    folder: Path | None = None
    key: str = ""

    @classmethod
    def at(cls, folder: PathLike | None, scratch: Scratch) -> "Cache":
        return cls(scratch) if folder is None else cls(scratch, make_folder(folder), code_digest())

    def given(self, *facts: Any) -> "Cache":
        """The part for results that depend on these too."""
        return replace(self, key=digest(self.key, facts)) if self.folder else self

    def kept(self, facts: Any, compute: Callable[[], T], ranks: Cluster = SOLO) -> T:
        """The result from an earlier run, or else computed and kept. All `ranks` compute it, or none."""
        if self.folder is None:
            return compute()
        key = digest(self.key, facts)
        path = entry_path(self.folder, key)
        found = self._read(path, key)
        if all(ranks.allgather(found is not None)) and found:
            for message in found["fallbacks"]:
                fall_back(__name__, message)
            value: T = found["value"]
            return value
        with recording() as fallbacks:
            value = compute()
        if ranks.is_root:
            _write(path, {"key": key, "value": value, "fallbacks": sorted(fallbacks)})
        return value

    def _read(self, path: Path, key: str) -> Mapping[str, Any] | None:
        if not path.is_file():
            return None
        try:
            with open_arrays(path) as arrays:
                tree = json.loads(arrays[_TREE].read().tobytes())
                found = _rebuild(tree, lambda name: arrays[name].read(), self.scratch)
            return found if found["key"] == key else None
        except (InputError, ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            logging.getLogger(__name__).info("The cache's %s is computed again: %s", path.name, error)
            return None


def _write(path: Path, entry: Mapping[str, Any]) -> None:
    def put(array: Array, name: str = "") -> str:
        name = name or str(len(archive.filelist))
        add_array(archive, name, array)
        return name

    try:
        with atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
            put(np.frombuffer(json.dumps(_flatten(entry, put)).encode(), np.uint8), _TREE)
    except TypeError as error:
        logging.getLogger(__name__).info("A result is not cached: %s", error)
    except OutputError:
        message = f"The cache {path.parent} cannot be written, so the run goes on without adding to it."
        warn(message)
