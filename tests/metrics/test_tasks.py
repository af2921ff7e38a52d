"""Each task's metric, on a case where the plain relative error misleads."""

import numpy as np
import pytest
from scipy.special import expit, logit
from scipy.stats import spearmanr
from scoring import Case, pictures, scenes, score, tones, transcripts, yolo
from sklearn.metrics import f1_score, label_ranking_average_precision_score, ndcg_score

from bitwright import InputError
from bitwright.metrics.language.texts import edit_distance


def corners(boxes):
    return np.concatenate([boxes[..., :2] - boxes[..., 2:] / 2, boxes[..., :2] + boxes[..., 2:] / 2], -1)


def with_background(scores):
    return np.concatenate([scores, 1 - scores.sum(-1, keepdims=True)], -1)


LAYOUTS = {
    "channels first": lambda b, s: {"output0": yolo(b, s)},
    "objectness": lambda b, s: {
        "out": np.concatenate([b, s.max(-1, keepdims=True), s / s.max(-1, keepdims=True)], -1)
    },
    "class column": lambda b, s: {"out": np.dstack([corners(b), s.max(-1), s.argmax(-1)])},
    "softmax logits": lambda b, s: {"logits": np.log(with_background(s)) + 5, "pred_boxes": b / 640},
    "sigmoid logits": lambda b, s: {"logits": logit(s), "pred_boxes": b / 640},
    "background first": lambda b, s: {
        "scores": np.roll(with_background(s), 1, -1),
        "boxes": corners(b) / 640,
    },
    "three outputs": lambda b, s: {"labels": s.argmax(-1), "boxes": corners(b), "scores": s.max(-1)},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_small_boxes_that_move_lose_their_precision(layout):
    boxes, scores = scenes(np.random.default_rng(0))
    moved = boxes.copy()
    moved[:, [1, 5], 0] += 14  # every object of one class in three
    wanted, found = LAYOUTS[layout](boxes, scores), LAYOUTS[layout](moved, scores)
    case = Case("auto", wanted, pictures(32))
    result = case.score(found)
    assert (result.details["map_50"], result.details["objects"]) == (pytest.approx(2 / 3), 4 * 32)
    assert result.drop == pytest.approx(100 / 3, rel=0.1)
    assert Case("error", wanted).score(found).drop < 2
    assert (
        case.score(
            {
                name: array[..., ::-1] if layout == "channels first" else array[:, ::-1]
                for name, array in wanted.items()
            }
        ).drop
        == 0
    )


def test_average_precision_of_a_false_box_above_the_true_ones():
    wanted = np.tile([[10.0, 10, 20, 20, 0.8, 0]], (8, 1, 1))
    found = np.concatenate([wanted, np.tile([[50.0, 50, 60, 60, 0.9, 0]], (8, 1, 1))], 1)
    assert score("detection", wanted, found).details["map_50"] == pytest.approx(0.5)
    assert score("detection", wanted, found).drop > 50
    assert score("detection", wanted, wanted[:, :0]).drop == 100
    with pytest.raises(InputError, match="finds nothing"):
        score("detection", wanted * [1, 1, 1, 1, 0.1, 1], wanted)


@pytest.mark.parametrize("blank", [0, 11])
def test_ctc_counts_characters_not_frames(blank):
    wanted = transcripts(np.random.default_rng(0), blank=blank)
    assert score("ctc", wanted, np.roll(wanted, 1, 1)).drop > 0  # the last character comes first
    late = np.concatenate([wanted[:, 1:], wanted[:, :1]], 1)
    assert score("auto", wanted, late, blank=blank).drop == 0
    assert score("error", wanted, late).drop > 100
    lost = wanted.copy()
    lost[:8, 1, blank] = 20
    result = score("ctc", wanted, lost)
    assert (result.drop, result.details["lines_changed"]) == (pytest.approx(100 * 8 / (32 * 20)), 0.25)


def test_edit_distance_against_its_recursive_definition():
    def naive(a, b):
        if not len(a) or not len(b):
            return len(a) + len(b)
        return min(naive(a[1:], b) + 1, naive(a, b[1:]) + 1, naive(a[1:], b[1:]) + (a[0] != b[0]))

    rng = np.random.default_rng(0)
    for _ in range(100):
        a, b = (rng.integers(0, 3, rng.integers(0, 6)) for _ in "ab")
        assert edit_distance(a, b) == naive(a, b)


def test_audio_ignores_phase_and_hears_hiss():
    wanted, turned = tones(np.random.default_rng(0)), tones(np.random.default_rng(0), phase=1.0)
    hissing = wanted + np.random.default_rng(1).normal(0, 0.004, wanted.shape)
    assert score("audio", wanted, turned).drop < 1
    assert score("audio", wanted, hissing).drop > 20
    assert (
        np.linalg.norm(hissing - wanted)
        < 0.05 * np.linalg.norm(wanted)
        < 0.1 * np.linalg.norm(turned - wanted)
    )
    assert score("audio", wanted, wanted[:, :-256]).drop == np.inf


def test_rerankers_are_scored_by_order():
    rng = np.random.default_rng(0)
    wanted, inputs = rng.normal(-10, 0.2, (64, 1)), {"input_ids": np.ones((64, 4), np.int64)}
    shuffled = wanted + rng.normal(0, 0.1, wanted.shape)
    assert score("rank", wanted, wanted / 2, inputs=inputs).drop == pytest.approx(0, abs=1e-9)
    assert score("rank", wanted, shuffled, inputs=inputs).drop == pytest.approx(
        100 * (1 - spearmanr(wanted, shuffled)[0])
    )


def test_rank_goes_query_by_query():
    rng = np.random.default_rng(0)
    wanted = rng.normal(0, 5, (12, 1)) + rng.normal(0, 1, (12, 16))
    found, label = wanted + rng.normal(0, 0.4, wanted.shape), rng.integers(0, 4, wanted.shape)
    order = rng.permutation(wanted.size)
    options = {
        "group": np.repeat(rng.integers(0, 2**64, 12, np.uint64), 16)[order],
        "label": label.ravel()[order],
    }
    result = score("auto", wanted.reshape(-1, 1)[order], found.reshape(-1, 1)[order], **options)
    within = 100 * np.mean([1 - spearmanr(a, b)[0] for a, b in zip(wanted, found, strict=True)])
    assert result.drop == pytest.approx(within) == score("rank", wanted, found).drop
    assert result.drop > 10 * result.details["overall_drop"]
    places = (-wanted).argsort().argsort()
    assert result.details["ndcg_at_10"] == pytest.approx(ndcg_score((10 - places).clip(0), found, k=10))
    assert result.details["mrr"] == pytest.approx(label_ranking_average_precision_score(places == 0, found))
    assert result.details["label_ndcg_at_10"] == pytest.approx(ndcg_score(label, found, k=10))
    assert result.details["float_label_ndcg_at_10"] == pytest.approx(ndcg_score(label, wanted, k=10))


def unbiased_and_bounded(scores, truth):
    drops, counts = np.array([(each.drop, each.details["counted_drop"]) for each in scores]).T
    assert drops.mean() == pytest.approx(truth, rel=0.2)
    assert drops.std() < 0.8 * counts.std()
    assert np.mean([each.upper >= truth for each in scores]) >= 0.85


@pytest.mark.parametrize("shift", [0, -0.05])
def test_multilabel_is_the_f1_lost(shift):
    rng = np.random.default_rng(0)
    wanted = rng.normal(-3, 2.5, (64 * 40, 20))
    found, label = wanted + rng.normal(shift, 0.05, wanted.shape), wanted + rng.normal(0, 1, wanted.shape) > 0
    truth = 100 * (1 - f1_score(wanted > 0, found > 0, average="micro"))
    pairs = zip(np.split(wanted, 40), np.split(found, 40), strict=True)
    unbiased_and_bounded([score("multilabel", *pair, size=64) for pair in pairs], truth)
    for labels in (label, 2 * label - 1):
        whole = score(
            "auto", expit(wanted), expit(found), label=labels, size=512, last_ops={"logits": "Sigmoid"}
        )
        assert whole.details["counted_drop"] == pytest.approx(truth)
        assert whole.details["f1"] == pytest.approx(f1_score(label, found > 0, average="micro"))
    assert score("class", wanted[:512], found[:512]).drop < truth / 10
    with pytest.raises(InputError, match="yes to no label"):
        score("multilabel", wanted[:16] - 20, wanted[:16])


TAGS = ("O", "B-PER", "I-PER", "B-LOC", "I-LOC")


def spans(rows):
    """Entities by their definition, one token at a time."""
    found = []
    for number, row in enumerate(rows):
        inside = None
        for place, (mark, _, kind) in enumerate(TAGS[tag].partition("-") for tag in row):
            if kind and (mark == "B" or kind != inside):
                found.append([number, kind, place, place])
            elif kind:
                found[-1][-1] = place
            inside = kind
    return set(map(tuple, found))


def span_f1(truth, found):
    return 2 * len(spans(truth) & spans(found)) / (len(spans(truth)) + len(spans(found)))


def test_entities_are_lost_whole():
    rng = np.random.default_rng(0)
    tags = np.array(
        [np.resize(np.roll([0, 0, 1, 2, 2, 0, 0, 0, 0, 3, 3, 4, 0], n), 20) for n in range(64 * 30)]
    )
    sureness = 10 - rng.exponential(2.5, (*tags.shape, 1))
    wanted = rng.normal(0, 1, (*tags.shape, 5)) + sureness * np.eye(5)[tags]
    found = wanted + rng.normal(0, 0.1, wanted.shape)
    truth = 100 * (1 - span_f1(wanted.argmax(-1), found.argmax(-1)))
    pairs = zip(np.split(wanted, 30), np.split(found, 30), strict=True)
    unbiased_and_bounded([score("auto", *pair, size=64, class_names=TAGS) for pair in pairs], truth)
    part = score("auto", wanted[:256], found[:256], label=tags[:256], class_names=TAGS)
    assert part.details["f1"] == pytest.approx(span_f1(tags[:256], found[:256].argmax(-1)))
    assert score("class", wanted[:256], found[:256]).drop < truth / 5
    with pytest.raises(InputError, match="name of each tag"):
        score("entities", wanted[:8], found[:8])


def test_tags_that_end_an_entity():
    names, tags = ("O", "B-X", "I-X", "E-X", "S-X"), np.tile([1, 2, 3, 1, 3, 4, 4, 0], (8, 1))
    joined = np.where(np.arange(8) == 6, 0, tags)
    result = score("entities", 9 * np.eye(5)[tags], 9 * np.eye(5)[joined], class_names=names)
    assert (result.details["entities"], result.drop) == (32, pytest.approx(100 / 7))


def test_a_function_that_the_user_names(tmp_path):
    (tmp_path / "mine.py").write_text(
        "def sign(wanted, found, label):\n"
        "    return 100.0 * ((wanted['logits'] * found['logits'] < 0)[:, 0] & (label == 1))\n"
        "def likeness(wanted, found):\n    return 1.0\n"
        "def broken(wanted, found):\n    return found['nothing']\n"
    )
    wanted = np.tile([0.001, 5.0], (16, 1))
    result = score(f"{tmp_path}/mine.py:sign", wanted, wanted - 0.002, label=np.arange(16) % 4)
    assert result.drop == pytest.approx(25)
    assert score(
        lambda a, b: np.abs(a["logits"] - b["logits"]).max(), wanted, wanted + 2
    ).drop == pytest.approx(2)
    for name, message in (("likeness", "against itself"), ("broken", "KeyError"), ("absent", "no function")):
        with pytest.raises(InputError, match=message):
            score(f"{tmp_path}/mine.py:{name}", wanted, wanted)
