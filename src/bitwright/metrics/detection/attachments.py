"""What a detector gives with each box, such as a mask or keypoints, for the error metric to judge."""

import math

import numpy as np

from bitwright.metrics.base import Floats
from bitwright.metrics.detection.average_precision import DetectionMetric
from bitwright.metrics.detection.boxes import Boxes, overlaps
from bitwright.metrics.evidence import Evidence
from bitwright.metrics.signals.parts import Output, Pair, Part, holds_measures, spelled
from bitwright.metrics.signals.spread import Spread
from bitwright.records import Array, Batch, Tensors

# By hand: the IoU of one box in both models, the most channels of a row, and the most values of a mask.
_SAME, _MOST_CHANNELS, _MOST_VALUES, _MOST_BOXES = 0.75, 256, 4096, 1000
_MOST_COORDINATES = 1024  # by hand: a wider row is a mask. A whole body's keypoints take 399
_ENOUGH_OBJECTS = 8  # by hand: to tell from them in what units a keypoint follows its box
_FOLLOWS = 0.5  # by hand: the most of a channel's variance that is left, if it moves with its box


def _centres(boxes: Boxes) -> Floats:
    """[boxes, 2]"""
    return np.asarray((boxes.corners[:, :2] + boxes.corners[:, 2:]) / 2, np.float64)


def _slopes(centres: Floats, values: Array) -> Floats:
    """How each channel moves with its box, as [2, channels], from [boxes, 2] and [boxes, channels].

    A keypoint's x follows the box's x, and its y the box's y. A score or a mask's coefficient has zeros.
    """
    slopes = np.zeros((2, values.shape[1]))
    if len(values) < 2 or values.shape[1] > _MOST_COORDINATES:
        return slopes
    moves = centres - centres.mean(axis=0)
    deviations = values - values.mean(axis=0, dtype=np.float64)
    fitted = np.ones_like(slopes)
    if len(values) >= _ENOUGH_OBJECTS:
        fitted = moves.T @ deviations / np.maximum(np.square(moves).sum(axis=0), 1e-30)[:, None]
    left = np.square(deviations - moves.T[:, :, None] * fitted[:, None, :]).sum(axis=1)
    axes = left.argmin(axis=0)
    following = np.flatnonzero(left.min(axis=0) < _FOLLOWS * np.square(deviations).sum(axis=0))
    slopes[axes[following], following] = fitted[axes[following], following]
    return slopes


class Attached(Part):
    """The values of the objects that the float model finds, with keypoints measured from their box's centre.

    The empty rows and the objects' places in the picture would otherwise make up most of the spread. Where
    rows come in any number and order, each object's are found again by its box, and an object that is gone
    is left to the detection metric.
    """

    def __init__(self, name: str, evidence: Evidence, detector: DetectionMetric, anchored: bool) -> None:
        layout = detector.layout
        self._detector = detector
        self._output = name
        self._columns = layout.where("e") if name == layout.boxes else None
        self.name = name if self._columns is None else spelled(name, self._columns)
        self.outputs = (name,)
        self.same_shapes = anchored
        self.smooth = holds_measures(name, evidence)
        images = [x for each in map(self.digest, evidence.batches, evidence.outputs) for x in each]
        centres = np.concatenate([_centres(boxes) for boxes, _ in images])
        values = np.concatenate([own for _, own in images])
        self.objects = len(values)
        """In the evidence."""
        if self.smooth:
            self._slopes = _slopes(centres, values)
            self.spread = Spread.of(self._table(values, centres))

    def _values(self, outputs: Tensors, boxes: Boxes) -> Array:
        """[boxes, values]."""
        table, array = self._detector.layout.table(outputs), outputs[self._output]
        if self._columns is not None:
            return table[np.divmod(boxes.places, max(table.shape[1], 1))][:, self._columns]
        width = math.prod(array.shape[outputs[self._detector.layout.boxes].ndim - 1 :])
        rows = array.reshape(math.prod(table.shape[:2]), width)
        return rows[boxes.places, :: 2 * (width // _MOST_VALUES) + 1]  # odd, so as not to follow a column

    def _table(self, values: Array, centres: Floats) -> Array:
        """[rows, channels], from [boxes, values]. A mask's pixels are one channel."""
        if self.smooth and self._slopes.any():
            return np.asarray(values - centres @ self._slopes)
        return values if values.shape[1] <= _MOST_CHANNELS else values.reshape(-1, 1)

    def digest(self, batch: Batch, outputs: Tensors) -> list[tuple[Boxes, Array]]:
        return [(boxes, self._values(outputs, boxes)) for boxes in self._detector.objects(batch, outputs)]

    def _counterparts(self, batch: Batch, truths: list[Boxes], outputs: Tensors) -> list[tuple[Array, Boxes]]:
        """For each picture: which of its [true boxes] the outputs still hold, and those boxes there."""
        if self.same_shapes:
            return [(np.ones(len(truth.scores), bool), truth) for truth in truths]
        counterparts = []
        images = self._detector.layout.read(outputs, _MOST_BOXES, batch.size)
        for truth, found in zip(truths, images, strict=True):
            overlap = overlaps(truth.corners, found.corners) * (truth.classes[:, None] == found.classes)
            matched = overlap.max(1, initial=0) >= _SAME
            likeness = (overlap - np.abs(truth.scores[:, None] - found.scores))[matched]
            counterparts.append((matched, found.only(likeness.argmax(1) if matched.any() else slice(0))))
        return counterparts

    def pair(self, batch: Batch, digest: list[tuple[Boxes, Array]], outputs: Tensors) -> Pair:
        pairs = []
        counterparts = self._counterparts(batch, [truth for truth, _ in digest], outputs)
        for picture, (matched, nearest) in enumerate(counterparts):
            truth, values = digest[picture]
            centres = _centres(truth)[matched]
            wanted = self._table(values[matched], centres)
            found = self._table(self._values(outputs, nearest), centres)
            pairs.append((wanted, found, np.full(len(wanted), picture)))
        return Pair(*map(np.concatenate, zip(*pairs, strict=True)))


def attachments(detector: DetectionMetric, evidence: Evidence, others: list[str]) -> list[Part]:
    """The extra columns of the boxes' output, and those of the other outputs that have a row for each box."""
    layout = detector.layout
    boxes = evidence.all_of(layout.boxes)
    picked = "k" in layout.columns or layout.classes or layout.count or boxes[0].ndim == 2
    anchored = not (picked or {"NonMaxSuppression", "TopK"} & evidence.signature.operators)

    def goes_with_boxes(name: str) -> bool:
        if layout.channels_first and layout.scores is None:  # its rows lie along the last axis
            return False
        pairs = zip(evidence.all_of(name), boxes, strict=True)
        return all(own.shape[: theirs.ndim - 1] == theirs.shape[:-1] for own, theirs in pairs)

    extra = [layout.boxes] * ("e" in layout.columns)
    names = [*extra, *filter(goes_with_boxes, others)]
    parts = [Attached(name, evidence, detector, anchored) for name in names]
    if anchored and parts and parts[0].objects < 2:  # too few to take a spread from
        axis = 1 if layout.channels_first else -1
        return [Output(name, evidence, layout.where("e"), axis) for name in extra]
    return list(parts)
