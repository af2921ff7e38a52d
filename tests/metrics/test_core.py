from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit, log_softmax, softmax
from scipy.stats import spearmanr
from scoring import Case, score

from bitwright.metrics import Evidence, Goal, choose_metric
from bitwright.records.batch import Batch
from bitwright.records.data_options import DataOptions
from bitwright.records.score import Score
from bitwright.records.signature import Signature, TensorSpec


def counted(wanted, found):
    """The class drop by its definition."""
    p = softmax(wanted, -1)
    return 100 * (1 - p[np.arange(len(p)), found.argmax(-1)].sum() / p.max(-1).sum())


def two_classes(rng, count):
    margin = rng.choice([-1, 1], count) * rng.normal(4.5, 3, count)
    return np.stack([margin, -margin], 1) / 2


def many_classes(rng, count):
    logits = rng.normal(0, 1.5, (count, 30))
    logits[:, 0] += rng.normal(6, 2.5, count)
    return logits


NOISES = {
    "even": lambda rng, z: z + rng.normal(0, 0.5, z.shape),
    "shifted": lambda rng, z: z + rng.normal(0, 0.1, z.shape) - 0.9 * (np.arange(z.shape[1]) == 0),
    "cooler": lambda rng, z: 0.7 * z + rng.normal(0, 0.35, z.shape),
    "heavy tails": lambda rng, z: z + 0.3 * rng.standard_t(3, z.shape),
    "larger when unsure": lambda rng, z: (
        z + rng.normal(0, 1, z.shape) * (1.2 - softmax(z, -1).max(-1))[:, None]
    ),
}


@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize("draw", [two_classes, many_classes])
def test_the_class_estimate_is_true_steadier_than_counting_and_bounded(draw, noise, monkeypatch):
    monkeypatch.setattr("bitwright.metrics.classification.low_margin._DRAWS", 20_000)
    rng = np.random.default_rng(0)
    population = draw(rng, 100_000)
    noisy = NOISES[noise](rng, population)
    truth = counted(population, noisy)
    trials = [(population[at : at + 128], noisy[at : at + 128]) for at in range(0, 128 * 60, 128)]
    scores = [score("accuracy", *trial, size=128) for trial in trials]
    drops = np.array([each.drop for each in scores])
    assert drops.mean() == pytest.approx(truth, rel=0.2)
    assert drops.std() < (0.7 if draw is two_classes else 0.95) * np.std(
        [counted(*trial) for trial in trials]
    )
    assert np.mean([each.upper >= truth for each in scores]) >= 0.88


@pytest.mark.parametrize(("noise", "most"), [("even", 0.9), ("heavy tails", 0.95), ("shifted", 1.05)])
def test_margins_from_other_samples_tighten_the_bound(noise, most, monkeypatch):
    """A pure shift gains only a steadier estimate, since the bound allows for noise that is normal."""
    monkeypatch.setattr("bitwright.metrics.classification.low_margin._DRAWS", 5_000)
    rng = np.random.default_rng(0)
    population = two_classes(rng, 100_000)
    truth = counted(population, noisy := NOISES[noise](rng, population))
    alone, informed = [], []
    for at in range(0, 128 * 100, 128):
        case, found = Case("class", {"y": population[at : at + 32]}, size=32), {"y": noisy[at : at + 32]}
        alone.append(case.score(found))
        informed.append(case.learn_from_float({"y": population[at + 32 : at + 128]}).score(found))
    assert np.mean([x.drop for x in informed]) == pytest.approx(truth, rel=0.2)
    assert np.std([x.drop for x in informed]) < 0.9 * np.std([x.drop for x in alone])
    assert np.mean([x.upper for x in informed]) < most * np.mean([x.upper for x in alone])
    assert np.mean([x.upper >= truth for x in informed]) >= 0.85


