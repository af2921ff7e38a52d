"""The search metric against searches that are really made, and answers against a naive decoder."""

import itertools

import numpy as np
import pytest
from scipy.special import expit, softmax
from scipy.stats import zscore
from scoring import Case, score
from sklearn.metrics import ndcg_score

from bitwright.metrics.classification.answers import word_f1
from bitwright.metrics.retrieval.search import ndcg_lost
from bitwright.records.judgments import JUDGMENT

DISCOUNTS = 1 / np.log2(np.arange(2, 12))


@pytest.mark.parametrize("noise", [0.1, 0.2, 0.5])
def test_the_estimate_is_what_a_search_of_the_reference_collection_loses(noise):
    rng = np.random.default_rng(0)
    before = zscore(rng.gamma(16, size=(1500, 1400)), axis=1)
    after = before + rng.normal(0, noise, before.shape)
    gains = expit(1.17 * before - 5.4)
    kept = [
        (np.take_along_axis(gains, np.argsort(-x)[:, :10], 1) @ DISCOUNTS).mean() for x in (before, after)
    ]
    estimate = ndcg_lost(before[:50], after[:50], np.ones((50, 1400), bool))
    assert estimate == pytest.approx(1 - kept[1] / kept[0], rel=0.08)


def vectors(count, noise=0.1, seed=0):
    rng = np.random.default_rng(seed)
    wanted = rng.normal(size=(count, 64))
    return wanted, wanted + noise * rng.normal(size=wanted.shape)


def test_the_drop_does_not_depend_on_the_number_of_samples_and_its_bound_holds():
    truth = score("search", *vectors(1000)).drop
    scores = [score("search", *vectors(48, seed=seed)) for seed in range(40)]
    assert np.mean([each.drop for each in scores]) == pytest.approx(truth, rel=0.06)
    assert np.mean([each.upper >= truth for each in scores]) >= 0.85


def test_a_rotation_loses_nothing_but_a_float_index():
    wanted, _ = vectors(100)
    rotation = np.linalg.qr(np.random.default_rng(1).normal(size=(64, 64)))[0]
    found = score("search", wanted, wanted @ rotation)
    assert found.drop < 1e-6
    assert found.details["float_index_drop"] > 80
    noisy = score("search", *vectors(300))  # only one side of each score is disturbed
    assert noisy.details["float_index_drop"] == pytest.approx(noisy.drop / 2, rel=0.1)


def test_embedding_keeps_the_budget_under_both_uses():
    wanted, found = vectors(100)
    case = Case("embedding", {"y": wanted})
    assert case.criteria == [("search", "y", 1), ("similarity", "y", 1)]
    parts = case.score({"y": found}).parts
    assert [part.drop for part in parts] == [score(x, wanted, found).drop for x in ("search", "similarity")]


def test_queries_search_the_documents_and_judgments_give_scikit_learns_ndcg():
    rng, (wanted, found) = np.random.default_rng(2), vectors(80, noise=0.5)
    label, gains = np.zeros(80, JUDGMENT), np.zeros((20, 60))
    label["is_query"][:20] = True
    for query in range(20):
        relevant = rng.permutation(60)[:3]
        gains[query, relevant] = label["gains"][query, :3] = 2, 1, 1
        label["documents"][query, :3] = 20 + relevant
    details = score("search", wanted, found, label=label).details
    assert (details["queries"], details["documents"]) == (20, 60)
    for key, side in (("float_label_ndcg_at_10", wanted), ("label_ndcg_at_10", found)):
        side = side / np.linalg.norm(side, axis=1, keepdims=True)
        assert details[key] == pytest.approx(ndcg_score(gains, side[:20] @ side[20:].T, k=10))
    only_queries = np.where(label["is_query"][:, None], found, wanted)
    one_sided = score("search", wanted, only_queries, label=label)
    assert one_sided.drop == pytest.approx(one_sided.details["float_index_drop"])


def test_an_answer_is_a_whole_span_of_the_passage():
    rng, count = np.random.default_rng(0), 3000
    ids = np.tile([1, 7, 8, 2, *range(10, 21), 2], (count, 1))
    wanted = {name: 2 * rng.normal(size=ids.shape) for name in ("start_logits", "end_logits")}
    found = {name: logits + 0.25 * rng.normal(size=ids.shape) for name, logits in wanted.items()}
    first, last = np.transpose([(0, 0), *itertools.combinations_with_replacement(range(4, 15), 2)])
    before, after = (x["start_logits"][:, first] + x["end_logits"][:, last] for x in (wanted, found))
    chances = softmax(before, axis=1)
    lost = 100 * (1 - chances[np.arange(count), after.argmax(1)].sum() / chances.max(1).sum())
    case = Case("auto", wanted, {"input_ids": ids})
    result = case.score(found)
    assert case.criteria == [("answers", "start_logits", "end_logits", 1)]
    assert result.details["counted_drop"] == pytest.approx(lost)
    assert result.drop == pytest.approx(lost, rel=0.15)


@pytest.mark.parametrize(
    ("found", "answers", "f1"),
    [("the eiffel tower !", "Eiffel Tower", 1), ("in 1889", "Paris\n1889", 2 / 3), ("", "", 1), ("x", "", 0)],
)
def test_answers_overlap_by_words(found, answers, f1):
    assert word_f1(found, answers) == pytest.approx(f1)
