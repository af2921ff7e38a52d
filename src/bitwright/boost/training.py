"""The boosting loop."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from bitwright.boost.binning import bin_columns, find_bins
from bitwright.boost.checkpoint import Checkpoint
from bitwright.boost.dataset import Dataset, exact_sum, place
from bitwright.boost.grower import Grower, Traffic, replay
from bitwright.boost.metrics import HIGHER_IS_BETTER, evaluate, metric_name
from bitwright.boost.objectives import Gradients, starting_scores
from bitwright.boost.settings import Settings
from bitwright.boost.threads import count_threads
from bitwright.boost.trees import Ensemble, Schema, Tree
from bitwright.cluster import SOLO, Cluster
from bitwright.errors import InputError
from bitwright.threads import Pool

Watcher = Callable[[int, str, Sequence[float]], None]
"""Called with the rounds done, the metric's name, and its value on each validation set."""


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
    metric: str
    history: list[list[float]]
    """For each round run, the metric on each validation set."""
    resumed_rounds: int = 0
    traffic: Traffic = field(default_factory=Traffic)


def _check(data: Dataset, what: str, cluster: Cluster) -> None:
    if place(len(data.labels), cluster)[1] == 0:
        raise InputError(f"There are no {what} rows. Give more data.")
    weights = data.weights
    if len(set(cluster.allgather((data.features.shape[1], weights is None)))) > 1:
        raise InputError(
            f"The ranks' {what} rows differ in their features or weights. Give each the same kind."
        )
    if weights is not None and exact_sum(lambda rows: weights[rows], len(weights), cluster) <= 0:
        raise InputError(f"All {what} sample weights are zero. Give some rows a weight above zero.")


def _best_rounds(history: list[list[float]], metric: str) -> int:
    """The number of rounds at which the last validation set did best."""
    values = np.array([row[-1] for row in history])
    return 1 + int(values.argmax() if metric in HIGHER_IS_BETTER else values.argmin())


def train(
    data: Dataset, validation: Sequence[Dataset], schema: Schema, settings: Settings, how: Execution
) -> Training:
    """Every rank calls this with its own rows, and gets the same result."""
    cluster, metric, patience = how.cluster, metric_name(settings), settings.early_stopping_rounds
    outputs = len(schema.classes) if settings.objective == "multiclass" else 1
    if patience and not validation:
        raise InputError("Early stopping needs validation rows. Give some, or turn it off.")
    for index, each in enumerate([data, *validation]):
        _check(each, "validation" if index else "training", cluster)
    trees: list[Tree] = []
    history: list[list[float]] = []
    if how.checkpoint:
        trees, history = how.checkpoint.open([data, *validation], schema, settings, cluster)
    resumed, blank = len(history), Ensemble((), settings.objective, outputs, schema)

    with Pool(count_threads(how.n_jobs, cluster)) as pool:
        start = starting_scores(data, settings.objective, outputs, cluster)
        bins = find_bins(data.features, schema.names, schema.categorical, settings, cluster)
        tables = [bin_columns(each.features, bins, pool) for each in (data, *validation)]
        scores = [np.zeros((outputs, table.shape[1]), np.float32) for table in tables]
        grower = Grower(tables[0], bins, settings, pool, cluster)
        gradients = Gradients(data, settings, outputs, pool, cluster)
        for number, tree in enumerate(trees):
            for table, score in zip(tables, scores, strict=True):
                replay(tree, bins, table, score[number % outputs], pool)

        for iteration in range(resumed, settings.n_estimators):
            if patience and history and iteration - _best_rounds(history, metric) >= patience:
                break
            if iteration == 0:
                scores[0][:] = np.array(start)[:, None]
            for output, stats in enumerate(gradients.update(scores[0])):
                grad, hess = gradients.grad[output], gradients.hess[output]
                tree = grower.grow(grad, hess, stats, gradients.constant_hessian, iteration, len(trees))
                if iteration == 0:  # the first tree carries the starting score
                    tree, scores[0][output] = replace(tree, value=tree.value + start[output]), 0
                grower.add_last(tree.value, scores[0][output])
                for table, score in zip(tables[1:], scores[1:], strict=True):
                    replay(tree, bins, table, score[output], pool)
                trees.append(tree)
            held_out = zip(scores[1:], validation, strict=True)
            history.append([evaluate(score, each, settings, cluster) for score, each in held_out])
            if how.checkpoint and cluster.is_root:
                how.checkpoint.save_if_due(replace(blank, trees=tuple(trees)), history)
            if how.watcher:
                how.watcher(iteration + 1, metric, history[-1])

    kept = _best_rounds(history, metric) if patience else len(history)
    ensemble = replace(blank, trees=tuple(trees[: kept * outputs]))
    return Training(ensemble, metric, history, resumed, grower.traffic)