@pytest.mark.parametrize(
    ("relabel", "words"),
    [
        (lambda y: y, None),
        (lambda y: 2 * y - 1, None),
        (lambda y: 2.0 * y - 1, None),
        (lambda y: np.eye(2)[y], None),
        (lambda y: y + 1, "The label 2 is none of the model's 2 classes"),
        (lambda y: y + 0.5, "The label 1.5 is none"),
        (lambda y: y - 1, "The label -1 may be a class"),
        (lambda y: np.array(["no", "yes"])[y], "do not name one of the model's classes"),
    ],
)
def test_labels_are_scored_rightly_or_warned_of(relabel, words):
    rng = np.random.default_rng(0)
    wanted = two_classes(rng, 64)
    label = np.where(rng.random(64) < 0.8, wanted.argmax(-1), 1 - wanted.argmax(-1))
    result = score("class", wanted, wanted, label=relabel(label))
    assert [words in note for note in result.notes] == [True] * bool(words)
    assert result.details.get("accuracy") == (None if words else (wanted.argmax(-1) == label).mean())


def test_a_missing_label_is_left_out():
    wanted = two_classes(np.random.default_rng(0), 64)
    result = score("class", wanted, wanted, label=np.where(np.arange(64) % 3, wanted.argmax(-1), -1))
    assert (result.details["accuracy"], result.notes) == (1, ())


def test_logits_probabilities_and_a_lone_probability_agree():
    rng = np.random.default_rng(0)
    wanted = two_classes(rng, 200)
    found, label = wanted + rng.normal(0, 0.5, wanted.shape), wanted.argmax(-1)
    plain = score("class", wanted, found, label=label)
    assert plain.details["float_accuracy"] == 1
    assert plain.details["accuracy"] == plain.details["agreement"] == (found.argmax(-1) == label).mean() < 1
    assert plain.details["counted_drop"] == pytest.approx(counted(wanted, found))
    for form in (lambda z: softmax(z, -1), lambda z: expit(z[:, 1] - z[:, 0]), lambda z: expit(np.diff(z))):
        assert score("auto", form(wanted), form(found), last_ops={"logits": "Sigmoid"}).drop == pytest.approx(
            plain.drop, rel=1e-3
        )


def test_samples_of_one_class_among_many_give_no_bound():
    wanted = np.tile([[4.0, -4.0, -4.0]], (32, 1))
    result = score("accuracy", wanted, wanted + np.random.default_rng(0).normal(0, 0.1, wanted.shape))
    assert result.upper == np.inf


def test_stress_samples_may_all_get_one_class():
    outputs = {"logits": np.tile([[4.0, -4.0, -4.0]], (32, 1))}
    case = Case("accuracy", outputs)
    case.batches = [replace(batch, stress=True) for batch in case.batches]
    result = case.score(outputs)
    assert result.upper < np.inf
    assert not result.notes


def test_no_changed_class_is_not_certainty():
    wanted = np.tile([[4.0, -4.0]], (32, 1))
    result = score("class", wanted, wanted + np.random.default_rng(0).normal(0, 1, wanted.shape))
    assert "the same class" in result.notes[0]
    assert result.details["agreement"] == 1
    assert result.upper > 0.1


def topics(rng, count):
    """Vectors whose similarities spread over the whole range."""
    return rng.normal(size=(count, 4)) @ rng.normal(size=(4, 64)) + rng.normal(0, 0.3, (count, 64))


def test_the_similarity_drop_is_the_spearman_lost_on_pairs_of_every_similarity():
    rng = np.random.default_rng(0)
    wanted = topics(rng, 4000)
    found = wanted + rng.normal(0, 0.8, wanted.shape)
    units = [x / np.linalg.norm(x, axis=1, keepdims=True) for x in (wanted, found)]
    left, right = rng.integers(0, 4000, (2, 40_000))
    before, after = ((x[left] * x[right]).sum(1) for x in units)
    band = (before * 5 + 5).astype(int).clip(0, 9)
    level = np.concatenate([np.flatnonzero(band == number)[:500] for number in range(10)])
    result = score("similarity", wanted[:256], found[:256])
    assert result.drop == pytest.approx(100 * (1 - spearmanr(before[level], after[level])[0]), rel=0.2)
    assert result.details["random_pairs_drop"] == pytest.approx(
        100 * (1 - spearmanr(before, after)[0]), rel=0.2
    )
    assert result.details["cosine"] == pytest.approx((units[0] * units[1]).sum(1)[:256].mean())


