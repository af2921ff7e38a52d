"""The constant from which each output's scores start."""

import math

from bitwright.boost.dataset import Dataset
from bitwright.boost.distributed.exact_sums import weighted_mean
from bitwright.boost.objectives.quantiles import Quantiles
from bitwright.boost.settings import Settings
from bitwright.support.cluster import Cluster
from bitwright.support.errors import InputError
from bitwright.support.threads import Pool

_LEAST_SHARE = 1e-15  # keeps the logarithm finite for a class of no weight


def _log_share_of_class(data: Dataset, code: int, cluster: Cluster) -> float:
    share = weighted_mean(lambda rows: data.labels[rows] == code, data, cluster)
    return math.log(max(share, _LEAST_SHARE))


def starting_scores(
    data: Dataset, settings: Settings, outputs: int, pool: Pool, cluster: Cluster
) -> list[float]:
    """Find the best constant score for each output, over all ranks. For Huber's loss, the median stands in.

    Raises:
        InputError: If the objective predicts the logarithm of a mean, and every label is 0.
    """
    objective = settings.objective
    if objective in ("l1", "huber", "quantile"):
        level = settings.alpha if objective == "quantile" else 0.5
        return [Quantiles(data, level, pool, cluster).of_labels()]
    if objective == "lambdarank":
        return [0.0]
    if objective == "multiclass":
        return [_log_share_of_class(data, code, cluster) for code in range(outputs)]

    mean = weighted_mean(lambda rows: data.labels[rows], data, cluster)
    if objective == "regression":
        return [mean]
    if objective == "binary":
        odds = max(mean, _LEAST_SHARE) / max(1 - mean, _LEAST_SHARE)
        return [math.log(odds)]
    if mean <= 0:
        raise InputError(f"Every label is 0, and {objective} needs some above 0. Check the label column.")
    return [math.log(mean)]
