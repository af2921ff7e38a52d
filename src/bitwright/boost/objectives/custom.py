"""Calls the user's own objective and metrics, as LightGBM's scikit-learn interface does."""

import inspect
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np

from bitwright.boost.arrays import Array
from bitwright.boost.dataset import Dataset
from bitwright.boost.distributed.collectives import join_rows, locate_queries, locate_rows
from bitwright.boost.gradients import GradientStats
from bitwright.boost.settings import MetricFunction, MetricResult, ObjectiveFunction
from bitwright.support.cluster import Cluster
from bitwright.support.errors import InputError

T = TypeVar("T")

# Hessians that add up to no more are refused. It is the default `min_child_weight`: with a larger one, the
# user asked for fewer splits.
_NO_CURVATURE = 1e-3
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class UserFunctions(NamedTuple):
    """The objective and the metrics that the user gave as functions."""

    objective: ObjectiveFunction | None = None
    metrics: tuple[MetricFunction, ...] = ()

    def names(self) -> list[str]:
        """Return the functions' names, by which a checkpoint knows them."""
        names = []
        for function in (self.objective, *self.metrics):
            if function:
                wrapped = getattr(function, "func", function)  # that of a `functools.partial`
                names.append(getattr(wrapped, "__qualname__", type(wrapped).__name__))
        return names


def _count_arguments(function: Callable[..., object]) -> int:
    """Count how many it takes of labels, scores, weights and query sizes. Other defaults are left alone."""
    parameters = inspect.signature(function).parameters.values()
    positional = [parameter for parameter in parameters if parameter.kind in _POSITIONAL]
    count = 2
    for position, parameter in enumerate(positional, start=1):
        if parameter.default is parameter.empty or "weight" in parameter.name or "group" in parameter.name:
            count = max(count, position)
    if count > 4 or len(positional) == 1:
        raise InputError(
            f"{function!r} must take (y_true, y_pred), and after them weight and group if it likes."
        )
    return count


def _call(
    function: Callable[..., T], labels: Array, scores: Array, weights: Array | None, query_sizes: Array | None
) -> T:
    """Call the function on copies, which it may change. `scores` is (row, output)."""
    if scores.shape[1] == 1:
        scores = scores[:, 0]
    arguments = (labels, scores, weights, query_sizes)[: _count_arguments(function)]
    copies = [None if array is None else array.copy() for array in arguments]
    return function(*copies)


def _weighted_derivatives(function: ObjectiveFunction, scores: Array, data: Dataset) -> tuple[Array, Array]:
    """Return float32 gradients and hessians. They and `scores` are (output, row)."""
    result = _call(function, data.labels, scores.T, data.weights, data.query_sizes())
    table_shape = scores.T.shape
    flat_shape = (scores.size,)  # goes class by class, as in LightGBM
    usual_shape = flat_shape if len(scores) == 1 else table_shape
    way_out = f"Return gradients and hessians, each of shape {usual_shape}."
    try:
        with np.errstate(over="ignore"):
            grad, hess = (np.asarray(values, np.float32) for values in result)
    except (TypeError, ValueError) as error:
        raise InputError(f"The objective's result does not suit: {error}. {way_out}") from error
    for values in (grad, hess):
        if values.shape not in (table_shape, flat_shape):
            raise InputError(f"The objective's result does not suit: it has {values.shape}. {way_out}")
    grad = grad.T.reshape(scores.shape)
    hess = hess.T.reshape(scores.shape)
    if data.weights is None or _count_arguments(function) > 2:  # a function that takes weights applies them
        return grad, hess
    with np.errstate(over="ignore", invalid="ignore"):
        return grad * data.weights, hess * data.weights


def call_objective(
    function: ObjectiveFunction, scores: Array, data: Dataset, grad: Array, hess: Array
) -> None:
    """Fill `grad` and `hess` from `scores`, all (output, row). A hessian below 0 counts as 0.

    Raises:
        InputError: If the function does not return two finite arrays of the scores' shape.
    """
    grad[:], hess[:] = _weighted_derivatives(function, scores, data)
    if not (np.isfinite(grad).all() and np.isfinite(hess).all()):
        raise InputError(
            "The objective's result does not suit: it holds NaN or infinity. "
            "Return finite gradients and hessians."
        )
    np.maximum(hess, 0, out=hess)


def trial_gradients(function: ObjectiveFunction, scores: Array, data: Dataset) -> Array:
    """Return (row) gradients at the `scores` (row) that a step would give. They need not be finite."""
    if not scores.size:  # a rank may have no rows
        return np.empty(0, np.float32)
    with np.errstate(all="ignore"):
        grad, _ = _weighted_derivatives(function, scores[None], data)
    return np.asarray(grad[0])


def check_hessians(stats: GradientStats, total: float, min_child_weight: float) -> None:
    """Refuse an objective whose hessians, of this `total` over all rows, leave no tree able to split.

    Raises:
        InputError: If there are gradients to follow, and next to no curvature.
    """
    if stats.max_abs_grad > 0 and total <= min(min_child_weight, _NO_CURVATURE):
        raise InputError(
            f"The objective's hessians add up to {total:.3g}, counting those below 0 as 0, so no tree can "
            "split. For a loss without curvature, such as the absolute error, return hessians of 1."
        )


def _checked_results(returned: MetricResult | list[MetricResult]) -> list[MetricResult]:
    results = returned if isinstance(returned, list) else [returned]
    try:
        return [
            (str(name), float(value), bool(is_higher_better)) for name, value, is_higher_better in results
        ]
    except (TypeError, ValueError) as error:
        raise InputError(
            f"A metric returned {returned!r:.60}. Return (name, value, is_higher_better)."
        ) from error


def call_metric(
    function: MetricFunction, predictions: Array, data: Dataset, cluster: Cluster
) -> list[MetricResult]:
    """Call a metric once, on the root, with the rows of all ranks.

    Args:
        function: The user's metric.
        predictions: (row, output) for this rank's rows.
        data: This rank's rows.
        cluster: The ranks, which all get the results.

    Raises:
        InputError: If the function returns something else than results.
    """
    place = locate_rows(len(data.labels), data.place, cluster)
    labels = join_rows(data.labels, place, cluster)
    predictions = join_rows(predictions, place, cluster)
    weights = None if data.weights is None else join_rows(data.weights, place, cluster)
    query_sizes = None
    if data.query_starts is not None:
        query_place = locate_queries(data.query_starts, place, cluster)
        query_sizes = join_rows(np.diff(data.query_starts), query_place, cluster)
    results = []
    if cluster.is_root:
        results = _checked_results(_call(function, labels, predictions, weights, query_sizes))
    return cluster.broadcast(results)
