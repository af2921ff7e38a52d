"""What a detector gives with each box, such as a mask or keypoints, as parts for the error metric."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bitwright.metrics.arrays import Flags, Floats
from bitwright.metrics.detection.average_precision import DetectionMetric
from bitwright.metrics.detection.boxes import Boxes, BoxLayout, overlaps
from bitwright.metrics.evidence import Evidence
from bitwright.metrics.signals.parts import Output, Pair, Part, holds_measures, name_of_columns
from bitwright.metrics.signals.spread import Spread
from bitwright.records import Array, Batch, Tensors

_SAME_BOX = 0.75  # the least IoU of one object's box in the two models. By hand
_MOST_BOXES = 1000  # of an image, among which it is looked for. By hand
_MOST_CHANNELS = 256  # of a row; the values of a wider one count as one channel. By hand
_MOST_VALUES = 4096  # of a mask; a larger one is thinned out. By hand
_MOST_COORDINATES = 1024  # by hand: a wider row is a mask. A whole body's keypoints take 399
_ENOUGH_OBJECTS = 8  # by hand: to tell from them in what units a keypoint follows its box
_FOLLOWS = 0.5  # by hand: the most of a channel's variance that is left, if it moves with its box


class _Objects(NamedTuple):
    """What the float model finds in one image."""

    boxes: Boxes
    values: Array  # [boxes, values]


def _centres(boxes: Boxes) -> Floats:
    """Give the centre of each box, [boxes, 2]."""
    return np.asarray((boxes.corners[:, :2] + boxes.corners[:, 2:]) / 2, np.float64)


def _slopes(centres: Floats, values: Array) -> Floats:
    """Fit how each channel moves with its box.

    A keypoint's x follows the box's x, and its y the box's y. A score or a mask's coefficient has zeros.

    Args:
        centres: [boxes, 2].
        values: [boxes, channels].

    Returns:
        [2, channels], with at most one slope for each channel.
    """
    slopes = np.zeros((2, values.shape[1]))
    if len(values) < 2 or values.shape[1] > _MOST_COORDINATES:
        return slopes
    moves = centres - centres.mean(axis=0)
    deviations = values - values.mean(axis=0, dtype=np.float64)
    fitted = np.ones_like(slopes)
    if len(values) >= _ENOUGH_OBJECTS:
        fitted = moves.T @ deviations / np.maximum(np.square(moves).sum(axis=0), 1e-30)[:, None]

    explained = moves.T[:, :, None] * fitted[:, None, :]  # [2, boxes, channels]
    unexplained = np.square(deviations - explained).sum(axis=1)
    following = np.flatnonzero(unexplained.min(axis=0) < _FOLLOWS * np.square(deviations).sum(axis=0))
    axes = unexplained.argmin(axis=0)[following]
    slopes[axes, following] = fitted[axes, following]
    return slopes


def _find_again(truth: Boxes, candidate: Boxes) -> tuple[Flags, Boxes]:
    """Flag the [true boxes] that the candidate still has, and give its own box for each of those."""
    same_class = truth.classes[:, None] == candidate.classes
    overlap = overlaps(truth.corners, candidate.corners) * same_class
    is_found = overlap.max(1, initial=0) >= _SAME_BOX
    if not is_found.any():
        return is_found, candidate.only(slice(0))
    likeness = overlap - np.abs(truth.scores[:, None] - candidate.scores)
    return is_found, candidate.only(likeness[is_found].argmax(1))


class Attached(Part[list[_Objects]]):
    """The values of the objects that the float model finds, with keypoints measured from their box's centre.

    The empty rows and the objects' places in the picture would otherwise make up most of the spread. Where
    rows come in any number and order, each object's are found again by its box, and an object that is gone
    is left to the detection metric.

    Args:
        name: The output. Of the boxes' own output, only the extra columns are read.
        evidence: A few runs of the float model.
        detector: The metric of the boxes.
        anchored: Whether each row always stands for the same anchor.
    """

    def __init__(self, name: str, evidence: Evidence, detector: DetectionMetric, anchored: bool) -> None:
        self.name = name
        self.outputs = (name,)
        self.same_shapes = anchored
        self.smooth = holds_measures(name, evidence)
        self._detector = detector
        self._columns = None
        if name == detector.layout.boxes:
            self._columns = detector.layout.where("e")
            self.name = name_of_columns(name, self._columns)

        images = []
        for batch, outputs in evidence.results():
            images += self.digest(batch, outputs)
        centres = np.concatenate([_centres(image.boxes) for image in images])
        values = np.concatenate([image.values for image in images])
        self.objects_seen = len(values)
        if self.smooth:
            self._slopes = _slopes(centres, values)
            self.spread = Spread.of(self._table(values, centres))

    def _values(self, outputs: Tensors, boxes: Boxes) -> Array:
        """Read what goes with these boxes, [boxes, values]."""
        layout = self._detector.layout
        table = layout.table(outputs)
        if self._columns is not None:
            images, rows = np.divmod(boxes.places, max(table.shape[1], 1))
            return np.asarray(table[images, rows][:, self._columns])
        array = outputs[self.outputs[0]]
        leading_axes = outputs[layout.boxes].ndim - 1
        width = math.prod(array.shape[leading_axes:])
        step = 2 * (width // _MOST_VALUES) + 1  # odd, so as not to follow a column of a mask
        return array.reshape(math.prod(table.shape[:2]), width)[boxes.places, ::step]

    def _table(self, values: Array, centres: Floats) -> Array:
        """Turn [boxes, values] into [rows, channels]. A mask's pixels are one channel."""
        if self.smooth and self._slopes.any():
            return np.asarray(values - centres @ self._slopes)
        if values.shape[1] > _MOST_CHANNELS:
            return values.reshape(-1, 1)
        return values

    def digest(self, batch: Batch, outputs: Tensors) -> list[_Objects]:
        images = self._detector.objects(batch, outputs)
        return [_Objects(boxes, self._values(outputs, boxes)) for boxes in images]

    def _counterparts(self, batch: Batch, truths: list[Boxes], outputs: Tensors) -> list[tuple[Flags, Boxes]]:
        """For each picture, flag the [true boxes] that the outputs still hold, and give those boxes there."""
        if self.same_shapes:
            return [(np.ones(len(truth.scores), bool), truth) for truth in truths]
        images = self._detector.layout.read(outputs, _MOST_BOXES, batch.size)
        return [_find_again(truth, candidate) for truth, candidate in zip(truths, images, strict=True)]

    def pair(self, batch: Batch, digest: list[_Objects], outputs: Tensors) -> Pair:
        counterparts = self._counterparts(batch, [image.boxes for image in digest], outputs)
        pairs = []
        for picture, (is_found, boxes) in enumerate(counterparts):
            image = digest[picture]
            centres = _centres(image.boxes)[is_found]
            baseline = self._table(image.values[is_found], centres)
            candidate = self._table(self._values(outputs, boxes), centres)
            pairs.append(Pair(baseline, candidate, np.full(len(baseline), picture)))
        return Pair._make(np.concatenate(field) for field in zip(*pairs, strict=True))