def test_rotated_vectors_keep_their_similarities_but_not_the_old_index():
    rng = np.random.default_rng(0)
    wanted = topics(rng, 128)
    result = score("embedding", wanted, wanted @ np.linalg.qr(rng.normal(size=(64, 64)))[0])
    assert result.drop < 1e-6
    assert result.details["recall_at_10"] < 0.5
    assert score("embedding", wanted, 3 * wanted).details["recall_at_10"] == 1


@pytest.mark.parametrize(
    ("pooling", "used"), [("cls", [0]), ("last", [2]), *((x, [0, 1, 2]) for x in ("mean", "max", "weighted"))]
)
def test_pooling_uses_its_own_tokens(pooling, used):
    rng = np.random.default_rng(0)
    wanted, mask = rng.normal(size=(32, 5, 16)), np.tile(np.arange(5) < 3, (32, 1))
    for place in range(5):
        found = wanted + (np.arange(5) == place)[:, None] * rng.normal(size=wanted.shape)
        assert (score("embedding", wanted, found, mask=mask, pooling=pooling).drop > 0) == (place in used)


@pytest.mark.parametrize(
    ("pooling", "pool"),
    [("max", lambda x: x.max(0)), ("weighted", lambda x: np.average(x, 0, np.arange(1, len(x) + 1)))],
)
def test_max_and_weighted_pooling(pooling, pool):
    rng = np.random.default_rng(0)
    wanted, lengths = rng.normal(size=(32, 7, 16)), rng.integers(2, 8, 32)
    found, mask = wanted + rng.normal(0, 0.3, wanted.shape), np.arange(7) < lengths[:, None]
    pooled = (np.array([pool(x[:n]) for x, n in zip(side, lengths, strict=True)]) for side in (wanted, found))
    result = score("embedding", wanted, found, mask=mask, pooling=pooling)
    assert result.details["cosine"] == pytest.approx(score("embedding", *pooled).details["cosine"])


def test_long_inputs_that_suffer_are_shown():
    rng = np.random.default_rng(0)
    mask = np.arange(40) < np.resize([8, 40], (64, 1))
    wanted = np.repeat(topics(rng, 64)[:, None], 40, 1)
    details = score(
        "embedding", wanted, wanted + mask[:, -1:, None] * rng.normal(size=(64, 1, 64)), mask=mask
    ).details
    assert details["drop_40_to_40_tokens"] > 0.1 > details["drop_8_to_8_tokens"]


@pytest.mark.parametrize("words", [50, 5000])
def test_perplexity_matches_the_full_computation(words):
    rng = np.random.default_rng(0)
    wanted = rng.normal(0, 2, (16, 32, words)).astype(np.float32)
    # Rare words are the noisier, so keeping only the likeliest would understate the drop.
    found = (wanted + rng.normal(0, 1, wanted.shape) * np.where(wanted > 4, 0.1, 0.3)).astype(np.float32)
    ids = rng.integers(0, words, (16, 32))
    case = Case("auto", {"logits": wanted}, {"input_ids": ids})
    result, (p, q) = (
        case.score({"logits": found}),
        (log_softmax(x.astype(float), -1) for x in (wanted, found)),
    )
    divergence = (np.exp(p) * (p - q)).sum(-1).mean()
    assert result.drop == pytest.approx(100 * np.expm1(divergence), rel=0.1)
    assert case.loss({"logits": found}) == pytest.approx(divergence, rel=0.1)
    assert result.details["perplexity"] == pytest.approx(
        np.exp(-np.take_along_axis(q[:, :-1], ids[:, 1:, None], -1).mean()), rel=1e-4
    )
    assert case.references[0].digest[0].digest.tokens.shape[1] <= 128


