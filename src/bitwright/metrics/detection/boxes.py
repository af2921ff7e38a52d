"""Scored boxes, and how to read them out of a detector's outputs."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from scipy.special import expit, softmax

from bitwright.metrics.arrays import require_finite
from bitwright.records import Array, Tensors

SAME_OBJECT = 0.5  # the IoU from which two boxes stand for one object: PASCAL VOC's
_NO_PICTURE = -1  # owns the rows that hold no object
# A detector with a background class learns from the background at a fraction of its real weight, a tenth in
# DETR (Carion et al. 2020). So its scores overstate the odds of an object by this factor.
_BACKGROUND_ODDS = 10


class Boxes(NamedTuple):
    """One image's boxes, the surest first."""

    corners: Array  # [boxes, 4]
    scores: Array  # [boxes]
    classes: Array  # [boxes]
    places: Array  # [boxes]: their rows in the output, counted through the whole batch

    def only(self, rows: Array | slice) -> "Boxes":
        """Keep some of the boxes, given by their indices or by flags."""
        return Boxes._make(field[rows] for field in self)


def _areas(corners: Array) -> Array:
    return np.asarray(np.maximum(corners[:, 2:] - corners[:, :2], 0).prod(-1))


def overlaps(left: Array, right: Array) -> Array:
    """Compute the IoU of [m, 4] and [n, 4] corners, as [m, n]. Two empty boxes in one place have 1."""
    low = np.maximum(left[:, None, :2], right[None, :, :2])
    high = np.minimum(left[:, None, 2:], right[None, :, 2:])
    intersection = np.maximum(high - low, 0).prod(-1)
    union = _areas(left)[:, None] + _areas(right)[None] - intersection
    are_equal = (left[:, None] == right[None]).all(-1)
    return np.asarray(np.where(union > 0, intersection / np.maximum(union, 1e-300), are_equal))


