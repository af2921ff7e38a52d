"""The labels that each objective takes."""

from collections.abc import Callable

import numpy as np

from bitwright.boost.arrays import Array, blocks
from bitwright.boost.settings import REGRESSIONS
from bitwright.support.errors import InputError

# The highest grade in ranking. It is the top of LightGBM's default `label_gain`.
MAX_RELEVANCE = 30
# The most classes. Set by hand: a column with more values is surely not one of classes.
MAX_CLASSES = 10_000
# The largest magnitude of a label. Set by hand, to leave float32 room for sums.
_LARGEST_LABEL = 1e30


def _apply_rule(labels: Array, objective: str) -> tuple[Array, str]:
    """Return (row) whether the objective can use each label, and its rule in words."""
    if objective == "lambdarank":
        return np.isin(labels, range(MAX_RELEVANCE + 1)), f"a whole number from 0 to {MAX_RELEVANCE}"
    if objective in ("poisson", "tweedie"):
        return (labels >= 0) & (labels < _LARGEST_LABEL), "a number from 0 to 1e30"
    return np.abs(labels) < _LARGEST_LABEL, "a number within ±1e30"


def check_labels(labels: Array, objective: str, name_row: Callable[[int], str]) -> None:
    """Refuse the first label that the objective cannot use.

    Args:
        labels: (row) quantities or grades.
        objective: The objective's name.
        name_row: Names a row for the message.

    Raises:
        InputError: If a label is missing or out of range.
    """
    for rows in blocks(len(labels)):
        is_allowed, wording = _apply_rule(labels[rows].astype(np.float64), objective)
        if not is_allowed.all():
            row = rows.start + int(is_allowed.argmin())
            shown = "missing" if np.isnan(labels[row]) else f"{labels[row]:g}"
            raise InputError(f"{name_row(row)}: the label is {shown}, and {objective} needs {wording}.")


def label_type(objective: str) -> type[np.floating]:
    """Return the dtype of the labels. Quantities keep all their digits; classes and grades are small."""
    return np.float64 if objective in REGRESSIONS else np.float32
