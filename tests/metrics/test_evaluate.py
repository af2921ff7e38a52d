"""The user's own score of a whole set of samples."""

import numpy as np
import pytest
from scoring import Case
from sklearn.metrics import roc_auc_score

from bitwright import InputError
from bitwright.metrics import Goal


def auc(model, samples):
    scores = np.concatenate([model(batch)["y"] for batch in samples])
    return roc_auc_score(np.concatenate([batch["label"] for batch in samples]), scores)


def exact(inputs):
    return {"y": inputs["x"][:, 0], "other": inputs["x"][:, 1]}


def noisy(inputs):
    return exact(inputs) | {"y": inputs["x"] @ [1, 0.6]}


def drawn(rng, count):
    x = rng.normal(size=(count, 2))
    return {"x": x}, x[:, 0] + rng.normal(0, 0.5, count) > 0


def evaluated(function, inputs, label, run=noisy, **options):
    case = Case(Goal(evaluate=function), exact(inputs), inputs, label, run=exact, **options)
    return case, case.score(run(inputs), run)


def test_the_score_is_of_all_samples_at_once():
    inputs, label = drawn(np.random.default_rng(0), 96)
    case, result = evaluated(auc, inputs, label)
    before, after = (roc_auc_score(label, run(inputs)["y"]) for run in (exact, noisy))
    assert result.drop == pytest.approx(100 * (1 - after / before))
    assert result.details == {"float_score": before, "score": after}
    assert case.criteria == [("auc", "y", 1), ("error", "other", 5)]


def test_the_bound_holds():
    def accuracy(model, samples):
        return np.concatenate([(model(x)["y"] > 0) == x["label"] for x in samples]).mean()

    rng = np.random.default_rng(0)
    inputs, label = drawn(rng, 200_000)
    before, after = (((run(inputs)["y"] > 0) == label).mean() for run in (exact, noisy))
    scores = [evaluated(accuracy, *drawn(rng, 256), size=128)[1] for _ in range(40)]
    assert np.mean([x.upper >= 100 * (1 - after / before) for x in scores]) >= 0.85
    assert np.mean([x.standard_error for x in scores]) == pytest.approx(
        np.std([x.drop for x in scores]), rel=0.3
    )


def test_a_query_is_left_out_whole_and_no_input_runs_twice():
    sizes, runs = set(), []

    def spy(model, samples):
        assert model({"x": np.ones((1, 2))})["y"].shape == (1,)
        sizes.update(np.unique(np.concatenate([x["group"] for x in samples]), return_counts=True)[1])
        return auc(model, samples)

    def counted(inputs):
        runs.append(len(inputs["x"]))
        return noisy(inputs)

    evaluated(spy, *drawn(np.random.default_rng(0), 64), counted, group=np.arange(64, dtype=np.uint64) // 4)
    assert (sizes, runs) == ({4}, [64, 1])


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda model, samples: model(samples[0])["nothing"], "KeyError"),
        (lambda model, samples: None, "TypeError"),
        (lambda model, samples: 0, "gives 0 for the float model"),
        (lambda model, samples: samples[0]["x"].fill(0), "read-only"),
        ("f1", "Give a function"),
    ],
)
def test_a_faulty_function_is_refused(function, words):
    with pytest.raises(InputError, match=words):
        evaluated(function, *drawn(np.random.default_rng(0), 16))
