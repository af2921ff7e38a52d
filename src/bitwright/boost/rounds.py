"""One round of boosting: gradients at the scores so far, and a tree for each output."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from bitwright.boost.arrays import Array
from bitwright.boost.dataset import Dataset
from bitwright.boost.gradients import GradientStats
from bitwright.boost.growing.grower import Grower
from bitwright.boost.growing.monotone import monotone_values
from bitwright.boost.objectives.custom import check_hessians, trial_gradients
from bitwright.boost.objectives.derivatives import Derivatives
from bitwright.boost.objectives.quantiles import Quantiles
from bitwright.boost.objectives.steps import backtrack, largest_step, needs_backtracking
from bitwright.boost.settings import ObjectiveFunction, Settings
from bitwright.boost.trees import Ensemble, Tree
from bitwright.support.cluster import Cluster
from bitwright.support.threads import Pool


class Rounds:
    """Grows the trees of each round, and gives their leaves the objective's values.

    Args:
        data: This rank's training rows.
        start: The model that the new trees follow. It may have none of its own.
        settings: The settings of the run.
        function: The user's objective, or None.
        grower: Holds the same rows, binned.
        pool: This rank's threads.
        cluster: The ranks, which all get the same trees.
    """

    def __init__(
        self,
        data: Dataset,
        start: Ensemble,
        settings: Settings,
        function: ObjectiveFunction | None,
        grower: Grower,
        pool: Pool,
        cluster: Cluster,
    ) -> None:
        self._data = data
        self._settings = settings
        self._function = function
        self._grower = grower
        self._outputs = start.outputs
        self._first_iteration = start.rounds
        self._directions = settings.constraints(start.schema).directions
        self._derivatives = Derivatives(data, settings, function, start.outputs, pool, cluster)
        self._quantiles: Quantiles | None = None
        if start.objective in ("l1", "quantile"):
            level = settings.alpha if start.objective == "quantile" else 0.5
            self._quantiles = Quantiles(data, level, pool, cluster)

    def grow(self, scores: Array, iteration: int) -> Iterator[Tree]:
        """Yield a tree for each output. Each is the grower's last until the next is asked for.

        Args:
            scores: (output, row) the scores so far.
            iteration: The model's rounds so far, with those of the model that it goes on from.
        """
        for output, stats in enumerate(self._derivatives.update(scores)):
            tree = self._grow_tree(output, stats, iteration)
            if iteration == self._first_iteration and self._function:
                check_hessians(stats, float(tree.weight.sum()), self._settings.min_child_weight)
            tree = replace(tree, value=self._steps(tree, scores[output], stats))
            yield replace(tree, value=monotone_values(tree, self._directions))

    def would_grow(self, trees: Sequence[Tree], scores: Array, iteration: int) -> bool:
        """Return whether the round at `scores` (output, row) has these trees' splits, gains and hessians."""
        for output, stats in enumerate(self._derivatives.update(scores)):
            grown = self._grow_tree(output, stats, iteration)
            for name in ("feature", "threshold", "gain", "weight"):
                if not np.array_equal(getattr(grown, name), getattr(trees[output], name)):
                    return False
        return True

    def _grow_tree(self, output: int, stats: GradientStats, iteration: int) -> Tree:
        grad = self._derivatives.grad[output]
        hess = self._derivatives.hess[output]
        number = iteration * self._outputs + output
        return self._grower.grow(grad, hess, stats, self._derivatives.constant_hessian, iteration, number)

    def _steps(self, tree: Tree, scores: Array, stats: GradientStats) -> Array:
        """Return (leaf): what the tree just grown adds to `scores` (row)."""
        settings = self._settings
        steps = tree.value
        if self._quantiles:
            residuals = self._quantiles.of_leaves(scores, self._grower.sorted_shards(), len(steps))
            steps = settings.learning_rate * residuals
        if self._function and needs_backtracking(settings):
            return backtrack(steps, lambda trial: self._slopes_after(trial, scores, stats.max_abs_grad))
        cap = largest_step(settings)
        return np.asarray(steps.clip(-cap, cap))

    def _slopes_after(self, steps: Array, scores: Array, largest: float) -> Array:
        """Return (leaf) sums of the user's gradients, each held within `largest`, once `steps` are taken."""
        assert self._function is not None
        moves = np.zeros_like(scores)
        self._grower.add_last(steps, moves)
        grad = trial_gradients(self._function, scores + moves, self._data)
        uphill = np.copysign(largest, moves)  # a step that overflows the objective is too long
        grad = np.where(np.isfinite(grad), grad.clip(-largest, largest), uphill)
        return self._grower.sum_by_leaf(grad.astype(np.float32), largest)
