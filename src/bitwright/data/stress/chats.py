"""Stress samples in which a reply comes late in a long context."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from bitwright.data.stress.lengths import LongInputs
from bitwright.data.stress.sequences import Steps, concatenate


@dataclass(frozen=True, eq=False)
class LongChats(LongInputs):
    """A chat, after as many others as make up the length. Its own reply is still what is scored."""

    @staticmethod
    def least_for(lengths: Sequence[int]) -> int:
        """A few chats are far longer than the rest, and would leave no length but the dearest."""
        return 2 * int(np.quantile(lengths, 0.9))

    def _lengthened(self, sample: Steps, others: Iterator[Steps], length: int) -> Steps:
        earlier = []
        missing = length - len(sample)
        while missing > 0:
            earlier.append(next(others).take(slice(missing)))
            missing -= len(earlier[-1])
        whole = concatenate([*reversed(earlier), sample])  # the chat that was cut short comes first
        return replace(whole, once=sample.once)
