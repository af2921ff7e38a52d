"""Pairs up the entries of two lists that were picked from one tensor, by slightly different values."""

import math
from typing import NamedTuple

import numpy as np

from bitwright.metrics.base import Floats
from bitwright.records import Array

_LONGEST = 2048  # entries of a list that is aligned by its values. By hand: it bounds time and memory


class Entries(NamedTuple):
    keys: Array  # [entries, columns]: whole numbers, such as each entry's place. There may be no columns
    values: Floats  # [entries, channels], scaled so that a squared distance of 1 is as between strangers
    absence: Floats  # [entries]: the squared distance that it counts as, if the other list lacks it


class Alignment(NamedTuple):
    """Places in the two lists."""

    before: Array  # [pairs]
    after: Array  # [pairs]
    lost: Array  # those of the first list's entries that the second lacks
    gained: Array


def align(before: Entries, after: Entries) -> Alignment:
    """By their keys, where those tell all entries apart; otherwise by their order and their values."""
    count_before = len(before.keys)
    count_after = len(after.keys)
    numbers = _numbered(np.concatenate([before.keys, after.keys]))
    keys_before = numbers[:count_before]
    keys_after = numbers[count_before:]
    if before.keys.shape[1] and _distinct(keys_before) and _distinct(keys_after):
        _, first, second = np.intersect1d(keys_before, keys_after, assume_unique=True, return_indices=True)
    else:
        first, second = _in_order(_head(before, keys_before), _head(after, keys_after))
        if max(count_before, count_after) > _LONGEST and min(count_before, count_after) > _LONGEST / 2:
            # Where a list was cut short, the entries after the last pair say nothing.
            count_before = int(first.max(initial=0)) + 1
            count_after = int(second.max(initial=0)) + 1
    lost = np.delete(np.arange(count_before), first)
    gained = np.delete(np.arange(count_after), second)
    return Alignment(first, second, lost, gained)


def _numbered(keys: Array) -> Array:
    """[entries]: one number for each distinct row."""
    numbers = np.zeros(len(keys), np.int64)
    for column in keys.T:
        distinct, places = np.unique(column, return_inverse=True)
        numbers = np.unique(numbers * len(distinct) + places, return_inverse=True)[1]
    return numbers


def _distinct(numbers: Array) -> bool:
    return bool(np.bincount(numbers).max(initial=0) <= 1)


def _head(entries: Entries, numbers: Array) -> Entries:
    return Entries(numbers[:_LONGEST], entries.values[:_LONGEST], entries.absence[:_LONGEST])


def _in_order(before: Entries, after: Entries) -> tuple[Array, Array]:
    """The pairs that keep both orders and leave the least distance (Needleman and Wunsch), within a band."""
    rows = len(before.keys)
    columns = len(after.keys)
    band = abs(rows - columns) + 8 + 2 * math.isqrt(rows)
    saved = np.zeros((rows + 1, columns + 1))  # the most that pairs save, among the first entries of each
    for row in range(rows):
        start = min(max(row - band, 0), columns)
        near = slice(start, min(row + band, columns))
        distance = np.square(after.values[near] - before.values[row]).sum(axis=1)
        saving = before.absence[row] + after.absence[near] - distance
        saving[after.keys[near] != before.keys[row]] = -np.inf
        best = saved[row].copy()
        paired = slice(near.start + 1, near.stop + 1)
        best[paired] = np.maximum(best[paired], saved[row, near] + saving)
        saved[row + 1] = np.maximum.accumulate(best)
    pairs = []
    while rows and columns:
        if saved[rows, columns] == saved[rows - 1, columns]:
            rows -= 1
        elif saved[rows, columns] == saved[rows, columns - 1]:
            columns -= 1
        else:
            rows -= 1
            columns -= 1
            pairs.append((rows, columns))
    places = np.array(pairs[::-1], np.int64).reshape(-1, 2)
    return places[:, 0], places[:, 1]
