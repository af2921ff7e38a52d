"""Calls the user's own objective and metrics, as LightGBM's scikit-learn interface does."""

import inspect
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from bitwright.boost.dataset import Dataset
from bitwright.boost.native import Array
from bitwright.cluster import Cluster
from bitwright.errors import BitwrightWarning, InputError

Function = Callable[..., Any]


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


def check_objective(function: Function, data: Dataset) -> None:
    if _arguments(function) == 2 and data.weights is not None:
        message = "The objective takes no weights, so training ignores them. Add a third argument, weight."
        warnings.warn(message, BitwrightWarning, stacklevel=2)


def call_objective(function: Function, scores: Array, data: Dataset, grad: Array, hess: Array) -> None:
    """Fill `grad` and `hess` from `scores`, all (output, row). A hessian below 0 counts as 0."""
    result = _call(function, data.labels, scores.T, data.weights, _sizes(data))
    shapes = scores.T.shape, (scores.size,)  # flat arrays go class by class, as in LightGBM
    try:
        for given, own in zip(result, (grad, hess), strict=True):
            with np.errstate(over="ignore"):
                values = np.asarray(given, np.float32)
            if values.shape not in shapes or not np.isfinite(values).all():
                raise ValueError(
                    "it holds NaN or infinity" if values.shape in shapes else f"it has {values.shape}"
                )
            own[:] = values.T.reshape(own.shape)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"The objective's result does not suit: {error}. "
            f"Return finite gradients and hessians, each of shape {shapes[len(scores) == 1]}."
        ) from error
    np.maximum(hess, 0, out=hess)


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
