"""The interface of every kind of stress sample."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from enum import IntEnum

import numpy as np

from bitwright import tuning
from bitwright.records import LEAST_FOR_BOUND, Array, Batch, StatePairs

FIRST_ID = 1 << 40  # past the place of any sample in a user's data
_IDS_PER_BLOCK = 1 << 24  # each kind has one block of ids for each use
_NAME_HASHES = 4096  # the kinds are told apart by a hash of their names


class Use(IntEnum):
    """Each use gets stress samples of its own, from its own part of the user's data."""

    CALIBRATION = 0
    SEARCH = 1
    CHECK = 2
    SECOND_LOOK = 3
    """More for the check, where its own are too few to tell."""

    @property
    def least(self) -> int:
        """The fewest samples that this use needs, whatever they cost."""
        by_use = {
            Use.CALIBRATION: 1,
            Use.SEARCH: 2,
            Use.CHECK: LEAST_FOR_BOUND,
            Use.SECOND_LOOK: 2 * LEAST_FOR_BOUND,
        }
        return by_use[self]


class Stressor(ABC):
    """Makes the stress samples for one way in which inputs may differ from the user's samples."""

    name: str
    """What the summary calls these inputs, such as "long inputs"."""
    share: float = tuning.STRESS_CALIBRATION_SHARE
    """How many of them a calibration sees, for each of the user's samples."""
    allowance: float = tuning.STRESS_ALLOWANCE
    """The share of a stage's allowance of work that they may take."""
    allowance_to_count: float = tuning.STRESS_ALLOWANCE_TO_COUNT
    """Their share of the check's allowance, where the metric counts decisions."""
    can_make_more: bool = False
    """Whether it makes other samples from the same batches for each use."""
    state: StatePairs = ()
    """The outputs that each batch hands to the next, where the user's samples do not."""

    @abstractmethod
    def derive(self, batches: Sequence[Batch], use: Use, most: float, seed: int) -> Sequence[Batch]:
        """Make stress samples, without labels.

        Args:
            batches: The user's own, to start from.
            use: What they are for.
            most: The work that they may take to run, in batches of the user's.
            seed: Decides every random choice.

        Returns:
            Batches that are marked as `stress`, with ids of their own.
        """

    def ids(self, use: Use, start: int, count: int) -> Array:
        """Return [count] ids that no other sample has, from the `start`-th of this use on."""
        kind = zlib.crc32(self.name.encode()) % _NAME_HASHES
        block = len(Use) * kind + use
        return np.arange(start, start + count, dtype=np.int64) + FIRST_ID + block * _IDS_PER_BLOCK
