"""Sums the trees for each row.

Walking down a tree is a chain of mispredicted branches. So a block of rows is first turned into 16-bit ranks
among the model's thresholds, and each node then moves all the rows that stand on it, a vector at a time.
That visits every node, so very large trees, and a handful of rows, are walked instead.
"""

from typing import Any, NamedTuple

import numpy as np

from bitwright.boost.dataset import blocks
from bitwright.boost.matrices import Columns, Matrix
from bitwright.boost.native import Array, count_below, helper, kernel, search_tree
from bitwright.boost.trees import CATEGORICAL, MISSING_LEFT, Ensemble, in_set
from bitwright.support.threads import Pool
from bitwright.tensor.kernels.jit import inline

# Chosen by hand: rows whose ranks stay in the cache, and the limits beyond which walking is the faster.
_BLOCK = 512
_MIN_ROWS, _MAX_NODES, _MAX_WORDS = 16, 1023, 256
_MISSING = 32767
"""The rank of NaN. Adding 1 wraps it round to the lowest, which is how a node sends it left."""


class Forest(NamedTuple):
    """All trees' arrays end to end. Tree t's nodes begin at `starts[t]`, its leaves at `starts[t] + t`."""

    starts: Array
    inputs: Array  # the columns that the trees read
    feature: Array  # (node): its place in `inputs`
    threshold: Array
    kind: Array
    left: Array
    right: Array
    value: Array
    set_begin: Array
    set_end: Array
    set_words: Array
    sweepable: Array  # (tree)
    used: Array  # the features that are turned into ranks
    coded: Array  # the features that are tested as categories
    cut_starts: Array  # (used + 1)
    cuts: Array  # each used feature's thresholds, as a search tree
    column: Array  # (node): where a block holds its feature's ranks or codes
    rank: Array  # (node): its threshold's place in the cuts


def flatten(ensemble: Ensemble) -> Forest:
    trees = ensemble.trees
    names = ("feature", "threshold", "kind", "left", "right", "value", "set_words")
    joined = {name: np.concatenate([getattr(tree, name) for tree in trees]) for name in names}
    inputs, joined["feature"] = np.unique(joined["feature"], return_inverse=True)
    sizes = np.array([len(tree.left) for tree in trees])
    owner = np.repeat(np.arange(len(trees)), sizes)
    feature, threshold, numeric = joined["feature"], joined["threshold"], joined["kind"] != CATEGORICAL

    word_starts = np.cumsum([0] + [len(tree.set_words) for tree in trees])
    bounds = np.concatenate(
        [tree.set_bounds + start for tree, start in zip(trees, word_starts, strict=False)]
    )
    first_set = np.cumsum([0] + [len(tree.set_bounds) for tree in trees])[owner]
    sets = np.where(numeric, 0, first_set + np.where(numeric, 0, threshold).astype(np.int64))

    column, rank = np.zeros((2, len(feature)), np.int64)
    nodes = np.flatnonzero(numeric)[np.argsort(feature[numeric], kind="stable")]
    used, firsts = np.unique(feature[nodes], return_index=True)
    cuts, sweepable = [np.empty(0)], sizes <= _MAX_NODES
    for place, own in enumerate(np.split(nodes, firsts)[1:]):
        distinct, rank[own] = np.unique(threshold[own], return_inverse=True)
        column[own] = place
        sweepable &= len(distinct) < _MISSING - 1
        distinct = distinct[: _MISSING - 1]
        padding = np.full((1 << len(distinct).bit_length()) - len(distinct), np.inf)
        cuts.append(search_tree(np.concatenate([distinct, padding])))
    coded, places = np.unique(feature[~numeric], return_inverse=True)
    column[~numeric] = len(used) + 2 * places
    begin, end = bounds[sets], bounds[np.where(numeric, 0, sets + 1)]
    sweepable[owner[end - begin > _MAX_WORDS]] = False
    return Forest(
        starts=np.concatenate([[0], sizes.cumsum()]),
        inputs=inputs,
        set_begin=begin,
        set_end=end,
        sweepable=sweepable,
        used=used,
        coded=coded,
        cut_starts=np.cumsum([len(each) for each in cuts]),
        cuts=np.concatenate(cuts),
        column=column,
        rank=rank,
        **joined,
    )


