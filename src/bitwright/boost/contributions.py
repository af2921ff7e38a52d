"""SHAP values, with the training rows in each leaf as the background (Lundberg et al. 2020).

Of the splits on one feature above a leaf, let z be the share of training rows that follow them, and o be 1 if
this row does. The feature's value from that leaf is the leaf's value, times o - z, times the integral from 0
to 1 of the product of z (1 - t) + o t over the path's other features. That is a polynomial, so Gauss's rule
is exact, and at each of its points one pass down the tree and one back up serve every leaf.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from bitwright.boost.dataset import blocks
from bitwright.boost.matrices import Columns, Matrix, is_sparse
from bitwright.boost.native import Array, kernel
from bitwright.boost.predicting import Forest, goes_left
from bitwright.boost.trees import Ensemble, Tree
from bitwright.support.errors import InputError
from bitwright.support.threads import Pool

_BLOCK_ROWS, _BLOCK_CELLS = 256, 1 << 18  # chosen by hand, to stay in the cache


class _Paths(NamedTuple):
    """Edges 2n and 2n + 1 lead from node n to its children. One more, the last, leads to the root."""

    above: Array  # (node): the edge that leads to it
    earlier: Array  # (node): the nearest edge above that tests the same feature, or else the last
    shares: Array  # (edge): z, down to here
    values: Array  # (edge): the value of the leaf that it leads to, or 0
    rule: Array  # (point, its place and weight)


@cache
def _gauss(count: int) -> Array:
    points, weights = np.polynomial.legendre.leggauss(count)
    return np.stack([(points + 1) / 2, weights / 2], axis=1)


def _paths(tree: Tree) -> _Paths:
    nodes, counts = len(tree.left), tree.totals(np.maximum(tree.count, 1e-9))
    children = np.stack([tree.left, tree.right], axis=1)
    above, earlier = np.full((2, nodes), 2 * nodes)
    shares, degree = np.ones(2 * nodes + 1), 1
    tested: dict[int, dict[int, int]] = {0: {}}
    for node, feature in enumerate(tree.feature.tolist()):
        path = tested.pop(node)
        earlier[node], degree = path.get(feature, 2 * nodes), max(degree, len(path) + 1)
        for edge, child in enumerate(children[node].tolist(), 2 * node):
            shares[edge] = shares[earlier[node]] * counts[child] / counts[node]
            if child >= 0:
                above[child], tested[child] = edge, path | {feature: edge}
    values = np.append(np.where(children < 0, tree.value[~children.clip(max=-1)], 0), 0)
    return _Paths(above, earlier, shares, values, _gauss((degree + 1) // 2))


@kernel
def _explain(
    forest: Forest, tree: int, paths: _Paths, rows: Array, follows: Array, work: Array, out: Array
) -> None:
    """Add one tree to `out` (feature, row). `follows` is o, as (edge, row), and `work` is (2, edge, row)."""
    start, nodes, products, sums = forest.starts[tree], paths.above.size, work[0], work[1]
    for row in range(len(rows)):
        follows[2 * nodes, row] = products[2 * nodes, row] = 1
        for node in range(nodes):
            left, so_far = goes_left(forest, start + node, rows[row]), follows[paths.earlier[node], row]
            follows[2 * node, row], follows[2 * node + 1, row] = so_far * left, so_far * (not left)
    for point in range(len(paths.rule)):
        t, weight = paths.rule[point, 0], paths.rule[point, 1]
        for step in range(4 * nodes):
            down = step < 2 * nodes
            edge = step if down else 4 * nodes - 1 - step
            above, earlier = paths.above[edge >> 1], paths.earlier[edge >> 1]
            z, was, o, had = paths.shares[edge], paths.shares[earlier], follows[edge], follows[earlier]
            off, was_off, own = z * (1 - t), was * (1 - t), sums[edge]
            if down:
                both, once, never = (off + t) / (was_off + t), off / (was_off + t), z / was
                source, product, value = products[above], products[edge], paths.values[edge]
                for row in range(len(rows)):
                    product[row] = source[row] * (never + had[row] * (once - never) + o[row] * (both - once))
                    own[row] = product[row] * value
            else:
                before = (1 - was) / (was_off + t)
                both, once = weight * ((1 - z) / (off + t) - before), weight * (1 / (t - 1) - before)
                total, target = sums[above], out[forest.feature[start + (edge >> 1)]]
                for row in range(len(rows)):
                    target[row] += own[row] * (had[row] * once + o[row] * (both - once))
                    total[row] += own[row]


def contributions(ensemble: Ensemble, forest: Forest, count: int, features: Matrix, pool: Pool) -> Any:
    """Of the first `count` trees, laid out as LightGBM does: (row, output * (feature + 1)), the mean last.

    For sparse `features` the result is sparse, and several outputs come as a list.
    """
    trees, outputs, width = ensemble.trees[:count], ensemble.outputs, features.shape[1] + 1
    if any(len(tree.left) and tree.count.sum() <= 0 for tree in trees):
        raise InputError("The model lacks its leaves' counts, which pred_contrib needs. Train it again.")
    means = [np.average(tree.value, weights=np.maximum(tree.count, 1e-9)) for tree in trees]
    paths, source = list(map(_paths, trees)), Columns(features, forest.inputs)
    edges, columns = max(len(each.shares) for each in paths), np.append(forest.inputs, width - 1)
    dense = None if is_sparse(features) else np.zeros((features.shape[0], outputs, width))

    def explain(part: slice) -> list[Matrix]:
        rows = source.dense(part)
        out, work = np.zeros((outputs, len(columns), len(rows))), np.zeros((3, edges, len(rows)))
        for number, each in enumerate(paths):
            _explain(forest, number, each, rows, work[2], work, out[number % outputs])
            out[number % outputs, -1] += means[number]
        if dense is not None:
            dense[part, :, columns] = out.transpose(2, 0, 1)
            return []
        found = (sparse.csr_matrix(each.T) for each in out)
        return [sparse.csr_matrix((f.data, columns[f.indices], f.indptr), (len(rows), width)) for f in found]

    size = max(1, min(_BLOCK_ROWS, _BLOCK_CELLS // edges))
    parts = pool.map(explain, blocks(features.shape[0], size) or [slice(0, 0)])
    if dense is not None:
        return dense.reshape(len(dense), outputs * width)
    joined = [sparse.vstack(each, format="csr") for each in zip(*parts, strict=True)]
    return joined if outputs > 1 else joined[0]
