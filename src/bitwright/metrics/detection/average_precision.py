"""Detectors: mean average precision lost, with the float model's boxes as the truth."""

from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import logit

from bitwright.metrics.base import UNSEEN, Floats, Metric, bounded, jackknife
from bitwright.metrics.detection.box_layouts import find_layout
from bitwright.metrics.detection.boxes import Boxes, overlaps
from bitwright.metrics.evidence import Evidence
from bitwright.records import Array, Batch, Score, Tensors
from bitwright.support.errors import InputError

_SURE, _FAINT = 0.25, 0.05  # the least score of a true box (YOLO's default), and of a candidate's (by hand)
_SUPPRESS, _THRESHOLDS = 0.5, np.linspace(0.5, 0.95, 10)  # IoU: PASCAL VOC's for one object, and COCO's
_MOST_BOXES, _FOLLOWED = 1000, 32  # of an image, for the score and for the loss. By hand: they bound time
_HIGHEST_CUTOFF = 0.5  # by hand: detectors' own thresholds are no higher
_BAND = 1.5  # in logits over that threshold, where boxes show how scores move. By simulation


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
    truth: Boxes
    found: Boxes
    hits: NDArray[np.bool_]  # [boxes found, thresholds]
    answers: Floats  # [true boxes]: the score of the box that matched each at the first threshold, or NaN


def _match(truth: Boxes, found: Boxes) -> _Matches:
    overlap = overlaps(found.corners, truth.corners) * (found.classes[:, None] == truth.classes)
    hits, answers = np.zeros((len(overlap), len(_THRESHOLDS)), bool), np.full(len(truth.scores), np.nan)
    free = np.ones((len(_THRESHOLDS), len(truth.classes)), bool)
    for row in np.flatnonzero(overlap.max(1, initial=0) >= _THRESHOLDS[0]):
        offered = overlap[row] * free
        hits[row] = offered.max(1) >= _THRESHOLDS
        free[hits[row], offered.argmax(1)[hits[row]]] = False
        if hits[row, 0]:
            answers[offered[0].argmax()] = found.scores[row]
    return _Matches(truth, found, hits, answers)


def _cutoff(scores: Floats) -> float:
    """The threshold that a detector applied for itself, from the scores that it let through; 0 if none."""
    lowest = float(scores.min(initial=_HIGHEST_CUTOFF, where=scores > 0))
    return lowest if lowest > _FAINT else 0.0


def _without_close_calls(images: Sequence[_Matches], cutoff: float) -> tuple[list[_Matches], Floats]:
    """The images without the true boxes that slipped under the threshold, and how many to expect in each.

    Few slip, so counting them is noisy. Each box in a band over the threshold instead adds the chance that
    its own fall would have taken it under, had it stood anywhere in the band.
    """
    heights, falls = [], []
    for image in images:
        before, after = (logit(x.clip(1e-6, 1 - 1e-6)) for x in (image.truth.scores, image.answers))
        heights.append(before - logit(cutoff))
        falls.append((before - after)[(heights[-1] < _BAND) & ~np.isnan(after)])
    moves = np.concatenate(falls)
    reach = min(3 * float(np.sqrt(moves @ moves / max(len(moves), 1))), _BAND / 3)
    slipped = (np.isnan(image.answers) & (over < reach) for image, over in zip(images, heights, strict=True))
    kept = [image._replace(truth=image.truth.only(~out)) for image, out in zip(images, slipped, strict=True)]
    return kept, np.array([(fall / _BAND).clip(0, 1).sum() for fall in falls])


def _mean_precision(images: Sequence[_Matches], kept: Array) -> Array:
    """[thresholds]: the area under the kept images' interpolated precision curve, over the classes."""
    images = list(compress(images, kept))
    kinds, counts = np.unique(np.concatenate([image.truth.classes for image in images]), return_counts=True)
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
    power, gain = 1, 0.5

    def __init__(self, evidence: Evidence) -> None:
        if (layout := find_layout(evidence)) is None:
            raise evidence.unfit("detection", "boxes of four coordinates with their scores")
        self.layout, self.outputs, self.any_shape = layout, layout.outputs, layout.outputs
        seen = (self._read(*pair) for pair in zip(evidence.batches, evidence.outputs, strict=True))
        self._cutoff = _cutoff(np.concatenate([image.scores for images in seen for image in images]))

    def _read(self, batch: Batch, outputs: Tensors, most: int = _MOST_BOXES) -> list[Boxes]:
        return self.layout.read(outputs, most, batch.size)

    def objects(self, batch: Batch, outputs: Tensors) -> list[Boxes]:
        """What the float model finds in each image."""
        return [suppress(image, _SURE) for image in self._read(batch, outputs)]

    def digest(self, batch: Batch, outputs: Tensors) -> list[tuple[Boxes, Boxes]]:
        return list(zip(self.objects(batch, outputs), self._read(batch, outputs, _FOLLOWED), strict=True))

    def distance(self, batch: Batch, digest: list[tuple[Boxes, Boxes]], outputs: Tensors) -> float:
        # Each of the surest boxes is compared with its nearest counterpart, since their order may change.
        # One that is gone has lost only as much as took it under the detector's own threshold.
        total = 0.0
        for (_, wanted), found in zip(digest, self._read(batch, outputs, 8 * _FOLLOWED), strict=True):
            scores = wanted.scores[:, None]
            costs = (scores - found.scores) ** 2 + scores * (1 - overlaps(wanted.corners, found.corners)) ** 2
            total += float(np.hstack([costs, np.maximum(scores - self._cutoff, 0) ** 2]).min(1).sum())
        return total / max(len(digest), 1)

    def observe(self, batch: Batch, digest: list[tuple[Boxes, Boxes]], outputs: Tensors) -> list[_Matches]:
        pairs = zip(digest, self._read(batch, outputs), strict=True)
        return [_match(truth, suppress(found, _FAINT)) for (truth, _), found in pairs]

    def score(self, observed: Sequence[list[_Matches]], samples: int) -> Score:
        images = [image for batch in observed for image in batch]
        scores, everything = np.concatenate([x.truth.scores for x in images]), np.ones(len(images), bool)
        if not len(scores):
            raise InputError(
                f"The float model finds nothing in the data with a score of {_SURE} or more, so there are no "
                "boxes to keep. Give images of what it detects, and check their preprocessing."
            )
        precision, slips = _mean_precision(images, everything), np.zeros(len(images))
        details = {"map_50": precision[0], "map_50_to_95": precision.mean(), "objects": len(scores)}
        counts = np.array([len(image.truth.scores) for image in images])
        if self._cutoff:
            images, slips = _without_close_calls(images, min(self._cutoff, scores.min()))

        def lost(kept: NDArray[np.bool_]) -> float:
            return float(1 - _mean_precision(images, kept)[0] + slips[kept].sum() / counts[kept].sum())

        drop, error, groups = jackknife(lost, len(images))
        return bounded(drop, error, groups, samples, details, 0.0 if drop > 1e-9 else UNSEEN / len(scores))
