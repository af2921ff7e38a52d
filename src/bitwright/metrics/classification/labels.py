"""Reads the user's labels as numbers of classes, or says why they are not."""

import numpy as np

from bitwright.metrics.base import Floats
from bitwright.records import Array

_WAY_OUT = "so the scores on them are left out. Number the classes from 0, in the model's order."


def numbered(label: Array | None, decisions: int, classes: int) -> Floats:
    """[decisions]: NaN where there is no label, and infinite where it cannot be a class."""
    if label is None:
        return np.full(decisions, np.nan)
    if label.dtype.kind in "biuf" and classes > 1 and label.size == decisions * classes:
        label = label.reshape(decisions, classes).argmax(-1)
    if label.dtype.kind not in "biuf" or label.size != decisions:
        return np.full(decisions, np.inf)
    return label.reshape(-1).astype(np.float64)


def as_classes(labels: Floats, classes: int) -> tuple[Array, tuple[str, ...]]:
    """From all that `numbered` gave to classes, with -1 for none, and a warning if they match no class.

    A negative label means that there is none, but two classes may be labelled -1 and 1.
    """
    given, none = set(np.unique(labels[~np.isnan(labels)]).tolist()), np.full(len(labels), -1)
    if classes == 2 and given == {-1, 1}:
        return np.where(np.isnan(labels), -1, labels > 0), ()
    if np.inf in given:
        return none, (f"The labels do not name one of the model's classes for each decision, {_WAY_OUT}",)
    if strays := [x for x in given if x >= classes or (x >= 0 and x != round(x))]:
        return none, (f"The label {max(strays):g} is none of the model's {classes:,} classes, {_WAY_OUT}",)
    if given == set(range(-1, classes - 1)) or given == {-1}:
        return none, (f"The label -1 may be a class, or may mean that there is no label, {_WAY_OUT}",)
    return np.where(labels >= 0, labels, -1).astype(np.int64), ()
