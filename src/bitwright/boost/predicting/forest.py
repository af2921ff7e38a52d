"""A model's trees as flat arrays, which is how the kernels that predict read them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bitwright.boost.arrays import Array, starts_of
from bitwright.boost.sorting import search_tree
from bitwright.boost.trees import CATEGORICAL, MISSING_LEFT, Ensemble, Tree
from bitwright.tensor.kernels.jit import inline

# A tree with more nodes is faster walked than swept. Set by hand.
_MAX_SWEPT_NODES = 1023
# So is a tree with a longer bit set of categories, in words. Set by hand.
MAX_SWEPT_WORDS = 256

MISSING_RANK = 32767
"""The rank of NaN. Adding 1 wraps it round to the lowest int16, which is how a node sends it left."""
_MAX_CUTS = MISSING_RANK - 1


class Forest(NamedTuple):
    """All trees' arrays end to end. Tree t's nodes begin at `starts[t]`, and its leaves at `starts[t] + t`.

    The fields from `sweepable` on serve `scores`, which first turns a block of rows into 16-bit ranks. That
    block has a line for each of `ranked`, and then two for each of `coded`.
    """

    starts: Array  # (tree + 1)
    inputs: Array  # (feature): the columns that the trees read
    feature: Array  # (node): its place in `inputs`
    threshold: Array  # (node)
    kind: Array  # (node)
    left: Array  # (node): numbered within its tree
    right: Array  # (node)
    value: Array  # (leaf)
    set_begin: Array  # (node): where its bit set starts in `set_words`
    set_end: Array  # (node)
    set_words: Array  # (word)
    sweepable: Array  # (tree): whether its size allows sweeping
    ranked: Array  # (ranked): the features that are compared with thresholds
    coded: Array  # (coded): the features that are tested as categories
    cut_starts: Array  # (ranked + 1): where each one's thresholds start in `cuts`
    cuts: Array  # (cut): each ranked feature's thresholds, as a `search_tree`
    line: Array  # (node): the line of a block that holds its feature's ranks or codes
    rank: Array  # (node): its threshold's place among its feature's


class _Ranks(NamedTuple):
    features: Array  # (ranked)
    heaps: list[Array]  # each one's thresholds
    line: Array  # (node); 0 for a categorical node
    rank: Array  # (node); 0 for a categorical node
    fit_16_bits: bool


def _rank_thresholds(feature: Array, threshold: Array, is_numeric: Array) -> _Ranks:
    """Number the different thresholds of each feature. The arguments are (node)."""
    line = np.zeros(len(feature), np.int64)
    rank = np.zeros(len(feature), np.int64)
    by_feature = np.flatnonzero(is_numeric)[np.argsort(feature[is_numeric], kind="stable")]
    features, first_nodes = np.unique(feature[by_feature], return_index=True)
    heaps = []
    fit_16_bits = True
    for place, nodes in enumerate(np.split(by_feature, first_nodes)[1:]):
        cuts, rank[nodes] = np.unique(threshold[nodes], return_inverse=True)
        line[nodes] = place
        if len(cuts) >= _MAX_CUTS:
            fit_16_bits = False
            cuts = cuts[:_MAX_CUTS]
        power_of_two = 1 << len(cuts).bit_length()
        padding = np.full(power_of_two - len(cuts), np.inf)
        heaps.append(search_tree(np.concatenate([cuts, padding])))
    return _Ranks(features, heaps, line, rank, fit_16_bits)


def _set_spans(
    trees: Sequence[Tree], node_tree: Array, threshold: Array, is_numeric: Array
) -> tuple[Array, Array]:
    """Return (node) begins and (node) ends of the bit sets among all words. A numeric node's set is empty."""
    first_words = starts_of([len(tree.set_words) for tree in trees])
    bounds = np.concatenate([tree.set_bounds + first_words[number] for number, tree in enumerate(trees)])
    first_bounds = starts_of([len(tree.set_bounds) for tree in trees])
    is_categorical = ~is_numeric
    sets = first_bounds[node_tree[is_categorical]] + threshold[is_categorical].astype(np.int64)
    begin = np.zeros(len(threshold), np.int64)
    end = np.zeros(len(threshold), np.int64)
    begin[is_categorical] = bounds[sets]
    end[is_categorical] = bounds[sets + 1]
    return begin, end


def flatten(ensemble: Ensemble) -> Forest:
    """Lay out a model that has at least one tree, for the kernels."""
    trees = ensemble.trees
    inputs, feature = np.unique(np.concatenate([tree.feature for tree in trees]), return_inverse=True)
    threshold = np.concatenate([tree.threshold for tree in trees])
    kind = np.concatenate([tree.kind for tree in trees])
    is_numeric = kind != CATEGORICAL
    sizes = np.array([len(tree.left) for tree in trees])
    node_tree = np.repeat(np.arange(len(trees)), sizes)

    set_begin, set_end = _set_spans(trees, node_tree, threshold, is_numeric)
    ranks = _rank_thresholds(feature, threshold, is_numeric)
    coded, coded_places = np.unique(feature[~is_numeric], return_inverse=True)
    line = ranks.line
    line[~is_numeric] = len(ranks.features) + 2 * coded_places

    sweepable = (sizes <= _MAX_SWEPT_NODES) & ranks.fit_16_bits
    sweepable[node_tree[set_end - set_begin > MAX_SWEPT_WORDS]] = False
    return Forest(
        starts=starts_of(sizes),
        inputs=inputs,
        feature=feature,
        threshold=threshold,
        kind=kind,
        left=np.concatenate([tree.left for tree in trees]),
        right=np.concatenate([tree.right for tree in trees]),
        value=np.concatenate([tree.value for tree in trees]),
        set_begin=set_begin,
        set_end=set_end,
        set_words=np.concatenate([tree.set_words for tree in trees]),
        sweepable=sweepable,
        ranked=ranks.features,
        coded=coded,
        cut_starts=starts_of([len(heap) for heap in ranks.heaps]),
        cuts=np.concatenate([np.empty(0), *ranks.heaps]),
        line=line,
        rank=ranks.rank,
    )


@inline
def _is_in_set(value: float, words: Array, begin: int, end: int) -> bool:
    """Test a category against a bit set. As in LightGBM, a fraction is dropped, and NaN is in no set."""
    if not -1 < value < (end - begin) * 32:
        return False
    category = int(value)
    word = words[begin + (category >> 5)]
    return bool((word >> (category & 31)) & 1)


@inline
def goes_left(forest: Forest, node: int, row: Array) -> bool:
    """Return whether a `row` (feature of `forest.inputs`) goes left at a node of the forest."""
    value = row[forest.feature[node]]
    if forest.kind[node] == CATEGORICAL:
        return _is_in_set(value, forest.set_words, forest.set_begin[node], forest.set_end[node])
    if np.isnan(value):
        return bool(forest.kind[node] == MISSING_LEFT)
    return bool(value <= forest.threshold[node])
