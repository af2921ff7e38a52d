"""Holds trees to monotone constraints, and checks that another model's trees keep them.

Throughout, `directions` is (feature): 1 for rising, -1 for falling, or 0 for no constraint.
"""

import numpy as np

from bitwright.boost.arrays import Array
from bitwright.boost.trees import CATEGORICAL, MISSING_LEFT, Ensemble, Tree
from bitwright.support.errors import InputError


def monotone_values(tree: Tree, directions: Array) -> Array:
    """Return the (leaf) values, held to each feature's direction. The search saw only rounded gradients."""
    node_directions = directions[tree.feature]
    if not node_directions.any():
        return tree.value
    # These three are indexed by child, as `Tree.totals` is.
    weights = np.maximum(tree.weight, np.finfo(np.float32).tiny)
    means = tree.totals(tree.value * weights) / tree.totals(weights)
    low = np.full(len(means), -np.inf)
    high = np.full(len(means), np.inf)
    for node, direction in enumerate(node_directions):
        children = [tree.left[node], tree.right[node]]
        low[children] = low[node]
        high[children] = high[node]
        if direction:
            middle = means[children].clip(low[node], high[node]).mean()
            lower_child, upper_child = children[::direction]
            high[lower_child] = middle
            low[upper_child] = middle
    leaves = ~np.arange(len(tree.value))
    return np.asarray(tree.value.clip(low[leaves], high[leaves]))


def check_monotone(model: Ensemble, directions: Array) -> None:
    """Refuse to go on from a model that breaks a constraint, since the trees that follow cannot mend it.

    Raises:
        InputError: If a tree's value moves against the direction of a feature.
    """
    for number, tree in enumerate(model.trees):
        feature = _broken_feature(tree, directions)
        if feature is not None:
            raise InputError(
                f"Tree {number} of init_model breaks the monotone constraint on "
                f"{model.schema.names[feature]!r}, so the new model could too. "
                "Train init_model with the same monotone_constraints, or train without it."
            )


def _broken_feature(tree: Tree, directions: Array) -> int | None:
    """Find a feature along which the tree's value moves against its direction, if there is one."""
    constrained = np.flatnonzero(directions[tree.feature])
    if not constrained.size:
        return None
    below = _leaves_below(tree)
    reach: dict[int, Array] = {}
    for node in constrained:
        feature = int(tree.feature[node])
        values = tree.value * directions[feature]
        left = below[tree.left[node]]
        right = below[tree.right[node]]
        if values[left].max() <= values[right].min():
            continue
        # LightGBM's finer methods order only those leaves between which one row can move.
        if not reach:
            reach = {tested: _reach(tree, below, tested) for tested in set(tree.feature.tolist())}
        for leaf in left:
            lower = right[values[right] < values[leaf]]
            if _can_move(leaf, lower, feature, reach):
                return feature
    return None


def _leaves_below(tree: Tree) -> dict[int, Array]:
    """List the leaves under each child, which is a node's index or the complement of a leaf's."""
    below = {~leaf: np.array([leaf]) for leaf in range(len(tree.value))}
    for node in reversed(range(len(tree.left))):
        below[node] = np.concatenate([below[tree.left[node]], below[tree.right[node]]])
    return below


def _tested_values(tree: Tree, node: int) -> Array:
    if tree.kind[node] == CATEGORICAL:
        return tree.categories(node)
    return tree.threshold[[node]]


def _reach(tree: Tree, below: dict[int, Array], feature: int) -> Array:
    """Return (leaf, value): whether a row with that value of the feature can reach the leaf.

    The values are those that the tree tests, then infinity, then NaN. Any other behaves as one of them.
    """
    nodes = np.flatnonzero(tree.feature == feature).tolist()
    tested = {node: _tested_values(tree, node) for node in nodes}
    values = np.unique(np.concatenate([*tested.values(), [np.inf, np.nan]]))
    reach = np.ones((len(tree.value), len(values)), np.bool_)
    for node in nodes:
        if tree.kind[node] == CATEGORICAL:
            goes_left = np.isin(values, tested[node])
        else:
            goes_left = values <= tree.threshold[node]
            goes_left[-1] = tree.kind[node] == MISSING_LEFT
        reach[below[tree.left[node]]] &= goes_left
        reach[below[tree.right[node]]] &= ~goes_left
    return reach


def _can_move(leaf: int, others: Array, feature: int, reach: dict[int, Array]) -> bool:
    """Return whether changing `feature` alone, between numbers, can take a row from `leaf` to `others`."""
    by_numbers = reach[feature][:, :-1]
    if not by_numbers[leaf].any():
        return False
    others = others[by_numbers[others].any(axis=1)]
    for other_feature, reached in reach.items():
        if other_feature != feature:
            share_a_value = (reached[others] & reached[leaf]).any(axis=1)
            others = others[share_a_value]
    return bool(others.size)
