"""What every kind of data offers to the split."""

import hashlib
import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from bitwright.records import Array, StatePairs, Tensors

Keys = NDArray[np.uint64]
# A file's key reads only some pages of it, so that a large collection is not read whole. By hand: in a
# compressed file any change alters the length or what follows it, while a raw one can differ in a few rows.
_PAGE, _COMPRESSED_PAGES, _RAW_PAGES = 4096, 2, 256
_COMPRESSED = (".jpg", ".jpeg", ".jfif", ".png", ".gif", ".webp")


@dataclass(frozen=True, eq=False)
class Unit:
    """The smallest part of the data that can be run: one sample, or a ready batch."""

    inputs: Tensors
    label: Array | None = None
    bucket: Hashable | None = None  # units of one bucket can be collated into a batch; None runs alone


@dataclass(frozen=True, eq=False)
class SampleSet:
    """`fetch` reads the units with the given ascending numbers, leaving out any that cannot be read."""

    sizes: NDArray[np.int64]  # [units]: the samples in each
    fingerprint: str
    fetch: Callable[[Sequence[int]], Iterator[tuple[int, Unit]]]
    collate: Callable[[Sequence[Tensors]], Tensors]
    notes: list[str] = field(default_factory=list)
    fixed_batch: int | None = None  # the number of units in a batch, where the model fixes it
    sample_bytes: int = 0  # roughly, where samples may be large
    not_finite: Sequence[int] = ()
    state: StatePairs = ()
    keys: Keys | None = None  # [samples]: the `content_key` of each one's content
    groups: Keys | None = None  # [samples]: that of its query, where samples have one
    length_limit: int | None = None  # the most tokens that the model takes, if its files say


def content_key(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest())


def file_key(path: Path) -> int:
    """The same for a file and its copy under another name."""
    try:
        if not path.is_file():  # opening a pipe would wait for ever
            raise FileNotFoundError
        with path.open("rb", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            pages = _COMPRESSED_PAGES if path.suffix.lower() in _COMPRESSED else _RAW_PAGES
            parts = [str(size).encode()]
            for end in range(size, 0, -max(-(-size // pages), _PAGE)):
                start = file.seek(max(end - _PAGE, 0))
                parts.append(file.read(end - start))
        return content_key(b"".join(parts))
    except OSError:  # the reader deals with it, if it is ever read
        return content_key(os.fsencode(path))


def scramble(keys: Keys) -> Keys:
    """A one-to-one map whose results look random: the output function of SplitMix64."""
    keys = (keys ^ (keys >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ (keys >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return keys ^ (keys >> np.uint64(31))
