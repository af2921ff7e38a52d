"""Each objective's labels, starting score and gradients."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from bitwright.boost import losses
from bitwright.boost.custom import Function, call_objective
from bitwright.boost.dataset import Dataset, blocks, weighted_mean
from bitwright.boost.gradients import GradientStats
from bitwright.boost.grower import shard_rows
from bitwright.boost.leaves import Quantiles
from bitwright.boost.native import Array
from bitwright.boost.settings import REGRESSIONS, Settings
from bitwright.support.cluster import Cluster
from bitwright.support.errors import InputError
from bitwright.support.threads import Pool

MAX_RELEVANCE = 30  # the top of LightGBM's default label_gain
MAX_CLASSES = 10_000  # set by hand: more is surely not a column of classes
_LARGEST = 1e30  # set by hand, to leave float32 room for sums
_LABEL_RULES: dict[str, tuple[Callable[[Array], Array], str]] = {
    **dict.fromkeys(("poisson", "tweedie"), (lambda y: (y >= 0) & (y < _LARGEST), "a number from 0 to 1e30")),
    "lambdarank": (
        lambda y: np.isin(y, range(MAX_RELEVANCE + 1)),
        f"a whole number from 0 to {MAX_RELEVANCE}",
    ),
}


def check_labels(labels: Array, objective: str, where: Callable[[int], str]) -> None:
    """Refuse the first label that the objective cannot use. `where` names a row for the message."""
    allowed, wording = _LABEL_RULES.get(objective, (lambda y: np.abs(y) < _LARGEST, "a number within ±1e30"))
    for rows in blocks(len(labels)):
        if not (fine := allowed(labels[rows].astype(np.float64))).all():
            row = rows.start + int(fine.argmin())
            found = "missing" if np.isnan(labels[row]) else f"{labels[row]:g}"
            raise InputError(f"{where(row)}: the label is {found}, and {objective} needs {wording}.")


def label_type(objective: str) -> type[np.floating[Any]]:
    """Quantities keep all their digits. Classes and grades are small whole numbers."""
    return np.float64 if objective in REGRESSIONS else np.float32


def discounts(count: int) -> Array:
    """NDCG's weight for each rank."""
    return np.array([1 / math.log2(rank + 2) for rank in range(count)])


def query_gains(keys: Array, data: Dataset, depth: int) -> Array:
    """Each query's DCG at `depth`, with its rows ranked by `keys` (row)."""
    assert data.bounds is not None
    gains, order = np.empty(len(data.bounds) - 1), np.empty(len(keys), np.uint32)
    losses.query_gains(keys, data.labels, data.bounds, discounts(min(depth, len(keys))), order, gains)
    return gains


def starting_scores(
    data: Dataset, settings: Settings, outputs: int, pool: Pool, cluster: Cluster
) -> list[float]:
    """The best constant for each output. For Huber's loss, the median stands in."""
    if (objective := settings.objective) in ("l1", "huber", "quantile"):
        return [Quantiles(data, settings.alpha if objective == "quantile" else 0.5, pool, cluster).overall()]
    if objective == "lambdarank":
        return [0.0]
    if objective == "multiclass":
        return [
            math.log(max(weighted_mean(lambda rows, k=k: data.labels[rows] == k, data, cluster), 1e-15))
            for k in range(outputs)
        ]
    mean = weighted_mean(lambda rows: data.labels[rows], data, cluster)
    if objective == "binary":
        return [math.log(max(mean, 1e-15) / max(1 - mean, 1e-15))]
    if objective != "regression" and mean <= 0:
        raise InputError(f"Every label is 0, and {objective} needs some above 0. Check the label column.")
    return [mean if objective == "regression" else math.log(mean)]


class Gradients:
    """The gradients and hessians of one rank's rows, as (output, row)."""

    def __init__(
        self,
        data: Dataset,
        settings: Settings,
        function: Function | None,
        outputs: int,
        pool: Pool,
        cluster: Cluster,
    ) -> None:
        self._data, self._settings, self._pool, self._cluster = data, settings, pool, cluster
        count, self._function, alpha = len(data.labels), function, settings.alpha
        self._limits = {
            "regression": (-np.inf, np.inf, False),
            "huber": (-alpha, alpha, False),
            "l1": (-1.0, 1.0, True),
            "quantile": (-alpha, 1 - alpha, True),
        }.get(settings.objective)
        self.grad, self.hess = np.ones((2, outputs, count), np.float32)
        self.constant_hessian = bool(self._limits) and data.weights is None and not function
        self._parts = blocks(count, shard_rows(count, pool.size))
        if data.bounds is not None:
            sizes = np.diff(data.bounds)
            self._ideal = query_gains(data.labels, data, settings.lambdarank_truncation_level)
            self._discounts = discounts(int(sizes.max(initial=0)))
            self._order = (np.arange(count) - np.repeat(data.bounds[:-1], sizes)).astype(np.uint32)
            self._queries = blocks(len(sizes), -(-len(sizes) // (4 * pool.size)) or 1)
            self._parts = [slice(data.bounds[each.start], data.bounds[each.stop]) for each in self._queries]

    def _fill(self, scores: Array, part: int) -> None:
        data, settings, rows = self._data, self._settings, self._parts[part]
        s, y, g, h = scores[0, rows], data.labels[rows], self.grad[0, rows], self.hess[0, rows]
        if data.bounds is not None:
            queries, depth = self._queries[part], settings.lambdarank_truncation_level
            ranking = data.bounds[queries.start :], self._ideal[queries], self._discounts, depth, self._order
            losses.lambdas(scores[0], data.labels, ranking, self.grad[0], self.hess[0])
        elif settings.objective == "binary":
            losses.logistic(s, y, g, h)
        elif settings.objective == "multiclass":
            losses.softmax(scores, data.labels, rows.start, rows.stop, self.grad, self.hess)
        elif self._limits:
            losses.residual(s, y, *self._limits, g)
            if not self.constant_hessian:
                h[:] = 1
        else:
            poisson = settings.objective == "poisson"
            losses.tweedie(s, y, 1.0 if poisson else settings.tweedie_variance_power, poisson, g, h)
        if data.weights is not None:
            with np.errstate(over="ignore", invalid="ignore"):
                self.grad[:, rows] *= data.weights[rows]
                self.hess[:, rows] *= data.weights[rows]

    def update(self, scores: Array) -> list[GradientStats]:
        """Compute them at `scores` (output, row). Returns each output's maxima over all ranks."""
        if self._function and self._parts:
            call_objective(self._function, scores, self._data, self.grad, self.hess)

        def largest(part: int) -> list[int]:
            if not self._function:
                self._fill(scores, part)
            return [
                losses.largest_bits(each[self._parts[part]].view(np.int32))
                for each in (*self.grad, *self.hess)
            ]

        bits = np.array(self._pool.map(largest, range(len(self._parts))), np.int32).reshape(
            -1, 2, len(scores)
        )
        tops = self._cluster.allreduce(bits.max(axis=0, initial=0), "max").view(np.float32)
        if not np.isfinite(tops).all():
            raise InputError(
                "Training diverged: a gradient overflowed. Lower learning_rate, or scale the labels."
            )
        return [GradientStats(float(grad), float(hess)) for grad, hess in tops.T]
