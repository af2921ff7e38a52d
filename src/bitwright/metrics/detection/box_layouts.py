"""Tells which of the usual layouts a detector's outputs have."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from bitwright.metrics.classification.probabilities import SUM_TOLERANCE
from bitwright.metrics.detection.boxes import BoxLayout
from bitwright.metrics.evidence import Evidence, mentions
from bitwright.records import Array

# The columns of a row that is one object, in the letters of `BoxLayout.columns`.
_OBJECT_ROWS = (
    "bbbbsk",  # YOLOv5 to 11
    "pbbbbks",  # YOLOv7
    "pbbbbsk",  # YOLO-NAS
    "ksbbbb",  # PaddleDetection or OpenVINO
    "pksbbbb",
    "bbbbks",
    "pskbbbb",
    "skbbbb",
    "pbbbbs",
)
_LEAST_COLUMNS = 5  # of an output with boxes and scores: four coordinates and a score
_MOST_OBJECT_COLUMNS = 7  # of rows of objects that lie along the last axis: the longest of those above
_ORDERED_SHARE = 0.98  # of the boxes must have their second corner past their first, to be corners. By hand
_BACKGROUND_SHARE = 0.5  # of the rows that a class must win, to be the background. By hand
_LEAST_CLASS_SCORE = 0.05  # the median best class score, if it stands behind an objectness score. By hand
_TIMES_OBJECTNESS = 10  # and it is this many times the median objectness. By hand
_MOST_CLASS_SUM = 2.5  # the median sum of a row's class scores. With more they are keypoints. By hand


def find_layout(evidence: Evidence) -> BoxLayout | None:
    """Work out where a model's outputs hold boxes and scores, or give None if they do not seem to."""
    layout = _separate_layout(evidence) or _joined_layout(evidence)
    if layout is None:
        return None
    stated_format = evidence.data_options.box_format
    if stated_format:
        centred = stated_format == "cxcywh"
    else:
        boxes, _ = pooled_boxes(layout, evidence)
        centred = not _are_corners(boxes)
    return replace(_with_selection(layout, evidence), centred=centred)


def pooled_boxes(layout: BoxLayout, evidence: Evidence) -> tuple[Array, Array]:
    """Join the raw boxes, [boxes, 4], and the raw scores, [boxes, scores], of all images in the evidence."""
    boxes, scores = zip(*map(layout.raw, evidence.outputs), strict=True)
    return _joined_rows(boxes), _joined_rows(scores)


def _joined_rows(arrays: Iterable[Array]) -> Array:
    return np.concatenate([array.reshape(-1, array.shape[-1]) for array in arrays]).astype(np.float64)


def _in_unit_range(array: Array) -> bool:
    return bool(((array >= 0) & (array <= 1)).all())


def _are_indices(array: Array) -> bool:
    """Tell whether all values are whole numbers, of which -1 may mark padding."""
    return bool(((array == np.rint(array)) & (array >= -1)).all())


def _are_corners(boxes: Array) -> bool:
    if not len(boxes):
        return True
    is_ordered = (boxes[:, 2:] >= boxes[:, :2]).all(1)
    return bool(is_ordered.mean() > _ORDERED_SHARE)


def _separate_layout(evidence: Evidence) -> BoxLayout | None:
    """Look for boxes in one output and scores in another: DETR, SSD, and models with their own NMS."""
    names = [name for name, array in evidence.floats.items() if array.ndim in (2, 3) and array.shape[-1] == 4]
    if not names:
        return None
    boxes = max(names, key=lambda name: mentions(name, "box"))
    # The batch with the most rows shows best which outputs go together.
    arrays = max(evidence.outputs, key=lambda outputs: sum(array.size for array in outputs.values()))
    grid = arrays[boxes].shape[:-1]

    one_per_box = [spec.name for spec in evidence.scored if arrays[spec.name].shape in (grid, (*grid, 1))]
    pictures = next((name for name in one_per_box if mentions(name, "batch", "image", "picture")), None)
    classes = None
    for name in one_per_box:
        if name == pictures or mentions(name, "num", "count"):
            continue
        if arrays[name].dtype.kind in "iu" or mentions(name, "label", "class"):
            classes = name
            break

    def unlikeliness(name: str) -> tuple[bool, bool, str]:
        return not mentions(name, "score", "logit", "conf"), mentions(name, "mask"), name

    for name in sorted(set(evidence.floats) - {boxes, classes, pictures}, key=unlikeliness):
        shape = arrays[name].shape
        channels_first = len(shape) == 3 and shape[::2] == grid and shape[:-1] != grid
        if grid in (shape, shape[:-1]) or channels_first:
            layout = BoxLayout(
                boxes, scores=name, classes=classes, pictures=pictures, channels_first=channels_first
            )
            return _with_activation(layout, evidence)
    return None


def _with_activation(layout: BoxLayout, evidence: Evidence) -> BoxLayout:
    """Add how the scores become probabilities, and which of them is the background."""
    _, scores = pooled_boxes(layout, evidence)
    # A class that wins nearly everywhere, and with confidence, is the background.
    winner = _usual_winner(scores)
    if _in_unit_range(scores):
        if winner is not None and np.allclose(scores.sum(1), 1, atol=SUM_TOLERANCE):
            return replace(layout, background=winner)
        return layout
    if winner is not None and np.median(scores[:, winner]) > 0:
        return replace(layout, activation="softmax", background=winner)
    return replace(layout, activation="sigmoid")


