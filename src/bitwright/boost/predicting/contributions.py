"""SHAP values, with the training rows in each leaf as the background (Lundberg et al. 2020).

Of the splits on one feature above a leaf, let z be the share of training rows that follow them, and o be 1 if
this row does. The feature's value from that leaf is the leaf's value, times o - z, times the integral from 0
to 1 of the product of z (1 - t) + o t over the path's other features. That is a polynomial, so Gauss's rule
is exact, and at each of its points one pass down the tree and one back up serve every leaf.

In the code z is `share` and o is `follows`. Those with `earlier_` are their values before the edge at hand.
"""

from functools import cache
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from bitwright.boost.arrays import Array, blocks
from bitwright.boost.matrices import Columns, Matrix, is_sparse
from bitwright.boost.native import kernel
from bitwright.boost.predicting.forest import Forest, goes_left
from bitwright.boost.trees import Ensemble, Tree
from bitwright.support.errors import InputError
from bitwright.support.threads import Pool
from bitwright.tensor.kernels.jit import inline

Contributions: TypeAlias = NDArray[np.float64] | sparse.csr_matrix | list[sparse.csr_matrix]

# The most rows that are explained together. Set by hand, to stay in the cache.
_BLOCK_ROWS = 256
# The most values in one (edge, row) array of such a block. Set by hand, likewise.
_BLOCK_CELLS = 1 << 18
_LEAST_COUNT = 1e-9  # stands in for the count of an empty leaf, which shares are divided by


class _Paths(NamedTuple):
    """One tree. Edges 2n and 2n + 1 lead from node n to its children. The last edge leads to the root."""

    above: Array  # (node): the edge that leads to it
    earlier: Array  # (node): the nearest edge above that tests the same feature, or else the last
    shares: Array  # (edge): z, down to here
    values: Array  # (edge): the value of the leaf that it leads to, or 0
    rule: Array  # (point, its place and weight)


@cache
def _gauss_rule(count: int) -> Array:
    """Return (point, its place and weight) for integrals from 0 to 1."""
    points, weights = np.polynomial.legendre.leggauss(count)
    return np.stack([(points + 1) / 2, weights / 2], axis=1)


