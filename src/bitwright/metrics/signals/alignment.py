"""Pairs up the entries of two lists that were picked from one tensor, by slightly different values."""

import math
from typing import NamedTuple

import numpy as np

from bitwright.metrics.arrays import Floats
from bitwright.records import Array

_LONGEST = 2048  # entries of a list that is aligned by its values. By hand: it bounds time and memory
_LEAST_BAND = 8  # places by which an entry may always move. By hand
_BAND_GROWTH = 2  # and so many more for each square root of the list's length. By hand


class Entries(NamedTuple):
    """One list."""

    keys: Array  # [entries, columns]: whole numbers, such as each entry's place. There may be no columns
    values: Floats  # [entries, channels], scaled so that unrelated entries have a squared distance of 1
    absence: Floats  # [entries]: the squared distance that each counts as, if the other list lacks it


class Alignment(NamedTuple):
    """Indices into the two lists."""

    before: Array  # [pairs]: in the first list
    after: Array  # [pairs]: in the second
    lost: Array  # the first list's entries that the second lacks
    gained: Array  # the second list's entries that the first lacks


def align(before: Entries, after: Entries) -> Alignment:
    """Pair entries by their keys where those tell all apart, and otherwise by their order and values."""
    count_before = len(before.keys)
    count_after = len(after.keys)
    numbers = _row_numbers(np.concatenate([before.keys, after.keys]))
    keys_before = numbers[:count_before]
    keys_after = numbers[count_before:]
    if before.keys.shape[1] and _are_distinct(keys_before) and _are_distinct(keys_after):
        _, first, second = np.intersect1d(keys_before, keys_after, assume_unique=True, return_indices=True)
    else:
        first, second = _trace_back(_savings(_head(before, keys_before), _head(after, keys_after)))
        if max(count_before, count_after) > _LONGEST and min(count_before, count_after) > _LONGEST / 2:
            # Where a list was cut short, the entries after the last pair say nothing.
            count_before = int(first.max(initial=0)) + 1
            count_after = int(second.max(initial=0)) + 1
    lost = np.delete(np.arange(count_before), first)
    gained = np.delete(np.arange(count_after), second)
    return Alignment(first, second, lost, gained)


def _row_numbers(keys: Array) -> Array:
    """Give each distinct row of [entries, columns] a number, as [entries]."""
    numbers = np.zeros(len(keys), np.int64)
    for column in keys.T:
        distinct, column_numbers = np.unique(column, return_inverse=True)
        _, numbers = np.unique(numbers * len(distinct) + column_numbers, return_inverse=True)
    return numbers


def _are_distinct(numbers: Array) -> bool:
    return bool(np.bincount(numbers).max(initial=0) <= 1)


def _head(entries: Entries, numbers: Array) -> Entries:
    """Cut a list to the length that can be aligned, with one number in place of each row of keys."""
    return Entries(numbers[:_LONGEST], entries.values[:_LONGEST], entries.absence[:_LONGEST])


def _savings(before: Entries, after: Entries) -> Floats:
    """Fill the table of Needleman and Wunsch within a band, for pairs that keep both lists' orders.

    Returns:
        [before + 1, after + 1]: the most distance that pairs save, among so many first entries of each list.
    """
    rows = len(before.keys)
    columns = len(after.keys)
    band = abs(rows - columns) + _LEAST_BAND + _BAND_GROWTH * math.isqrt(rows)
    saved = np.zeros((rows + 1, columns + 1))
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
    return saved


def _trace_back(saved: Floats) -> tuple[Array, Array]:
    """Read the best pairs out of the table, as their indices in each list, [pairs]."""
    row = saved.shape[0] - 1
    column = saved.shape[1] - 1
    pairs = []
    while row and column:
        if saved[row, column] == saved[row - 1, column]:
            row -= 1
        elif saved[row, column] == saved[row, column - 1]:
            column -= 1
        else:
            row -= 1
            column -= 1
            pairs.append((row, column))
    indices = np.array(pairs[::-1], np.int64).reshape(-1, 2)
    return indices[:, 0], indices[:, 1]
