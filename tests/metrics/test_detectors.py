"""Detectors that choose their own rows, and what they give beside their boxes."""

import numpy as np
import pytest
from scipy.special import expit, logit
from scoring import Case, pictures, scenes, yolo


def objects(rng, count=32):
    """Rows of picture, corners, class and score: up to five objects a picture, well apart."""
    picture, place = np.nonzero(rng.random((count, 5)) < 0.6)
    corner = 100 * place[:, None] + rng.uniform(10, 40, (len(place), 2))
    kind, score = rng.integers(0, 3, len(place)), rng.uniform(0.6, 0.95, len(place))
    return np.column_stack([picture, corner, corner + 30, kind, score])


def counts(rows):
    return np.bincount(rows[:, 0].astype(int), minlength=8)


def padded(rows):
    """Rows past a picture's count are not cleared, as some runtimes leave them."""
    table = np.tile([1.0, 1, 5, 5, 0, 0.99], (8, 6, 1))
    for picture, count in enumerate(counts(rows)):
        table[picture, :count] = rows[rows[:, 0] == picture, 1:7]
    return {
        "num_dets": counts(rows)[:, None],
        "boxes": table[..., :4],
        "scores": table[..., 5],
        "classes": table[..., 4],
    }


def by_picture(rows):
    return rows[np.argsort(rows[:, 0], kind="stable")]


LAYOUTS = {
    "picture, box, class, score": lambda r: {"output": r},
    "picture, box, score, class": lambda r: {"output": r[:, [0, 1, 2, 3, 4, 6, 5]]},
    "picture, class, score, box": lambda r: {"out": r[None, None, :, [0, 5, 6, 1, 2, 3, 4]]},
    "with counts": lambda r: {"out": by_picture(r)[:, [5, 6, 1, 2, 3, 4]], "out_1": counts(r)},
    "apart": lambda r: {
        "batch_index": r[:, 0].astype(int),
        "boxes": r[:, 1:5],
        "labels": r[:, 5].astype(int),
        "scores": r[:, 6],
    },
    "padded": padded,
}


