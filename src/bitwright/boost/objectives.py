"""Each objective's labels, starting score, gradients and link."""

import math
from collections.abc import Callable

import numpy as np

from bitwright.boost import losses
from bitwright.boost.dataset import Dataset, blocks, weighted_mean
from bitwright.boost.gradients import GradientStats
from bitwright.boost.grower import shard_rows
from bitwright.boost.native import Array
from bitwright.boost.settings import Settings
from bitwright.cluster import Cluster
from bitwright.errors import InputError
from bitwright.threads import Pool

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


def discounts(count: int) -> Array:
    """NDCG's weight for each rank."""
    return np.array([1 / math.log2(rank + 2) for rank in range(count)])


def query_gains(keys: Array, data: Dataset, depth: int) -> Array:
    """Each query's DCG at `depth`, with its rows ranked by `keys` (row)."""
    assert data.bounds is not None
    gains, order = np.empty(len(data.bounds) - 1), np.empty(len(keys), np.uint32)
    losses.query_gains(keys, data.labels, data.bounds, discounts(min(depth, len(keys))), order, gains)
    return gains


def starting_scores(data: Dataset, objective: str, outputs: int, cluster: Cluster) -> list[float]:
    """The best constant for each output."""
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

    def __init__(self, data: Dataset, settings: Settings, outputs: int, pool: Pool, cluster: Cluster) -> None:
        self._data, self._settings, self._pool, self._cluster = data, settings, pool, cluster
        count = len(data.labels)
        self.grad, self.hess = np.ones((2, outputs, count), np.float32)
        self.constant_hessian = settings.objective == "regression" and data.weights is None
        self._parts = blocks(count, shard_rows(count, pool.size))
        if data.bounds is not None:
            sizes = np.diff(data.bounds)
            self._ideal = query_gains(data.labels, data, settings.lambdarank_truncation_level)
            self._discounts = discounts(int(sizes.max(initial=0)))
            self._order = (np.arange(count) - np.repeat(data.bounds[:-1], sizes)).astype(np.uint32)
            self._queries = blocks(len(sizes), -(-len(sizes) // (4 * pool.size)) or 1)
            self._parts = [slice(data.bounds[each.start], data.bounds[each.stop]) for each in self._queries]

    def _fill(self, scores: Array, part: int) -> list[list[int]]:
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
        elif settings.objective != "regression":
            poisson = settings.objective == "poisson"
            losses.tweedie(s, y, 1.0 if poisson else settings.tweedie_variance_power, poisson, g, h)
        with np.errstate(over="ignore", invalid="ignore"):
            if settings.objective == "regression":
                np.subtract(s, y, out=g)
                h[:] = 1
            if data.weights is not None:
                self.grad[:, rows] *= data.weights[rows]
                self.hess[:, rows] *= data.weights[rows]
        return [
            [losses.largest_bits(each[rows].view(np.int32)) for each in both]
            for both in (self.grad, self.hess)
        ]

    def update(self, scores: Array) -> list[GradientStats]:
        """Compute them at `scores` (output, row). Returns each output's maxima over all ranks."""
        bits = self._pool.map(lambda part: self._fill(scores, part), range(len(self._parts)))
        local = np.array(bits, np.int32).reshape(-1, 2, len(scores)).max(axis=0, initial=0).view(np.float32)
        if not np.isfinite(local).all():
            raise InputError(
                "Training diverged: a gradient overflowed. Lower learning_rate, or scale the labels."
            )
        mine = [GradientStats(float(grad), float(hess)) for grad, hess in local.T]
        return [GradientStats().merge(*ranks) for ranks in zip(*self._cluster.allgather(mine), strict=True)]
