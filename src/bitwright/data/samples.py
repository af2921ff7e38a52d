"""What every kind of data offers to the split."""

import hashlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from bitwright.records import Array, StatePairs, Tensors

Keys = NDArray[np.uint64]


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


def content_key(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest())


def scramble(keys: Keys) -> Keys:
    """A one-to-one map whose results look random: the output function of SplitMix64."""
    keys = (keys ^ (keys >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ (keys >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return keys ^ (keys >> np.uint64(31))
