"""What every kind of data offers to the splitter."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from bitwright.records.batch import Array, Tensors
from bitwright.records.reading import StatePairs


@dataclass(frozen=True, eq=False)
class Unit:
    """The smallest part of the data that can be run: one sample, or a ready batch."""

    inputs: Tensors
    label: Array | None = None
    kind: Hashable | None = None
    """Units of one kind can be joined into a batch. None runs alone."""


@dataclass(frozen=True, eq=False)
class Pool:
    name: str
    sizes: NDArray[np.int64]
    """Samples in each unit."""
    fingerprint: str
    fetch: Callable[[Sequence[int]], Iterator[tuple[int, Unit]]]
    """Reads the units with these ascending numbers, leaving out any that cannot be read."""
    join: Callable[[Sequence[Tensors]], Tensors]
    unusable: Sequence[int] = ()
    state: StatePairs = ()
    notes: list[str] = field(default_factory=list)
    sample_bytes: int = 0
    """Roughly, where samples may be large."""
    batch: int | None = None
    """The exact number of units in a batch, where the model fixes it."""
