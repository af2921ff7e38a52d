"""Validation metrics over all ranks. Like the model, they do not depend on how the rows were divided."""

from collections.abc import Callable

import numpy as np

from bitwright.boost.dataset import Dataset, exact_sum, place, weighted_mean
from bitwright.boost.native import Array
from bitwright.boost.objectives import query_gains
from bitwright.boost.settings import Settings
from bitwright.boost.trees import link
from bitwright.cluster import Cluster
from bitwright.errors import InputError

METRICS = {
    "regression": ("l2", "rmse", "l1"),
    "poisson": ("poisson", "l2", "rmse", "l1"),
    "tweedie": ("tweedie", "l2", "rmse", "l1"),
    "binary": ("binary_logloss", "binary_error", "auc"),
    "multiclass": ("multi_logloss", "multi_error"),
    "lambdarank": ("ndcg",),
}
"""Each objective's metrics, under LightGBM's names. The first is its default."""
HIGHER_IS_BETTER = ("auc", "ndcg")


def metric_name(settings: Settings) -> str:
    allowed = METRICS[settings.objective]
    name = str(settings.metric or allowed[0]).strip().lower()
    family = "multi" if settings.objective == "multiclass" else "binary"
    name = {"mse": "l2", "mae": "l1", "logloss": f"{family}_logloss", "error": f"{family}_error"}.get(
        name, name
    )
    if name not in allowed:
        raise InputError(
            f"The metric {settings.metric!r} does not suit {settings.objective}. "
            f"Choose from {', '.join(allowed)}."
        )
    return name


def _row_loss(name: str, settings: Settings) -> Callable[[Array, Array], Array]:
    """A function of scores, as (row, output), and labels."""
    low, high = 1 - settings.tweedie_variance_power, 2 - settings.tweedie_variance_power
    table: dict[str, Callable[[Array, Array], Array]] = {
        "l2": lambda s, y: np.square(link(s, settings.objective)[:, 0] - y),
        "l1": lambda s, y: np.abs(link(s, settings.objective)[:, 0] - y),
        "poisson": lambda s, y: np.exp(s[:, 0]) - y * s[:, 0],
        "tweedie": lambda s, y: np.exp(high * s[:, 0]) / high - y * np.exp(low * s[:, 0]) / low,
        "binary_logloss": lambda s, y: np.logaddexp(0, (1 - 2 * y) * s[:, 0]),
        "binary_error": lambda s, y: (s[:, 0] > 0) != y,
        "multi_logloss": lambda s, y: np.logaddexp.reduce(s, axis=1) - s[np.arange(len(y)), y.astype(int)],
        "multi_error": lambda s, y: s.argmax(axis=1) != y,
    }
    return table["l2" if name == "rmse" else "poisson" if name == "tweedie" and low == 0 else name]


def _auc(scores: Array, data: Dataset, cluster: Cluster) -> float:
    weights = np.ones_like(scores) if data.weights is None else data.weights
    everyone = cluster.allgather((scores, data.labels, weights))
    scores, labels, weights = map(np.concatenate, zip(*everyone, strict=True))
    level = np.unique(scores, return_inverse=True)[1]
    positive, negative = np.bincount(level, weights * labels), np.bincount(level, weights * (1 - labels))
    if not (positive.any() and negative.any()):
        raise InputError(
            "The validation rows hold one class only, so they have no AUC. Choose another metric."
        )
    return float((positive * (negative.cumsum() - negative / 2)).sum() / (positive.sum() * negative.sum()))


def evaluate(scores: Array, data: Dataset, settings: Settings, cluster: Cluster) -> float:
    """The metric of raw scores, given as (output, row)."""
    name = metric_name(settings)
    if name == "auc":
        return _auc(scores[0], data, cluster)
    if name == "ndcg":
        reached, ideal = (query_gains(keys, data, settings.eval_at) for keys in (scores[0], data.labels))
        each = np.divide(reached, ideal, out=np.ones_like(ideal), where=ideal > 0)
        return exact_sum(lambda rows: each[rows], len(each), cluster) / place(len(each), cluster)[1]
    loss = _row_loss(name, settings)
    with np.errstate(over="ignore", invalid="ignore"):
        values = loss(np.ascontiguousarray(scores.T, np.float64), data.labels.astype(np.float64))
    mean = weighted_mean(lambda rows: values[rows], data, cluster)
    return float(np.sqrt(mean)) if name == "rmse" else mean
