"""What every reader of data returns, and the keys by which samples are told apart."""

import hashlib
import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from bitwright.records import Array, StatePairs, Tensors

Keys = NDArray[np.uint64]
Flags = NDArray[np.bool_]
Numbers = NDArray[np.int64]

# A file's key comes from only some of its pages, so that a large collection is not read whole.
_PAGE_BYTES = 4096
# The pages read of a compressed file. By hand: any change alters its length, or all that follows the change.
_COMPRESSED_PAGES = 2
# The pages read of any other file. By hand: two raw files can differ in only a few rows.
_RAW_PAGES = 256
_COMPRESSED_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".gif", ".webp")


@dataclass(frozen=True, eq=False)
class Unit:
    """The smallest part of the data that can be run: one sample, or a ready batch."""

    inputs: Tensors
    label: Array | None = None
    """[samples, ...]"""
    bucket: Hashable | None = None
    """Units of one bucket can be collated into a batch. A unit without a bucket runs alone."""


@dataclass(frozen=True, eq=False)
class SampleSet:
    """Data that has been surveyed, and whose units are read only when they are asked for."""

    sizes: Numbers
    """[units]: the number of samples in each."""
    fingerprint: str
    """A digest of all the data."""
    fetch: Callable[[Sequence[int]], Iterator[tuple[int, Unit]]]
    """Reads the units with the given ascending numbers, leaving out any that cannot be read."""
    collate: Callable[[Sequence[Tensors]], Tensors]
    """Joins the inputs of units from one bucket into the inputs of a batch."""
    notes: list[str] = field(default_factory=list)
    """Warnings for the user. `fetch` may add more."""
    fixed_batch: int | None = None
    """The number of units in a batch, where the model fixes it."""
    sample_bytes: int = 0
    """The rough size of a fetched sample, where samples may be large."""
    not_finite: Sequence[int] = ()
    """The numbers of the units that hold NaN or infinity."""
    state: StatePairs = ()
    """The outputs that feed the next step, if the units are the steps of a stream."""
    keys: Keys | None = None
    """[samples]: the `content_key` of each sample."""
    groups: Keys | None = None
    """[samples]: the key of each sample's query, where samples have one."""
    length_limit: int | None = None
    """The most tokens that the model takes, if its files say."""


def alone(units: Sequence[Tensors]) -> Tensors:
    """Collate for units that have no bucket."""
    (unit,) = units
    return unit


def content_key(content: bytes) -> int:
    """Hash some bytes to an unsigned 64-bit integer, which is the same on every machine."""
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest())


def text_key(text: str) -> int:
    """Return the `content_key` of a text, which may hold any character."""
    return content_key(ascii(text).encode())


def file_key(path: Path) -> int:
    """Return a key that is the same for a file and its copy under another name."""
    try:
        if path.is_file():  # opening a pipe would wait for ever
            return content_key(_size_and_pages(path))
    except OSError:
        pass  # the reader deals with it, if it is ever read
    return content_key(os.fsencode(path))


def _size_and_pages(path: Path) -> bytes:
    """The file's size, followed by evenly spaced pages from its end backwards."""
    pages = _COMPRESSED_PAGES if path.suffix.lower() in _COMPRESSED_SUFFIXES else _RAW_PAGES
    with path.open("rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        stride = max((size + pages - 1) // pages, _PAGE_BYTES)
        parts = [str(size).encode()]
        for end in range(size, 0, -stride):
            start = file.seek(max(end - _PAGE_BYTES, 0))
            parts.append(file.read(end - start))
    return b"".join(parts)


def scramble(keys: Keys) -> Keys:
    """Map keys of any shape one-to-one to keys that look random, by the output function of SplitMix64."""
    keys = (keys ^ (keys >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ (keys >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return keys ^ (keys >> np.uint64(31))