def attachments(detector: DetectionMetric, evidence: Evidence, others: Sequence[str]) -> Sequence[Part]:
    """Make the parts for what a detector gives with each box.

    Args:
        detector: The metric of the boxes.
        evidence: A few runs of the float model.
        others: The names of the outputs that no metric reads.

    Returns:
        A part for the extra columns of the boxes' output, and one for each other with a row for each box.
    """
    layout = detector.layout
    with_extra_columns = [layout.boxes] if "e" in layout.columns else []
    with_rows = [name for name in others if _has_row_for_each_box(name, layout, evidence)]
    anchored = _is_anchored(layout, evidence)
    parts = [Attached(name, evidence, detector, anchored) for name in with_extra_columns + with_rows]
    if anchored and parts and parts[0].objects_seen < 2:  # too few to take a spread from
        axis = 1 if layout.channels_first else -1
        return [Output(name, evidence, layout.where("e"), axis) for name in with_extra_columns]
    return parts


def _is_anchored(layout: BoxLayout, evidence: Evidence) -> bool:
    """Tell whether the model gives a row for every anchor, and does not pick its rows."""
    if "k" in layout.columns or layout.classes or layout.count or evidence.outputs[0][layout.boxes].ndim == 2:
        return False
    return evidence.signature.operators.isdisjoint({"NonMaxSuppression", "TopK"})


def _has_row_for_each_box(name: str, layout: BoxLayout, evidence: Evidence) -> bool:
    if layout.channels_first and layout.scores is None:  # the boxes lie along the last axis
        return False
    for outputs in evidence.outputs:
        grid = outputs[layout.boxes].shape[:-1]
        if outputs[name].shape[: len(grid)] != grid:
            return False
    return True