def test_error_is_the_rms_over_channels_of_the_worst_output():
    rng = np.random.default_rng(0)
    wanted = {
        "a": rng.normal(size=(64, 6, 3, 3)) * np.arange(3, 9)[:, None, None],
        "b": rng.normal(size=(64, 5)),
    }
    found = {"a": wanted["a"] + rng.normal(0, 0.2, wanted["a"].shape), "b": wanted["b"] * 1.01}
    norms = np.sqrt(((found["a"] - wanted["a"]) ** 2).mean((0, 2, 3))), wanted["a"].std((0, 2, 3))
    result = Case("error", wanted).score(found)
    assert result.drop == pytest.approx(100 * np.sqrt(np.mean((norms[0] / norms[1]) ** 2)))
    assert result.details["error:b"] == pytest.approx(1, rel=0.02)


@pytest.mark.parametrize(
    ("shape", "offset", "scale"),
    [
        ((64,), 1013, 3),
        ((64, 1), 1e5, 1),
        ((64, 3), [1013, 15, 0], 1),
        ((64, 24, 3), [1013, 15, 0], 1),
        ((64, 3, 24), [[1013], [15], [0]], 1),
        ((64, 5), [5e4, 5e4, 5e4, 0.005, 0], [1e3, 1e3, 1e3, 1e-3, 1]),
    ],
)
def test_no_offset_and_no_larger_channel_hides_an_error(shape, offset, scale):
    rng = np.random.default_rng(0)
    change, noise = rng.normal(size=shape), rng.normal(0, 0.3, shape)
    wanted, found = (np.float32(offset + scale * x) for x in (change, change + noise))
    assert score("error", wanted, found).drop == pytest.approx(30, rel=0.2)


@pytest.mark.parametrize("axis", [1, 2])
def test_a_probability_beside_pixels_counts_and_a_dead_channel_does_not(axis):
    rng = np.random.default_rng(0)
    wanted = rng.uniform(0.01, 1, (32, 9, 6)) * [640, 640, 640, 640, 1, 0]
    halved, stirred = wanted * [1, 1, 1, 1, 0.5, 1], wanted + np.eye(6)[5] * 0.1
    assert score("error", *(np.moveaxis(x, 2, axis) for x in (wanted, halved))).drop == pytest.approx(
        50 * np.sqrt((wanted[..., 4] ** 2).mean() / wanted[..., 4].var() / 6)
    )
    assert score("error", *(np.moveaxis(x, 2, axis) for x in (wanted, stirred))).drop < 0.1


def test_labels_count_by_the_share_changed_and_masked_logits_are_no_fault():
    labels = np.arange(40)
    assert score("error", labels, np.where(labels < 4, -1, labels)).drop == pytest.approx(10)
    masked = np.tile([1.0, 2.0, -np.inf], (40, 1))
    assert 0 < score("error", masked, masked * 1.01).drop <= 1
    masked[::2, 0] = 3
    assert score("class", masked, masked * 1.01).drop < 0.01


def test_channels_are_found_where_the_exporter_left_their_number_unstated():
    signature = Signature((), (TensorSpec("y", np.dtype(float), ("N", "dim_1")),))
    batch, wanted = Batch({}, np.arange(8)), np.tile([600, 600, 600, 0.5], (8, 1))
    metric = choose_metric(Goal("error"), Evidence(signature, [batch], [{"y": wanted}], DataOptions()))
    tally = metric.tally(None)
    tally.add(batch, metric.reference(batch, {"y": wanted}), {"y": wanted * [1, 1, 1, 0.5]})
    assert tally.result().drop == pytest.approx(25)
    tally.add(batch, metric.reference(batch, {"y": wanted[:, :3]}), {"y": wanted[:, :3] * 2})
    assert 25 < tally.result().drop < np.inf


def test_samples_needed():
    result = Score(drop=0.8, upper=1.2, samples=100)
    assert [result.samples_needed(budget) for budget in (2, 1.0001, 0.5)] == [100, 400, None]
