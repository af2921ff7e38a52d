"""What a model's columns and outputs mean."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

Label = str | int | float | bool
"""A category or a class, as JSON can hold it."""
Levels = tuple[tuple[int, tuple[Label, ...]], ...]
"""Pairs of a feature's position and its categories."""

# The largest category that serves as its own code. Set by hand: postal codes fit, and a split stores a bit
# for each code up to its largest.
MAX_LITERAL = 99_999


@dataclass(frozen=True)
class Schema:
    """The meaning of the columns and outputs. Files store the fields under these names, in this order.

    Attributes:
        names: The name of each feature.
        categorical: The positions of the features that are split as categories.
        levels: For each feature that was given as categories: its position, and the category of each code.
        classes: A classifier's classes, in the order of their codes.
        named: Whether the names came with the data, so that columns can be matched by name.
        columns: Where the features stood in the table file, if training read one.
        table_width: The number of columns in that table.
        literal: The features whose `levels` are small whole numbers that serve as their own codes.
        dates: The features that are dates or times: their positions, and the order of their fields, if known.
        float64: The features that are split between values which are equal in float32.
        renamed: Whether some categories, such as intervals, stand here as their text.
    """

    names: tuple[str, ...]
    categorical: tuple[int, ...] = ()
    levels: Levels = ()
    classes: tuple[Label, ...] = ()
    named: bool = False
    columns: tuple[int, ...] = ()
    table_width: int = 0
    literal: tuple[int, ...] = ()
    dates: tuple[tuple[int, str], ...] = ()
    float64: tuple[int, ...] = ()
    renamed: bool = False

    def count_outputs(self, objective: str) -> int:
        """Return the number of scores that each row has, which is the number of trees in a round."""
        return len(self.classes) if objective == "multiclass" else 1


def as_label(value: object) -> Label:
    """Return a category or class as JSON can hold it. What is not a plain number or text becomes text."""
    if isinstance(value, np.generic):
        value = value.item()
    # The second test keeps out subclasses, such as enumerations.
    if isinstance(value, Label) and type(value) in (str, int, float, bool):
        return value
    return str(value)


def are_numbers(levels: Iterable[Label]) -> bool:
    """Return whether none of the categories is text."""
    return not any(isinstance(level, str) for level in levels)


def is_code(level: Label) -> bool:
    """Return whether a category is a small whole number, which can serve as its own code."""
    if isinstance(level, str | bool):
        return False
    return 0 <= level <= MAX_LITERAL and level % 1 == 0


def literal_features(levels: Levels) -> tuple[int, ...]:
    """Return the positions of the features whose categories can all serve as their own codes."""
    return tuple(feature for feature, categories in levels if categories and all(map(is_code, categories)))
