"""Reads the user's labels as numbers of classes, or says why they are not."""

import numpy as np

from bitwright.metrics.arrays import Floats
from bitwright.records import Array

_WAY_OUT = "so the scores on them are left out. Number the classes from 0, in the model's order."


def label_numbers(label: Array | None, decisions: int, classes: int) -> Floats:
    """Read one batch's labels as a number for each decision.

    Args:
        label: A number for each decision, or a one-hot row for each, or None.
        decisions: How many decisions the model makes on the batch.
        classes: How many classes it has.

    Returns:
        [decisions]: NaN where there is no label, and infinite where the label cannot be a class.
    """
    if label is None:
        return np.full(decisions, np.nan)
    is_numeric = label.dtype.kind in "biuf"
    if is_numeric and classes > 1 and label.size == decisions * classes:
        label = label.reshape(decisions, classes).argmax(-1)
    if not is_numeric or label.size != decisions:
        return np.full(decisions, np.inf)
    return label.reshape(-1).astype(np.float64)


def as_classes(labels: Floats, classes: int) -> tuple[Array, tuple[str, ...]]:
    """Turn all the labels of a data set into classes.

    A negative label means that there is none, but two classes may be labelled -1 and 1.

    Args:
        labels: [decisions], as `label_numbers` gives them.
        classes: How many classes the model has.

    Returns:
        Each decision's class or -1, [decisions], and notes for the user. If the labels do not match the
        classes, all are -1, and a note says why.
    """
    is_missing = np.isnan(labels)
    distinct = set(np.unique(labels[~is_missing]).tolist())
    if classes == 2 and distinct == {-1, 1}:
        return np.where(is_missing, -1, labels > 0), ()
    problem = _problem(distinct, classes)
    if problem:
        return np.full(len(labels), -1), (f"{problem}, {_WAY_OUT}",)
    return np.where(labels >= 0, labels, -1).astype(np.int64), ()


def _problem(labels: set[float], classes: int) -> str | None:
    if np.inf in labels:
        return "The labels do not name one of the model's classes for each decision"
    strays = [label for label in labels if label >= classes or (label >= 0 and label != round(label))]
    if strays:
        return f"The label {max(strays):g} is none of the model's {classes:,} classes"
    if labels == set(range(-1, classes - 1)) or labels == {-1}:
        return "The label -1 may be a class, or may mean that there is no label"
    return None
