"""The built-in metrics, over all ranks. Like the model, they do not depend on how the rows were divided."""

import numpy as np
from scipy.special import huber

from bitwright.boost.arrays import Array
from bitwright.boost.dataset import Dataset
from bitwright.boost.distributed.collectives import join_rows, locate_rows, sum_integers
from bitwright.boost.distributed.exact_sums import exact_array_sum, weighted_mean
from bitwright.boost.objectives.ranking import query_dcg
from bitwright.boost.settings import Settings
from bitwright.boost.trees import link
from bitwright.support.cluster import Cluster
from bitwright.support.errors import InputError

METRICS = {
    "regression": ("l2", "rmse", "l1", "huber", "quantile"),
    "l1": ("l1", "l2", "rmse", "huber", "quantile"),
    "huber": ("huber", "l2", "rmse", "l1", "quantile"),
    "quantile": ("quantile", "l2", "rmse", "l1", "huber"),
    "poisson": ("poisson", "l2", "rmse", "l1", "huber", "quantile"),
    "tweedie": ("tweedie", "l2", "rmse", "l1", "huber", "quantile"),
    "binary": ("binary_logloss", "binary_error", "auc"),
    "multiclass": ("multi_logloss", "multi_error"),
    "lambdarank": ("ndcg",),
}
"""Each objective's metrics, under LightGBM's names. The first is its default."""
HIGHER_IS_BETTER = ("auc", "ndcg")
_ALIASES = {
    **dict.fromkeys(("mse", "mean_squared_error", "regression"), "l2"),
    **dict.fromkeys(("mae", "mean_absolute_error", "regression_l1"), "l1"),
    **dict.fromkeys(("root_mean_squared_error", "l2_root"), "rmse"),
}


def metric_names(settings: Settings) -> list[str]:
    """Return the names of the built-in metrics to compute: those asked for, or the objective's default.

    Raises:
        InputError: If a metric does not suit the objective.
    """
    allowed = METRICS[settings.objective]
    family = "multi" if settings.objective == "multiclass" else "binary"
    aliases = _ALIASES | {"logloss": f"{family}_logloss", "error": f"{family}_error"}
    given = settings.metric or allowed[0]
    spellings = given.split(",") if isinstance(given, str) else given
    names = []
    for spelling in spellings:
        alias = spelling.strip().lower()
        name = aliases.get(alias, alias)
        if name not in allowed:
            raise InputError(
                f"The metric {alias!r} does not suit {settings.objective}. Choose from {', '.join(allowed)}."
            )
        if name not in names:
            names.append(name)
    return names


def _error_losses(name: str, errors: Array, alpha: float) -> Array:
    """Return (row) losses from `errors` (row), which are the predictions less the labels."""
    if name == "l1":
        return np.asarray(np.abs(errors))
    if name == "huber":
        return np.asarray(huber(alpha, errors))
    if name == "quantile":
        return np.asarray(np.maximum(errors * (1 - alpha), -alpha * errors))
    return np.asarray(np.square(errors))


def _tweedie_losses(scores: Array, labels: Array, power: float) -> Array:
    if power == 1:
        return np.asarray(np.exp(scores) - labels * scores)
    label_power = 1 - power
    mean_power = 2 - power
    expected = np.exp(mean_power * scores) / mean_power
    seen = labels * np.exp(label_power * scores) / label_power
    return np.asarray(expected - seen)


def _row_losses(name: str, scores: Array, labels: Array, settings: Settings) -> Array:
    """Return (row) values whose mean is the metric, from raw `scores` (row, output) and `labels` (row)."""
    if name == "multi_logloss":
        true_class_scores = scores[np.arange(len(labels)), labels.astype(int)]
        return np.asarray(np.logaddexp.reduce(scores, axis=1) - true_class_scores)
    if name == "multi_error":
        return np.asarray(scores.argmax(axis=1) != labels)
    if name == "binary_logloss":
        return np.asarray(np.logaddexp(0, (1 - 2 * labels) * scores[:, 0]))
    if name == "binary_error":
        return np.asarray((scores[:, 0] > 0) != labels)
    if name == "poisson":
        return _tweedie_losses(scores[:, 0], labels, power=1)
    if name == "tweedie":
        return _tweedie_losses(scores[:, 0], labels, settings.tweedie_variance_power)
    errors = link(scores, settings.objective)[:, 0] - labels
    return _error_losses(name, errors, settings.alpha)


def _auc(scores: Array, data: Dataset, cluster: Cluster) -> float:
    """Return the weighted share of pairs of a positive and a negative that are in order. Ties count half."""
    local_weights = np.ones_like(data.labels) if data.weights is None else data.weights
    place = locate_rows(len(scores), data.place, cluster)
    scores = join_rows(scores, place, cluster)
    labels = join_rows(data.labels, place, cluster)
    weights = join_rows(local_weights, place, cluster)
    _, score_ranks = np.unique(scores, return_inverse=True)
    positives = np.bincount(score_ranks, weights * labels)
    negatives = np.bincount(score_ranks, weights * (1 - labels))
    if not (positives.any() and negatives.any()):
        raise InputError(
            "The validation rows hold one class only, so they have no AUC. Choose another metric."
        )
    negatives_below = negatives.cumsum() - negatives / 2
    return float((positives * negatives_below).sum() / (positives.sum() * negatives.sum()))


def mean_ndcg(scores: Array, grades: Array, query_starts: Array, depth: int, cluster: Cluster) -> float:
    """Return the mean NDCG over all ranks' queries. A query with no relevant row counts as 1.

    Args:
        scores: (row) rank the rows.
        grades: (row) the relevance of each row.
        query_starts: (query + 1) where each query's rows start.
        depth: How many ranks count.
        cluster: The ranks.
    """
    reached = query_dcg(scores, grades, query_starts, depth)
    ideal = query_dcg(grades, grades, query_starts, depth)
    ndcg = np.divide(reached, ideal, out=np.ones_like(ideal), where=ideal > 0)
    return exact_array_sum(ndcg, cluster) / sum_integers(len(ndcg), cluster)


def evaluate(name: str, scores: Array, data: Dataset, settings: Settings, cluster: Cluster) -> float:
    """Compute one metric over the rows of all ranks.

    Args:
        name: One of `metric_names`.
        scores: (output, row) the raw scores of this rank's rows.
        data: This rank's rows.
        settings: Gives the objective, and the metrics' parameters.
        cluster: The ranks.

    Raises:
        InputError: If the metric is "auc", and the rows hold one class only.
    """
    if name == "auc":
        return _auc(scores[0], data, cluster)
    if name == "ndcg":
        assert data.query_starts is not None
        return mean_ndcg(scores[0], data.labels, data.query_starts, settings.eval_at, cluster)
    with np.errstate(over="ignore", invalid="ignore"):
        scores_by_row = np.ascontiguousarray(scores.T, np.float64)
        losses = _row_losses(name, scores_by_row, data.labels.astype(np.float64), settings)
    mean = weighted_mean(lambda rows: losses[rows], data, cluster)
    return float(np.sqrt(mean)) if name == "rmse" else mean