@dataclass(frozen=True)
class BoxLayout:
    """Where a detector's outputs hold what.

    Attributes:
        boxes: The name of the output with the boxes.
        columns: A letter for each column of that output: `b` for a box's coordinate, `s` for a score, `k` for
            the class, `p` for the picture's number, and `e` for anything extra.
        scores: The name of the output with the scores, if they have one of their own.
        classes: The same, for the classes.
        pictures: The same, for the number of each row's picture.
        count: The name of the output that says how many rows each picture has, if there is one.
        kept: The name of NonMaxSuppression's own output, with rows of picture, class and box, if it is given.
        channels_first: Whether the output with the scores has the boxes along its last axis.
        objectness: Whether the first score says if there is an object, and multiplies the others.
        activation: What turns the scores into probabilities, if they are logits.
        background: The score that stands for no object, if there is one.
        centred: Whether a box is its centre, width and height, and not two corners.
    """

    boxes: str
    columns: str = "bbbb"
    scores: str | None = None
    classes: str | None = None
    pictures: str | None = None
    count: str | None = None
    kept: str | None = None
    channels_first: bool = False
    objectness: bool = False
    activation: Literal["softmax", "sigmoid"] | None = None
    background: int | None = None
    centred: bool = False

    @property
    def outputs(self) -> tuple[str, ...]:
        """The names of all the outputs that it reads."""
        names = (self.boxes, self.scores, self.classes, self.pictures, self.count, self.kept)
        return tuple(name for name in names if name)

    def chances(self, scores: Array) -> Array:
        """Turn boxes' scores into the chances that they are real objects."""
        if self.background is None:
            return scores
        return np.asarray(scores / (scores + _BACKGROUND_ODDS * (1 - scores)))

    def where(self, letter: str) -> Array:
        """List the indices of the columns with this letter."""
        return np.flatnonzero(np.array(list(self.columns)) == letter)

    def table(self, outputs: Tensors) -> Array:
        """View the boxes' output as [images, rows, columns]. One list for all pictures comes as one image."""
        table = outputs[self.boxes]
        if table.ndim == 2:
            table = table[None]
        elif table.ndim == 4:
            table = table[:, 0]
        if self.channels_first and self.scores is None:
            return table.swapaxes(1, 2)
        return table

    def raw(self, outputs: Tensors) -> tuple[Array, Array]:
        """View the boxes as [images, rows, 4] and the scores as [images, rows, scores], as they come."""
        table = self.table(outputs)
        start = self.columns.index("b")
        boxes = table[..., start : start + 4]
        if self.scores is None:
            return boxes, table[..., self.columns.index("s") : self.columns.rindex("s") + 1]
        scores = outputs[self.scores]
        if self.background is None and scores.size == boxes.size // 4:  # one for each box, or no boxes
            return boxes, scores.reshape(*boxes.shape[:2], 1)
        if scores.ndim == 2:
            scores = scores[None]
        if self.channels_first:
            scores = scores.swapaxes(1, 2)
        return boxes, scores

    def _column(self, outputs: Tensors, letter: str, name: str | None) -> Array | None:
        """Get [images, rows] from an output of its own, or else from a column of the boxes' output."""
        table = self.table(outputs)
        if name:
            return outputs[name].reshape(table.shape[:2])
        if letter in self.columns:
            return table[..., self.columns.index(letter)]
        return None

    def _owners(self, outputs: Tensors, batch_size: int) -> tuple[Array, int]:
        """Give each row's picture, [images, rows], and the number of pictures."""
        images, rows = self.table(outputs).shape[:2]
        picture_numbers = self._column(outputs, "p", self.pictures)
        if picture_numbers is not None and images == 1:
            return np.rint(require_finite(picture_numbers)), batch_size

        owner = np.repeat(np.arange(images)[:, None], rows, axis=1)
        if self.kept:
            kept_pictures, _, kept_rows = outputs[self.kept].reshape(-1, 3).T
            is_kept = np.zeros(owner.shape, bool)
            is_kept[kept_pictures, kept_rows] = True
            return np.where(is_kept, owner, _NO_PICTURE), images
        if self.count is None:
            return owner, images

        counts = outputs[self.count].reshape(-1)
        if len(counts) == images:  # each picture's rows are padded
            return np.where(np.arange(rows) < counts[:, None], owner, _NO_PICTURE), images
        end_to_end = np.searchsorted(counts.cumsum(), np.arange(rows), side="right")
        return end_to_end[None], len(counts)

    def _best_classes(self, scores: Array, outputs: Tensors) -> tuple[Array, Array]:
        """Give each row's probability and class, both [images, rows], from its raw scores."""
        if self.activation == "softmax":
            scores = softmax(scores, axis=-1)
        elif self.activation == "sigmoid":
            scores = expit(scores)
        if self.background is not None:
            scores = np.delete(scores, self.background, -1)
        objectness: Array | int = 1
        if self.objectness:
            objectness = scores[..., 0]
            scores = scores[..., 1:]
        probabilities = require_finite(objectness * scores.max(-1))
        classes = self._column(outputs, "k", self.classes)
        if classes is None:
            classes = scores.argmax(-1)
        return probabilities, classes

    def _corners(self, boxes: Array) -> Array:
        """Turn [boxes, 4] in the model's own format into corners."""
        boxes = require_finite(boxes).astype(np.float64)
        if not self.centred:
            return boxes
        centres = boxes[:, :2]
        half_sizes = boxes[:, 2:] / 2
        return np.hstack([centres - half_sizes, centres + half_sizes])

    def read(self, outputs: Tensors, most: int, batch_size: int) -> list[Boxes]:
        """Read each picture's surest boxes.

        Args:
            outputs: The detector's outputs for one batch.
            most: How many boxes to keep of a picture.
            batch_size: How many pictures the batch has.

        Raises:
            NotFiniteError: If a score, or a box that is kept, is not finite.
        """
        boxes, scores = self.raw(outputs)
        probabilities, classes = self._best_classes(scores, outputs)
        probabilities = probabilities.reshape(-1)
        owner, count = self._owners(outputs, batch_size)
        pictures = []
        for picture in range(count):
            places = np.flatnonzero(owner == picture)
            surest_first = np.argsort(-probabilities[places], kind="stable")
            places = places[surest_first[:most]]
            index = np.divmod(places, max(owner.shape[1], 1))  # the image and the row
            picture_boxes = Boxes(
                corners=self._corners(boxes[index]),
                scores=probabilities[places].astype(np.float64),
                classes=np.rint(classes[index]).astype(np.int64),
                places=places,
            )
            pictures.append(picture_boxes)
        return pictures
