"""Turns the splits in a workspace into a `Tree`, with leaf values from the unrounded gradients."""

import math

import numpy as np

from bitwright.boost.arrays import Array, starts_of
from bitwright.boost.binning.bins import Bins
from bitwright.boost.growing.workspace import Workspace
from bitwright.boost.settings import Settings
from bitwright.boost.trees import Tree, bit_set, node_kinds
from bitwright.support.errors import InputError

_LARGEST_VALUE = 1e38  # near the end of float32's range, in which gradients are kept


def _newton_steps(grad: Array, hess: Array, settings: Settings) -> Array:
    """Return (leaf) values from each leaf's sums, with the penalties and the learning rate applied."""
    shrunk = np.sign(grad) * np.maximum(np.abs(grad) - settings.reg_alpha, 0)
    min_hess = max(settings.min_child_weight, math.ulp(1.0))
    curvature = np.maximum(hess, min_hess) + settings.reg_lambda
    return np.asarray(0.0 - settings.learning_rate * shrunk / curvature)  # a plain minus would give -0.0


def build_tree(space: Workspace, sums: Array, gain_scale: float, bins: Bins, settings: Settings) -> Tree:
    """Copy the tree that has just grown out of the workspace, in terms of the input's columns and values.

    Args:
        space: Holds the tree.
        sums: (leaf, gradient or hessian) each leaf's unrounded sums, over all ranks.
        gain_scale: The value of a gain of 1 in units of the codes.
        bins: The bins that the tree was grown on.
        settings: Gives the penalties and the learning rate.

    Raises:
        InputError: If a leaf's value overflows.
    """
    grad, hess = sums.T
    value = _newton_steps(grad, hess, settings)
    if not (np.abs(value) < _LARGEST_VALUE).all():
        raise InputError("Training diverged: a leaf overflowed. Lower learning_rate, or scale the labels.")

    nodes = space.nodes[: len(sums) - 1]
    feature = nodes["feature"]
    categorical = bins.categorical[feature]
    cut = np.where(categorical, 0, nodes["cut"])
    threshold = bins.edges[bins.offsets[feature] + cut]
    sets: list[Array] = []
    for node in np.flatnonzero(categorical):
        categories = bins.edges_of(feature[node])
        goes_left = space.node_masks[node, : len(categories)] == 1
        threshold[node] = len(sets)
        sets.append(bit_set(categories[goes_left]))
    return Tree(
        feature=bins.columns[feature],
        threshold=threshold,
        kind=node_kinds(categorical, nodes["missing_left"]),
        left=nodes["left"].copy(),
        right=nodes["right"].copy(),
        gain=nodes["gain"] * gain_scale,
        value=value,
        weight=hess.copy(),
        count=space.leaves["rows"][: len(sums)].copy(),
        set_bounds=starts_of([len(words) for words in sets]),
        set_words=np.concatenate([np.empty(0, np.uint32), *sets]),
        shrinkage=settings.learning_rate,
    )
