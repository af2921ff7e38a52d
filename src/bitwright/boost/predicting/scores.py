"""Sums the trees for each row.

Walking down a tree is a chain of mispredicted branches. So a block of rows is first turned into 16-bit ranks
among the model's thresholds, and each node then moves all the rows that stand on it, a vector at a time.
Such a sweep visits every node, so very large trees, and a handful of rows, are walked instead.
"""

import numpy as np

from bitwright.boost.arrays import Array, blocks
from bitwright.boost.matrices import Columns, Matrix
from bitwright.boost.native import helper, kernel
from bitwright.boost.predicting.forest import MAX_SWEPT_WORDS, MISSING_RANK, Forest, goes_left
from bitwright.boost.sorting import count_below
from bitwright.boost.trees import CATEGORICAL, MISSING_LEFT
from bitwright.support.threads import Pool
from bitwright.tensor.kernels.jit import inline

# The rows that are swept together, whose ranks stay in the cache. Set by hand.
_BLOCK_ROWS = 512
# Fewer rows are faster walked than swept. Set by hand.
_MIN_SWEPT_ROWS = 16
# A task takes as many blocks as make about this many columns of one. Set by hand.
_COLUMNS_PER_TASK = 256


@helper
def _walk(forest: Forest, tree: int, row: Array) -> int:
    """Return the leaf that one row reaches."""
    start = forest.starts[tree]
    child = 0 if forest.starts[tree + 1] > start else ~0
    while child >= 0:
        node = start + child
        child = forest.left[node] if goes_left(forest, node, row) else forest.right[node]
    return ~child


@helper
def _rank_block(forest: Forest, block: Array, ranks: Array, scratch: Array) -> None:
    """Fill `ranks` (line, row) from `block` (row, feature)."""
    for line in range(forest.ranked.size):
        feature = forest.ranked[line]
        cuts = forest.cuts[forest.cut_starts[line] : forest.cut_starts[line + 1]]
        count_below(cuts, block, feature, scratch)
        for row in range(len(block)):
            ranks[line, row] = MISSING_RANK if np.isnan(block[row, feature]) else scratch[row]
    # A category becomes the number of a 16-bit half of a set's word, and a bit in that half.
    for place in range(forest.coded.size):
        line = forest.ranked.size + 2 * place
        halves = ranks[line]
        bits = ranks[line + 1]
        for row in range(len(block)):
            value = block[row, forest.coded[place]]
            code = np.int64(value) if -1 < value < MAX_SWEPT_WORDS * 32 else -1
            halves[row] = code >> 4
            bits[row] = 1 << (code & 15)


@inline
def _moved(position: np.int16, child: np.int16, moves: bool) -> np.int16:
    """Return `child` if `moves`, or else `position`.

    Written with `if`, this would become a masked store, which AVX2 lacks for 16 bits.
    """
    mask = -np.int16(moves)
    return position ^ ((position ^ child) & mask)


@helper
def _sweep(forest: Forest, tree: int, ranks: Array, positions: Array) -> None:
    """Move a block's rows down one tree. `positions` (row) ends with the complement of each one's leaf."""
    start = forest.starts[tree]
    stop = forest.starts[tree + 1]
    root = 0 if stop > start else ~0
    for row in range(positions.size):
        positions[row] = root
    for node in range(start, stop):
        here = np.int16(node - start)
        left = np.int16(forest.left[node])
        right = np.int16(forest.right[node])
        if forest.kind[node] == CATEGORICAL:
            halves = ranks[forest.line[node]]
            bits = ranks[forest.line[node] + 1]
            words = forest.set_words[forest.set_begin[node] : forest.set_end[node]]
            for half in range(2 * words.size):
                members = np.int16(words[half >> 1] >> ((half & 1) * 16))
                if members == 0:
                    continue
                for row in range(positions.size):
                    is_member = (halves[row] == np.int16(half)) & (np.int16(bits[row] & members) != 0)
                    positions[row] = _moved(positions[row], left, is_member & (positions[row] == here))
            for row in range(positions.size):
                positions[row] = _moved(positions[row], right, positions[row] == here)
        else:
            wrap = np.int16(forest.kind[node] == MISSING_LEFT)  # see `MISSING_RANK`
            limit = np.int16(forest.rank[node] + wrap)
            feature_ranks = ranks[forest.line[node]]
            for row in range(positions.size):
                child = right if np.int16(feature_ranks[row] + wrap) > limit else left
                positions[row] = _moved(positions[row], child, positions[row] == here)


@kernel
def _add_trees(
    forest: Forest, trees: int, rows: Array, ranks: Array, positions: Array, scores: Array, first_row: int
) -> None:
    """Add to `scores` (output, row) for `rows` (row, feature), in blocks of `positions.size` rows."""
    for start in range(0, len(rows), positions.size):
        block = rows[start : start + positions.size]
        has_rows_to_sweep = len(block) >= _MIN_SWEPT_ROWS
        if has_rows_to_sweep:
            _rank_block(forest, block, ranks, positions)
        for tree in range(trees):
            values = forest.value[forest.starts[tree] + tree :]
            sums = scores[tree % len(scores), first_row + start :]
            if has_rows_to_sweep and forest.sweepable[tree]:
                _sweep(forest, tree, ranks, positions[: len(block)])
                for row in range(len(block)):
                    sums[row] += values[np.uint16(~positions[row])]
            else:
                for row in range(len(block)):
                    sums[row] += values[_walk(forest, tree, block[row])]


def add_scores(forest: Forest, trees: int, features: Matrix, scores: Array, pool: Pool) -> None:
    """Add the trees' values to each row's scores, in the order of the trees.

    Args:
        forest: The model.
        trees: How many of its first trees to add.
        features: (row, feature), with categories as their codes.
        scores: (output, row) float64, which is changed in place.
        pool: The threads to use.
    """
    source = Columns(features, forest.inputs)
    lines = len(forest.ranked) + 2 * len(forest.coded)

    def predict(part: slice) -> None:
        rows = source.dense(part)
        positions = np.empty(min(_BLOCK_ROWS, len(rows)), np.int16)
        ranks = np.empty((lines, len(positions)), np.int16)
        _add_trees(forest, trees, rows, ranks, positions, scores, part.start)

    blocks_per_task = max(1, _COLUMNS_PER_TASK // max(len(forest.inputs), 1))
    pool.map(predict, blocks(features.shape[0], _BLOCK_ROWS * blocks_per_task))