@inline
def goes_left(forest: Any, node: Any, row: Any) -> Any:
    value = row[forest.feature[node]]
    if forest.kind[node] == CATEGORICAL:
        return in_set(value, forest.set_words, forest.set_begin[node], forest.set_end[node])
    return value <= forest.threshold[node] if value == value else forest.kind[node] == MISSING_LEFT


@helper
def _walk(forest: Forest, tree: int, row: Array) -> Any:
    start = forest.starts[tree]
    at = 0 if forest.starts[tree + 1] > start else -1
    while at >= 0:
        node = start + at
        at = forest.left[node] if goes_left(forest, node, row) else forest.right[node]
    return ~at


@helper
def _rank_block(forest: Forest, block: Array, ranks: Array, found: Array) -> None:
    for place in range(forest.used.size):
        cuts = forest.cuts[forest.cut_starts[place] : forest.cut_starts[place + 1]]
        feature = forest.used[place]
        count_below(cuts, block, feature, found)
        for row in range(len(block)):
            ranks[place, row] = found[row] if block[row, feature] == block[row, feature] else _MISSING
    for place in range(forest.coded.size):  # a category becomes a 16-bit word of a set, and a bit in it
        halves, bits = ranks[forest.used.size + 2 * place], ranks[forest.used.size + 2 * place + 1]
        for row in range(len(block)):
            value = block[row, forest.coded[place]]
            code = np.int64(value) if -1 < value < _MAX_WORDS * 32 else -1
            halves[row], bits[row] = code >> 4, 1 << (code & 15)


@inline
def _moved(at: Any, child: Any, moves: Any) -> Any:
    """Written as `if`, this would become a masked store, which AVX2 lacks for 16 bits."""
    return at ^ ((at ^ child) & -np.int16(moves))


@helper
def _sweep(forest: Forest, tree: int, ranks: Array, at: Array) -> None:
    start, stop = forest.starts[tree], forest.starts[tree + 1]
    for row in range(at.size):
        at[row] = 0 if stop > start else -1
    for node in range(start, stop):
        here, left, right = np.int16(node - start), np.int16(forest.left[node]), np.int16(forest.right[node])
        if forest.kind[node] == CATEGORICAL:
            halves, bits = ranks[forest.column[node]], ranks[forest.column[node] + 1]
            words = forest.set_words[forest.set_begin[node] : forest.set_end[node]]
            for half in range(2 * words.size):
                members = np.int16(words[half >> 1] >> (half & 1) * 16)
                for row in range(at.size if members else 0):
                    inside = (halves[row] == np.int16(half)) & (np.int16(bits[row] & members) != 0)
                    at[row] = _moved(at[row], left, inside & (at[row] == here))
            for row in range(at.size):
                at[row] = _moved(at[row], right, at[row] == here)
            continue
        shift = np.int16(forest.kind[node] == MISSING_LEFT)
        limit, own = np.int16(forest.rank[node] + shift), ranks[forest.column[node]]
        for row in range(at.size):
            child = right if np.int16(own[row] + shift) > limit else left
            at[row] = _moved(at[row], child, at[row] == here)


@kernel
def _predict(
    forest: Forest, trees: int, rows: Array, ranks: Array, at: Array, scores: Array, first: int
) -> None:
    for start in range(0, len(rows), at.size):
        block = rows[start : start + at.size]
        sweeping = len(block) >= _MIN_ROWS
        if sweeping:
            _rank_block(forest, block, ranks, at)
        for tree in range(trees):
            values = forest.value[forest.starts[tree] + tree :]
            sums = scores[tree % len(scores), first + start :]
            if sweeping and forest.sweepable[tree]:
                _sweep(forest, tree, ranks, at[: len(block)])
                for row in range(len(block)):
                    sums[row] += values[np.uint16(~at[row])]
            else:
                for row in range(len(block)):
                    sums[row] += values[_walk(forest, tree, block[row])]


def add_scores(forest: Forest, trees: int, features: Matrix, scores: Array, pool: Pool) -> None:
    """Add the first `trees` trees for `features` (row, feature) to `scores` (output, row), in order."""
    source = Columns(features, forest.inputs)

    def predict(part: slice) -> None:
        rows = source.dense(part)
        at = np.empty(min(_BLOCK, len(rows)), np.int16)
        ranks = np.empty((len(forest.used) + 2 * len(forest.coded), len(at)), np.int16)
        _predict(forest, trees, rows, ranks, at, scores, part.start)

    pool.map(predict, blocks(features.shape[0], _BLOCK * max(1, 256 // max(len(forest.inputs), 1))))
