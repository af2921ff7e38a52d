"""Scored boxes, and how to read them out of a detector's outputs."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import expit, softmax

from bitwright.metrics.base import checked
from bitwright.records import Array, Tensors


class Boxes(NamedTuple):
    """One image's boxes as corners, the surest first."""

    corners: Array  # [boxes, 4]
    scores: Array
    classes: Array
    places: Array  # of their rows, counted through the whole batch

    def only(self, rows: Array | slice) -> "Boxes":
        return Boxes(*(side[rows] for side in self))


def overlaps(left: Array, right: Array) -> Array:
    """IoU of [m, 4] and [n, 4] corners, as [m, n]. Two empty boxes in one place overlap wholly."""
    low = np.maximum(left[:, None, :2], right[None, :, :2])
    high = np.minimum(left[:, None, 2:], right[None, :, 2:])
    shared = np.maximum(high - low, 0).prod(-1)
    first, second = (np.maximum(side[:, 2:] - side[:, :2], 0).prod(-1) for side in (left, right))
    union = first[:, None] + second[None] - shared
    same = (left[:, None] == right[None]).all(-1)
    return np.asarray(np.where(union > 0, shared / np.maximum(union, 1e-300), same))


@dataclass(frozen=True)
class BoxLayout:
    boxes: str
    columns: str = "bbbb"
    """What each column of that output holds: box, score, kind (the class), picture's number, or extra."""
    scores: str | None = None  # this and the next four name other outputs
    classes: str | None = None
    pictures: str | None = None
    count: str | None = None  # of each picture's rows
    kept: str | None = None  # NonMaxSuppression's own rows of picture, class and box
    channels_first: bool = False
    objectness: bool = False
    squash: str | None = None
    background: int | None = None
    centred: bool = False

    @property
    def outputs(self) -> tuple[str, ...]:
        return tuple(
            filter(None, (self.boxes, self.scores, self.classes, self.pictures, self.count, self.kept))
        )

    def where(self, letter: str) -> Array:
        return np.flatnonzero(np.array(list(self.columns)) == letter)

    def table(self, outputs: Tensors) -> Array:
        """[images, rows, columns]. Rows of all the pictures together come as one image."""
        table = outputs[self.boxes]
        table = table[None] if table.ndim == 2 else table[:, 0] if table.ndim == 4 else table
        return table.swapaxes(1, 2) if self.channels_first and self.scores is None else table

    def raw(self, outputs: Tensors) -> tuple[Array, Array]:
        """[images, rows, 4], and [images, rows, scores]."""
        table, start = self.table(outputs), self.columns.index("b")
        boxes = table[..., start : start + 4]
        if self.scores is None:
            return boxes, table[..., self.columns.index("s") : self.columns.rindex("s") + 1]
        scores = outputs[self.scores]
        if scores.size == boxes.size // 4:
            return boxes, scores.reshape(*boxes.shape[:2], 1)
        scores = scores[None] if scores.ndim == 2 else scores
        return boxes, scores.swapaxes(1, 2) if self.channels_first else scores

    def _column(self, outputs: Tensors, letter: str, name: str | None) -> Array | None:
        """[images, rows], from an output of its own or from the boxes'."""
        table = self.table(outputs)
        if name:
            return outputs[name].reshape(table.shape[:2])
        return table[..., self.columns.index(letter)] if letter in self.columns else None

    def _owners(self, outputs: Tensors, size: int) -> tuple[Array, int]:
        """Each row's picture or -1, as [images, rows], and the number of pictures."""
        images, rows = self.table(outputs).shape[:2]
        owner = np.repeat(np.arange(images)[:, None], rows, axis=1)
        if (numbers := self._column(outputs, "p", self.pictures)) is not None and images == 1:
            return np.rint(checked(numbers)), size
        if self.kept:
            chosen, indices = np.zeros(owner.shape, bool), outputs[self.kept].reshape(-1, 3)
            chosen[indices[:, 0], indices[:, 2]] = True
            return np.where(chosen, owner, -1), images
        if self.count is None:
            return owner, images
        counts = outputs[self.count].reshape(-1)
        if len(counts) == images:
            return np.where(np.arange(rows) < counts[:, None], owner, -1), images
        return np.searchsorted(counts.cumsum(), np.arange(rows), side="right")[None], len(counts)

    def read(self, outputs: Tensors, most: int, size: int) -> list[Boxes]:
        """For each of a batch's `size` pictures, its surest boxes."""
        boxes, scores = self.raw(outputs)
        if self.squash:
            scores = softmax(scores, axis=-1) if self.squash == "softmax" else expit(scores)
        if self.background is not None:
            scores = np.delete(scores, self.background, -1)
        gate, scores = (scores[..., 0], scores[..., 1:]) if self.objectness else (1, scores)
        best, named = checked(gate * scores.max(-1)).reshape(-1), self._column(outputs, "k", self.classes)
        classes, (owner, count) = scores.argmax(-1) if named is None else named, self._owners(outputs, size)
        found = []
        for picture in range(count):
            rows = np.flatnonzero(owner == picture)
            rows = rows[np.argsort(-best[rows], kind="stable")[:most]]
            at = np.unravel_index(rows, owner.shape) if len(rows) else (rows, rows)
            corners = checked(boxes[at]).astype(np.float64)
            if self.centred:
                centres, halves = corners[:, :2], corners[:, 2:] / 2
                corners = np.hstack([centres - halves, centres + halves])
            kinds = np.rint(classes[at]).astype(np.int64)
            found.append(Boxes(corners, best[rows].astype(np.float64), kinds, rows))
        return found
