"""The boosting loop."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from bitwright.boost.arrays import Array
from bitwright.boost.binning.binned import bin_rows
from bitwright.boost.binning.bins import Bins, find_bins
from bitwright.boost.dataset import Dataset
from bitwright.boost.distributed.collectives import locate_rows, ranks_agree, sum_integers, warn_once
from bitwright.boost.distributed.exact_sums import exact_array_sum
from bitwright.boost.distributed.histograms import Traffic
from bitwright.boost.distributed.threads import count_threads
from bitwright.boost.formats.checkpoint import Checkpoint
from bitwright.boost.formats.lightgbm_parameters import refit_parameters
from bitwright.boost.growing.grower import Grower
from bitwright.boost.growing.monotone import check_monotone
from bitwright.boost.growing.replay import replay
from bitwright.boost.interactions import check_interactions
from bitwright.boost.matrices import is_sparse
from bitwright.boost.objectives.custom import UserFunctions
from bitwright.boost.objectives.starting_scores import starting_scores
from bitwright.boost.objectives.validation import History, Validation
from bitwright.boost.predicting.forest import flatten
from bitwright.boost.predicting.scores import add_scores
from bitwright.boost.rounds import Rounds
from bitwright.boost.schema import Schema
from bitwright.boost.settings import Settings
from bitwright.boost.trees import Ensemble, Tree
from bitwright.support.cluster import SOLO, Cluster
from bitwright.support.errors import InputError
from bitwright.support.threads import Pool

Watcher = Callable[[int, Sequence[str], Sequence[float]], None]
"""Called with the rounds done, the metrics' names, and each one's value on each validation set in turn."""


@dataclass(frozen=True)
class Problem:
    """One rank's rows, and all else that decides the model."""

    data: Dataset
    validation: Sequence[Dataset]
    schema: Schema
    settings: Settings
    earlier: Ensemble | None = None  # the model to go on from
    functions: UserFunctions = field(default_factory=UserFunctions)


@dataclass(frozen=True)
class Execution:
    """How a run is carried out. Nothing here changes the model."""

    n_jobs: int | None = None
    cluster: Cluster = SOLO
    checkpoint: Checkpoint | None = None
    watcher: Watcher | None = None


@dataclass(frozen=True)
class Training:
    """The result of a run.

    Attributes:
        ensemble: The model, with the trees that it went on from.
        metrics: The metrics' names.
        history: For each round that was run, each metric on the first validation set, then each on the next.
        kept_rounds: How many of those rounds the model holds.
        resumed_rounds: How many of them came from a checkpoint.
        traffic: What this rank sent to the others while growing trees.
    """

    ensemble: Ensemble
    metrics: list[str]
    history: History
    kept_rounds: int
    resumed_rounds: int = 0
    traffic: Traffic = field(default_factory=Traffic)


def train(problem: Problem, execution: Execution) -> Training:
    """Train a model. Every rank calls this with its own rows, and gets the same result.

    Args:
        problem: This rank's rows, and the settings.
        execution: The threads and ranks, the checkpoint to resume from and save to, and whom to tell.

    Raises:
        InputError: If the rows, the settings or the checkpoint do not suit each other, or training diverges.
    """
    settings = problem.settings
    cluster = execution.cluster
    checkpoint = execution.checkpoint
    start = _starting_model(problem, cluster)
    saved_trees: list[Tree] = []
    history: History = []
    if checkpoint:
        sets = [problem.data, *problem.validation]
        saved_trees, history = checkpoint.open(sets, start, settings, problem.functions.names(), cluster)
    resumed_rounds = len(history)

    with Pool(count_threads(execution.n_jobs, cluster)) as pool:
        run = _Run(problem, start, saved_trees, pool, cluster)
        validation = run.validation
        if checkpoint and resumed_rounds:
            if problem.functions.objective and not run.would_grow_saved_trees():
                raise checkpoint.other_function_error("objective")
            if problem.functions.metrics and not validation.agrees_with(history[-1]):
                raise checkpoint.other_function_error("metric")

        while len(history) < settings.n_estimators and not validation.has_stalled(history):
            run.add_round()
            history.append(validation.measure())
            if checkpoint and cluster.is_root:
                checkpoint.save_if_due(replace(start, trees=tuple(run.trees)), history)
            if execution.watcher:
                execution.watcher(len(history), validation.names, history[-1])

    kept_rounds = validation.rounds_to_keep(history)
    model = _followed_by(start, run.trees[: kept_rounds * start.outputs])
    model = _with_float64_features(model, run.bins)
    model = replace(model, parameters=refit_parameters(model, settings))
    return Training(model, validation.names, history, kept_rounds, resumed_rounds, run.grower.traffic)


