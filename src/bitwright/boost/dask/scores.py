"""The estimators' `score`, over the rows of all ranks. Each takes a rank's predictions (row) and its set."""

import numpy as np

from bitwright.boost.arrays import Array
from bitwright.boost.dataset import Dataset
from bitwright.boost.distributed.exact_sums import weighted_mean
from bitwright.boost.inputs.fit_arguments import GivenSet, checked_weights, checked_y, numeric_labels
from bitwright.support.cluster import Cluster


def _labelled(predictions: Array, given: GivenSet) -> Dataset:
    count = len(predictions)
    return Dataset(predictions[:, None], checked_y(given.y, count), checked_weights(given.weights, count))


def accuracy(predictions: Array, given: GivenSet, cluster: Cluster) -> float:
    """Return the weighted share of the rows whose class is right."""
    data = _labelled(predictions, given)
    return weighted_mean(lambda rows: predictions[rows] == data.labels[rows], data, cluster)


def r_squared(predictions: Array, given: GivenSet, cluster: Cluster) -> float:
    """Return the share of the labels' variance that is explained. If they have none, it is 1 or 0."""
    data = _labelled(predictions, given)
    labels = numeric_labels(data.labels, "regression")
    mean = weighted_mean(lambda rows: labels[rows], data, cluster)
    variance = weighted_mean(lambda rows: np.square(labels[rows] - mean), data, cluster)
    error = weighted_mean(lambda rows: np.square(labels[rows] - predictions[rows]), data, cluster)
    return 1 - error / variance if variance else float(error == 0)
