"""Computes each round's gradients and hessians, by the objective's kernel or the user's function."""

import numpy as np

from bitwright.boost.arrays import Array, blocks
from bitwright.boost.dataset import Dataset
from bitwright.boost.gradients import GradientStats
from bitwright.boost.growing.rows import shard_size
from bitwright.boost.objectives import losses
from bitwright.boost.objectives.custom import call_objective
from bitwright.boost.objectives.ranking import LambdaRank
from bitwright.boost.settings import ObjectiveFunction, Settings
from bitwright.support.cluster import Cluster
from bitwright.support.errors import InputError
from bitwright.support.threads import Pool

_UNIT_HESSIAN = ("regression", "huber", "l1", "quantile")  # the objectives that give every row a hessian of 1
# The most rows in one task. Set by hand: the kernels are so quick that with fewer, threads queue for the GIL.
_MOST_PART_ROWS = 1 << 18


class Derivatives:
    """The weighted gradients and hessians of one rank's rows.

    Args:
        data: The rows.
        settings: Names the objective, and gives its parameters.
        function: The user's objective, which replaces that of the settings; or None.
        outputs: The number of scores for each row.
        pool: This rank's threads.
        cluster: The ranks.

    Attributes:
        grad: (output, row) float32, as of the last `update`.
        hess: (output, row) float32, likewise.
        constant_hessian: Whether all hessians are always 1.
    """

    def __init__(
        self,
        data: Dataset,
        settings: Settings,
        function: ObjectiveFunction | None,
        outputs: int,
        pool: Pool,
        cluster: Cluster,
    ) -> None:
        self._data = data
        self._settings = settings
        self._function = function
        self._pool = pool
        self._cluster = cluster
        count = len(data.labels)
        self.grad, self.hess = np.ones((2, outputs, count), np.float32)
        self.constant_hessian = settings.objective in _UNIT_HESSIAN and data.weights is None and not function
        self._ranking: LambdaRank | None = None
        if data.query_starts is None:
            self._parts = blocks(count, shard_size(count, pool.size, _MOST_PART_ROWS))
        else:
            depth = settings.lambdarank_truncation_level
            self._ranking = LambdaRank(data.labels, data.query_starts, depth, pool.size)
            self._parts = self._ranking.parts

    def update(self, scores: Array) -> list[GradientStats]:
        """Compute the gradients and hessians at `scores` (output, row).

        Returns:
            Each output's maxima over all ranks.

        Raises:
            InputError: If a gradient or hessian is not finite.
        """
        if self._function and self._parts:
            call_objective(self._function, scores, self._data, self.grad, self.hess)

        def fill_and_measure(part: int) -> list[int]:
            if not self._function:
                self._fill(scores, part)
            rows = self._parts[part]
            arrays = (*self.grad, *self.hess)
            return [losses.largest_magnitude_bits(array[rows].view(np.int32)) for array in arrays]

        by_part = self._pool.map(fill_and_measure, range(len(self._parts)))
        bits = np.array(by_part, np.int32).reshape(-1, 2, len(scores))
        maxima = self._cluster.allreduce(bits.max(axis=0, initial=0), "max").view(np.float32)
        if not np.isfinite(maxima).all():
            raise InputError(
                "Training diverged: a gradient overflowed. Lower learning_rate, or scale the labels."
            )
        return [GradientStats(float(grad), float(hess)) for grad, hess in maxima.T]

    def _fill(self, scores: Array, part: int) -> None:
        data = self._data
        rows = self._parts[part]
        if self._ranking:
            self._ranking.fill(part, scores[0], self.grad[0], self.hess[0])
        elif self._settings.objective == "multiclass":
            losses.softmax(scores, data.labels, rows.start, rows.stop, self.grad, self.hess)
        else:
            self._fill_one_output(scores[0, rows], data.labels[rows], self.grad[0, rows], self.hess[0, rows])
        if data.weights is not None:
            with np.errstate(over="ignore", invalid="ignore"):
                self.grad[:, rows] *= data.weights[rows]
                self.hess[:, rows] *= data.weights[rows]

    def _fill_one_output(self, scores: Array, labels: Array, grad: Array, hess: Array) -> None:
        objective = self._settings.objective
        alpha = self._settings.alpha
        if objective == "binary":
            losses.logistic(scores, labels, grad, hess)
        elif objective == "poisson":
            losses.tweedie(scores, labels, 1.0, True, grad, hess)
        elif objective == "tweedie":
            losses.tweedie(scores, labels, self._settings.tweedie_variance_power, False, grad, hess)
        elif objective == "huber":
            losses.clipped_error(scores, labels, -alpha, alpha, grad)
        elif objective == "l1":
            losses.error_sign(scores, labels, -1.0, 1.0, grad)
        elif objective == "quantile":
            losses.error_sign(scores, labels, -alpha, 1 - alpha, grad)
        else:
            losses.clipped_error(scores, labels, -np.inf, np.inf, grad)
        if objective in _UNIT_HESSIAN and not self.constant_hessian:
            hess[:] = 1  # the last round left the weights here