class _Run:
    """The trees of a run in progress, and the scores and binned rows that adding to them needs."""

    def __init__(
        self, problem: Problem, start: Ensemble, saved_trees: Sequence[Tree], pool: Pool, cluster: Cluster
    ) -> None:
        data = problem.data
        settings = problem.settings
        objective_function = problem.functions.objective
        self._data = data
        self._start = start
        self._pool = pool
        self.trees = list(saved_trees)  # those that follow `start`

        model = _followed_by(start, saved_trees)
        self._scores = _scores(data, model, pool)
        self._validation_scores = [_scores(rows, model, pool) for rows in problem.validation]
        self.validation = Validation(
            problem.validation, self._validation_scores, settings, problem.functions, cluster
        )
        self._constants: list[float] | None = None  # the starting scores, until the first trees carry them
        if not model.trees and not objective_function and data.init_score is None:
            self._constants = starting_scores(data, settings, start.outputs, pool, cluster)

        place = locate_rows(len(data.labels), data.place, cluster)
        self.bins = find_bins(data.features, place, start.schema, settings, pool, cluster)
        binned = bin_rows(data.features, self.bins, pool)
        self._validation_binned = [bin_rows(rows.features, self.bins, pool) for rows in problem.validation]
        constraints = settings.constraints(start.schema)
        self.grower = Grower(binned, place, self.bins, constraints, settings, pool, cluster)
        self._rounds = Rounds(data, start, settings, objective_function, self.grower, pool, cluster)

    def add_round(self) -> None:
        """Grow a tree for each output, and add it to the training and validation scores."""
        constants = self._constants
        self._constants = None
        if constants:
            self._scores[:] = np.array(constants)[:, None]
        iteration = self._start.rounds + len(self.trees) // self._start.outputs
        for output, tree in enumerate(self._rounds.grow(self._scores, iteration)):
            if constants:
                tree = _with_starting_score(tree, constants[output])
                self._scores[output] = 0
            self.grower.add_last(tree.value, self._scores[output])
            for binned, scores in zip(self._validation_binned, self._validation_scores, strict=True):
                replay(self.grower.last_splits(), tree.value, binned, scores[output], self._pool)
            self.trees.append(tree)

    def would_grow_saved_trees(self) -> bool:
        """Grow a checkpoint's first and last rounds again. A function's name says nothing of what it does."""
        outputs = self._start.outputs
        for first_tree in sorted({0, len(self.trees) - outputs}):
            model = _followed_by(self._start, self.trees[:first_tree])
            scores = _scores(self._data, model, self._pool)
            saved_round = self.trees[first_tree : first_tree + outputs]
            if not self._rounds.would_grow(saved_round, scores, model.rounds):
                return False
        return True


def _check_rows(data: Dataset, role: str, cluster: Cluster) -> None:
    if sum_integers(len(data.labels), cluster) == 0:
        raise InputError(f"There are no {role} rows. Give more data.")
    layout = (data.features.shape[1], is_sparse(data.features), data.weights is None, data.init_score is None)
    if not ranks_agree(layout, cluster):
        raise InputError(
            f"The ranks' {role} rows differ in their features, weights or init_score. Make them alike."
        )
    if data.weights is not None and exact_array_sum(data.weights, cluster) <= 0:
        raise InputError(f"All {role} sample weights are zero. Give some rows a weight above zero.")


def _warn_of_ungrouped(groups: Array, schema: Schema, cluster: Cluster) -> None:
    ungrouped = np.flatnonzero(~groups.any(axis=0))
    if ungrouped.size:
        warn_once(
            f"{ungrouped.size:,} feature(s), such as {schema.names[ungrouped[0]]!r}, are in no group of "
            "interaction_constraints, so the model does not use them. To use one alone, give it a group.",
            cluster,
        )


def _starting_model(problem: Problem, cluster: Cluster) -> Ensemble:
    """Check the problem, and return the model as it stands before this run's first tree."""
    settings = problem.settings
    if settings.early_stopping_rounds and not problem.validation:
        raise InputError("Early stopping needs validation rows. Give some, or turn it off.")
    _check_rows(problem.data, "training", cluster)
    for rows in problem.validation:
        _check_rows(rows, "validation", cluster)
    objective = "custom" if problem.functions.objective else settings.objective
    model = Ensemble((), objective, problem.schema.count_outputs(settings.objective), problem.schema)
    constraints = settings.constraints(problem.schema)
    _warn_of_ungrouped(constraints.groups, problem.schema, cluster)
    if problem.earlier:
        model.check_follows(problem.earlier)
        model = replace(model, trees=problem.earlier.trees)
        check_monotone(model, constraints.directions)
        check_interactions(model, constraints.groups)
    return model


def _followed_by(start: Ensemble, trees: Sequence[Tree]) -> Ensemble:
    return replace(start, trees=(*start.trees, *trees))


def _scores(data: Dataset, model: Ensemble, pool: Pool) -> Array:
    """Return (output, row): the rows' own starting scores, plus the model's trees."""
    if data.init_score is None:
        scores = np.zeros((model.outputs, len(data.labels)))
    else:
        scores = data.init_score.copy()
    if model.trees:
        add_scores(flatten(model), len(model.trees), data.features, scores, pool)
    return scores


def _with_starting_score(tree: Tree, constant: float) -> Tree:
    """Let an output's first tree carry its starting score. As in LightGBM, it then counts as not shrunk."""
    shrinkage = 1.0 if constant else tree.shrinkage
    return replace(tree, value=tree.value + constant, shrinkage=shrinkage)


def _with_float64_features(model: Ensemble, bins: Bins) -> Ensemble:
    """Record in the schema which of the features that the trees test need float64."""
    tested = np.concatenate([tree.feature for tree in model.trees])
    needed = np.intersect1d(tested, bins.columns[bins.needs_float64])
    float64 = tuple(sorted({*model.schema.float64, *needed.tolist()}))
    return replace(model, schema=replace(model.schema, float64=float64))