def batched(rows, layout, count=32, size=8):
    parts = (rows[rows[:, 0] // size == at] for at in range(count // size))
    return [layout(np.column_stack([part[:, 0] % size, part[:, 1:]])) for part in parts]


def detector(rows, layout, count=32, size=8):
    outputs = batched(rows, layout, count, size)
    return Case("auto", outputs, pictures(count), size=size, operators=["NonMaxSuppression"])


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_rows_in_any_number_and_order(layout):
    rng = np.random.default_rng(0)
    case = detector(rows := objects(rng), layout)
    assert [criterion[0] for criterion in case.criteria] == ["detection"]
    shuffled = batched(rng.permutation(rows), layout)
    assert (case.score(shuffled).drop, case.loss(shuffled)) == (0, 0)
    fewer = case.score(batched(rows[rows[:, 5] > 0], layout))
    assert (fewer.details["map_50"], fewer.details["objects"]) == (pytest.approx(2 / 3), len(rows))
    assert fewer.drop == pytest.approx(100 / 3, rel=0.02)
    elsewhere = np.column_stack([rows[:, 0] // 8 * 8 + (rows[:, 0] + 1) % 8, rows[:, 1:]])
    assert case.score(batched(elsewhere, layout)).drop > 90
    assert case.score(batched(rows[:0], layout)).drop == 100


def test_a_drop_of_less_than_one_object_leaves_the_bound_as_wide_as_none_does():
    rows = objects(np.random.default_rng(0))
    case = detector(rows, layout := LAYOUTS["picture, box, score, class"])
    stray = [0, 900, 900, 930, 930, 0, np.sort(rows[rows[:, 5] == 0, 6])[0] + 1e-6]  # just above one true box
    same, nearly = (case.score(batched(each, layout)) for each in (rows, np.vstack([rows, stray])))
    assert 0 == same.drop < nearly.drop < 0.1
    assert nearly.upper == pytest.approx(same.upper, rel=0.1)


def average_precision(scores, is_real):
    hits = is_real[np.argsort(-scores)]
    return (hits.cumsum() / np.arange(1, len(hits) + 1))[hits].sum() / hits.sum()


@pytest.mark.parametrize("has_background", [False, True])
def test_the_drop_is_what_labels_drawn_by_the_scores_would_show(has_background):
    """No box is lost, so only the order of the real and the false ones changes."""
    rng = np.random.default_rng(0)
    boxes, _ = scenes(rng, anchors=40)
    boxes[..., 0] = 30 * np.arange(40)
    before = np.where(np.arange(40) < 12, rng.uniform(0, 5, (32, 40)), -12)
    after = before + rng.normal(0, 0.8, before.shape)
    chances = expit(before - np.log(10) * has_background).ravel()
    labels = rng.random((400, chances.size)) < chances
    kept = [np.mean([average_precision(each.ravel(), real) for real in labels]) for each in (before, after)]

    def outputs(logits):
        other = np.full_like(logits, 1 if has_background else -20)
        return {"boxes": boxes, "logits": np.dstack([logits + has_background, other])}

    found = Case("auto", outputs(before), pictures(32)).score(outputs(after))
    assert found.details["map_50"] == 1
    assert found.drop == pytest.approx(100 * (1 - kept[1] / kept[0]), rel=0.15)


@pytest.mark.parametrize(("count", "score", "least", "most"), [(1, 0.3, 0, 2), (4, 0.9, 5, 25)])
def test_a_rare_class_counts_by_how_many_objects_it_may_have(count, score, least, most):
    boxes, scores = scenes(np.random.default_rng(0), classes=4)
    scores[..., 3] = 0
    with_rare = scores.copy()
    with_rare[:count, 20, 3] = score
    case = Case("auto", {"out": yolo(boxes, with_rare)}, pictures(32))
    assert least < case.score({"out": yolo(boxes, scores)}).drop < most


def test_a_first_batch_without_objects():
    rows = objects(np.random.default_rng(0))
    case = detector(rows := rows[rows[:, 0] >= 8], layout := LAYOUTS["picture, box, score, class"])
    assert case.score(batched(rows[rows[:, 5] > 0], layout)).drop == pytest.approx(100 / 3, rel=0.02)


def test_indices_of_the_boxes_that_were_kept():
    boxes, scores = scenes(np.random.default_rng(0), 8)
    kept = np.array([(picture, anchor % 3, anchor) for picture in range(8) for anchor in range(4)])
    outputs = {"boxes": boxes, "scores": scores.swapaxes(1, 2), "indices": kept}
    case = Case("auto", [outputs], pictures(8), last_ops={"indices": "NonMaxSuppression"})
    fewer = case.score([outputs | {"indices": kept[kept[:, 1] > 0]}])
    assert fewer.details["map_50"] == pytest.approx(2 / 3)


def test_boxes_that_slip_under_the_threshold_are_estimated_steadily():
    rng, layout, found, missing = np.random.default_rng(0), LAYOUTS["picture, box, class, score"], [], []
    for _ in range(30):
        rows = objects(rng, 64)
        rows[:, 6] = expit(rng.uniform(-2, 3, len(rows)))
        moved = np.column_stack([rows[:, :6], expit(logit(rows[:, 6]) + rng.normal(0, 0.1, len(rows)))])
        case = detector(rows[rows[:, 6] > 0.25], layout, 64, 16)
        found.append(case.score(outputs := batched(moved[moved[:, 6] > 0.25], layout, 64, 16)).drop)
        missing.append(100 * (moved[rows[:, 6] > 0.25, 6] <= 0.25).mean())
        assert case.loss(outputs) < 0.003, "a box that slips is no jump"
    assert np.mean(found) == pytest.approx(100 * 0.1 * 0.399 / (3 - logit(0.25)), rel=0.3)
    assert np.std(found) < 0.5 * np.std(missing)


def test_a_box_that_goes_is_priced_by_its_chance_over_that_of_the_threshold():
    """With a background class, a score of 0.9 is a chance of 9 in 19, and one of 0.1 is 1 in 91."""
    boxes = np.tile([10.0, 10, 40, 40], (32, 3, 1))
    logits = np.tile(np.log([[9, 1], [1, 9], [1, 9]]), (32, 1, 1))
    case = Case("auto", {"boxes": boxes, "logits": logits}, pictures(32))
    (criterion,) = case.metric.criteria
    digest = criterion.metric.digest(case.batches[0], {"boxes": boxes[:8], "logits": logits[:8]})
    gone = {"boxes": boxes[:8, :0], "logits": logits[:8, :0]}
    assert criterion.metric.distance(case.batches[0], digest, gone) == pytest.approx((9 / 19 - 1 / 91) ** 2)


@pytest.mark.parametrize("scale", [640, 1])
def test_keypoints_joined_to_a_grid_of_boxes(scale):
    rng = np.random.default_rng(0)
    boxes, scores = scenes(rng, classes=1)
    points = rng.uniform(0, scale, (32, 120, 10))
    case = Case("auto", {"out": yolo(boxes, np.dstack([scores, points]))}, pictures(32))
    assert case.criteria == [("detection", "out", 1), ("error", "out[5:15]", 5)]
    moved = np.dstack([scores, points + 0.2 * points[:, :4].std((0, 1))])  # the first four are the objects
    assert [x.drop for x in case.score({"out": yolo(boxes, moved)}).parts] == pytest.approx([0, 20])


@pytest.mark.parametrize("form", ["joined", "apart", "in other units", "after suppression"])
def test_keypoints_are_scored_by_how_far_they_move_about_their_box(form):
    rng = np.random.default_rng(0)
    boxes, scores = scenes(rng, classes=1)
    points = np.tile(boxes[..., :2], 5) + rng.normal(0, 6, (32, 120, 10))
    noise = rng.normal(0, 0.9, points.shape)
    noise[:, 8:] = 0  # the many rows that hold nothing must not thin the error out

    def outputs(points):
        if form == "apart":
            return {"boxes": boxes, "scores": scores, "keypoints": points.reshape(32, 120, 5, 2)}
        if form == "after suppression":
            corners = np.dstack([boxes[..., :2] - boxes[..., 2:] / 2, boxes[..., :2] + boxes[..., 2:] / 2])
            return {"out": np.dstack([corners, scores, 0 * scores, points])[:, :4]}
        return {"out": yolo(boxes, np.dstack([scores, points * (3 if form == "in other units" else 1)]))}

    case = Case("auto", outputs(points), pictures(32))
    assert [x.drop for x in case.score(outputs(points + noise)).parts] == pytest.approx([0, 15], rel=0.1)


@pytest.mark.parametrize("joined", [False, True])
def test_masks_follow_their_boxes(joined):
    def layout(rows):
        if joined:
            return {"output": rows[:, :39]}
        return LAYOUTS["apart"](rows) | {"masks": rows[:, 7:].reshape(-1, 1, 20, 20)}

    rng = np.random.default_rng(0)
    rows = objects(rng)
    case = detector(rows := np.hstack([rows, rng.normal(size=(len(rows), 400))]), layout)
    assert case.criteria[1] == ("error", "output[7:39]" if joined else "masks", 5)
    fewer = rng.permutation(rows)[5:]
    assert case.score(batched(fewer, layout)).parts[1].drop == 0
    fewer[:, 7:] += rng.normal(0, 0.2, (len(fewer), 400))
    assert case.score(batched(fewer, layout)).parts[1].drop == pytest.approx(20, rel=0.1)
