"""What a detector gives with each box, such as a mask or keypoints, for the error metric to judge."""

import math

import numpy as np

from bitwright.metrics.boxes import Boxes, overlaps
from bitwright.metrics.detection import DetectionMetric
from bitwright.metrics.error import Output, Pair, Part, spelled
from bitwright.metrics.evidence import Evidence
from bitwright.metrics.spread import Spread
from bitwright.records import Array, Batch, Tensors

# By hand: the IoU of one box in both models, the most channels of a row, and the most values of a mask.
_SAME, _MOST_CHANNELS, _MOST_VALUES, _MOST_BOXES = 0.75, 256, 4096, 1000


class Attached(Part):
    """Rows come in any number and order, so each object's are found again by its box.

    An object that is gone is left to the detection metric.
    """

    same_shapes = False

    def __init__(self, name: str, evidence: Evidence, detector: DetectionMetric) -> None:
        self._detector, self._output, layout = detector, name, detector.layout
        self._columns = layout.where("e") if name == layout.boxes else None
        self.name, self.outputs = name if self._columns is None else spelled(name, self._columns), (name,)
        self.smooth = evidence.outputs[0][name].dtype.kind == "f"
        if self.smooth:
            digests = map(self.digest, evidence.batches, evidence.outputs)
            self.spread = Spread.of(_channels(np.concatenate([x for each in digests for _, x in each])))

    def _values(self, outputs: Tensors, boxes: Boxes) -> Array:
        """[boxes, values]."""
        table, array = self._detector.layout.table(outputs), outputs[self._output]
        if self._columns is not None:
            return table[np.divmod(boxes.places, max(table.shape[1], 1))][:, self._columns]
        width = math.prod(array.shape[outputs[self._detector.layout.boxes].ndim - 1 :])
        rows = array.reshape(math.prod(table.shape[:2]), width)
        return rows[boxes.places, :: 2 * (width // _MOST_VALUES) + 1]  # odd, so as not to follow a column

    def digest(self, batch: Batch, outputs: Tensors) -> list[tuple[Boxes, Array]]:
        return [(boxes, self._values(outputs, boxes)) for boxes in self._detector.objects(batch, outputs)]

    def pair(self, batch: Batch, digest: list[tuple[Boxes, Array]], outputs: Tensors) -> Pair:
        pairs, images = [], self._detector.layout.read(outputs, _MOST_BOXES, batch.size)
        for picture, ((truth, values), found) in enumerate(zip(digest, images, strict=True)):
            overlap = overlaps(truth.corners, found.corners) * (truth.classes[:, None] == found.classes)
            matched = overlap.max(1, initial=0) >= _SAME
            likeness = (overlap - np.abs(truth.scores[:, None] - found.scores))[matched]
            nearest = found.only(likeness.argmax(1) if matched.any() else slice(0))
            wanted = _channels(values[matched])
            pairs.append((wanted, _channels(self._values(outputs, nearest)), np.full(len(wanted), picture)))
        return Pair(*map(np.concatenate, zip(*pairs, strict=True)))


def _channels(values: Array) -> Array:
    return values if values.shape[1] <= _MOST_CHANNELS else values.reshape(-1, 1)


def attachments(detector: DetectionMetric, evidence: Evidence, others: list[str]) -> list[Part]:
    """The extra columns of the boxes' output, and those of the other outputs that have a row for each box."""
    layout, boxes = detector.layout, evidence.all_of(detector.layout.boxes)
    extra = [layout.boxes] * ("e" in layout.columns)
    picked = "k" in layout.columns or layout.classes or layout.count or boxes[0].ndim == 2
    if not (
        picked or {"NonMaxSuppression", "TopK"} & evidence.signature.operators
    ):  # anchors keep their places
        return [
            Output(name, evidence, layout.where("e"), 1 if layout.channels_first else -1) for name in extra
        ]

    def goes_with_boxes(name: str) -> bool:
        return all(
            x.shape[: y.ndim - 1] == y.shape[:-1] for x, y in zip(evidence.all_of(name), boxes, strict=True)
        )

    return [Attached(name, evidence, detector) for name in (*extra, *filter(goes_with_boxes, others))]
