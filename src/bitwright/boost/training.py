"""The boosting loop."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from bitwright.boost.binned import bin_rows
from bitwright.boost.binning import Bins, find_bins
from bitwright.boost.checkpoint import Checkpoint
from bitwright.boost.custom import Functions, check_objective
from bitwright.boost.dataset import Dataset, exact_sum, place
from bitwright.boost.exchange import Traffic
from bitwright.boost.grower import Grower, replay
from bitwright.boost.leaves import Quantiles, monotone_values
from bitwright.boost.matrices import is_sparse
from bitwright.boost.metrics import Validation
from bitwright.boost.native import Array
from bitwright.boost.objectives import Gradients, starting_scores
from bitwright.boost.predicting import add_scores, flatten
from bitwright.boost.settings import Settings
from bitwright.boost.threads import count_threads
from bitwright.boost.trees import Ensemble, Schema, Tree
from bitwright.cluster import SOLO, Cluster
from bitwright.errors import InputError
from bitwright.threads import Pool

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


def _blank_model(problem: Problem, cluster: Cluster) -> Ensemble:
    """The model before its first tree, once the problem has been checked."""
    settings, function = problem.settings, problem.functions.objective
    if settings.early_stopping_rounds and not problem.validation:
        raise InputError("Early stopping needs validation rows. Give some, or turn it off.")
    for index, each in enumerate([problem.data, *problem.validation]):
        _check_rows(each, "validation" if index else "training", cluster)
    if function:
        check_objective(function, problem.data)
    outputs = len(problem.schema.classes) if settings.objective == "multiclass" else 1
    blank = Ensemble((), "custom" if function else settings.objective, outputs, problem.schema)
    if problem.earlier:
        blank.check_follows(problem.earlier)
    return blank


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


def train(problem: Problem, how: Execution) -> Training:
    """Every rank calls this with its own rows, and gets the same result."""
    data, settings, cluster, functions = problem.data, problem.settings, how.cluster, problem.functions
    blank, sets = _blank_model(problem, cluster), [data, *problem.validation]
    directions, earlier = settings.directions(blank.schema), problem.earlier.trees if problem.earlier else ()
    trees: list[Tree] = []
    history: list[list[float]] = []
    if how.checkpoint:
        trees, history = how.checkpoint.open(
            sets, replace(blank, trees=earlier), settings, functions, cluster
        )
    resumed, outputs = len(history), blank.outputs

    with Pool(count_threads(how.n_jobs, cluster)) as pool:
        scores, *held_scores = (
            _scores(each, replace(blank, trees=(*earlier, *trees)), pool) for each in sets
        )
        validation = Validation(sets[1:], held_scores, settings, functions, cluster)
        fresh = not (earlier or trees or functions.objective) and data.init_score is None
        start = starting_scores(data, settings, outputs, pool, cluster) if fresh else None
        bins = find_bins(data.features, blank.schema, settings, pool, cluster)
        table, *held_tables = (bin_rows(each.features, bins, pool) for each in sets)
        grower = Grower(table, bins, directions, settings, pool, cluster)
        gradients = Gradients(data, settings, functions.objective, outputs, pool, cluster)
        level = {"l1": 0.5, "quantile": settings.alpha}.get(blank.objective)
        quantiles = None if level is None else Quantiles(data, level, pool, cluster)

        while len(history) < settings.n_estimators and not validation.has_stalled(history):
            if start:
                scores[:] = np.array(start)[:, None]
            for output, stats in enumerate(gradients.update(scores)):
                grad, hess, number = gradients.grad[output], gradients.hess[output], len(earlier) + len(trees)
                tree = grower.grow(grad, hess, stats, gradients.constant_hessian, number // outputs, number)
                if quantiles:
                    steps = quantiles.of_leaves(scores[output], grower.sorted_rows(), len(tree.value))
                    tree = replace(tree, value=settings.learning_rate * steps)
                tree = replace(tree, value=monotone_values(tree, directions))
                if start:  # the first tree carries the starting score
                    tree, scores[output] = replace(tree, value=tree.value + start[output]), 0
                grower.add_last(tree.value, scores[output])
                for held_table, held in zip(held_tables, held_scores, strict=True):
                    replay(*grower.last_splits(), tree.value, held_table, held[output], pool)
                trees.append(tree)
            start = None
            history.append(validation.measure())
            if how.checkpoint and cluster.is_root:
                how.checkpoint.save_if_due(replace(blank, trees=tuple(trees)), history)
            if how.watcher:
                how.watcher(len(history), validation.names, history[-1])

    kept = validation.best_rounds(history)
    model = _with_fine_features(replace(blank, trees=(*earlier, *trees[: kept * outputs])), bins)
    return Training(model, validation.names, history, kept, resumed, grower.traffic)
