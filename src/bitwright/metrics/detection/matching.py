"""Matches detections to true boxes, and computes their mean average precision."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bitwright.metrics.arrays import Flags, Floats
from bitwright.metrics.detection.boxes import Boxes, overlaps
from bitwright.records import Array

_THRESHOLDS = np.linspace(0.5, 0.95, 10)  # the IoUs at which a box counts as found: COCO's


class Matches(NamedTuple):
    """A model's boxes in one image, matched to the true ones."""

    truth: Boxes
    detections: Boxes
    hits: Flags  # [detections, thresholds]
    new_scores: Floats  # [true boxes]: that of the detection which matched at the first threshold, or NaN


def match(truth: Boxes, detections: Boxes) -> Matches:
    """At each threshold, give each detection in turn the free true box of its class that it overlaps most."""
    same_class = detections.classes[:, None] == truth.classes
    overlap = overlaps(detections.corners, truth.corners) * same_class
    hits = np.zeros((len(overlap), len(_THRESHOLDS)), bool)
    new_scores = np.full(len(truth.scores), np.nan)
    is_free = np.ones((len(_THRESHOLDS), len(truth.classes)), bool)
    for row in np.flatnonzero(overlap.max(1, initial=0) >= _THRESHOLDS[0]):
        offered = overlap[row] * is_free
        best = offered.argmax(1)
        is_hit = offered.max(1) >= _THRESHOLDS
        hits[row] = is_hit
        is_free[is_hit, best[is_hit]] = False
        if is_hit[0]:
            new_scores[best[0]] = detections.scores[row]
    return Matches(truth, detections, hits, new_scores)


def mean_average_precision(images: Sequence[Matches]) -> Array:
    """Average the area under the interpolated precision curve over the classes, as [thresholds]."""
    true_classes = np.concatenate([image.truth.classes for image in images])
    scores = np.concatenate([image.detections.scores for image in images])
    surest_first = np.argsort(-scores, kind="stable")
    classes = np.concatenate([image.detections.classes for image in images])[surest_first]
    hits = np.concatenate([image.hits for image in images])[surest_first]

    present, counts = np.unique(true_classes, return_counts=True)
    total = np.zeros(len(_THRESHOLDS))
    for class_number, count in zip(present, counts, strict=True):
        class_hits = hits[classes == class_number]
        precision = class_hits.cumsum(0) / np.arange(1, len(class_hits) + 1)[:, None]
        interpolated = np.maximum.accumulate(precision[::-1])[::-1]
        total += (interpolated * class_hits).sum(0) / count
    return total / len(present)
