"""Detectors: the mean average precision lost, estimated from the float model's boxes and their scores."""

import math
from collections.abc import Sequence
from itertools import chain, compress
from typing import NamedTuple

import numpy as np
from scipy.special import logit

from bitwright.metrics.arrays import Flags, Floats
from bitwright.metrics.base import Metric
from bitwright.metrics.bounds import UNSEEN, bounded_score, jackknife
from bitwright.metrics.detection.box_layouts import find_layout
from bitwright.metrics.detection.boxes import SAME_OBJECT, Boxes, overlaps
from bitwright.metrics.detection.expected import Rankings, expected_share_lost, rank
from bitwright.metrics.detection.labels import BoxLabels, Labelled, scores_on_labels
from bitwright.metrics.detection.matching import Matches, match, mean_average_precision
from bitwright.metrics.evidence import Evidence
from bitwright.records import Batch, Score, Tensors
from bitwright.support.errors import InputError

_SURE = 0.25  # the least score of a true box: YOLO's default
_FAINT = 0.05  # the least score of a box that counts at all. By hand
_FAINTEST = 0.02  # and of the candidate's box that may stand for it, so that a small fall is no loss. By hand
_MOST_BOXES = 1000  # of an image, for the score. By hand: it bounds the time
_FOLLOWED = 32  # of the float model's boxes in an image, for the loss. By hand: it bounds the time
_SEARCHED = 8 * _FOLLOWED  # of the candidate's boxes, among which those are looked for. By hand
_HIGHEST_CUTOFF = 0.5  # by hand: detectors' own thresholds are no higher
_BAND = 1.5  # in logits over that threshold, where boxes show how scores move. By simulation
_SLIP_DEVIATIONS = 3  # of those moves: a lost box that stood so near the threshold has slipped. By hand
_MOST_SLIP = _BAND / 3  # in logits: the furthest that it may have stood. By hand


class _FloatImage(NamedTuple):
    """What the float model finds in one image."""

    detections: Boxes  # after suppression: what the score counts
    surest: Boxes  # before it: what the loss follows


class _Observed(NamedTuple):
    """Of one image."""

    in_float: Boxes
    in_candidate: Boxes
    matches: Matches  # with the float model's sure boxes as the truth
    labelled: Labelled | None


def _scoring(boxes: Boxes, least_score: float) -> Boxes:
    return boxes.only(boxes.scores >= least_score)


def _suppress(boxes: Boxes, least_score: float) -> Boxes:
    """Apply greedy non-maximum suppression within each class."""
    boxes = _scoring(boxes, least_score)
    kept = np.ones(len(boxes.scores), bool)
    for row in range(len(kept)):
        if kept[row]:
            later = slice(row + 1, None)
            is_near = overlaps(boxes.corners[row : row + 1], boxes.corners[later])[0] > SAME_OBJECT
            kept[later] &= ~(is_near & (boxes.classes[later] == boxes.classes[row]))
    return boxes.only(kept)


def _own_cutoff(scores: Floats) -> float:
    """Infer the threshold that a detector applied itself from the scores that it let through, or give 0."""
    lowest = float(scores.min(initial=_HIGHEST_CUTOFF, where=scores > 0))
    return lowest if lowest > _FAINT else 0.0


def _logits(scores: Floats) -> Floats:
    return np.asarray(logit(scores.clip(1e-6, 1 - 1e-6)))


def _smooth_slips(images: Sequence[Matches], cutoff: float) -> tuple[list[Flags], Floats]:
    """Find the true boxes that slipped under the detector's own threshold, and the number to expect.

    Few slip, so counting them is noisy. Each box in a band over the threshold instead adds the chance that
    its own fall would have taken it under, had it stood anywhere in the band. A `cutoff` of 0 means none.

    Returns:
        Which of each image's true boxes slipped, and how many to expect in each, [images].
    """
    if not cutoff:
        return [np.zeros(len(image.truth.scores), bool) for image in images], np.zeros(len(images))
    cutoff = min(image.truth.scores.min(initial=cutoff) for image in images)

    heights = []  # over the threshold, in logits
    falls = []
    for image in images:
        before = _logits(image.truth.scores)
        after = _logits(image.new_scores)
        height = before - logit(cutoff)
        heights.append(height)
        falls.append((before - after)[(height < _BAND) & ~np.isnan(after)])
    all_falls = np.concatenate(falls)
    usual_fall = float(np.sqrt(all_falls @ all_falls / max(len(all_falls), 1)))
    reach = min(_SLIP_DEVIATIONS * usual_fall, _MOST_SLIP)

    slipped = []
    for image, height in zip(images, heights, strict=True):
        slipped.append(np.isnan(image.new_scores) & (height < reach))
    expected_slips = np.array([(fall / _BAND).clip(0, 1).sum() for fall in falls])
    return slipped, expected_slips


