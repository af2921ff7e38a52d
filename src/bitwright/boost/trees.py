"""Trees as plain arrays, numbered as in LightGBM."""

from dataclasses import dataclass

import numpy as np

from bitwright.boost.arrays import Array
from bitwright.boost.schema import Schema
from bitwright.support.errors import InputError

# Flags in a node's `kind`. A node with neither compares numbers, and sends missing values right.
CATEGORICAL = 1
MISSING_LEFT = 2

LINKS = {"binary": "Sigmoid", "multiclass": "Softmax", "poisson": "Exp", "tweedie": "Exp"}
"""What turns an objective's scores into predictions, as ONNX names it. The others need nothing."""

NamedValues = tuple[tuple[str, str], ...]


@dataclass(frozen=True, eq=False)
class Tree:
    """One tree. A child is a later node's index, or the complement (`~leaf`) of a leaf's.

    Attributes:
        feature: (node) the feature that it tests.
        threshold: (node) a value goes left if it is at most this. For a categorical node it is the index of a
            bit set, and the categories in that set go left.
        kind: (node) `CATEGORICAL`, `MISSING_LEFT` or 0.
        left: (node) its left child.
        right: (node) its right child.
        gain: (node) the gain of its split.
        value: (leaf) what it adds to a row's score.
        weight: (leaf) the sum of its training rows' hessians.
        count: (leaf) its number of training rows.
        set_bounds: (set + 1) where each bit set starts in `set_words`, and where the last ends.
        set_words: (word) the uint32 words of all bit sets.
        shrinkage: The factor in `value`, by which LightGBM's `refit` scales new values.
    """

    feature: Array
    threshold: Array
    kind: Array
    left: Array
    right: Array
    gain: Array
    value: Array
    weight: Array
    count: Array
    set_bounds: Array
    set_words: Array
    shrinkage: float = 1.0

    def totals(self, leaves: Array) -> Array:
        """Sum the values `leaves` (leaf, ...) under each node.

        Returns:
            (node + leaf, ...) the nodes' sums, and then the leaves' values in reverse. So any child, node or
            leaf, indexes its own total.
        """
        totals = np.concatenate([np.zeros_like(leaves[1:]), leaves[::-1]])
        for node in reversed(range(len(self.left))):
            totals[node] = totals[self.left[node]] + totals[self.right[node]]
        return totals

    def categories(self, node: int) -> Array:
        """Return (category): the codes that go left at a categorical node, in rising order."""
        index = int(self.threshold[node])
        words = self.set_words[self.set_bounds[index] : self.set_bounds[index + 1]]
        bits = np.unpackbits(words.astype("<u4").view(np.uint8), bitorder="little")
        return np.flatnonzero(bits)


def node_kinds(categorical: Array, missing_left: Array) -> Array:
    """Return (node) values for `Tree.kind`, from two (node) arrays of booleans."""
    numeric_kinds = np.where(missing_left, MISSING_LEFT, 0)
    return np.where(categorical, CATEGORICAL, numeric_kinds)


def bit_set(categories: Array) -> Array:
    """Return (word) uint32 words with one bit set for each code in `categories` (category)."""
    words = int(categories.max(initial=0)) // 32 + 1
    bits = np.zeros(words * 32, np.uint8)
    bits[categories.astype(np.int64)] = 1
    return np.packbits(bits, bitorder="little").view("<u4")


def round_down(thresholds: Array) -> Array:
    """Return the largest float32 at or below each threshold, which divides float32 values just as it does."""
    with np.errstate(over="ignore"):
        nearest = thresholds.astype(np.float32)
        one_lower = np.nextafter(nearest, np.float32(-np.inf))
        return np.where(nearest > thresholds, one_lower, nearest)


def link(scores: Array, objective: str) -> Array:
    """Turn raw `scores` (row, output) into probabilities or expected values of the same shape."""
    function = LINKS.get(objective)
    with np.errstate(over="ignore"):
        if function == "Sigmoid":
            return np.asarray(1 / (1 + np.exp(-scores)))
        if function == "Softmax":
            odds = np.exp(scores - scores.max(axis=1, keepdims=True))
            return np.asarray(odds / odds.sum(axis=1, keepdims=True))
        if function == "Exp":
            return np.asarray(np.exp(scores))
    return scores


@dataclass(frozen=True, eq=False)
class Ensemble:
    """The trees of a model. The first tree of each output includes its starting score.

    Attributes:
        trees: Tree t adds to output `t % outputs`.
        objective: A built-in objective's name, or "custom" for a user's function.
        outputs: The number of scores for each row.
        schema: What the columns and outputs mean.
        parameters: How it was trained, in LightGBM's terms. Only LightGBM reads them.
    """

    trees: tuple[Tree, ...]
    objective: str
    outputs: int
    schema: Schema
    parameters: NamedValues = ()

    @property
    def rounds(self) -> int:
        """The number of boosting rounds, each of which has one tree for each output."""
        return len(self.trees) // self.outputs

    def check_follows(self, earlier: "Ensemble") -> None:
        """Refuse to add this model's trees to a model whose scores mean something else.

        Raises:
            InputError: If `earlier` has other features, classes, outputs or another link function.
        """
        if not _have_same_features(self.schema, earlier.schema):
            raise InputError(
                f"init_model has other features: {earlier.schema.names!r:.200}. Give those, in order."
            )
        classes = earlier.schema.classes
        numbered_classes = tuple(range(len(classes)))  # LightGBM's files do not name their classes
        if classes not in (self.schema.classes, numbered_classes):
            raise InputError(f"init_model has other classes: {classes!r:.200}. Give rows of each.")
        links_are_known = "custom" not in (self.objective, earlier.objective)
        links_differ = links_are_known and LINKS.get(self.objective) != LINKS.get(earlier.objective)
        if self.outputs != earlier.outputs or links_differ:
            raise InputError(
                f"init_model is {earlier.objective} with {earlier.outputs} output(s), so {self.objective} "
                f"with {self.outputs} cannot go on from it. Use the same objective."
            )


def _have_same_features(first: Schema, second: Schema) -> bool:
    if len(first.names) != len(second.names):
        return False
    if not (first.named and second.named):
        return True
    # LightGBM writes the spaces of a name as underscores.
    pairs = zip(first.names, second.names, strict=True)
    return all(one.replace(" ", "_") == other.replace(" ", "_") for one, other in pairs)
