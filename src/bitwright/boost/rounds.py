"""One round of boosting: gradients at the scores so far, and a tree for each output."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from bitwright.boost.custom import Function, check_hessians, trial_gradients
from bitwright.boost.dataset import Dataset
from bitwright.boost.gradients import GradientStats
from bitwright.boost.grower import Grower
from bitwright.boost.leaves import Quantiles
from bitwright.boost.monotone import monotone_values
from bitwright.boost.native import Array
from bitwright.boost.objectives import Gradients
from bitwright.boost.settings import Settings
from bitwright.boost.steps import backtrack, largest_step, needs_backtracking
from bitwright.boost.trees import Ensemble, Tree
from bitwright.support.cluster import Cluster
from bitwright.support.threads import Pool


class Rounds:
    """Grows the trees that follow those of `start`. `function` is the user's objective, if there is one."""

    def __init__(
        self,
        data: Dataset,
        start: Ensemble,
        settings: Settings,
        function: Function | None,
        grower: Grower,
        pool: Pool,
        cluster: Cluster,
    ) -> None:
        self._data = data
        self._settings = settings
        self._function = function
        self._grower = grower
        self._first_iteration = len(start.trees) // start.outputs
        self._directions = settings.directions(start.schema)
        self._gradients = Gradients(data, settings, function, start.outputs, pool, cluster)
        level = {"l1": 0.5, "quantile": settings.alpha}.get(start.objective)
        self._quantiles = None if level is None else Quantiles(data, level, pool, cluster)

    def grow(self, scores: Array, iteration: int) -> Iterator[Tree]:
        """Yield a tree for each output, at `scores` (output, row). Each is the grower's last until the next.

        `iteration` counts the model's rounds so far, with those of the model that it goes on from.
        """
        for output, stats in enumerate(self._gradients.update(scores)):
            tree = self._grow_tree(output, stats, iteration)
            if iteration == self._first_iteration and self._function:
                check_hessians(stats, float(tree.weight.sum()), self._settings.min_child_weight)
            tree = replace(tree, value=self._steps(tree, scores[output], stats))
            yield replace(tree, value=monotone_values(tree, self._directions))

    def would_grow(self, trees: Sequence[Tree], scores: Array, iteration: int) -> bool:
        """Whether the gradients at `scores` (output, row) give these trees' splits, gains and hessians."""
        for output, stats in enumerate(self._gradients.update(scores)):
            grown = self._grow_tree(output, stats, iteration)
            for name in ("feature", "threshold", "gain", "weight"):
                if not np.array_equal(getattr(grown, name), getattr(trees[output], name)):
                    return False
        return True

    def _grow_tree(self, output: int, stats: GradientStats, iteration: int) -> Tree:
        gradients = self._gradients
        number = iteration * len(gradients.grad) + output
        return self._grower.grow(
            gradients.grad[output],
            gradients.hess[output],
            stats,
            gradients.constant_hessian,
            iteration,
            number,
        )

    def _steps(self, tree: Tree, scores: Array, stats: GradientStats) -> Array:
        """(leaf): what the tree just grown adds to `scores` (row)."""
        settings = self._settings
        steps = tree.value
        if self._quantiles:
            residuals = self._quantiles.of_leaves(scores, self._grower.sorted_rows(), len(steps))
            steps = settings.learning_rate * residuals
        if self._function and needs_backtracking(settings):
            return backtrack(steps, lambda trial: self._slopes_after(trial, scores, stats.max_abs_grad))
        cap = largest_step(settings)
        return np.asarray(steps.clip(-cap, cap))

    def _slopes_after(self, steps: Array, scores: Array, largest: float) -> Array:
        """(leaf): the sums of the user's gradients, each held within `largest`, once `steps` are taken."""
        assert self._function is not None
        moves = np.zeros_like(scores)
        self._grower.add_last(steps, moves)
        grad = trial_gradients(self._function, scores + moves, self._data)
        uphill = np.copysign(largest, moves)  # a step that overflows the objective is too long
        grad = np.where(np.isfinite(grad), grad.clip(-largest, largest), uphill)
        return self._grower.sum_by_leaf(grad.astype(np.float32), largest)