class DetectionMetric(Metric[list[_FloatImage], list[_Observed]]):
    """Compares the objects that the two models find, in whatever number and order they come.

    Raises:
        InputError: If the outputs have none of the known layouts of boxes.
    """

    name = "detection"
    description = "the mAP at IoU 0.5 that is estimated to be lost, from the float model's boxes and scores"
    power = 1
    gain = 0.5

    def __init__(self, evidence: Evidence) -> None:
        layout = find_layout(evidence)
        if layout is None:
            raise evidence.unfit("detection", "boxes of four coordinates with their scores")
        self.layout = layout
        self.outputs = layout.outputs
        self.any_shape = layout.outputs
        scores = []
        for batch, outputs in evidence.results():
            scores += [image.scores for image in self._read(batch, outputs)]
        self._cutoff = _own_cutoff(np.concatenate(scores))
        self._labels = BoxLabels(layout, evidence)

    def _read(self, batch: Batch, outputs: Tensors, most: int = _MOST_BOXES) -> list[Boxes]:
        return self.layout.read(outputs, most, batch.size)

    def objects(self, batch: Batch, outputs: Tensors) -> list[Boxes]:
        """List the true boxes of each image: the float model's sure ones, after suppression."""
        return [_suppress(image, _SURE) for image in self._read(batch, outputs)]

    def digest(self, batch: Batch, outputs: Tensors) -> list[_FloatImage]:
        images = self._read(batch, outputs)
        return [_FloatImage(_suppress(image, _FAINT), image.only(slice(_FOLLOWED))) for image in images]

    def distance(self, batch: Batch, digest: list[_FloatImage], outputs: Tensors) -> float:
        """Compare each of the surest boxes with its nearest counterpart, since their order may change."""
        total = 0.0
        cutoff = self.layout.chances(np.array(self._cutoff))
        for image, candidate in zip(digest, self._read(batch, outputs, _SEARCHED), strict=True):
            before = self.layout.chances(image.surest.scores)[:, None]
            after = self.layout.chances(candidate.scores)
            overlap = overlaps(image.surest.corners, candidate.corners)
            costs = (before - after) ** 2 + before * (1 - overlap) ** 2
            # A box that is gone has lost only as much as took it under the detector's own threshold.
            cost_if_gone = np.maximum(before - cutoff, 0) ** 2
            total += float(np.hstack([costs, cost_if_gone]).min(1).sum())
        return total / max(len(digest), 1)

    def observe(self, batch: Batch, digest: list[_FloatImage], outputs: Tensors) -> list[_Observed]:
        observed = []
        for row, (image, candidate) in enumerate(zip(digest, self._read(batch, outputs), strict=True)):
            in_float = image.detections
            in_candidate = _suppress(candidate, _FAINTEST)
            detections = _scoring(in_candidate, _FAINT)
            matches = match(_scoring(in_float, _SURE), detections)
            labelled = self._labels.matched(batch, row, in_float, detections)
            observed.append(_Observed(in_float, in_candidate, matches, labelled))
        return observed

    def score(self, observed: Sequence[list[_Observed]], samples: int) -> Score:
        images = list(chain.from_iterable(observed))
        matches = [image.matches for image in images]
        object_counts = np.array([len(image.truth.scores) for image in matches])
        objects = int(object_counts.sum())
        if not objects:
            raise InputError(
                f"The float model finds nothing in the data with a score of {_SURE} or more, so there are no "
                "boxes to keep. Give images of what it detects, and check their preprocessing."
            )
        precision = mean_average_precision(matches)
        details = {"map_50": precision[0], "map_50_to_95": precision.mean(), "objects": objects}
        details |= scores_on_labels([image.labelled for image in images])

        slipped, slips = _smooth_slips(matches, self._cutoff)
        rankings = [self._ranked(image, flags) for image, flags in zip(images, slipped, strict=True)]

        def share_lost(kept: Flags) -> float:
            share_slipped = slips[kept].sum() / max(object_counts[kept].sum(), 1)
            return expected_share_lost(list(compress(rankings, kept))) + float(share_slipped)

        estimate = jackknife(share_lost, len(images))
        # A drop of under a few objects' worth shows nothing of how often one is lost outright.
        slack = UNSEEN / objects * math.exp(-max(estimate.value, 0) * objects)
        return bounded_score(estimate, samples, details, slack)

    def _ranked(self, image: _Observed, has_slipped: Flags) -> Rankings:
        """Leave out the sure boxes that slipped, which lead the float model's."""
        rows = np.delete(np.arange(len(image.in_float.scores)), np.flatnonzero(has_slipped))
        in_float = image.in_float.only(rows)
        return rank(in_float, self.layout.chances(in_float.scores), image.in_candidate)
