"""Detectors: mean average precision lost, with the float model's boxes as the truth."""

from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bitwright.errors import InputError
from bitwright.metrics.base import UNSEEN, Metric, bounded, jackknife
from bitwright.metrics.boxes import Boxes, find_layout, overlaps
from bitwright.metrics.evidence import Evidence
from bitwright.records import Array, Batch, Score, Tensors

_SURE, _FAINT = 0.25, 0.05  # the least score of a true box (YOLO's default), and of a candidate's (by hand)
_SUPPRESS, _THRESHOLDS = 0.5, np.linspace(0.5, 0.95, 10)  # IoU: PASCAL VOC's for one object, and COCO's
_MOST_BOXES, _FOLLOWED = 1000, 32  # of an image, for the score and for the loss. By hand: they bound time


def suppress(boxes: Boxes, least: float) -> Boxes:
    """Greedy non-maximum suppression within each class."""
    boxes = boxes.only(boxes.scores >= least)
    kept = np.ones(len(boxes.scores), bool)
    for row in range(len(kept)):
        if kept[row]:
            near = overlaps(boxes.corners[row : row + 1], boxes.corners[row + 1 :])[0] > _SUPPRESS
            kept[row + 1 :] &= ~(near & (boxes.classes[row + 1 :] == boxes.classes[row]))
    return boxes.only(kept)


class _Matches(NamedTuple):
    truth: Array
    found: Boxes
    hits: NDArray[np.bool_]  # [boxes found, thresholds]


def _match(truth: Boxes, found: Boxes) -> _Matches:
    overlap = overlaps(found.corners, truth.corners) * (found.classes[:, None] == truth.classes)
    hits = np.zeros((len(overlap), len(_THRESHOLDS)), bool)
    free = np.ones((len(_THRESHOLDS), len(truth.classes)), bool)
    for row in np.flatnonzero(overlap.max(1, initial=0) >= _THRESHOLDS[0]):
        offered = overlap[row] * free
        hits[row] = offered.max(1) >= _THRESHOLDS
        free[hits[row], offered.argmax(1)[hits[row]]] = False
    return _Matches(truth.classes, found, hits)


def _mean_precision(images: Sequence[_Matches], kept: Array) -> Array:
    """[thresholds]: the area under the kept images' interpolated precision curve, over the classes."""
    images = list(compress(images, kept))
    kinds, counts = np.unique(np.concatenate([image.truth for image in images]), return_counts=True)
    order = np.argsort(-np.concatenate([image.found.scores for image in images]), kind="stable")
    classes = np.concatenate([image.found.classes for image in images])[order]
    hits = np.concatenate([image.hits for image in images])[order]
    total = np.zeros(len(_THRESHOLDS))
    for kind, count in zip(kinds, counts, strict=True):
        own = hits[classes == kind]
        precision = own.cumsum(0) / np.arange(1, len(own) + 1)[:, None]
        total += (np.maximum.accumulate(precision[::-1])[::-1] * own).sum(0) / count
    return total / len(kinds)


class DetectionMetric(Metric):
    name = "detection"
    description = "mAP at IoU 0.5 lost, with the float model's boxes after suppression as the truth"
    power = 1
    same_shapes = False

    def __init__(self, evidence: Evidence) -> None:
        if (layout := find_layout(evidence)) is None:
            raise evidence.unfit("detection", "boxes of four coordinates with their scores")
        self._layout = layout
        self.outputs = tuple(filter(None, (layout.boxes, layout.scores, layout.classes)))

    def digest(self, batch: Batch, outputs: Tensors) -> list[tuple[Boxes, Boxes]]:
        images = self._layout.read(outputs, _MOST_BOXES)
        return [(suppress(x, _SURE), x.only(np.arange(len(x.scores))[:_FOLLOWED])) for x in images]

    def distance(self, batch: Batch, digest: list[tuple[Boxes, Boxes]], outputs: Tensors) -> float:
        # Each of the surest boxes is compared with its nearest counterpart, since their order may change.
        total = 0.0
        for (_, wanted), found in zip(digest, self._layout.read(outputs, 8 * _FOLLOWED), strict=True):
            scores = wanted.scores[:, None]
            costs = (scores - found.scores) ** 2 + scores * (1 - overlaps(wanted.corners, found.corners)) ** 2
            total += float(np.hstack([costs, scores + scores**2]).min(1).sum())
        return total / max(len(digest), 1)

    def observe(self, batch: Batch, digest: list[tuple[Boxes, Boxes]], outputs: Tensors) -> list[_Matches]:
        pairs = zip(digest, self._layout.read(outputs, _MOST_BOXES), strict=True)
        return [_match(truth, suppress(found, _FAINT)) for (truth, _), found in pairs]

    def score(self, observed: Sequence[list[_Matches]], samples: int) -> Score:
        images = [image for batch in observed for image in batch]
        objects = sum(len(image.truth) for image in images)
        if not objects:
            raise InputError(
                f"The float model finds nothing in the data with a score of {_SURE} or more, so there are no "
                "boxes to keep. Give images of what it detects, and check their preprocessing."
            )
        drop, error, groups = jackknife(lambda kept: 1 - _mean_precision(images, kept)[0], len(images))
        precision = _mean_precision(images, np.ones(len(images), bool))
        details = {"map_50": precision[0], "map_50_to_95": precision.mean(), "objects": objects}
        return bounded(drop, error, groups, samples, details, 0.0 if drop > 1e-9 else UNSEEN / objects)
