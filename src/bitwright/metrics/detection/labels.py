"""Scores a detector and its float model on the user's own boxes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bitwright.metrics.detection.box_layouts import pooled_boxes
from bitwright.metrics.detection.boxes import Boxes, BoxLayout
from bitwright.metrics.detection.matching import Matches, match, mean_average_precision
from bitwright.metrics.evidence import IMAGE_CHANNELS, Evidence
from bitwright.records import Batch
from bitwright.records.objects import UNLABELLED, holds_objects

_MOST_SHARE = 2  # boxes whose median coordinate is larger are in pixels


class Labelled(NamedTuple):
    """Both models' boxes in one image, matched to its labels."""

    in_float: Matches
    in_candidate: Matches


class BoxLabels:
    """Brings a batch's labels into the model's own units and numbers of classes."""

    def __init__(self, layout: BoxLayout, evidence: Evidence) -> None:
        boxes, _ = pooled_boxes(layout, evidence)
        used = np.abs(boxes[boxes != 0])
        self._in_pixels = bool(used.size and np.median(used) > _MOST_SHARE)
        # The layout leaves the background out of its count, and a model's own names for its classes do not.
        self._first_class = int(layout.background == 0 and bool(evidence.class_names))

    def matched(self, batch: Batch, row: int, in_float: Boxes, in_candidate: Boxes) -> Labelled | None:
        """Match both models' boxes to the labels of the image in this row of a batch, if it has any."""
        size = _input_size(batch)
        if batch.label is None or not holds_objects(batch.label) or size is None or row >= len(batch.label):
            return None
        objects = batch.label[row].astype(np.float64)
        objects = objects[~np.isnan(objects[:, 0])]
        if UNLABELLED in objects[:, 0]:
            return None
        corners = objects[:, 1:] * np.tile(size, 2) if self._in_pixels else objects[:, 1:]
        classes = objects[:, 0].astype(np.int64) - self._first_class
        truth = Boxes(corners, np.ones(len(objects)), classes, np.arange(len(objects)))
        return Labelled(match(truth, in_float), match(truth, in_candidate))


def _input_size(batch: Batch) -> tuple[int, int] | None:
    """The width and the height of its images."""
    for array in batch.inputs.values():
        if array.ndim == 4 and array.shape[1] in IMAGE_CHANNELS:
            return array.shape[3], array.shape[2]
        if array.ndim == 4 and array.shape[3] in IMAGE_CHANNELS:
            return array.shape[2], array.shape[1]
    return None


def scores_on_labels(images: Sequence[Labelled | None]) -> dict[str, float]:
    """Compute both models' mAP, by its keys in the report. There is none if no image has an object."""
    labelled = [image for image in images if image]
    if not any(len(image.in_float.truth.classes) for image in labelled):
        return {}
    in_float = mean_average_precision([image.in_float for image in labelled])
    in_candidate = mean_average_precision([image.in_candidate for image in labelled])
    return {
        "float_label_map_50": in_float[0],
        "label_map_50": in_candidate[0],
        "float_label_map_50_to_95": in_float.mean(),
        "label_map_50_to_95": in_candidate.mean(),
    }
