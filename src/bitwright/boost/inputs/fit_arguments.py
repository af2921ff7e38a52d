"""Checks the arguments of an estimator's `fit`, and converts them to what the learner takes."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias, TypeGuard

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils.validation import column_or_1d

from bitwright.boost.arrays import Array, for_kernels, starts_of
from bitwright.boost.inputs.encoding import REAL_KINDS, Features
from bitwright.boost.inputs.frames import TIME_KINDS
from bitwright.boost.objectives.labels import check_labels, label_type
from bitwright.boost.places import RowPlace
from bitwright.support.errors import InputError

EvalPair: TypeAlias = tuple[Features, ArrayLike]
"""The features and the labels of a validation set."""


class GivenSet(NamedTuple):
    """A training or validation set, as the user gave it."""

    X: Features
    y: ArrayLike | None
    weights: ArrayLike | None
    init_score: ArrayLike | None
    group: ArrayLike | None = None
    place: RowPlace | None = None  # as in `Dataset`


def _is_one_pair(eval_set: Sequence[EvalPair] | EvalPair) -> TypeGuard[EvalPair]:
    return isinstance(eval_set, tuple) and not isinstance(eval_set[0], tuple)


def validation_sets(
    eval_set: Sequence[EvalPair] | EvalPair | None,
    weights: Sequence[ArrayLike | None] | None,
    init_scores: Sequence[ArrayLike | None] | None,
    groups: Sequence[ArrayLike | None] | None = None,
) -> list[GivenSet]:
    """Put each validation set together, from `eval_set` and the lists that go with it.

    Raises:
        InputError: If an item of `eval_set` is not a pair, or the lists differ in length.
    """
    eval_set = eval_set or []
    pairs: list[Any] = [eval_set] if _is_one_pair(eval_set) else list(eval_set)
    absent = [None] * len(pairs)
    extras = [absent if given is None else list(given) for given in (weights, init_scores, groups)]
    if any(len(pair) != 2 for pair in pairs) or any(len(extra) != len(pairs) for extra in extras):
        raise InputError(
            "eval_set must be a list of (X, y), and its weights, scores and groups lists of the same length."
        )
    return [GivenSet(X, y, *rest) for (X, y), *rest in zip(pairs, *extras, strict=True)]


def checked_y(y: ArrayLike | None, count: int, warn_of_column: bool = False) -> Array:
    """Return (row) labels of any type for `count` rows, from a row or a column of them.

    Raises:
        InputError: If there are more or fewer.
    """
    labels: Array = column_or_1d(y, warn=warn_of_column)
    if len(labels) != count:
        raise InputError(f"X has {count} rows and y has {len(labels)}. Give one label for each row.")
    return labels


def numeric_labels(y: Array, objective: str) -> Array:
    """Return (row) quantities or grades, in the objective's dtype, from `y` (row).

    Raises:
        InputError: If a label is not a number that the objective can use.
    """
    try:
        if y.dtype.kind in TIME_KINDS:
            raise TypeError(f"they are {y.dtype}")
        numbers = y if y.dtype.kind in REAL_KINDS else y.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{objective} needs numbers as labels: {error}.") from error
    check_labels(numbers, objective, lambda row: f"y[{row}]")
    return for_kernels(numbers, label_type(objective))


def checked_weights(values: ArrayLike | None, count: int) -> Array | None:
    """Return (row) float32 weights for `count` rows, or None if none were given.

    Raises:
        InputError: If their shape is wrong, or one is negative or not finite.
    """
    if values is None:
        return None
    with np.errstate(over="ignore"):
        weights = np.array(np.asarray(values), np.float32)
    if weights.shape != (count,) or not ((weights >= 0) & (weights < np.inf)).all():
        raise InputError(
            f"sample_weight must be {count} finite numbers, one for each row, and none negative."
        )
    return weights


def checked_init_score(values: ArrayLike | None, count: int, outputs: int) -> Array | None:
    """Return (output, row) float64 scores, or None if none were given.

    Args:
        values: (row, output), or a flat array that goes class by class, as in LightGBM.
        count: The number of rows.
        outputs: The number of scores for each.

    Raises:
        InputError: If their shape is wrong, or one is not a finite number.
    """
    if values is None:
        return None
    scores = np.asarray(values)
    has_shape = scores.shape in ((count, outputs), (count * outputs,))
    if not (has_shape and scores.dtype.kind in REAL_KINDS and np.isfinite(scores).all()):
        shape = (count, outputs) if outputs > 1 else (count,)
        raise InputError(f"init_score must be finite numbers of shape {shape}.")
    return np.array(scores.T.reshape(outputs, count), np.float64, order="C")


def query_starts(group: ArrayLike | None, count: int) -> Array:
    """Return (query + 1) starts, from each query's number of rows. Without `group`, all rows are one query.

    Raises:
        InputError: If the sizes are not whole numbers above 0 that add up to `count`.
    """
    if group is None:
        group = [count] if count else []
    sizes = np.asarray(group, np.float64)
    if sizes.ndim != 1 or sizes.sum() != count or (sizes < 1).any() or (sizes % 1).any():
        raise InputError(f"group must list each query's number of rows, in order, and add up to {count}.")
    return starts_of(sizes.astype(np.int64))


def categorical_positions(keys: Sequence[int | str] | str, names: tuple[str, ...]) -> tuple[int, ...]:
    """Return the positions of the features that `categorical_feature` names. "auto" names none.

    Raises:
        InputError: If a key is neither a feature's name nor its position.
    """
    if isinstance(keys, str):
        keys = [] if keys == "auto" else [keys]
    by_name = {name: position for position, name in enumerate(names)}
    positions = set()
    for key in keys:
        if isinstance(key, str) and key in by_name:
            positions.add(by_name[key])
        elif isinstance(key, int | np.integer) and not isinstance(key, bool) and 0 <= key < len(names):
            positions.add(int(key))
        else:
            raise InputError(f"categorical_feature holds {key!r}. Give features' names, or positions from 0.")
    return tuple(sorted(positions))
