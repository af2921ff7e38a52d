"""Reads scored boxes out of the usual layouts of a detector's outputs.

The shares that tell one layout from another were chosen by hand.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.special import expit, softmax

from bitwright.metrics.base import checked
from bitwright.metrics.evidence import Evidence, says
from bitwright.records import Array, Tensors


class Boxes(NamedTuple):
    """One image's boxes as corners, the surest first."""

    corners: Array  # [boxes, 4]
    scores: Array
    classes: Array

    def only(self, rows: Array | slice) -> "Boxes":
        return Boxes(self.corners[rows], self.scores[rows], self.classes[rows])


def overlaps(left: Array, right: Array) -> Array:
    """IoU of [m, 4] and [n, 4] corners, as [m, n]. Two empty boxes in one place overlap wholly."""
    low = np.maximum(left[:, None, :2], right[None, :, :2])
    high = np.minimum(left[:, None, 2:], right[None, :, 2:])
    shared = np.maximum(high - low, 0).prod(-1)
    first, second = (np.maximum(side[:, 2:] - side[:, :2], 0).prod(-1) for side in (left, right))
    union = first[:, None] + second[None] - shared
    same = (left[:, None] == right[None]).all(-1)
    return np.asarray(np.where(union > 0, shared / np.maximum(union, 1e-300), same))


def _unit_range(array: Array) -> bool:
    return bool(((array >= 0) & (array <= 1)).all())


@dataclass(frozen=True)
class BoxLayout:
    boxes: str
    scores: str | None = None  # None where the scores follow the four coordinates in the same output
    classes: str | None = None
    channels_first: bool = False
    class_column: bool = False
    objectness: bool = False
    squash: str | None = None
    background: int | None = None
    centred: bool = False

    def raw(self, outputs: Tensors) -> tuple[Array, Array]:
        """[images, boxes, 4], and [images, boxes, scores]."""
        boxes = outputs[self.boxes]
        boxes = boxes[None] if boxes.ndim == 2 else boxes
        if self.scores is None:
            boxes = boxes.swapaxes(1, 2) if self.channels_first else boxes
            return boxes[..., :4], boxes[..., 4:]
        scores = outputs[self.scores]
        if scores.size == boxes.size // 4:
            return boxes, scores.reshape(*boxes.shape[:2], 1)
        scores = scores[None] if scores.ndim == 2 else scores
        return boxes, scores.swapaxes(1, 2) if self.channels_first else scores

    def read(self, outputs: Tensors, most: int) -> list[Boxes]:
        boxes, scores = self.raw(outputs)
        if self.squash:
            scores = softmax(scores, axis=-1) if self.squash == "softmax" else expit(scores)
        if self.background is not None:
            scores = np.delete(scores, self.background, -1)
        if self.class_column:
            best, classes = scores[..., 0], scores[..., 1]
        else:
            gate, scores = (scores[..., 0], scores[..., 1:]) if self.objectness else (1, scores)
            best, classes = gate * scores.max(-1), scores.argmax(-1)
        classes = outputs[self.classes].reshape(best.shape) if self.classes else classes
        found = []
        for places, sure, kinds in zip(boxes, checked(best), classes, strict=True):
            rows = np.argsort(-sure, kind="stable")[:most]
            corners = checked(places[rows]).astype(np.float64)
            if self.centred:
                centres, halves = corners[:, :2], corners[:, 2:] / 2
                corners = np.hstack([centres - halves, centres + halves])
            found.append(Boxes(corners, sure[rows].astype(np.float64), np.rint(kinds[rows]).astype(np.int64)))
        return found

    def pooled(self, evidence: Evidence) -> tuple[Array, Array]:
        """[boxes, 4] and [boxes, scores], over all the images."""
        sides = zip(*map(self.raw, evidence.outputs), strict=True)
        boxes, scores = (np.concatenate([x.reshape(-1, x.shape[-1]) for x in side]) for side in sides)
        return boxes.astype(np.float64), scores.astype(np.float64)


def _separate(evidence: Evidence) -> BoxLayout | None:
    """Boxes in one output and scores in another: DETR, SSD, and models that suppress for themselves."""
    arrays = {spec.name: evidence.outputs[0][spec.name] for spec in evidence.scored}
    names = [name for name, x in evidence.floats.items() if x.ndim in (2, 3) and x.shape[-1] == 4]
    if not names:
        return None
    boxes = max(names, key=lambda name: says(name, "box"))
    grid = arrays.pop(boxes).shape[:-1]
    flat = [name for name, array in arrays.items() if array.shape == grid]
    classes = next((n for n in flat if arrays[n].dtype.kind in "iu" or says(n, "label", "class")), None)
    others = set(evidence.floats) - {boxes, classes}
    for name in sorted(others, key=lambda name: (not says(name, "score", "logit", "conf"), name)):
        shape = arrays[name].shape
        across = len(shape) == 3 and shape[::2] == grid and shape[:-1] != grid
        if shape != grid and shape[:-1] != grid and not across:
            continue
        layout = BoxLayout(boxes, name, classes, across)
        scores = layout.pooled(evidence)[1]
        # A class that wins nearly everywhere, and with confidence, is the background.
        ends = [end for end in (0, -1) if scores.shape[1] > 1 and len(scores)]
        ends = [end for end in ends if (scores.argmax(1) == end % scores.shape[1]).mean() > 0.5]
        if _unit_range(scores):
            exclusive = ends and np.allclose(scores.sum(1), 1, atol=1e-2)
            return replace(layout, background=ends[0] if exclusive else None)
        if ends and np.median(scores[:, ends[0]]) > 0:
            return replace(layout, squash="softmax", background=ends[0])
        return replace(layout, squash="sigmoid")
    return None


def _joined(evidence: Evidence) -> BoxLayout | None:
    """Each row a box and then its scores: the YOLO family."""
    for name, array in evidence.floats.items():
        for across in (False, True)[: array.ndim - 1] if array.ndim in (2, 3) else ():
            width = array.shape[1 if across else -1]
            if width < 5 or any(each.shape[1 if across else -1] != width for each in evidence.all_of(name)):
                continue
            layout = BoxLayout(name, channels_first=across)
            scores = layout.pooled(evidence)[1]
            if width == 6 and _unit_range(scores[:, 0]) and (scores[:, 1] == np.rint(scores[:, 1])).all():
                return replace(layout, class_column=True)
            if _unit_range(scores):
                # Behind an objectness score, the classes stay sure of themselves even where nothing is.
                behind = np.median(scores[:, 1:].max(1)) if width > 5 and len(scores) else 0
                gated = behind > 0.05 and behind > 10 * np.median(scores[:, 0])
                return replace(layout, objectness=bool(gated))
    return None


def find_layout(evidence: Evidence) -> BoxLayout | None:
    if (layout := _separate(evidence) or _joined(evidence)) is None:
        return None
    boxes = layout.pooled(evidence)[0]
    ordered = not len(boxes) or (boxes[:, 2:] >= boxes[:, :2]).all(1).mean() > 0.98
    asked = evidence.reading.box_format
    return replace(layout, centred=asked == "cxcywh" if asked else not ordered)
