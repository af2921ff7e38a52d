"""Finds the class scores in an output, and turns them into log probabilities that can be compared."""

import math

import numpy as np
from scipy.special import log_softmax

from bitwright.metrics.arrays import Floats
from bitwright.metrics.evidence import IMAGE_CHANNELS, Evidence
from bitwright.records import Array

TEMPERATURE = 2.5  # of the smooth loss. By hand, in the range usual for distillation
LEAST_LOGIT = -1e4  # a floor that keeps logarithms finite
SUREST_LOGIT = 15.0  # of a yes or no: where float32 probabilities end
SUM_TOLERANCE = 1e-2  # how far from one the sum of probabilities may be. By hand
_JOINED_TOLERANCE = 1e-3  # the same, for a run of columns among others. By hand
_MOST_STARTS = 64  # columns that are tried as the first class. By hand: few come before the classes
_LEAST_PROBABILITY = 1e-12  # a floor that keeps logarithms finite


def is_probability(array: Array, axis: int = -1) -> bool:
    """Tell whether the values lie from 0 to 1, and sum to one along the axis if a row has several."""
    if not array.size or not 0 <= array.min() <= array.max() <= 1:
        return False
    if array.ndim < 2 or array.shape[axis] == 1:
        return True
    return bool(np.allclose(array.sum(axis, dtype=np.float64), 1, atol=SUM_TOLERANCE))


def class_axis(array: Array, evidence: Evidence) -> int:
    """Find the axis along which an output has its classes.

    Returns:
        1 for a map of classes, unless it has the form of an input image that comes channels last. Then, and
        for all other outputs, -1.
    """
    if array.ndim <= 3:
        return -1
    for image in evidence.batches[0].inputs.values():
        if not image.ndim == array.ndim == 4:
            continue
        _, height, width, channels = image.shape
        if channels not in IMAGE_CHANNELS or height <= max(IMAGE_CHANNELS):
            continue
        aspect = height / width
        fits_channels_last = math.isclose(array.shape[1], aspect * array.shape[2], abs_tol=1)
        fits_channels_first = math.isclose(array.shape[2], aspect * array.shape[3], abs_tol=1)
        if fits_channels_last and not fits_channels_first:
            return -1
    return 1


def joined_classes(evidence: Evidence, name: str) -> slice | None:
    """Find the columns of an output that sum to one, where the graph joins them to other columns."""
    examples = evidence.all_of(name)
    if evidence.spec(name).last_op != "Concat" or examples[0].ndim != 2:
        return None
    if any(example.shape[1:] != examples[0].shape[1:] for example in examples):
        return None
    table = np.concatenate(examples).astype(np.float64)
    if is_probability(table):
        return None
    in_unit_range = np.flatnonzero(((table >= 0) & (table <= 1)).all(0))
    for start in in_unit_range[:_MOST_STARTS]:
        sums = table[:, start:].cumsum(1)
        reaches_one = (np.abs(sums - 1) < _JOINED_TOLERANCE).all(0)
        if not reaches_one.any():
            continue
        stop = start + 1 + np.flatnonzero(reaches_one)[-1]
        if stop > start + 1 and is_probability(table[:, start:stop]):
            return slice(start, stop)
    return None


def log_probabilities(scores: Array, are_probabilities: bool) -> Floats:
    """Normalize class scores.

    Args:
        scores: [..., classes]. A lone score stands for the second of two classes.
        are_probabilities: Whether they are probabilities, and not logits.

    Returns:
        [..., classes], with at least two classes.
    """
    scores = scores.astype(np.float64)
    if scores.shape[-1] == 1:
        other_class = 1 - scores if are_probabilities else np.zeros_like(scores)
        scores = np.concatenate([other_class, scores], -1)
    if are_probabilities:
        scores = np.log(np.maximum(scores, _LEAST_PROBABILITY))
    return np.asarray(log_softmax(np.maximum(scores, LEAST_LOGIT), axis=-1))


def softened(logits: Array) -> Array:
    """Turn [..., classes] into log probabilities at a raised temperature.

    All samples and many classes then count in a divergence, and not only a few low-margin decisions.
    """
    return np.asarray(log_softmax(logits / TEMPERATURE, axis=-1))


def divergences(baseline: Array, candidate: Array) -> Floats:
    """Compute each row's KL divergence, [rows], from two sets of log probabilities, [rows, classes]."""
    return np.asarray((np.exp(baseline) * (baseline - candidate)).sum(axis=-1), np.float64)


def mean_divergence(baseline: Array, candidate: Array) -> float:
    """Compute the mean KL divergence between two sets of log probabilities, [..., classes]."""
    rows = baseline.size // baseline.shape[-1]
    total = (np.exp(baseline) * (baseline - candidate)).sum()
    return float(total / max(rows, 1))
