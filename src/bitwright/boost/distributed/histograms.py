"""The sums over ranks that growing a tree needs: histograms, and the size of each left child."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from bitwright.boost.arrays import Array
from bitwright.boost.gradients import widen
from bitwright.boost.native import kernel
from bitwright.support.cluster import Cluster

_NO_COUNTS = np.empty(0, np.int64)


@dataclass
class Traffic:
    """What one rank has offered to sums over ranks while growing trees."""

    histograms: int = 0
    bins: int = 0
    histogram_bytes: int = 0
    counts: int = 0


@kernel
def _copy(planes: Array, slot: int, runs: Array, packed: bool, outwards: bool, message: Array) -> None:
    """Copy runs of a histogram's bins into a message, or back.

    Args:
        planes: (plane, slot, bin) words of 32 + 32 bits.
        slot: Which histogram to copy.
        runs: (run, begin and end) the bins to copy.
        packed: Whether the message has words of 16 + 16 bits.
        outwards: Whether to fill the message, or else the histogram.
        message: (word) the runs of each plane, end to end.
    """
    position = 0
    for plane in range(len(planes)):
        for run in range(len(runs)):
            words = planes[plane, slot, runs[run, 0] : runs[run, 1]]
            sent = message[position:]
            position += words.size
            if outwards:
                for index in range(words.size):
                    word = words[index]
                    sent[index] = (word >> 16) + (word & 0xFFFF) if packed else word
            else:
                for index in range(words.size):
                    words[index] = widen(sent[index]) if packed else sent[index]


class TreeSums:
    """Sums one tree's histograms over the ranks, in place, in the smallest words that hold them."""

    def __init__(self, add_up: Callable[[Array], None], runs: Array, planes: int, traffic: Traffic) -> None:
        self._add_up = add_up
        self._runs = runs
        self._traffic = traffic
        self._bins = int(np.diff(runs).sum())
        self._planes = planes

    def sum_counts(self, counts: Array) -> None:
        """Sum a few `counts` (count) by themselves."""
        self._add_up(counts)
        self._traffic.counts += 1

    def sum_row_counts(self, histograms: Array, slot: int) -> None:
        """Sum one slot of `histograms` (plane, slot, bin), whose first plane counts the rows in each bin."""
        self._sum(histograms[:1], slot, np.int32, packed=False, counts=_NO_COUNTS)

    def sum_codes(
        self, histograms: Array, slot: int, fits_narrow_words: bool, counts: Array = _NO_COUNTS
    ) -> None:
        """Sum one slot of `histograms` (plane, slot, bin), and a few `counts` (count) in the same message.

        If the histogram's sums fit 16 + 16 bits, they travel so.
        """
        word_type = np.int32 if fits_narrow_words else np.int64
        self._sum(histograms[: self._planes], slot, word_type, fits_narrow_words, counts)
        self._traffic.bins += self._bins

    def _sum(
        self, planes: Array, slot: int, word_type: type[np.integer], packed: bool, counts: Array
    ) -> None:
        words = len(planes) * self._bins
        message = np.empty(words + counts.size, word_type)
        _copy(planes, slot, self._runs, packed, outwards=True, message=message)
        message[words:] = counts
        self._add_up(message)
        counts[:] = message[words:]
        _copy(planes, slot, self._runs, packed, outwards=False, message=message)
        self._traffic.histograms += 1
        self._traffic.histogram_bytes += message.nbytes


@contextmanager
def tree_sums(
    offsets: Array, sampled: Array, planes: int, cluster: Cluster, traffic: Traffic
) -> Iterator[TreeSums]:
    """Hold the ranks in lockstep while one tree grows. An error inside the block aborts the job.

    Args:
        offsets: (feature + 1) where each feature's bins start.
        sampled: (feature) whether the tree may use it. The bins of the others are not sent.
        planes: The number of planes in use in each histogram.
        cluster: The ranks.
        traffic: Is updated with what this rank sends.
    """
    wanted = sampled.copy()
    wanted[0] = True  # the first feature gives the root its total
    run_ends = np.flatnonzero(np.diff(wanted, prepend=False, append=False))
    runs = offsets[run_ends].reshape(-1, 2)
    with cluster.lockstep() as add_up:
        yield TreeSums(add_up, runs, planes, traffic)