def _trace_paths(tree: Tree) -> _Paths:
    nodes = len(tree.left)
    root_edge = 2 * nodes
    counts = tree.totals(np.maximum(tree.count, _LEAST_COUNT))
    above = np.full(nodes, root_edge)
    earlier = np.full(nodes, root_edge)
    shares = np.ones(root_edge + 1)
    values = np.zeros(root_edge + 1)
    children = np.stack([tree.left, tree.right], axis=1).tolist()
    most_features = 1  # on one path, which bounds the polynomial's degree
    # For each node still to come: the features tested above it, each with the last edge that tests it.
    paths: dict[int, dict[int, int]] = {0: {}}
    for node, feature in enumerate(tree.feature.tolist()):
        path = paths.pop(node)
        earlier[node] = path.get(feature, root_edge)
        most_features = max(most_features, len(path) + 1)
        for edge, child in enumerate(children[node], start=2 * node):
            shares[edge] = shares[earlier[node]] * counts[child] / counts[node]
            if child < 0:
                values[edge] = tree.value[~child]
            else:
                above[child] = edge
                paths[child] = path | {feature: edge}
    return _Paths(above, earlier, shares, values, _gauss_rule((most_features + 1) // 2))


@inline
def _pass_down(paths: _Paths, t: float, follows: Array, products: Array, sums: Array) -> None:
    """Give each edge the product over its path's features at the point `t`, and start its sum over leaves."""
    for edge in range(2 * paths.above.size):
        earlier = paths.earlier[edge >> 1]
        share = paths.shares[edge]
        earlier_share = paths.shares[earlier]
        off_path = share * (1 - t)
        earlier_factor = earlier_share * (1 - t) + t
        # The edge's factor, if the row follows both it and the earlier edge, only that one, or neither.
        if_both = (off_path + t) / earlier_factor
        if_earlier = off_path / earlier_factor
        if_neither = share / earlier_share
        edge_follows = follows[edge]
        earlier_follows = follows[earlier]
        product_above = products[paths.above[edge >> 1]]
        product = products[edge]
        edge_sum = sums[edge]
        value = paths.values[edge]
        for row in range(product.size):
            ratio = if_neither + earlier_follows[row] * (if_earlier - if_neither)
            ratio += edge_follows[row] * (if_both - if_earlier)
            product[row] = product_above[row] * ratio
            edge_sum[row] = product[row] * value


@inline
def _pass_up(
    paths: _Paths, features: Array, t: float, weight: float, follows: Array, sums: Array, out: Array
) -> None:
    """Sum the leaves under each edge, and credit its feature, less what the earlier edge will be given."""
    for edge in range(2 * paths.above.size - 1, -1, -1):
        earlier = paths.earlier[edge >> 1]
        share = paths.shares[edge]
        earlier_share = paths.shares[earlier]
        earlier_credit = (1 - earlier_share) / (earlier_share * (1 - t) + t)
        if_both = weight * ((1 - share) / (share * (1 - t) + t) - earlier_credit)
        if_earlier = weight * (1 / (t - 1) - earlier_credit)
        edge_follows = follows[edge]
        earlier_follows = follows[earlier]
        edge_sum = sums[edge]
        sum_above = sums[paths.above[edge >> 1]]
        target = out[features[edge >> 1]]
        for row in range(edge_sum.size):
            credit = earlier_follows[row] * if_earlier + edge_follows[row] * (if_both - if_earlier)
            target[row] += edge_sum[row] * credit
            sum_above[row] += edge_sum[row]


@kernel
def _add_tree(
    forest: Forest,
    tree: int,
    paths: _Paths,
    rows: Array,
    follows: Array,
    products: Array,
    sums: Array,
    out: Array,
) -> None:
    """Add one tree to `out` (feature, row). `follows`, `products` and `sums` are (edge, row) scratch."""
    start = forest.starts[tree]
    nodes = paths.above.size
    for row in range(len(rows)):
        follows[2 * nodes, row] = 1
        products[2 * nodes, row] = 1
        for node in range(nodes):
            is_left = goes_left(forest, start + node, rows[row])
            earlier_follows = follows[paths.earlier[node], row]
            follows[2 * node, row] = earlier_follows if is_left else 0.0
            follows[2 * node + 1, row] = 0.0 if is_left else earlier_follows
    for point in range(len(paths.rule)):
        t = paths.rule[point, 0]
        weight = paths.rule[point, 1]
        _pass_down(paths, t, follows, products, sums)
        _pass_up(paths, forest.feature[start:], t, weight, follows, sums, out)


def _as_sparse(values: Array, columns: Array, width: int) -> sparse.csr_matrix:
    """Return (row, `width`), from `values` (column, row) that belong in `columns` (column)."""
    compact = sparse.csr_matrix(values.T)
    return sparse.csr_matrix(
        (compact.data, columns[compact.indices], compact.indptr), (values.shape[1], width)
    )


def contributions(
    ensemble: Ensemble, forest: Forest, count: int, features: Matrix, pool: Pool
) -> Contributions:
    """Compute SHAP values, laid out as LightGBM does.

    Args:
        ensemble: The model.
        forest: The same model, flattened.
        count: How many of its first trees to explain.
        features: (row, feature), with categories as their codes.
        pool: The threads to use.

    Returns:
        (row, output * (feature + 1)), with each output's mean after its features. For sparse `features`, a
        sparse (row, feature + 1) for each output: in a list, if there are several.

    Raises:
        InputError: If the model's file left out the leaves' counts.
    """
    trees = ensemble.trees[:count]
    if any(len(tree.left) and tree.count.sum() <= 0 for tree in trees):
        raise InputError("The model lacks its leaves' counts, which pred_contrib needs. Train it again.")
    outputs = ensemble.outputs
    row_count = features.shape[0]
    width = features.shape[1] + 1
    means = [np.average(tree.value, weights=np.maximum(tree.count, _LEAST_COUNT)) for tree in trees]
    tree_paths = [_trace_paths(tree) for tree in trees]
    most_edges = max(len(paths.shares) for paths in tree_paths)
    source = Columns(features, forest.inputs)
    columns = np.append(forest.inputs, width - 1)

    def explain(part: slice) -> Array:
        """Return (output, one of `columns`, row)."""
        rows = source.dense(part)
        values = np.zeros((outputs, len(columns), len(rows)))
        follows, products, sums = np.zeros((3, most_edges, len(rows)))
        for number, paths in enumerate(tree_paths):
            _add_tree(forest, number, paths, rows, follows, products, sums, values[number % outputs])
            values[number % outputs, -1] += means[number]
        return values

    block_rows = max(1, min(_BLOCK_ROWS, _BLOCK_CELLS // most_edges))
    parts = blocks(row_count, block_rows) or [slice(0, 0)]
    if is_sparse(features):
        by_part = pool.map(
            lambda part: [_as_sparse(values, columns, width) for values in explain(part)], parts
        )
        by_output = [sparse.vstack(pieces, format="csr") for pieces in zip(*by_part, strict=True)]
        return by_output if outputs > 1 else by_output[0]

    dense = np.zeros((row_count, outputs, width))

    def fill(part: slice) -> None:
        dense[part, :, columns] = explain(part).transpose(2, 0, 1)

    pool.map(fill, parts)
    return dense.reshape(row_count, outputs * width)
