"""Where one class dominates the rest, the others have metrics of their own."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit, softmax
from scoring import Case, pictures
from sklearn.metrics import jaccard_score, roc_auc_score

from bitwright import InputError
from bitwright.metrics.classification.auc import expected_auc

RNG = np.random.default_rng(0)
SIGMOID = {"last_ops": {"out": "Sigmoid"}}


def calibrated(rng, shape, classes, share, strength=4.0):
    """Logits that are the true posterior, and the labels. Class 0 takes all but `share` of them."""
    prior = np.array([1 - share, *[share / (classes - 1)] * (classes - 1)])
    labels = rng.choice(classes, shape, p=prior)
    seen = strength * np.eye(classes)[labels] + rng.normal(size=(*labels.shape, classes))
    return strength * seen + np.log(prior), labels


def names(case):
    return [criterion[0] for criterion in case.criteria]


@pytest.mark.parametrize(
    ("criteria", "outputs", "options"),
    [
        ("class", {"logits": RNG.normal(size=(32, 2))}, {}),
        ("class", {"logits": RNG.normal(size=(32, 1000))}, {}),
        ("class", {"logits": RNG.normal(size=(32, 5, 8, 8))}, {}),
        ("class iou", {"logits": calibrated(RNG, 32, 30, 0.25)[0]}, {}),
        ("class iou", {"logits": calibrated(RNG, (32, 20), 5, 0.1)[0]}, {}),
        ("class iou", {"logits": np.moveaxis(calibrated(RNG, (32, 8, 8), 4, 0.02)[0], 3, 1)}, {}),
        ("class iou auc", {"logits": np.eye(2)[np.arange(32) // 27] + RNG.normal(0, 0.1, (32, 2))}, {}),
        ("error class auc", {"out": expit(RNG.normal(-4, 1, (32, 1)))}, SIGMOID),
        ("multilabel error", {"out": expit(RNG.normal(-4, 2, (32, 1, 8, 8)))}, SIGMOID),
        ("multilabel iou error", {"out": expit(RNG.normal([[[0]], [[-4]]], 2, (32, 2, 8, 8)))}, SIGMOID),
        ("multilabel", {"out": expit(RNG.normal(-2, 2, (32, 20)))}, SIGMOID),
    ],
)
def test_only_a_dominant_class_brings_more_metrics(criteria, outputs, options):
    case = Case("auto", outputs, **options)
    assert names(case) == criteria.split()
    assert Case(",".join(case.metric.metric_names), outputs, **options).criteria == case.criteria
    assert case.score(outputs).drop == pytest.approx(0, abs=1e-6)
    broken = {name: np.full_like(array, np.nan) for name, array in outputs.items()}
    assert case.score(broken).failure


def test_a_lopsided_start_is_checked_on_more_samples():
    def case(labels):
        logits = np.eye(2)[labels] + RNG.normal(0, 0.1, (len(labels), 2))
        rows = {"row": np.arange(len(labels))}
        return Case("auto", {"logits": logits}, rows, run=lambda inputs: {"logits": logits[inputs["row"]]})

    assert names(case(np.r_[np.zeros(26, int), np.ones(6, int), np.arange(200) % 2])) == ["class"]
    assert names(case(np.r_[np.zeros(32, int), np.arange(400) % 40 == 0])) == ["class", "iou", "auc"]


@pytest.mark.parametrize("name", ["accuracy", "iou", "auc"])
def test_each_use_of_a_classifier_can_be_asked_for_alone(name):
    logits, _ = calibrated(np.random.default_rng(0), 256, 2, 0.15)
    noise = np.random.default_rng(1).normal(0, 1e-3, logits.shape)
    case = Case(name, {"logits": logits})
    assert len(case.criteria) == 1
    losses = [case.loss({"logits": logits + size * noise}) for size in (1, 2)]
    assert losses[1] / losses[0] == pytest.approx(4, rel=0.05)


def test_auc_needs_two_classes():
    with pytest.raises(InputError, match="two classes"):
        Case("auc", {"logits": RNG.normal(size=(32, 5))})


@pytest.mark.parametrize("channels_last", [False, True])
def test_mean_iou_lost_on_labels_from_a_sample_of_the_pixels(channels_last):
    rng = np.random.default_rng(0)
    wanted, labels = calibrated(rng, (8, 256, 256), 4, 0.006)
    found = wanted + rng.normal(0, 1.2, wanted.shape)
    before, after = (
        jaccard_score(labels.ravel(), side.argmax(-1).ravel(), labels=[1, 2, 3], average="macro")
        for side in (wanted, found)
    )
    images = {"images": np.zeros((8, 16, 16, 3))} if channels_last else pictures(8)
    axis = 3 if channels_last else 1
    case = Case("auto", {"logits": np.moveaxis(wanted, 3, axis)}, images, size=2)
    pixels, classes = case.score({"logits": np.moveaxis(found, 3, axis)}).parts
    assert pixels.drop < 0.1
    assert 0.9 < classes.drop / (100 * (1 - after / before)) < 1.4, "a change of area always counts as a loss"
    assert classes.upper < 1.3 * classes.drop
    assert classes.details["rare_share"] == pytest.approx((wanted.argmax(-1) > 0).mean(), rel=0.05)


def test_a_rare_label_that_vanishes_beside_a_large_one():
    wanted = np.random.default_rng(0).normal([[[0]], [[-11]]], 4, (8, 2, 64, 64))
    found = np.minimum(wanted, [[[np.inf]], [[-3]]])
    labels, rare, _ = Case("auto", {"out": expit(wanted)}, **SIGMOID).score({"out": expit(found)}).parts
    assert labels.drop < 1
    assert rare.drop > 25
    assert rare.details["counted_drop"] == pytest.approx(50)


def test_a_map_of_labels_is_scored_without_its_background():
    rng = np.random.default_rng(0)
    wanted = (rng.random((16, 32, 32)) < 0.02).astype(np.int64)
    found = wanted * (rng.random(wanted.shape) > 0.2)
    lost = 1 - jaccard_score(wanted.ravel(), found.ravel())
    assert Case("auto", {"out": wanted}).score({"out": found}).drop == pytest.approx(100 * lost)


def test_expected_auc_is_scikit_learns_where_the_chances_are_labels():
    rng = np.random.default_rng(0)
    labels = rng.random(500) < 0.1
    scores = np.round(labels + rng.normal(size=500), 1)
    assert expected_auc(labels.astype(float), scores) == pytest.approx(roc_auc_score(labels, scores))


def test_auc_lost_on_labels():
    rng = np.random.default_rng(0)
    wanted = rng.normal(-3, 1.2, (200_000, 1))
    found = wanted + rng.normal(0, 0.5, wanted.shape)
    labels = rng.random(len(wanted)) < expit(wanted[:, 0])
    lost = 1 - roc_auc_score(labels, found) / roc_auc_score(labels, wanted)
    case = Case("auc", {"out": expit(wanted[:4000])}, size=500, **SIGMOID)
    assert case.score({"out": expit(found[:4000])}).drop == pytest.approx(100 * lost, rel=0.2)


@pytest.mark.parametrize(("name", "classes"), [("iou", 6), ("iou", 2), ("auc", 2)])
@pytest.mark.parametrize("shift", [0, -0.3])
def test_the_bound_holds_and_is_not_far_over(name, classes, shift):
    rng = np.random.default_rng(0)
    wanted, _ = calibrated(rng, (50, 256), classes, 0.12, strength=2.5)
    found = wanted + rng.normal(0, 0.3, wanted.shape) + shift * (np.arange(classes) > 0)

    def score(before, after):
        case = Case(name, {"logits": softmax(before, 1)}, size=len(before))
        return case.score({"logits": softmax(after, 1)})

    truth = score(np.concatenate(wanted), np.concatenate(found)).drop
    scores = list(map(score, wanted, found))
    assert 0.7 < np.mean([x.drop for x in scores]) / truth < 1.5
    assert np.mean([x.upper >= truth for x in scores]) >= 0.85
    assert np.median([x.upper for x in scores]) < 5 * truth, "from about 30 rare samples"


@pytest.mark.parametrize("name", ["class", "multilabel", "error"])
def test_derived_samples_have_negative_ids(name):
    logits = np.random.default_rng(0).normal([[[3]], [[0]]], 1, (1, 2, 400, 400))
    case = Case(name, {"logits": logits})
    batch = replace(case.batches[0], ids=np.array([-3]))
    reference = case.metric.reference(batch, {"logits": logits})
    assert case.metric.loss(batch, reference, {"logits": logits}) == pytest.approx(0, abs=1e-12)
