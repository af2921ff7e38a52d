"""Boxes in YOLO's and COCO's layouts, from the files to the report."""

import json

import numpy as np
import pytest
from data.samples import in_order, read, spec, takes
from graphs import Net
from PIL import Image

import bitwright
from bitwright.data.images.annotations import read_objects
from bitwright.records import DataOptions

pytestmark = pytest.mark.filterwarnings("ignore::bitwright.BitwrightWarning")

DETECTOR = takes(spec("images", "N", 3, 64, 64), gives=[spec("rows", "N", 7, 16)])
COLOURS = ("red", "lime", "blue")
WIDTH, HEIGHT, SIDE = 128, 64, 32


def scenes(count):
    """For each image, the class, left and top of one square in each half."""
    rng = np.random.default_rng(0)
    return [
        [(int(rng.integers(3)), SIDE * int(2 * half + rng.integers(2)), SIDE * half) for half in (0, 1)]
        for _ in range(count)
    ]


def save_images(folder, all_squares):
    folder.mkdir(parents=True)
    rng = np.random.default_rng(0)
    for number, squares in enumerate(all_squares):
        image = Image.fromarray(rng.integers(0, 20, (HEIGHT, WIDTH, 3), np.uint8))
        for kind, left, top in squares:
            image.paste(COLOURS[kind], (left, top, left + SIDE, top + SIDE))
        image.save(folder / f"{number}.png")
    return folder


def save_yolo(folder, all_squares, ending="\n", encoding="utf-8"):
    folder.mkdir(parents=True, exist_ok=True)
    for number, squares in enumerate(all_squares):
        rows = [
            (kind, (left + SIDE / 2) / WIDTH, (top + SIDE / 2) / HEIGHT, SIDE / WIDTH, SIDE / HEIGHT)
            for kind, left, top in squares
        ]
        text = "".join(" ".join(map(str, row)) + ending for row in rows)
        (folder / f"{number}.txt").write_text(text, encoding, newline="")


def save_coco(file, all_squares):
    images = [
        {"id": 100 + number, "file_name": f"{number}.png", "width": WIDTH, "height": HEIGHT}
        for number in range(len(all_squares))
    ]
    annotations = [{"image_id": 100, "category_id": 3, "bbox": [0, 0, 9, 9], "iscrowd": 1}]
    for number, squares in enumerate(all_squares):
        for kind, left, top in squares:
            box = [left, top, SIDE, SIDE]
            annotations.append({"image_id": 100 + number, "category_id": 2 * kind + 1, "bbox": box})
    categories = [{"id": 2 * kind + 1, "name": name} for kind, name in enumerate(COLOURS)]
    file.parent.mkdir(exist_ok=True)
    file.write_text(
        json.dumps({"images": images, "annotations": annotations, "categories": categories[::-1]})
    )


LAYOUTS = {
    "yolo": lambda home, squares: save_yolo(home / "labels/val", squares),
    "beside": lambda home, squares: save_yolo(home / "images/val", squares, "\r\n\r\n", "utf-8-sig"),
    "coco": lambda home, squares: save_coco(home / "images/annotations/instances_val.json", squares),
    "within": lambda home, squares: save_coco(home / "images/val/_annotations.coco.JSON", squares),
}


def objects_in(folder, **options):
    files = sorted(folder.iterdir())
    notes = []
    images = [file for file in files if file.suffix == ".png"]
    return read_objects(folder, images, files, DataOptions(**options), notes), notes


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_same_boxes(layout, tmp_path):
    folder = save_images(tmp_path / "images/val", scenes(8))
    LAYOUTS[layout](tmp_path, scenes(8))
    objects, notes = objects_in(folder)
    expected = [[(kind, x, y, x + SIDE, y + SIDE) for kind, x, y in squares] for squares in scenes(8)]
    np.testing.assert_allclose(np.array(objects) * [1, WIDTH, HEIGHT, WIDTH, HEIGHT], expected)
    assert not notes


def test_cocos_classes_go_by_the_models_names_and_other_images_stay_unknown(tmp_path):
    folder = save_images(tmp_path / "val", scenes(3))
    save_coco(folder / "labels.json", scenes(2))
    objects, _ = objects_in(folder, class_names=COLOURS[::-1])
    assert objects[0][:, 0].tolist() == [2 - kind for kind, _, _ in scenes(1)[0]]
    assert objects[2][:, 0].tolist() == [-1]
    objects, (note,) = objects_in(folder, class_names=["cat", "dog"])
    assert objects is None
    assert "the model has no class" in note


def test_yolos_files_may_end_in_capitals(tmp_path):
    folder = save_images(tmp_path / "val", scenes(2))
    save_yolo(folder, scenes(2))
    expected, _ = objects_in(folder)
    (folder / "1.txt").rename(folder / "1.TXT")
    objects, _ = objects_in(folder)
    np.testing.assert_array_equal(objects[1], expected[1])


