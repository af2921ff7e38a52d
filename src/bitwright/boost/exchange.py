"""The sums over ranks that growing a tree needs."""

from dataclasses import dataclass

import numpy as np

from bitwright.boost import growth
from bitwright.boost.histograms import widen
from bitwright.boost.native import Array, kernel
from bitwright.support.cluster import Cluster


@dataclass
class Traffic:
    """What one rank has offered to sums over ranks while growing trees."""

    histograms: int = 0
    bins: int = 0
    histogram_bytes: int = 0
    counts: int = 0


@kernel
def _copy(planes: Array, slot: int, runs: Array, packed: bool, outwards: bool, message: Array) -> None:
    """Between a message and the `runs` (run, begin and end) of the histogram in `planes` (plane, slot, bin).

    If `packed`, the message has words of 16 + 16 bits.
    """
    at = 0
    for plane in range(len(planes)):
        for run in range(len(runs)):
            words, sent = planes[plane, slot, runs[run, 0] : runs[run, 1]], message[at:]
            at += words.size
            if outwards:
                for index in range(words.size):
                    sent[index] = (words[index] >> 16) + (words[index] & 0xFFFF) if packed else words[index]
            else:
                for index in range(words.size):
                    words[index] = widen(sent[index]) if packed else sent[index]


def grow_over_ranks(space: growth.Workspace, cluster: Cluster, traffic: Traffic) -> None:
    """Lead the growth of one tree, and sum over the ranks whenever it asks."""
    wanted = space.sampled.copy()
    wanted[0] = True  # the first feature gives the root its total
    runs = space.binned.offsets[np.flatnonzero(np.diff(wanted, prepend=False, append=False))].reshape(-1, 2)
    plan, rows, bins = space.plan[0], space.leaves["rows"], int(np.diff(runs).sum())
    wide, left_rows = np.empty(plan["planes"] * bins, np.int64), space.plan["left_rows"]
    narrow, capacity = wide.view(np.int32)[:bins], plan["capacity"] * (plan["planes"] == 1)
    with cluster.lockstep() as add_up:
        while (step := growth.run(space, 0)) != growth.FINISHED:
            if step == growth.SUM_COUNT:
                add_up(left_rows)
                traffic.counts += 1
                continue
            counting, slot = plan["counting"], plan["slot"]
            packed = bool(not counting and rows[plan["leaf"]] <= capacity)
            message = narrow if counting or packed else wide
            planes = space.histograms[: message.size // bins]
            _copy(planes, slot, runs, packed, True, message)
            add_up(message)
            _copy(planes, slot, runs, packed, False, message)
            traffic.histograms += 1
            traffic.bins += 0 if counting else bins
            traffic.histogram_bytes += message.nbytes
