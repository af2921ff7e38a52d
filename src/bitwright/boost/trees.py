"""Trees as plain arrays, numbered as in LightGBM."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from bitwright.boost.native import Array
from bitwright.tensor.kernels.jit import inline

CATEGORICAL, MISSING_LEFT = 1, 2
"""Flags in a node's `kind`."""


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

    def categories(self, node: int) -> Array:
        """The categories that go left at a categorical node."""
        index = int(self.threshold[node])
        words = self.set_words[self.set_bounds[index] : self.set_bounds[index + 1]]
        return np.flatnonzero(np.unpackbits(words.astype("<u4").view(np.uint8), bitorder="little"))


def bit_set(categories: Array) -> Array:
    bits = np.zeros((int(categories.max(initial=0)) // 32 + 1) * 32, np.uint8)
    bits[categories.astype(np.int64)] = 1
    return np.packbits(bits, bitorder="little").view("<u4")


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
        return np.exp(scores) if objective in ("poisson", "tweedie") else scores


Label = str | int | float | bool


@dataclass(frozen=True)
class Schema:
    """What the columns and outputs mean."""

    names: tuple[str, ...]
    categorical: tuple[int, ...] = ()
    levels: tuple[tuple[int, tuple[Label, ...]], ...] = ()
    """For each feature that was not given as numbers: its position, and its categories in order of code."""
    classes: tuple[Label, ...] = ()
    named: bool = False
    """Whether the names came with the data, so that columns can be matched by name."""
    columns: tuple[int, ...] = ()
    """Where the features stood in the table file, if training read one."""
    table_width: int = 0


@dataclass(frozen=True, eq=False)
class Ensemble:
    """Tree t adds to output `t % outputs`. The first tree of each output includes its starting score."""

    trees: tuple[Tree, ...]
    objective: str
    outputs: int
    schema: Schema
