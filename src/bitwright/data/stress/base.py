"""What every kind of stress sample can answer."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from enum import IntEnum

import numpy as np

from bitwright.records import LEAST_FOR_BOUND, Array, Batch, StatePairs

FIRST_ID = 1 << 40  # past the place of any sample in a user's data
_IDS_EACH = 1 << 24


class Use(IntEnum):
    """Each use gets stress samples of its own, from its own part of the user's data."""

    CALIBRATION = 0
    SEARCH = 1
    CHECK = 2

    @property
    def least(self) -> int:
        """The samples that it needs, whatever they cost."""
        return (1, 2, LEAST_FOR_BOUND)[self]


class Stressor(ABC):
    """One way in which inputs may differ from the user's samples.

    The amounts are set by hand, so that stress samples add under half to a job's time.
    """

    name: str
    """What the summary calls these inputs, such as "long inputs"."""
    share: float = 0.125
    """How much of them a calibration sees, for each of the user's samples."""
    allowance: float = 0.05
    """The share of a stage's allowance of work that they may take."""
    allowance_to_count: float = 0.4
    """The same of the check's, where the metric counts decisions and so needs many samples."""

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
        """

    def ids(self, use: Use, start: int, count: int) -> Array:
        """[count]: ids that no other sample has, from the `start`-th of this use on."""
        block = len(Use) * (zlib.crc32(self.name.encode()) % 4096) + use
        return np.arange(start, start + count, dtype=np.int64) + FIRST_ID + block * _IDS_EACH
