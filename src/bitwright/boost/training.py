"""The boosting loop."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from bitwright.boost.binned import bin_rows
from bitwright.boost.binning import Bins, find_bins
from bitwright.boost.checkpoint import Checkpoint
from bitwright.boost.custom import Functions
from bitwright.boost.dataset import Dataset, exact_sum, place
from bitwright.boost.exchange import Traffic
from bitwright.boost.grower import Grower, replay
from bitwright.boost.lightgbm_parameters import refit_parameters
from bitwright.boost.matrices import is_sparse
from bitwright.boost.metrics import Validation
from bitwright.boost.monotone import check_monotone
from bitwright.boost.native import Array
from bitwright.boost.objectives import starting_scores
from bitwright.boost.predicting import add_scores, flatten
from bitwright.boost.rounds import Rounds
from bitwright.boost.settings import Settings
from bitwright.boost.threads import count_threads
from bitwright.boost.trees import Ensemble, Schema, Tree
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
    functions: Functions = field(default_factory=Functions)


@dataclass(frozen=True)
class Execution:
    """How a run is carried out. Nothing here changes the model."""

    n_jobs: int | None = None
    cluster: Cluster = SOLO
    checkpoint: Checkpoint | None = None
    watcher: Watcher | None = None


@dataclass(frozen=True)
class Training:
    ensemble: Ensemble
    metrics: list[str]
    history: list[list[float]]
    """For each round run, each metric on the first validation set, then each on the next."""
    kept_rounds: int
    resumed_rounds: int = 0
    traffic: Traffic = field(default_factory=Traffic)


def _check_rows(data: Dataset, what: str, cluster: Cluster) -> None:
    if place(len(data.labels), cluster)[1] == 0:
        raise InputError(f"There are no {what} rows. Give more data.")
    weights = data.weights
    kind = data.features.shape[1], is_sparse(data.features), weights is None, data.init_score is None
    if len(set(cluster.allgather(kind))) > 1:
        raise InputError(
            f"The ranks' {what} rows differ in their features, weights or init_score. Make them alike."
        )
    if weights is not None and exact_sum(lambda rows: weights[rows], len(weights), cluster) <= 0:
        raise InputError(f"All {what} sample weights are zero. Give some rows a weight above zero.")


def _starting_model(problem: Problem, cluster: Cluster) -> Ensemble:
    """The model before this run's first tree, once the problem has been checked."""
    settings = problem.settings
    if settings.early_stopping_rounds and not problem.validation:
        raise InputError("Early stopping needs validation rows. Give some, or turn it off.")
    for index, each in enumerate([problem.data, *problem.validation]):
        _check_rows(each, "validation" if index else "training", cluster)
    outputs = len(problem.schema.classes) if settings.objective == "multiclass" else 1
    objective = "custom" if problem.functions.objective else settings.objective
    model = Ensemble((), objective, outputs, problem.schema)
    directions = settings.directions(problem.schema)
    if problem.earlier:
        model.check_follows(problem.earlier)
        model = replace(model, trees=problem.earlier.trees)
        check_monotone(model, directions)
    return model


def _followed_by(start: Ensemble, trees: Sequence[Tree]) -> Ensemble:
    return replace(start, trees=(*start.trees, *trees))


def _scores(data: Dataset, model: Ensemble, pool: Pool) -> Array:
    """(output, row), from the rows' own starting scores and the trees so far."""
    scores = (
        np.zeros((model.outputs, len(data.labels))) if data.init_score is None else data.init_score.copy()
    )
    if model.trees:
        add_scores(flatten(model), len(model.trees), data.features, scores, pool)
    return scores


def _with_fine_features(model: Ensemble, bins: Bins) -> Ensemble:
    used = np.intersect1d(np.concatenate([tree.feature for tree in model.trees]), bins.columns[bins.fine])
    return replace(
        model, schema=replace(model.schema, float64=tuple(sorted({*model.schema.float64, *used.tolist()})))
    )


def _has_same_objective(
    rounds: Rounds, data: Dataset, start: Ensemble, saved: Sequence[Tree], pool: Pool
) -> bool:
    """Grow a checkpoint's first and last rounds again. A function's name says nothing of what it computes."""
    outputs = start.outputs
    for done in sorted({0, len(saved) - outputs}):
        model = _followed_by(start, saved[:done])
        scores = _scores(data, model, pool)
        if not rounds.would_grow(saved[done : done + outputs], scores, len(model.trees) // outputs):
            return False
    return True


def train(problem: Problem, how: Execution) -> Training:
    """Every rank calls this with its own rows, and gets the same result."""
    data = problem.data
    settings = problem.settings
    functions = problem.functions
    cluster = how.cluster
    sets = [data, *problem.validation]
    start = _starting_model(problem, cluster)
    outputs = start.outputs
    trees: list[Tree] = []
    history: list[list[float]] = []
    if how.checkpoint:
        trees, history = how.checkpoint.open(sets, start, settings, functions, cluster)
    resumed = len(history)

    with Pool(count_threads(how.n_jobs, cluster)) as pool:
        scores, *held_scores = (_scores(each, _followed_by(start, trees), pool) for each in sets)
        validation = Validation(sets[1:], held_scores, settings, functions, cluster)
        fresh = not (start.trees or trees or functions.objective) and data.init_score is None
        constants = starting_scores(data, settings, outputs, pool, cluster) if fresh else None
        bins = find_bins(data.features, start.schema, settings, pool, cluster)
        table, *held_tables = (bin_rows(each.features, bins, pool) for each in sets)
        grower = Grower(table, bins, settings.directions(start.schema), settings, pool, cluster)
        rounds = Rounds(data, start, settings, functions.objective, grower, pool, cluster)
        if how.checkpoint and resumed:
            if functions.objective and not _has_same_objective(rounds, data, start, trees, pool):
                raise how.checkpoint.other_function("objective")
            if functions.metrics and not validation.agrees_with(history[-1]):
                raise how.checkpoint.other_function("metric")

        while len(history) < settings.n_estimators and not validation.has_stalled(history):
            if constants:
                scores[:] = np.array(constants)[:, None]
            iteration = (len(start.trees) + len(trees)) // outputs
            for output, tree in enumerate(rounds.grow(scores, iteration)):
                if constants:  # the first tree carries the starting score, and as in LightGBM is not shrunk
                    shrinkage = 1.0 if constants[output] else tree.shrinkage
                    tree = replace(tree, value=tree.value + constants[output], shrinkage=shrinkage)
                    scores[output] = 0
                grower.add_last(tree.value, scores[output])
                for held_table, held in zip(held_tables, held_scores, strict=True):
                    replay(*grower.last_splits(), tree.value, held_table, held[output], pool)
                trees.append(tree)
            constants = None
            history.append(validation.measure())
            if how.checkpoint and cluster.is_root:
                how.checkpoint.save_if_due(replace(start, trees=tuple(trees)), history)
            if how.watcher:
                how.watcher(len(history), validation.names, history[-1])

    kept = validation.best_rounds(history)
    model = _with_fine_features(_followed_by(start, trees[: kept * outputs]), bins)
    model = replace(model, parameters=refit_parameters(model, settings))
    return Training(model, validation.names, history, kept, resumed, grower.traffic)
