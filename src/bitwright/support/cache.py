"""Keeps costly results between runs, each under a digest of everything that it depends on.

An entry is a zip of arrays, with a JSON tree that says how they fit together (see `plain_data`). Nothing is
unpickled, and an entry that cannot be read is computed again.
"""

import hashlib
import json
import logging
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import TypeVar

import numpy as np

from bitwright.support.cluster import SOLO, Cluster
from bitwright.support.errors import InputError, OutputError
from bitwright.support.events import fall_back, recording, warn
from bitwright.support.files import PathLike, atomic_write, make_folder
from bitwright.support.npz import add_array, open_arrays
from bitwright.support.plain_data import Array, flatten, rebuild
from bitwright.support.scratch import Scratch

T = TypeVar("T")

_TREE_MEMBER = "tree"
_DAMAGE = (InputError, ValueError, TypeError, LookupError, AttributeError, RecursionError)


def digest(*facts: object) -> str:
    """Hash plain data, arrays included, to a hexadecimal SHA-256.

    Raises:
        TypeError: A fact is not plain data.
    """
    tree = flatten(facts, _array_digest)
    return hashlib.sha256(json.dumps(tree).encode()).hexdigest()


def _array_digest(array: Array) -> str:
    raw = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return f"{array.dtype.str}{array.shape}{hashlib.sha256(raw.data).hexdigest()}"


@cache
def code_digest() -> str:
    """Hash this package's source, so that no other version's results are used."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


def entry_path(folder: PathLike, key: str) -> Path:
    """Return where a cache in `folder` keeps the result with this key."""
    return Path(folder, f"{key}.entry")


@dataclass(frozen=True)
class Cache:
    """A view of a folder of results.

    Attributes:
        scratch: Holds the large parts of results that are read back.
        folder: Where the entries are. Without one, the cache keeps nothing.
        key: A digest of what every result in this view depends on.
    """

    scratch: Scratch
    folder: Path | None = None
    key: str = ""

    @classmethod
    def at(cls, folder: PathLike | None, scratch: Scratch) -> "Cache":
        """Open the cache in `folder`, which is made if need be. None gives a cache that keeps nothing.

        Raises:
            InputError: The folder cannot be made.
        """
        if folder is None:
            return cls(scratch)
        return cls(scratch, make_folder(folder), code_digest())

    def given(self, *facts: object) -> "Cache":
        """Return a view for results that also depend on `facts`, which are plain data."""
        if self.folder is None:
            return self
        return replace(self, key=digest(self.key, facts))

    def kept(self, facts: object, compute: Callable[[], T], ranks: Cluster = SOLO) -> T:
        """Return a result from an earlier run, or else compute it and keep it.

        The fallbacks that were taken to compute it are reported again whenever it is reused.

        Args:
            facts: Plain data that tells this result from the view's others.
            compute: Makes the result. One that is not plain data is returned, but not kept.
            ranks: The ranks that `compute` needs. Either all of them call it, or none does.
        """
        if self.folder is None:
            return compute()
        key = digest(self.key, facts)
        path = entry_path(self.folder, key)
        entry = _read_entry(path, key, self.scratch)
        every_rank_has_it = all(ranks.allgather(bool(entry)))
        if every_rank_has_it and isinstance(entry, dict):
            for message in entry["fallbacks"]:
                fall_back(__name__, message)
            value: T = entry["value"]
            return value
        with recording() as fallbacks:
            value = compute()
        if ranks.is_root:
            _write_entry(path, {"key": key, "value": value, "fallbacks": sorted(fallbacks)})
        return value


def _read_entry(path: Path, key: str, scratch: Scratch) -> Mapping[str, object] | None:
    """Return the entry, or None if it is missing, damaged or was written under another key."""
    if not path.is_file():
        return None
    try:
        with open_arrays(path) as arrays:
            tree = json.loads(arrays[_TREE_MEMBER].read().tobytes())
            entry = rebuild(tree, lambda name: arrays[name].read(), scratch)
        if isinstance(entry, dict) and entry["key"] == key:
            return entry
    except _DAMAGE as error:
        logging.getLogger(__name__).info("The cache's %s is computed again: %s", path.name, error)
    return None


def _write_entry(path: Path, entry: Mapping[str, object]) -> None:
    def store(array: Array) -> str:
        name = str(len(archive.filelist))
        add_array(archive, name, array)
        return name

    try:
        with atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
            tree = json.dumps(flatten(entry, store))
            add_array(archive, _TREE_MEMBER, np.frombuffer(tree.encode(), np.uint8))
    except TypeError as error:
        logging.getLogger(__name__).info("A result is not cached: %s", error)
    except OutputError:
        warn(f"The cache {path.parent} cannot be written, so the run goes on without adding to it.")