def coco_with_box(tmp_path, box):
    folder = save_images(tmp_path / "val", scenes(1))
    coco = {
        "images": [{"id": "1", "file_name": "0.png", "width": str(WIDTH), "height": str(HEIGHT)}],
        "annotations": [{"image_id": "1", "category_id": "10", "bbox": box}],
        "categories": [{"id": "10", "name": "red"}, {"id": "2", "name": "lime"}],
    }
    (folder / "labels.json").write_text(json.dumps(coco))
    return folder


def test_cocos_numbers_may_be_text(tmp_path):
    (objects,), _ = objects_in(coco_with_box(tmp_path, ["32", "16", "64", "32"]))
    assert objects.tolist() == [[1, 0.25, 0.25, 0.75, 0.75]]


@pytest.mark.parametrize("left", [np.nan, np.inf])
def test_a_box_that_is_not_finite_is_named(left, tmp_path):
    objects, (note,) = objects_in(coco_with_box(tmp_path, [left, 16, 64, 32]))
    assert objects is None
    assert "0.png has a box that is not finite" in note


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("a red square", "line 1 is not a class and four numbers"),
        ("0 0.1 0.1 0.5 0.1 0.5 0.5", "line 1 is not a class and four numbers"),
        ("0 16 16 32 32", "not in shares of the image"),
        ("0 nan 0.5 0.5 0.5", "not in shares of the image"),
        ("0.5 0.5 0.5 0.5 0.5", "has the class 0.5"),
    ],
)
def test_labels_that_cannot_be_read_are_named_and_left_out(line, reason, tmp_path):
    folder = save_images(tmp_path / "val", scenes(2))
    (folder / "1.txt").write_text(line)
    objects, (note,) = objects_in(folder)
    assert objects is None
    assert "1.txt" in note
    assert reason in note


@pytest.mark.parametrize("options", [{}, {"letterbox": True}, {"resize": 80, "crop": 64}])
def test_boxes_move_with_the_pixels(options, tmp_path):
    squares = [[(0, left, left // 4)] for left in range(0, 96, 8)]
    folder = save_images(tmp_path / "images", squares)
    save_yolo(tmp_path / "labels", squares)
    batches = read(folder, DETECTOR, mean=0, **options)
    for pixels, (label,) in zip(in_order(batches, "images"), in_order(batches), strict=True):
        rows, columns = np.nonzero(pixels[0] - pixels[1] > 0.5)
        if len(rows):
            seen = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
            np.testing.assert_allclose(64 * label[1:], seen, atol=0.8)
        else:
            assert np.isnan(label).all(), "it was cropped away"


def cell_detector(unit):
    """Finds the colour of each of 4 x 4 cells, in YOLOv8's layout. A box is its cell, in this unit."""
    net = Net()
    contrasts = (3 * np.eye(3, dtype=np.float32) - 1)[..., None, None]
    weights = np.tile(contrasts * 4 / 256, (1, 1, 16, 16)) + net.random(3, 3, 16, 16, scale=1e-4)
    weights = np.concatenate([weights, net.random(13, 3, 16, 16, scale=1e-4)])
    features = net.op("Conv", net.input("images", "N", 3, 64, 64), weights, strides=[16, 16])
    features = net.op("Reshape", features, [0, 16, 16])
    scores = net.op("Sigmoid", net.op("Sub", net.op("Slice", features, [0], [3], [1]), 5.0))
    y, x = np.mgrid[8:64:16, 8:64:16].reshape(2, 16)
    cells = np.stack([x, y, 0 * x + 16, 0 * x + 16]).astype(np.float32)
    boxes = net.op("Div", net.op("Add", net.op("Slice", features, [3], [7], [1]), cells), float(unit))
    return net.output(net.op("Concat", boxes, scores, axis=1), "N", 7, 16).model()


@pytest.mark.parametrize(("layout", "unit"), [("yolo", 1), ("coco", 64)])
def test_the_report_gives_both_models_map_on_the_labels(layout, unit, tmp_path):
    folder = save_images(tmp_path / "images/val", scenes(64))
    # Every blue square is labelled as lying in the other half, so one class of three is never found.
    moved = [[(kind, x, SIDE - y if kind == 2 else y) for kind, x, y in squares] for squares in scenes(64)]
    LAYOUTS[layout](tmp_path, moved)
    options = {"metric": "detection", "mean": 0, "letterbox": True, "effort": "quick"}
    result = bitwright.quantize(cell_detector(unit), folder, **options)
    details = result.report["accuracy"]["details"]
    assert details["float_label_map_50"] == details["label_map_50"] == pytest.approx(2 / 3)
    assert details["map_50"] == 1
    assert "mAP@0.5 on your labels: 66.67% -> 66.67%" in str(result)
