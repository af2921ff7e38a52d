"""Validation metrics over all ranks. Like the model, they do not depend on how the rows were divided."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.special import huber

from bitwright.boost.custom import Functions, call_metric
from bitwright.boost.dataset import Dataset, exact_sum, place, weighted_mean
from bitwright.boost.native import Array
from bitwright.boost.objectives import query_gains
from bitwright.boost.settings import REGRESSIONS, Settings
from bitwright.boost.trees import link
from bitwright.support.cluster import Cluster
from bitwright.support.errors import InputError

_ERRORS = ("l2", "rmse", "l1", "huber", "quantile")
METRICS = {
    "regression": _ERRORS,
    **{name: tuple(dict.fromkeys((name, *_ERRORS))) for name in REGRESSIONS[1:]},
    "binary": ("binary_logloss", "binary_error", "auc"),
    "multiclass": ("multi_logloss", "multi_error"),
    "lambdarank": ("ndcg",),
}
"""Each objective's metrics, under LightGBM's names. The first is its default."""
_HIGHER_IS_BETTER = ("auc", "ndcg")
_ALIASES = {
    **dict.fromkeys(("mse", "mean_squared_error", "regression"), "l2"),
    **dict.fromkeys(("mae", "mean_absolute_error", "regression_l1"), "l1"),
    **dict.fromkeys(("root_mean_squared_error", "l2_root"), "rmse"),
}


def metric_names(settings: Settings) -> list[str]:
    allowed, family = METRICS[settings.objective], "multi" if settings.objective == "multiclass" else "binary"
    aliases = _ALIASES | {"logloss": f"{family}_logloss", "error": f"{family}_error"}
    given = settings.metric or allowed[0]
    names = [each.strip().lower() for each in (given.split(",") if isinstance(given, str) else given)]
    for name in names:
        if aliases.get(name, name) not in allowed:
            raise InputError(
                f"The metric {name!r} does not suit {settings.objective}. Choose from {', '.join(allowed)}."
            )
    return list(dict.fromkeys(aliases.get(name, name) for name in names))


def _row_loss(name: str, settings: Settings) -> Callable[[Array, Array], Array]:
    """A function of scores, as (row, output), and labels."""
    low, high = 1 - settings.tweedie_variance_power, 2 - settings.tweedie_variance_power
    alpha = settings.alpha

    def error(scores: Array, labels: Array) -> Array:
        return np.asarray(link(scores, settings.objective)[:, 0] - labels)

    table: dict[str, Callable[[Array, Array], Array]] = {
        "l2": lambda s, y: np.square(error(s, y)),
        "l1": lambda s, y: np.abs(error(s, y)),
        "huber": lambda s, y: huber(alpha, error(s, y)),
        "quantile": lambda s, y: np.maximum((e := error(s, y)) * (1 - alpha), -alpha * e),
        "poisson": lambda s, y: np.exp(s[:, 0]) - y * s[:, 0],
        "tweedie": lambda s, y: np.exp(high * s[:, 0]) / high - y * np.exp(low * s[:, 0]) / low,
        "binary_logloss": lambda s, y: np.logaddexp(0, (1 - 2 * y) * s[:, 0]),
        "binary_error": lambda s, y: (s[:, 0] > 0) != y,
        "multi_logloss": lambda s, y: np.logaddexp.reduce(s, axis=1) - s[np.arange(len(y)), y.astype(int)],
        "multi_error": lambda s, y: s.argmax(axis=1) != y,
    }
    return table["l2" if name == "rmse" else "poisson" if name == "tweedie" and low == 0 else name]


def _auc(scores: Array, data: Dataset, cluster: Cluster) -> float:
    weights = np.ones_like(data.labels) if data.weights is None else data.weights
    everyone = cluster.allgather((scores, data.labels, weights))
    scores, labels, weights = map(np.concatenate, zip(*everyone, strict=True))
    level = np.unique(scores, return_inverse=True)[1]
    positive, negative = np.bincount(level, weights * labels), np.bincount(level, weights * (1 - labels))
    if not (positive.any() and negative.any()):
        raise InputError(
            "The validation rows hold one class only, so they have no AUC. Choose another metric."
        )
    return float((positive * (negative.cumsum() - negative / 2)).sum() / (positive.sum() * negative.sum()))


def evaluate(name: str, scores: Array, data: Dataset, settings: Settings, cluster: Cluster) -> float:
    """The metric of raw scores, given as (output, row)."""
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


class Validation:
    """Measures the validation sets' `scores`, each (output, row), as training changes them.

    A history has a row for each round: every metric on the first set, and then on the next.
    """

    def __init__(
        self,
        sets: Sequence[Dataset],
        scores: Sequence[Array],
        settings: Settings,
        functions: Functions,
        cluster: Cluster,
    ) -> None:
        self._sets, self._settings, self._cluster = list(zip(scores, sets, strict=True)), settings, cluster
        self._functions, self._built_in = functions, metric_names(settings)
        own = self._own_metrics(*self._sets[0]) if sets else []
        self.names = [*self._built_in, *(name for name, _, _ in own)]
        higher = [*(name in _HIGHER_IS_BETTER for name in self._built_in), *(higher for _, _, higher in own)]
        self._signs = np.where(higher, -1, 1)
        # Beside a function, the default metric was not asked for, so it does not stop training.
        self._watched = np.arange(len(higher))[len(self._built_in) * bool(own and not settings.metric) :]
        self._watched = self._watched[: 1 if settings.first_metric_only else None]

    def _own_metrics(self, scores: Array, data: Dataset) -> list[tuple[str, float, bool]]:
        if not self._functions.metrics:
            return []
        predictions = link(scores.T, "custom" if self._functions.objective else self._settings.objective)
        return [
            found
            for each in self._functions.metrics
            for found in call_metric(each, predictions, data, self._cluster)
        ]

    def measure(self) -> list[float]:
        row = []
        for scores, data in self._sets:
            row += [evaluate(name, scores, data, self._settings, self._cluster) for name in self._built_in]
            row += [value for _, value, _ in self._own_metrics(scores, data)]
        return row

    def agrees_with(self, row: list[float]) -> bool:
        """Whether a history's last row holds what the metrics give now, round-off apart."""
        now = self.measure()
        return len(now) == len(row) and bool(np.allclose(now, row, rtol=1e-9, atol=0, equal_nan=True))

    def _bests(self, history: list[list[float]]) -> Array:
        """For each watched metric, the number of rounds at which the last set did best."""
        losses = np.array(history)[:, -len(self.names) :] * self._signs
        return np.asarray(1 + np.nan_to_num(losses, nan=np.inf).argmin(axis=0)[self._watched])

    def has_stalled(self, history: list[list[float]]) -> bool:
        patience = self._settings.early_stopping_rounds
        return bool(patience and history and len(history) - self._bests(history).min() >= patience)

    def best_rounds(self, history: list[list[float]]) -> int:
        """The rounds to keep: up to the best of the metric that stalled, or else of the first."""
        if not self._settings.early_stopping_rounds:
            return len(history)
        return int(self._bests(history).min() if self.has_stalled(history) else self._bests(history)[0])
