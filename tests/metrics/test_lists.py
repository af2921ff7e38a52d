"""Outputs whose length depends on the values are scored as the dense tensors that they stand for."""

import numpy as np
import pytest
from scoring import Case

from bitwright.model.agreement import disagreement

RNG = np.random.default_rng(0)
DENSE = RNG.normal(-1, 1, (32, 300))
MOVED = DENSE + RNG.normal(0, 0.02, DENSE.shape)
SPARSE = {
    "places": lambda x: {"places": np.array(np.nonzero(x > 0)), "weights": x[x > 0]},
    "float places": lambda x: {"places": np.argwhere(x > 0).astype(np.float32), "weights": x[x > 0]},
    "terms alone": lambda x: {"terms": np.nonzero(x > 0)[1], "weights": x[x > 0][None]},
    "no places": lambda x: {"weights": x[x > 0]},
}


def batched(layout, *arrays):
    return [layout(*(array[at : at + 8] for array in arrays)) for at in range(0, 32, 8)]


def case_of(batches, **options):
    return Case("auto", batches, {"x": np.zeros((32, 2))}, selected=set(batches[0]), **options)


@pytest.mark.parametrize("layout", SPARSE.values(), ids=SPARSE)
def test_sparse_weights(layout):
    case = case_of(batched(layout, DENSE))
    assert case.criteria == [("error", "weights", 5)]
    error = np.linalg.norm(MOVED.clip(0) - DENSE.clip(0)) / np.linalg.norm(DENSE.clip(0))
    score = case.score(batched(layout, MOVED))
    assert score.drop == pytest.approx(100 * error, rel=0.03)
    assert score.upper < 1.1 * score.drop
    assert case.loss(batched(layout, MOVED)) == pytest.approx(error**2, rel=0.1)
    assert case.score(batched(layout, DENSE)).drop == 0
    assert case.score(batched(layout, 0 * DENSE)).drop == pytest.approx(100)
    assert case.score(batched(layout, DENSE + np.inf)).failure


@pytest.mark.parametrize("with_places", [True, False])
def test_findings_keep_their_number_and_their_values(with_places):
    def layout(scores, vectors):
        places = {"places": np.argwhere(scores > 0)} if with_places else {}
        return places | {"vectors": vectors[scores > 0]}

    vectors = np.random.default_rng(1).normal(size=(32, 300, 16))
    noise = np.random.default_rng(2).normal(0, 0.04, vectors.shape)
    details = case_of(batched(layout, DENSE, vectors)).score(batched(layout, MOVED, vectors + noise)).details
    changed = ((DENSE > 0) != (MOVED > 0)).sum() / ((DENSE > 0) | (MOVED > 0)).sum()
    assert list(details.values()) == pytest.approx([100 * changed, 4], rel=0.03)


def test_the_counts_of_a_list_are_measures():
    def layout(x):
        return SPARSE["terms alone"](x) | {"counts": (x > 0).sum(1)}

    case = case_of(batched(layout, DENSE), last_ops={"counts": "ReduceSum"})
    before, after = (DENSE > 0).sum(1), (MOVED > 0).sum(1)
    error = 100 * np.linalg.norm(after - before) / np.linalg.norm(before)
    assert case.score(batched(layout, MOVED)).details["error:counts"] == pytest.approx(error)


def test_an_exact_rewrite_may_move_an_entry_over_the_threshold():
    weights = np.sort(DENSE[DENSE > 0])
    assert disagreement({"y": weights}, {"y": weights[1:]}, half=False) is None
    assert "shape" in disagreement({"y": weights}, {"y": weights[100:]}, half=False)
    assert "shape" in disagreement({"y": weights}, {"y": 2 * weights[1:]}, half=False)
