"""Decides which units are held out. Their content decides, so that copies and queries stay on one side."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bitwright.data.samples import Flags, Keys, Numbers, scramble
from bitwright.data.split.content import Content, distinct_keys, repeats

HELD_OUT_SHARE = 0.25
CALIBRATION_SHARE = 1 - HELD_OUT_SHARE
# A query with more than this share of the data is not kept whole. By hand: it would fit on neither side.
_HUGE_QUERY_SHARE = 3 / 8
# A sample whose copies are over this share of the data is not held out. By hand: it would swamp the verdict.
_COMMON_SAMPLE_SHARE = 1 / 8
# Common samples are held out after all, unless there are this many others. By hand.
_LEAST_UNCOMMON_SAMPLES = 4
# A held-out part is accepted from this multiple of its target size. By hand.
_LEAST_OF_TARGET = 0.5
# It is accepted up to this multiple. By hand.
_MOST_OF_TARGET = 1.5
# The copies that stay together, which is a batch. Further copies are spread, so that they do not fill a cap.
_COPIES_TOGETHER = 8
# A cap has room for this many queries, however large they are. By hand.
_LEAST_QUERIES = 4


class Sides(NamedTuple):
    """The numbers of the units on each side, in the order in which they are to be used."""

    calibration: Numbers
    held_out: Numbers


class _Attempt(NamedTuple):
    """One way to divide the data, as [units] flags. A unit may be on neither side."""

    calibration: Flags
    held_out: Flags
    held_out_samples: int


def _size_before(keys: Keys, sizes: Numbers) -> Numbers:
    """For each of [entries], the total size of the earlier entries that have its key."""
    order = np.argsort(keys, kind="stable")
    sorted_keys = keys[order]
    running_total = np.cumsum(sizes[order]) - sizes[order]
    first_with_key = np.searchsorted(sorted_keys, sorted_keys)
    totals = np.empty_like(sizes)
    totals[order] = running_total - running_total[first_with_key]
    return totals


def _fill(sizes: Numbers, target: float) -> Flags:
    """Take, in order, each size that brings the total nearer to the target."""
    taken = np.zeros(len(sizes), bool)
    remaining = target
    while True:
        helpful = np.flatnonzero(~taken & (sizes < 2 * remaining))
        if not len(helpful):
            return taken
        fitting_count = int(np.searchsorted(sizes[helpful].cumsum(), remaining, "right"))
        run = helpful[: max(fitting_count, 1)]
        taken[run] = True
        remaining -= sizes[run].sum()


def _cluster_draws(clusters: Numbers, draws: Keys) -> Keys:
    """[clusters]: one random number for each cluster, from those of its [units]."""
    lowest = np.full(int(clusters.max()) + 1, np.iinfo(np.uint64).max, np.uint64)
    np.minimum.at(lowest, clusters, draws)
    # The least of many draws is low, so a cluster that has several draws again.
    has_several = np.bincount(clusters, draws != lowest[clusters]) > 0
    return np.where(has_several, scramble(lowest), lowest)


def _pick_clusters(
    clusters: Numbers, sizes: Numbers, draws: Keys, barred: Flags, suspect: Flags, target: int
) -> Flags:
    """Pick whole clusters of about `target` samples, from the highest draw down, and never all of them.

    Every array is [units]. A cluster with a `barred` unit is never picked, and one with a `suspect` is last.
    """
    cluster_draws = _cluster_draws(clusters, draws)
    is_suspect = np.bincount(clusters, suspect) > 0
    is_allowed = np.bincount(clusters, barred) == 0
    order = np.lexsort((~cluster_draws, is_suspect))
    order = order[is_allowed[order]]
    cluster_sizes = np.bincount(clusters, sizes).astype(np.int64)[order]
    taken = order[_fill(cluster_sizes, target)]
    if not len(taken) and len(order) and len(cluster_draws) > 1:
        taken = order[[cluster_sizes.argmin()]]
    return np.isin(clusters, taken)


def _target_and_barred(content: Content, seen: Flags) -> tuple[int, Flags]:
    """How many samples to hold out, and the [units] that must not be."""
    total = len(content.keys)
    target = math.ceil(total * HELD_OUT_SHARE)
    barred = seen
    if content.groups is None:
        common = content.units_holding(repeats(content.keys) > max(_COMMON_SAMPLE_SHARE * total, 1))
        uncommon_samples = int(content.sizes[~common].sum())
        if uncommon_samples >= _LEAST_UNCOMMON_SAMPLES:
            target = min(target, math.ceil(uncommon_samples / 2))
            barred = seen | common
    return min(target, int(content.sizes[~barred].sum())), barred


def _links_to_try(content: Content) -> list[list[Keys]]:
    """What should stay together. Each choice gives up something, for data that the last cannot divide."""
    keys = content.keys
    if content.groups is None:
        return [[keys], []]
    is_huge = repeats(content.groups) > _HUGE_QUERY_SHARE * len(keys)
    groups = np.where(is_huge, keys, content.groups)
    return [[groups, keys], [groups], [keys], []]


def _hold_out(content: Content, salt: Keys, seen: Flags, suspect: Flags) -> _Attempt:
    """Divide the units. None are held out if all are copies of one another, or were seen."""
    target, barred = _target_and_barred(content, seen)
    attempts = []
    for links in _links_to_try(content):
        deciding_keys = links[0] if links else content.keys
        draws = scramble(deciding_keys[content.starts] ^ salt)
        picked = _pick_clusters(content.clusters(links), content.sizes, draws, barred, suspect, target)
        calibration_keys = content.keys[np.repeat(~picked, content.sizes)]
        has_copy_in_calibration = content.units_holding(np.isin(content.keys, calibration_keys))
        held_out = picked & ~has_copy_in_calibration
        attempt = _Attempt(~picked, held_out, int(content.sizes[held_out].sum()))
        if _LEAST_OF_TARGET * target <= attempt.held_out_samples <= _MOST_OF_TARGET * target:
            return attempt
        attempts.append(attempt)

    def distance_from_target(attempt: _Attempt) -> float:
        if not attempt.held_out.any():
            return math.inf
        return abs(attempt.held_out_samples - target)

    return min(attempts, key=distance_from_target)


def _shuffled(content: Content, salt: Keys) -> Numbers:
    """[units]: a random order that keeps a query's units together, and some of a sample's copies."""
    keys = content.keys[content.starts]
    if content.groups is None:
        batch_of_copy = _size_before(keys, content.sizes) // _COPIES_TOGETHER
        anchors = keys + batch_of_copy.astype(np.uint64)
    else:
        anchors = content.groups[content.starts]
    return np.lexsort((scramble(keys ^ salt), scramble(anchors ^ salt)))


def _divide_by_keys(content: Content, seed: int, seen: Flags, suspect: Flags) -> Sides:
    salt = np.random.SeedSequence(seed).generate_state(1, np.uint64).astype(np.uint64)
    attempt = _hold_out(content, salt, seen, suspect)
    order = _shuffled(content, salt)
    return Sides(order[attempt.calibration[order]], order[attempt.held_out[order]][::-1])


def divide_at_random(content: Content, seed: int, seen: Flags, suspect: Flags) -> Sides:
    """Hold out about a quarter of the samples, and shuffle both sides.

    Args:
        content: The units to divide.
        seed: Decides the division, together with the content.
        seen: [units] that a saved calibration saw. They are never held out, and lead the calibration side.
        suspect: [units] that it may have seen. They are held out only for want of others.
    """
    sides = _divide_by_keys(content, seed, seen, suspect)
    if not len(sides.held_out) and not seen.all():  # the data is one sample, over and over
        numbered = replace(content, keys=distinct_keys(len(content.keys)))
        sides = _divide_by_keys(numbered, seed, seen, suspect)
    seen_first = np.argsort(~seen[sides.calibration], kind="stable")
    return Sides(sides.calibration[seen_first], sides.held_out)


def divide_in_order(content: Content, seen: Flags) -> Sides:
    """Hold out the last quarter of a stream, but for the [units] that a saved calibration has `seen`."""
    calibration_samples = CALIBRATION_SHARE * len(content.keys)
    border = int(np.searchsorted(content.sizes.cumsum(), calibration_samples, side="right"))
    border = min(max(border, 1), len(seen) - 1)
    calibration, held_out = np.split(np.arange(len(seen)), [border])
    return Sides(calibration, held_out[~seen[held_out]])


def capped(content: Content, part: Numbers, cap: int) -> Numbers:
    """Keep the first units of a side that make up `cap` samples, and the rest of the last one's query.

    A large query is cut short, so that it leaves room for others.
    """
    sizes = content.sizes[part]
    if content.groups is None or sizes.sum() <= cap:
        return part[: np.searchsorted(sizes.cumsum(), cap) + 1]
    groups = content.groups[content.starts[part]]
    most_per_query = cap / min(len(np.unique(groups)), _LEAST_QUERIES)
    kept = _size_before(groups, sizes) < most_per_query
    reached_groups = groups[kept][: np.searchsorted(sizes[kept].cumsum(), cap) + 1]
    return part[kept & np.isin(groups, reached_groups)]