def _usual_winner(scores: Array) -> int | None:
    """Give 0 or -1 if the first or the last of the [boxes, classes] wins most rows."""
    rows, classes = scores.shape
    if not rows or classes <= 1:
        return None
    winners = scores.argmax(1)
    for end in (0, -1):
        if (winners == end % classes).mean() > _BACKGROUND_SHARE:
            return end
    return None


def _joined_layout(evidence: Evidence) -> BoxLayout | None:
    """Look for boxes and scores in one output, as the YOLO family gives them."""
    layouts = []
    for name, array in evidence.floats.items():
        if array.ndim in (2, 3) or (array.ndim == 4 and array.shape[:2] == (1, 1)):
            layouts += _layouts_of(name, evidence, channels_first=False)
        if array.ndim == 3:
            layouts += _layouts_of(name, evidence, channels_first=True)

    def drawbacks(layout: BoxLayout) -> tuple[float, int]:
        """Where boxes are shares of the image, the rows could pass for scores too. They are the more."""
        return layout.columns.count("e") / len(layout.columns), len(layout.columns)

    return min(layouts, key=drawbacks, default=None)


def _layouts_of(name: str, evidence: Evidence, channels_first: bool) -> list[BoxLayout]:
    axis = 1 if channels_first else -1
    width = evidence.floats[name].shape[axis]
    if width < _LEAST_COLUMNS or any(array.shape[axis] != width for array in evidence.all_of(name)):
        return []
    layout = BoxLayout(name, channels_first=channels_first)
    table = _joined_rows(map(layout.table, evidence.outputs))
    layouts = []
    if width <= _MOST_OBJECT_COLUMNS or not channels_first:
        batch_size = max(batch.size for batch in evidence.batches)
        layouts.append(_as_objects(layout, table, batch_size))
    layouts.append(_as_anchors(layout, table))
    return [layout for layout in layouts if layout]


def _as_objects(layout: BoxLayout, table: Array, batch_size: int) -> BoxLayout | None:
    """Read each of the [rows, columns] as an object, with one score and its class or picture."""
    width = table.shape[1]
    fitting = []
    for columns in _OBJECT_ROWS:
        if len(columns) > width:
            continue
        option = replace(layout, columns=columns.ljust(width, "e"))
        scores = table[:, option.where("s")]
        classes = table[:, option.where("k")]
        pictures = table[:, option.where("p")]
        has_scores = _in_unit_range(scores) and not (len(scores) and _are_indices(scores))
        has_pictures = _are_indices(pictures) and pictures.max(initial=0) < batch_size
        if has_scores and has_pictures and _are_indices(classes):
            fitting.append(option)

    def drawbacks(option: BoxLayout) -> tuple[bool, int]:
        return not _are_corners(table[:, option.where("b")]), option.columns.count("e")

    return min(fitting, key=drawbacks, default=None)


def _as_anchors(layout: BoxLayout, table: Array) -> BoxLayout | None:
    """Read each of the [rows, columns] as a box, its scores, and perhaps keypoints, an angle or a mask."""
    after_box = table[:, 4:]
    in_unit_range = ((after_box >= 0) & (after_box <= 1)).all(0)
    score_count = int(np.append(in_unit_range, False).argmin())  # up to the first column that is not
    if not score_count:
        return None
    scores = after_box[:, :score_count]
    objectness = _starts_with_objectness(scores)
    if objectness and np.median(scores[:, 1:].sum(1)) > _MOST_CLASS_SUM:  # keypoints, from 0 to 1
        score_count = 1
        objectness = False
    columns = "bbbb" + "s" * score_count
    return replace(layout, columns=columns.ljust(table.shape[1], "e"), objectness=objectness)


def _starts_with_objectness(scores: Array) -> bool:
    """Behind an objectness score, the classes stay sure of themselves even where nothing is."""
    if scores.shape[1] <= 1 or not len(scores):
        return False
    best_class = np.median(scores[:, 1:].max(1))
    return bool(best_class > _LEAST_CLASS_SCORE and best_class > _TIMES_OBJECTNESS * np.median(scores[:, 0]))


def _with_selection(layout: BoxLayout, evidence: Evidence) -> BoxLayout:
    """Add the output that says which rows count, if there is one."""
    for spec in evidence.scored:
        if spec.name in layout.outputs:
            continue
        examples = evidence.all_of(spec.name)
        if spec.last_op == "NonMaxSuppression" and all(array.shape[-1:] == (3,) for array in examples):
            return replace(layout, kept=spec.name)
        if _counts_rows(spec.name, layout, evidence):
            return replace(layout, count=spec.name)
    return layout


def _counts_rows(name: str, layout: BoxLayout, evidence: Evidence) -> bool:
    """Tell whether an output gives the number of each picture's rows."""
    for batch, outputs in evidence.results():
        counts = outputs[name]
        if counts.size != batch.size or counts.dtype.kind not in "iuf" or not _are_indices(counts):
            return False
    if mentions(name, "num", "count", "valid"):
        return True
    if evidence.outputs[0][name].dtype.kind not in "iu":
        return False
    return all(outputs[name].sum() == layout.table(outputs).shape[1] for outputs in evidence.outputs)
