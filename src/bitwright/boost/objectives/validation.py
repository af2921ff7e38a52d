"""Measures the validation sets after each round, and decides when training stops early."""

from collections.abc import Sequence

import numpy as np

from bitwright.boost.arrays import Array
from bitwright.boost.dataset import Dataset
from bitwright.boost.objectives.custom import UserFunctions, call_metric
from bitwright.boost.objectives.metrics import HIGHER_IS_BETTER, evaluate, metric_names
from bitwright.boost.settings import MetricResult, Settings
from bitwright.boost.trees import link
from bitwright.support.cluster import Cluster

History = list[list[float]]
"""A row for each round, with every metric on the first validation set, then every one on the next."""

# The relative difference between two values of a metric that is taken for round-off. Set by hand.
_ROUND_OFF = 1e-9


class Validation:
    """The metrics of a run. Early stopping watches them on the last set.

    Args:
        sets: This rank's rows of each validation set.
        scores: (output, row) for each set. Training changes them in place.
        settings: Names the built-in metrics, and says when to stop.
        functions: The user's objective and metrics.
        cluster: The ranks, which all get the same values.

    Attributes:
        names: The built-in metrics' names, and then those of the user's.
    """

    def __init__(
        self,
        sets: Sequence[Dataset],
        scores: Sequence[Array],
        settings: Settings,
        functions: UserFunctions,
        cluster: Cluster,
    ) -> None:
        self._sets = sets
        self._scores = scores
        self._settings = settings
        self._functions = functions
        self._cluster = cluster
        self._built_in = metric_names(settings)
        # Only a call shows what a function's metrics are named.
        user_results = self._call_user_metrics(scores[0], sets[0]) if sets else []

        self.names = list(self._built_in)
        higher_is_better = [name in HIGHER_IS_BETTER for name in self._built_in]
        for name, _, is_higher_better in user_results:
            self.names.append(name)
            higher_is_better.append(is_higher_better)
        self._loss_signs = np.where(higher_is_better, -1, 1)

        self._watched = np.arange(len(self.names))
        if user_results and not settings.metric:
            # Beside a function, the default metric was not asked for, so it does not stop training.
            self._watched = self._watched[len(self._built_in) :]
        if settings.first_metric_only:
            self._watched = self._watched[:1]

    def measure(self) -> list[float]:
        """Return the history's row for the scores as they now stand."""
        row = []
        for scores, data in zip(self._scores, self._sets, strict=True):
            row += [evaluate(name, scores, data, self._settings, self._cluster) for name in self._built_in]
            row += [value for _, value, _ in self._call_user_metrics(scores, data)]
        return row

    def agrees_with(self, row: list[float]) -> bool:
        """Return whether a history's last row holds what the metrics give now, round-off apart."""
        now = self.measure()
        return len(now) == len(row) and bool(np.allclose(now, row, rtol=_ROUND_OFF, atol=0, equal_nan=True))

    def has_stalled(self, history: History) -> bool:
        """Return whether a watched metric has gone `early_stopping_rounds` rounds without a new best."""
        patience = self._settings.early_stopping_rounds
        if not patience or not history:
            return False
        return bool(len(history) - self._best_round_counts(history).min() >= patience)

    def rounds_to_keep(self, history: History) -> int:
        """Count the rounds up to the best of the metric that stalled, or else of the first watched."""
        if not self._settings.early_stopping_rounds:
            return len(history)
        bests = self._best_round_counts(history)
        return int(bests.min() if self.has_stalled(history) else bests[0])

    def _call_user_metrics(self, scores: Array, data: Dataset) -> list[MetricResult]:
        if not self._functions.metrics:
            return []
        objective = "custom" if self._functions.objective else self._settings.objective
        predictions = link(scores.T, objective)
        results = []
        for function in self._functions.metrics:
            results += call_metric(function, predictions, data, self._cluster)
        return results

    def _best_round_counts(self, history: History) -> Array:
        """Return (watched metric): the number of rounds after which the last set did best."""
        last_set = np.array(history)[:, -len(self.names) :]
        losses = np.nan_to_num(last_set * self._loss_signs, nan=np.inf)
        return np.asarray(1 + losses.argmin(axis=0)[self._watched])
