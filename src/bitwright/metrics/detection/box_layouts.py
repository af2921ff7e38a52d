"""Tells which of the usual layouts a detector's outputs have. The shares that do so were chosen by hand."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from bitwright.metrics.detection.boxes import BoxLayout
from bitwright.metrics.evidence import Evidence, says
from bitwright.records import Array

# Rows of found objects. YOLOv5 to 11, YOLOv7, YOLO-NAS and PaddleDetection or OpenVINO write the first four.
_ROWS = ("bbbbsk", "pbbbbks", "pbbbbsk", "ksbbbb", "pksbbbb", "bbbbks", "pskbbbb", "skbbbb", "pbbbbs")


def _unit_range(array: Array) -> bool:
    return bool(((array >= 0) & (array <= 1)).all())


def _whole(array: Array) -> bool:
    return bool(((array == np.rint(array)) & (array >= -1)).all())


def _ordered(boxes: Array) -> bool:
    return not len(boxes) or bool((boxes[:, 2:] >= boxes[:, :2]).all(1).mean() > 0.98)


def _rows(arrays: Iterator[Array]) -> Array:
    return np.concatenate([x.reshape(-1, x.shape[-1]) for x in arrays]).astype(np.float64)


def pooled(layout: BoxLayout, evidence: Evidence) -> tuple[Array, Array]:
    """[boxes, 4] and [boxes, scores], over all the images."""
    boxes, scores = zip(*map(layout.raw, evidence.outputs), strict=True)
    return _rows(iter(boxes)), _rows(iter(scores))


def _separate(evidence: Evidence) -> BoxLayout | None:
    """Boxes in one output and scores in another: DETR, SSD, and models that suppress for themselves."""
    arrays = dict(max(evidence.outputs, key=lambda each: sum(x.size for x in each.values())))
    names = [name for name, x in evidence.floats.items() if x.ndim in (2, 3) and x.shape[-1] == 4]
    if not names:
        return None
    boxes = max(names, key=lambda name: says(name, "box"))
    grid = arrays[boxes].shape[:-1]
    flat = [spec.name for spec in evidence.scored if arrays[spec.name].shape in (grid, (*grid, 1))]
    pictures = next((n for n in flat if says(n, "batch", "image", "picture")), None)
    flat = [name for name in flat if name != pictures and not says(name, "num", "count")]
    classes = next((n for n in flat if arrays[n].dtype.kind in "iu" or says(n, "label", "class")), None)
    others = set(evidence.floats) - {boxes, classes, pictures}
    for name in sorted(
        others, key=lambda name: (not says(name, "score", "logit", "conf"), says(name, "mask"), name)
    ):
        shape = arrays[name].shape
        across = len(shape) == 3 and shape[::2] == grid and shape[:-1] != grid
        if shape != grid and shape[:-1] != grid and not across:
            continue
        layout = BoxLayout(boxes, scores=name, classes=classes, pictures=pictures, channels_first=across)
        scores = pooled(layout, evidence)[1]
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


def _objects(layout: BoxLayout, table: Array, size: int) -> BoxLayout | None:
    """Each row of the [rows, columns] is an object, with one score and its class or picture."""
    fitting = []
    for columns in (each.ljust(table.shape[1], "e") for each in _ROWS if len(each) <= table.shape[1]):
        one = replace(layout, columns=columns)
        box, score, kind, picture = (table[:, one.where(letter)] for letter in "bskp")
        graded = _unit_range(score) and not (len(score) and _whole(score))
        if graded and _whole(kind) and _whole(picture) and picture.max(initial=0) < size:
            fitting.append(((not _ordered(box), columns.count("e")), one))
    return min(fitting, key=lambda pair: pair[0])[1] if fitting else None


def _anchors(layout: BoxLayout, table: Array) -> BoxLayout | None:
    """Each row is a box, its scores, and perhaps keypoints, an angle or a mask's coefficients."""
    width = int(np.append(((table[:, 4:] >= 0) & (table[:, 4:] <= 1)).all(0), False).argmin())
    if not width:
        return None
    scores = table[:, 4 : 4 + width]
    # Behind an objectness score, the classes stay sure of themselves even where nothing is.
    behind = np.median(scores[:, 1:].max(1)) if width > 1 and len(scores) else 0
    gated = bool(behind > 0.05 and behind > 10 * np.median(scores[:, 0]))
    if gated and np.median(scores[:, 1:].sum(1)) > 2.5:  # too much for classes: keypoints, from 0 to 1
        width, gated = 1, False
    return replace(layout, columns=("bbbb" + "s" * width).ljust(table.shape[1], "e"), objectness=gated)


def _joined(evidence: Evidence) -> BoxLayout | None:
    """Boxes and scores in one output: the YOLO family."""
    found, size = [], max(batch.size for batch in evidence.batches)
    for name, array in evidence.floats.items():
        tabular = array.ndim in (2, 3) or (array.ndim == 4 and array.shape[:2] == (1, 1))
        for across in (False, True)[: 1 + (array.ndim == 3)] if tabular else ():
            width = array.shape[1 if across else -1]
            if width < 5 or any(each.shape[1 if across else -1] != width for each in evidence.all_of(name)):
                continue
            layout = BoxLayout(name, channels_first=across)
            table = _rows(map(layout.table, evidence.outputs))
            anchors = _anchors(layout, table)
            objects = _objects(layout, table, size) if width < 8 or not across else None
            found += [each for each in (objects, anchors) if each]
    return min(found, key=lambda layout: layout.columns.count("e") / len(layout.columns), default=None)


def _with_selection(layout: BoxLayout, evidence: Evidence) -> BoxLayout:
    """With the output that says which rows count, if there is one."""
    for spec in (spec for spec in evidence.scored if spec.name not in layout.outputs):
        pairs = list(zip(evidence.batches, evidence.all_of(spec.name), strict=True))
        if spec.last_op == "NonMaxSuppression" and all(x.shape[-1:] == (3,) for _, x in pairs):
            return replace(layout, kept=spec.name)
        named = says(spec.name, "num", "count", "valid") or pairs[0][1].dtype.kind in "iu"
        if named and all(x.size == batch.size and x.dtype.kind in "iuf" and _whole(x) for batch, x in pairs):
            rows = (layout.table(each).shape[1] for each in evidence.outputs)
            if says(spec.name, "num", "count", "valid") or [x.sum() for _, x in pairs] == list(rows):
                return replace(layout, count=spec.name)
    return layout


def find_layout(evidence: Evidence) -> BoxLayout | None:
    if (layout := _separate(evidence) or _joined(evidence)) is None:
        return None
    asked = evidence.data_options.box_format
    centred = asked == "cxcywh" if asked else not _ordered(pooled(layout, evidence)[0])
    return replace(_with_selection(layout, evidence), centred=centred)
