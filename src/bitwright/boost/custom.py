"""Calls the user's own objective and metrics, as LightGBM's scikit-learn interface does."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from bitwright.boost.dataset import Dataset
from bitwright.boost.gradients import GradientStats
from bitwright.boost.native import Array
from bitwright.support.cluster import Cluster
from bitwright.support.errors import InputError

Function = Callable[..., Any]
_NO_CURVATURE = 1e-3  # the default min_child_weight: with a larger one, the user asked for fewer splits


class Functions(NamedTuple):
    objective: Function | None = None
    metrics: tuple[Function, ...] = ()

    def names(self) -> list[str]:
        named = (getattr(each, "func", each) for each in (self.objective, *self.metrics) if each)
        return [getattr(each, "__qualname__", type(each).__name__) for each in named]


def _arguments(function: Function) -> int:
    """How many it takes of labels, scores, weights and query sizes. Defaults of other names are kept."""
    kinds = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
    taken = [each for each in inspect.signature(function).parameters.values() if each.kind in kinds]
    needed = [each.default is each.empty or "weight" in each.name or "group" in each.name for each in taken]
    count = max(2, len(np.trim_zeros(needed, "b")))
    if count > 4 or len(taken) == 1:
        raise InputError(
            f"{function!r} must take (y_true, y_pred), and after them weight and group if it likes."
        )
    return count


def _call(function: Function, labels: Array, scores: Array, weights: Any, sizes: Any) -> Any:
    """`scores` is (row, output). The function gets copies, which it may change."""
    given = labels, scores[:, 0] if scores.shape[1] == 1 else scores, weights, sizes
    return function(*(each if each is None else each.copy() for each in given[: _arguments(function)]))


def _sizes(data: Dataset) -> Array | None:
    return None if data.bounds is None else np.diff(data.bounds)


def _call_objective(function: Function, scores: Array, data: Dataset) -> tuple[Array, Array]:
    """Weighted float32 gradients and hessians. They and `scores` are (output, row)."""
    result = _call(function, data.labels, scores.T, data.weights, _sizes(data))
    shapes = scores.T.shape, (scores.size,)  # flat arrays go class by class, as in LightGBM
    way_out = f"Return gradients and hessians, each of shape {shapes[len(scores) == 1]}."
    try:
        with np.errstate(over="ignore"):
            grad, hess = (np.asarray(each, np.float32) for each in result)
    except (TypeError, ValueError) as error:
        raise InputError(f"The objective's result does not suit: {error}. {way_out}") from error
    for values in (grad, hess):
        if values.shape not in shapes:
            raise InputError(f"The objective's result does not suit: it has {values.shape}. {way_out}")
    grad = grad.T.reshape(scores.shape)
    hess = hess.T.reshape(scores.shape)
    if data.weights is None or _arguments(function) > 2:
        return grad, hess
    with np.errstate(over="ignore", invalid="ignore"):
        return grad * data.weights, hess * data.weights


def call_objective(function: Function, scores: Array, data: Dataset, grad: Array, hess: Array) -> None:
    """Fill `grad` and `hess` from `scores`, all (output, row). A hessian below 0 counts as 0."""
    grad[:], hess[:] = _call_objective(function, scores, data)
    if not (np.isfinite(grad).all() and np.isfinite(hess).all()):
        raise InputError(
            "The objective's result does not suit: it holds NaN or infinity. "
            "Return finite gradients and hessians."
        )
    np.maximum(hess, 0, out=hess)


def trial_gradients(function: Function, scores: Array, data: Dataset) -> Array:
    """(row) gradients at `scores` (row) that a step would give. They may overflow, and need not be finite."""
    if not scores.size:  # a rank may have no rows
        return np.empty(0, np.float32)
    with np.errstate(all="ignore"):
        grad, _ = _call_objective(function, scores[None], data)
    return np.asarray(grad[0])


def check_hessians(stats: GradientStats, total: float, min_child_weight: float) -> None:
    """Refuse an objective whose hessians, of this `total` over all rows, leave no tree able to split."""
    if stats.max_abs_grad > 0 and total <= min(min_child_weight, _NO_CURVATURE):
        raise InputError(
            f"The objective's hessians add up to {total:.3g}, counting those below 0 as 0, so no tree can "
            "split. For a loss without curvature, such as the absolute error, return hessians of 1."
        )


def call_metric(
    function: Function, predictions: Array, data: Dataset, cluster: Cluster
) -> list[tuple[str, float, bool]]:
    """Names, values and whether higher is better, for `predictions` (row, output) on all ranks."""
    ranks = zip(*cluster.allgather((data.labels, predictions, data.weights, _sizes(data))), strict=True)
    labels, scores, weights, sizes = (None if each[0] is None else np.concatenate(each) for each in ranks)
    assert labels is not None and scores is not None
    result = _call(function, labels, scores, weights, sizes) if cluster.is_root else []
    try:
        triples = result if isinstance(result, list) else [result]
        found = [(str(name), float(value), bool(higher)) for name, value, higher in triples]
    except (TypeError, ValueError) as error:
        raise InputError(
            f"A metric returned {result!r:.60}. Return (name, value, is_higher_better)."
        ) from error
    return cluster.broadcast(found)
