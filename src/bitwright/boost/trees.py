"""Trees as plain arrays, numbered as in LightGBM."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from bitwright.boost.native import Array
from bitwright.support.errors import InputError
from bitwright.tensor.kernels.jit import inline

CATEGORICAL, MISSING_LEFT = 1, 2
"""Flags in a node's `kind`."""
LINKS = {"binary": "Sigmoid", "multiclass": "Softmax", "poisson": "Exp", "tweedie": "Exp"}
"""What turns an objective's scores into predictions, as ONNX names it. The others need nothing."""


@dataclass(frozen=True, eq=False)
class Tree:
    """A child is a later node's index, or the complement of a leaf's. A value goes left if it is at most the
    threshold. A categorical node's threshold is the index of a bit set, and the categories in it go left.
    """

    feature: Array  # (node)
    threshold: Array  # (node)
    kind: Array  # (node)
    left: Array  # (node)
    right: Array  # (node)
    gain: Array  # (node)
    value: Array  # (leaf)
    weight: Array  # (leaf)
    count: Array  # (leaf)
    set_bounds: Array  # (set + 1): where each bit set starts in `set_words`, and where the last ends
    set_words: Array
    shrinkage: float = 1.0  # the factor in `value`, by which LightGBM's `refit` scales new values

    def totals(self, leaves: Array) -> Array:
        """From (leaf, ...) to each node's sum. The leaves follow in reverse, so that children index them."""
        totals = np.concatenate([np.zeros_like(leaves[1:]), leaves[::-1]])
        for node in reversed(range(len(self.left))):
            totals[node] = totals[self.left[node]] + totals[self.right[node]]
        return totals

    def categories(self, node: int) -> Array:
        """The categories that go left at a categorical node."""
        index = int(self.threshold[node])
        words = self.set_words[self.set_bounds[index] : self.set_bounds[index + 1]]
        return np.flatnonzero(np.unpackbits(words.astype("<u4").view(np.uint8), bitorder="little"))


def bit_set(categories: Array) -> Array:
    bits = np.zeros((int(categories.max(initial=0)) // 32 + 1) * 32, np.uint8)
    bits[categories.astype(np.int64)] = 1
    return np.packbits(bits, bitorder="little").view("<u4")


def round_down(thresholds: Array) -> Array:
    """The largest float32 at or below each, which divides float32 values just as the threshold does."""
    with np.errstate(over="ignore"):
        nearest = thresholds.astype(np.float32)
        return np.where(nearest > thresholds, np.nextafter(nearest, np.float32(-np.inf)), nearest)


@inline
def in_set(value: Any, words: Any, begin: Any, end: Any) -> Any:
    """Whether a category is in a bit set. As in LightGBM, a fraction is dropped, and NaN is in no set."""
    if not -1 < value < (end - begin) * 32:
        return False
    category = np.int64(value)
    return (words[begin + (category >> 5)] >> (category & 31)) & 1 == 1


def link(scores: Array, objective: str) -> Array:
    """From raw scores, as (row, output), to probabilities or expected values."""
    with np.errstate(over="ignore"):
        if objective == "binary":
            return np.asarray(1 / (1 + np.exp(-scores)))
        if objective == "multiclass":
            odds = np.exp(scores - scores.max(axis=1, keepdims=True))
            return np.asarray(odds / odds.sum(axis=1, keepdims=True))
        return np.exp(scores) if LINKS.get(objective) == "Exp" else scores


Label = str | int | float | bool
Levels = tuple[tuple[int, tuple[Label, ...]], ...]
NamedValues = tuple[tuple[str, str], ...]
MAX_LITERAL = 99_999  # by hand: postal codes fit, and a split stores a bit for each code up to its largest


@dataclass(frozen=True)
class Schema:
    """What the columns and outputs mean."""

    names: tuple[str, ...]
    categorical: tuple[int, ...] = ()
    levels: Levels = ()
    """For each feature that was given as categories: its position, and the category of each code."""
    classes: tuple[Label, ...] = ()
    named: bool = False
    """Whether the names came with the data, so that columns can be matched by name."""
    columns: tuple[int, ...] = ()
    """Where the features stood in the table file, if training read one."""
    table_width: int = 0
    literal: tuple[int, ...] = ()
    """The features whose `levels` are small whole numbers that serve as their own codes."""
    dates: tuple[tuple[int, str], ...] = ()
    """The features that are dates or times: their positions, and the order of their fields, if known."""
    float64: tuple[int, ...] = ()
    """The features that are split between values which are equal in float32."""
    renamed: bool = False
    """Whether some categories, such as intervals, stand here as their text."""


@dataclass(frozen=True, eq=False)
class Ensemble:
    """Tree t adds to output `t % outputs`. The first tree of each output includes its starting score."""

    trees: tuple[Tree, ...]
    objective: str
    outputs: int
    schema: Schema
    parameters: NamedValues = ()
    """How it was trained, in LightGBM's terms. Only LightGBM reads them."""

    def check_follows(self, earlier: "Ensemble") -> None:
        """Refuse to add this model's trees to one whose scores mean something else."""
        ours, theirs = self.schema, earlier.schema
        spelled = [[name.replace(" ", "_") for name in each.names] for each in (ours, theirs)]
        if len(ours.names) != len(theirs.names) or (ours.named and theirs.named and spelled[0] != spelled[1]):
            raise InputError(f"init_model has other features: {theirs.names!r:.200}. Give those, in order.")
        if theirs.classes not in (ours.classes, tuple(range(len(theirs.classes)))):
            raise InputError(f"init_model has other classes: {theirs.classes!r:.200}. Give rows of each.")
        links = {LINKS.get(each.objective) for each in (self, earlier)}
        if self.outputs != earlier.outputs or (
            len(links) > 1 and "custom" not in (self.objective, earlier.objective)
        ):
            raise InputError(
                f"init_model is {earlier.objective} with {earlier.outputs} output(s), so {self.objective} "
                f"with {self.outputs} cannot go on from it. Use the same objective."
            )
