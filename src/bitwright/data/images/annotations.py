"""Reads the boxes that label a folder of images, in YOLO's layout or in COCO's."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bitwright.data.labels import class_numbers
from bitwright.data.roles import fixed
from bitwright.records import Array, DataOptions, Signature
from bitwright.records.objects import COLUMNS, UNLABELLED
from bitwright.support.errors import InputError
from bitwright.support.events import assume
from bitwright.tables.json_values import read_json_values
from bitwright.tables.text import TextFile

Objects = Mapping[Path, Array]
"""For each image that has labels, [objects, 5]: the class, and the corners as shares of the image."""
Coco = Mapping[str, list[dict[str, Any]]]
"""The content of a file in COCO's layout, which has not been checked."""

_COCO_KEYS = {"images", "annotations", "categories"}
_ROW_LENGTHS = range(4, 8)  # of a list of boxes, with or without a score, a class and a picture's number
_MOST_SHARE = 1.01  # of an image, in a coordinate. Labelling tools round a little past the edge


class _LabelError(Exception):
    """The labels cannot be used. The message is a clause that says why."""


def may_detect(signature: Signature) -> bool:
    """Tell whether an output could hold boxes, so that other models never have such labels read."""
    for spec in signature.outputs:
        if spec.shape is None or len(spec.shape) > 2 or fixed(spec, -1) in _ROW_LENGTHS:
            return True
    return False


def read_objects(
    folder: Path, images: Sequence[Path], files: Sequence[Path], data_options: DataOptions, notes: list[str]
) -> list[Array] | None:
    """Find and read the labels of some images.

    Args:
        folder: The one that the user named.
        images: Those below it.
        files: All that it holds.
        data_options: With the names of the model's classes, if they are known.
        notes: Gets the reason if there are labels that cannot be used.

    Returns:
        For each image, [objects, 5] as in `records.objects`, but as shares of the image itself. None if there
        are no labels.
    """
    try:
        objects = _by_coco(folder, images, files, data_options.class_names) or _by_yolo(images)
    except (_LabelError, InputError) as error:
        notes.append(f"The scores on the labels are left out: {str(error).rstrip('.')}.")
        return None
    if not objects:
        return None
    unlabelled = np.full((1, COLUMNS), UNLABELLED, np.float32)
    return [objects.get(image, unlabelled) for image in images]


def _yolo_file(image: Path) -> Path | None:
    """It lies in a tree `labels` that mirrors the tree `images`, or else beside the image."""
    beside = image.absolute().with_suffix(".txt")
    candidates = [beside]
    for above in beside.parents:
        if above.name == "images":
            candidates.insert(0, above.with_name("labels") / beside.relative_to(above))
            break
    spellings = (file.with_suffix(suffix) for file in candidates for suffix in (".txt", ".TXT"))
    return next((file for file in spellings if file.is_file()), None)


def _by_yolo(images: Sequence[Path]) -> Objects:
    """An image without a file has no objects."""
    files = {image: _yolo_file(image) for image in images}
    if not any(files.values()):
        return {}
    objects = {image: _yolo_rows(file) if file else np.empty((0, COLUMNS)) for image, file in files.items()}
    assume("labels", "boxes in YOLO's layout")
    return objects


def _yolo_rows(file: Path) -> Array:
    rows = []
    for number, line in TextFile(file, "utf-8"):
        if not line.strip():
            continue
        try:
            kind, x, y, width, height = map(float, line.split())
        except ValueError:
            raise _LabelError(f"{file}, line {number} is not a class and four numbers") from None
        if not all(0 <= share <= _MOST_SHARE for share in (x, y, width, height)):
            raise _LabelError(f"{file}, line {number} has a box that is not in shares of the image")
        if kind < 0 or not kind.is_integer():
            raise _LabelError(f"{file}, line {number} has the class {kind:g}")
        rows.append([kind, x - width / 2, y - height / 2, x + width / 2, y + height / 2])
    return np.array(rows).reshape(-1, COLUMNS)


def _by_coco(folder: Path, images: Sequence[Path], files: Sequence[Path], names: Sequence[str]) -> Objects:
    """A file may lie anywhere in the folder, or where COCO's own download has it."""
    whole = folder.absolute()
    official = whole.with_name("annotations") / f"instances_{whole.name}.json" if whole.name else whole
    candidates = [file for file in (*files, official) if file.suffix.lower() == ".json" and file.is_file()]
    name_counts = Counter(image.name for image in images)
    by_name = {image.name: image for image in images if name_counts[image.name] == 1}
    known = set(images)

    objects = {}
    for file in candidates:
        coco = _coco_in(file)
        if coco is None:
            continue
        try:
            for name, rows in _coco_objects(coco, names).items():
                beside = file.parent / name
                image = beside if beside in known else by_name.get(beside.name)
                if image:
                    objects[image] = rows
        except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
            raise _LabelError(f"{file} is not in COCO's layout ({type(error).__name__}: {error})") from None
    if objects:
        classes = "by their names" if names else "in the order of their ids"
        assume("labels", f"boxes in COCO's layout for {len(objects):,} images, with the classes {classes}")
    return objects


def _coco_in(file: Path) -> Coco | None:
    """COCO's files of captions have no categories, and those of key points only the people."""
    values, _ = read_json_values(file, None)
    content = values[0] if values else None
    if not isinstance(content, dict) or not content.keys() >= _COCO_KEYS or "keypoints" in file.name:
        return None
    return content


def _coco_objects(coco: Coco, names: Sequence[str]) -> dict[str, Array]:
    """By the images' file names. A crowd's box marks no one object, and is left out."""
    images = {image["id"]: image for image in coco["images"]}
    annotations = [annotation for annotation in coco["annotations"] if not annotation.get("iscrowd")]
    classes = _coco_classes(coco, names)
    rows: dict[object, list[list[float]]] = {key: [] for key in images}
    for annotation in annotations:
        image = images[annotation["image_id"]]
        left, top, width, height = map(float, annotation["bbox"])
        corners = np.array([left, top, left + width, top + height])
        if not np.isfinite(corners).all():
            raise ValueError(f"{image['file_name']} has a box that is not finite")
        sides = [float(image["width"]), float(image["height"])]
        if not all(0 < side < np.inf for side in sides):
            raise ValueError(f"{image['file_name']} has no size")
        rows[image["id"]].append([classes[annotation["category_id"]], *(corners / np.tile(sides, 2))])
    return {
        image["file_name"].replace("\\", "/"): np.array(rows[key]).reshape(-1, COLUMNS)
        for key, image in images.items()
    }


def _coco_classes(coco: Coco, names: Sequence[str]) -> dict[object, int]:
    """From a category's id to the model's number for it. Ultralytics numbers them in the order of the ids."""
    categories = {category["id"]: category["name"] for category in coco["categories"]}
    if not names:
        return {key: number for number, key in enumerate(sorted(categories, key=float))}
    numbers = class_numbers(categories.values(), names)
    for annotation in coco["annotations"]:
        name = categories[annotation["category_id"]]
        if name not in numbers:
            raise _LabelError(f"the model has no class {name!r}")
    return {key: numbers[name] for key, name in categories.items() if name in numbers}
