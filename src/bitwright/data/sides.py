"""Which units are held out. Their content decides, so that copies and queries stay on one side."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from bitwright.data.samples import Keys, scramble

Flags = NDArray[np.bool_]
Numbers = NDArray[np.int64]
# Shares of the data, by hand. A larger query fits on no side, and a commoner sample would swamp the verdict.
_HUGE_GROUP, _COMMON = 3 / 8, 1 / 8
_COPIES_TOGETHER = 8  # a batch: further copies are spread, so that they do not fill a cap
_LEAST_GROUPS = 4  # by hand: a cap has room for this many queries, however large they are


def repeats(keys: Keys) -> Numbers:
    """How often each key occurs."""
    _, inverse, counts = np.unique(keys, return_inverse=True, return_counts=True)
    return counts[inverse]


def _earlier(keys: Keys, sizes: Numbers) -> Numbers:
    """The total size of the entries before each one that have its key."""
    order = np.argsort(keys, kind="stable")
    before, found = np.cumsum(sizes[order]) - sizes[order], np.empty_like(sizes)
    found[order] = before - before[np.searchsorted(keys[order], keys[order])]
    return found


@dataclass(frozen=True, eq=False)
class Content:
    """What the units hold."""

    sizes: Numbers  # [units]
    keys: Keys  # [samples]
    groups: Keys | None  # [samples]

    @cached_property
    def starts(self) -> Numbers:
        return np.cumsum(self.sizes) - self.sizes

    def of(self, units: Flags) -> "Content":
        kept = np.repeat(units, self.sizes)
        return Content(self.sizes[units], self.keys[kept], None if self.groups is None else self.groups[kept])

    def having(self, samples: Flags) -> Flags:
        """[units]: those that hold any of these [samples]."""
        return np.logical_or.reduceat(samples, self.starts)

    def unit_keys(self) -> Keys:
        """[samples]: the key of each one's whole unit."""
        places = np.arange(len(self.keys)) - np.repeat(self.starts, self.sizes)
        whole = np.add.reduceat(scramble(self.keys + places.astype(np.uint64)), self.starts)
        return np.repeat(np.where(self.sizes == 1, self.keys[self.starts], whole), self.sizes)

    def clusters(self, links: Sequence[Keys]) -> Numbers:
        """[units]: equal for units that any chain of equal values in `links`, each [samples], joins."""
        count = len(self.sizes)
        owners, graph = np.repeat(np.arange(count), self.sizes), coo_array((count, count), dtype=bool)
        for link in links:
            _, first, inverse = np.unique(link, return_index=True, return_inverse=True)
            graph += coo_array((np.ones(len(owners), bool), (owners, owners[first[inverse]])), graph.shape)
        return np.asarray(connected_components(graph, directed=False)[1], np.int64)

    def untangled(self) -> "Content":
        """Where equal rows join most units, a unit is really one sample, such as a sequence of tokens."""
        if self.sizes.max() == 1:
            return self
        tangled = 2 * np.bincount(self.clusters([self.keys]), self.sizes).max() > len(self.keys)
        return replace(self, keys=self.unit_keys()) if tangled else self


def _fill(sizes: Numbers, target: float) -> Flags:
    """Take, in order, each size that brings the total nearer to the target."""
    taken = np.zeros(len(sizes), bool)
    while len(fits := np.flatnonzero(~taken & (sizes < 2 * target))):
        run = fits[: max(int(np.searchsorted(sizes[fits].cumsum(), target, "right")), 1)]
        taken[run], target = True, target - sizes[run].sum()
    return taken


def _pick(clusters: Numbers, sizes: Numbers, lots: Keys, barred: Flags, last: Flags, target: int) -> Flags:
    """[units]: whole clusters of about `target` samples, from the highest lot down, and never all."""
    count = int(clusters.max()) + 1
    lot = np.full(count, np.iinfo(np.uint64).max, np.uint64)
    np.minimum.at(lot, clusters, lots)
    # The least of many lots is low, so a cluster that has several draws again.
    lot = np.where(np.bincount(clusters, lots != lot[clusters]) > 0, scramble(lot), lot)
    order = np.lexsort((~lot, np.bincount(clusters, last) > 0))
    order = order[np.bincount(clusters, barred)[order] == 0]
    weights = np.bincount(clusters, sizes).astype(np.int64)[order]
    taken = order[_fill(weights, target)]
    if not len(taken) and len(order) and count > 1:
        taken = order[[weights.argmin()]]
    return np.isin(clusters, taken)


def _hold_out(content: Content, salt: Keys, seen: Flags, suspect: Flags) -> tuple[Flags, Flags]:
    """[units] each: those to calibrate on and those held out, which are none if all are copies or seen."""
    sizes, keys, total = content.sizes, content.keys, len(content.keys)
    target, barred = math.ceil(total / 4), seen
    if content.groups is None:
        common = content.having(repeats(keys) > max(_COMMON * total, 1))
        if (rest := int(sizes[~common].sum())) >= 4:
            target, barred = min(target, math.ceil(rest / 2)), seen | common
        choices = [[keys], []]
    else:
        groups = np.where(repeats(content.groups) > _HUGE_GROUP * total, keys, content.groups)
        choices = [[groups, keys], [groups], [keys], []]
    target, tried = min(target, int(sizes[~barred].sum())), []
    for links in choices:  # each gives up something, for data that the one before cannot divide
        lots = scramble((links or [keys])[0][content.starts] ^ salt)
        picked = _pick(content.clusters(links), sizes, lots, barred, suspect, target)
        held = picked & ~content.having(np.isin(keys, keys[np.repeat(~picked, sizes)]))
        if target / 2 <= sizes[held].sum() <= 1.5 * target:
            return ~picked, held
        tried.append((~picked, held))
    return min(tried, key=lambda sides: abs(sizes[sides[1]].sum() - target) if sides[1].any() else math.inf)


def divide(content: Content, seed: int, seen: Flags, suspect: Flags) -> tuple[Numbers, Numbers]:
    """The units to calibrate on and to hold out, each shuffled, with a query's units together.

    `seen` and `suspect` are [units]. The first are never held out, and the second only for want of others.
    """
    salt = np.random.SeedSequence(seed).generate_state(1, np.uint64).astype(np.uint64)
    calibration, held = _hold_out(content, salt, seen, suspect)
    keys = content.keys[content.starts]
    if content.groups is None:
        anchors = keys + (_earlier(keys, content.sizes) // _COPIES_TOGETHER).astype(np.uint64)
    else:
        anchors = content.groups[content.starts]
    order = np.lexsort((scramble(keys ^ salt), scramble(anchors ^ salt)))
    return order[calibration[order]], order[held[order]][::-1]


def capped(content: Content, part: Numbers, cap: int) -> Numbers:
    """The first units that make up `cap` samples, and the rest of the last one's query."""
    sizes = content.sizes[part]
    if content.groups is None or sizes.sum() <= cap:
        return part[: np.searchsorted(sizes.cumsum(), cap) + 1]
    groups = content.groups[content.starts[part]]
    kept = _earlier(groups, sizes) < cap / min(len(np.unique(groups)), _LEAST_GROUPS)
    reached = groups[kept][: np.searchsorted(sizes[kept].cumsum(), cap) + 1]
    return part[kept & np.isin(groups, reached)]
