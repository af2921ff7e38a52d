"""Which tasks the evidence leaves open, and that no output is without a metric."""

import numpy as np
import pytest
from scipy.special import expit, softmax
from scoring import Case, pictures, tones, transcripts

from bitwright.data.roles import PAIR_SCORE
from bitwright.metrics import Goal

RNG = np.random.default_rng(0)
TEXT = {"inputs": {"input_ids": RNG.integers(0, 9000, (16, 6))}}
IMAGES, SOUND = {"inputs": pictures(16)}, {"inputs": {"input_features": np.zeros((16, 8, 12), np.float32)}}
VECTORS, STATES, LONE = RNG.normal(size=(16, 32)), RNG.normal(size=(16, 6, 32)), RNG.normal(size=(16, 1))
SIGMOID, QUERIES = {"last_ops": {"out": "Sigmoid"}}, {"group": np.arange(16, dtype=np.uint64) // 4}
TAGS = dict(enumerate(["O", "B-PER", "I-PER"]))


def config(**entries):
    return {"model_config": entries}


@pytest.mark.parametrize(
    ("metric_names", "outputs", "options"),
    [
        ("class", {"logits": VECTORS[:, :2]}, TEXT),
        ("class", {"logits": STATES[..., :9]}, TEXT),
        ("class", {"start_logits": STATES[..., 0], "end_logits": STATES[..., 1]}, TEXT),
        ("class", {"out": RNG.normal(size=(16, 1000))}, IMAGES),
        ("class", {"out": softmax(RNG.normal(size=(16, 5, 4, 4)), 1)}, IMAGES),
        ("class", {"label": np.arange(16), "out": softmax(VECTORS, 1)}, {}),
        ("class", {"logits": VECTORS, "value": LONE}, {}),
        ("class", {"last_hidden_state": STATES, "logits": VECTORS}, TEXT),
        ("class", {"out": expit(LONE)}, SIGMOID),
        ("class error", {"out": expit(LONE)}, {}),
        ("error class", {"out": 0.25 + LONE / 50}, SIGMOID),
        ("error", {"logits": VECTORS}, config(problem_type="regression")),
        ("multilabel", {"logits": VECTORS}, TEXT | config(problem_type="multi_label_classification")),
        ("multilabel", {"out": expit(VECTORS)}, SIGMOID),
        ("multilabel error", {"out": expit(VECTORS)}, SIGMOID | {"inputs": {"x": VECTORS}}),
        ("multilabel error", {"out": RNG.uniform(size=(16, 1, 8, 8))}, SIGMOID | IMAGES),
        ("multilabel error", {"probabilities": expit(VECTORS)}, {}),
        ("entities", {"logits": STATES[..., :3]}, TEXT | config(id2label=TAGS)),
        ("embedding", {"last_hidden_state": STATES, "pooler_output": VECTORS}, TEXT),
        ("embedding", {"out": VECTORS / np.linalg.norm(VECTORS, axis=1, keepdims=True)}, {}),
        (
            "embedding",
            {"last_hidden_state": STATES},
            TEXT | config(is_encoder_decoder=True) | {"pooling": "mean"},
        ),
        ("error", {"last_hidden_state": STATES}, TEXT | config(is_encoder_decoder=True)),
        ("error", {"last_hidden_state": STATES}, SOUND | config(is_encoder_decoder=True)),
        ("embedding error", {"last_hidden_state": STATES}, SOUND),
        ("embedding error", {"pooler_output": VECTORS, "last_hidden_state": STATES}, IMAGES),
        ("perplexity", {"out": RNG.normal(size=(16, 6, 9000)), "present.0.key": VECTORS}, TEXT),
        ("embedding", {"logits": RNG.normal(size=(16, 6, 9000)), "sentence_embedding": VECTORS}, TEXT),
        ("rank", {"logits": RNG.normal(size=(16, 6, 9000)), PAIR_SCORE: LONE}, TEXT | QUERIES),
        ("rank", {"logits": LONE}, TEXT | QUERIES),
        ("rank error", {"logits": LONE}, TEXT),
        ("rank error", {"logits": LONE}, TEXT | QUERIES | config(problem_type="regression")),
        ("rank class", {"out": expit(LONE)}, TEXT | QUERIES | SIGMOID),
        ("rank error", {"logits": LONE}, TEXT | {"group": np.arange(16, dtype=np.uint64)}),
        ("audio", {"out": tones(RNG, 16)}, TEXT),
        ("audio error", {"out": tones(RNG, 16)}, {}),
        ("ctc", {"logits": transcripts(RNG, 16)}, config(architectures=["Wav2Vec2ForCTC"])),
        ("ctc class", {"logits": transcripts(RNG, 16)}, {}),
        ("error", {"out": VECTORS}, {}),
        ("error", {"out": 5 + 3 * LONE}, {}),
        ("error", {"out": RNG.normal(size=(16, 4096))}, {}),
        ("error", {"out": RNG.uniform(size=(16, 3, 16, 16))}, IMAGES),
    ],
)
def test_auto(metric_names, outputs, options):
    case = Case("auto", outputs, **options)
    assert case.metric.metric_names == tuple(metric_names.split())
    assert case.score(outputs).drop == pytest.approx(0, abs=1e-9)
    assert Case(metric_names.replace(" ", ","), outputs, **options).criteria == case.criteria, (
        "as a plan replays it"
    )
    for name in (name for name in outputs if not name.startswith("present")):
        ruined = outputs | {name: np.roll(outputs[name], 1, 0)}
        assert case.metric.objections(case.score(ruined)), name


HEADS = {"logits": 3 * VECTORS, "style_logits": VECTORS[:, :4], "age": 40 + LONE, "present.0.key": STATES}


@pytest.mark.parametrize(
    ("goal", "budgets"),
    [
        (Goal(), (1, 1, 5)),
        (Goal("class", budget=2), (2, 2, 5)),
        (Goal(max_error=8), (1, 1, 8)),
        (Goal(budget=np.inf), (np.inf,) * 3),
    ],
)
def test_each_head_has_a_criterion_with_its_own_budget(goal, budgets):
    criteria = ("class", "logits"), ("class", "style_logits"), ("error", "age")
    assert Case(goal, HEADS).criteria == [(*x, budget) for x, budget in zip(criteria, budgets, strict=True)]


@pytest.mark.parametrize(
    ("goal", "budgets"), [(Goal(), [1, 5]), (Goal(budget=2), [2, 2]), (Goal(budget=2, max_error=7), [2, 7])]
)
def test_a_budget_holds_under_each_possible_task(goal, budgets):
    assert [criterion[-1] for criterion in Case(goal, {"out": expit(LONE)}).criteria] == budgets


@pytest.mark.parametrize("error", [0.01, 0.045, 0.055, 0.3])
def test_the_metric_set_is_within_its_budget_just_when_every_criterion_is(error):
    case = Case("auto", HEADS)
    found = HEADS | {"age": HEADS["age"] + error * LONE.std()}
    result = case.score(found)
    assert [part.drop for part in result.parts] == pytest.approx([0, 0, 100 * error])
    assert (result.drop <= 1) == (error <= 0.05) == (not case.metric.objections(result))
    assert case.loss(found) > 0


def test_columns_joined_to_the_classes_are_scored_too():
    wanted = np.hstack([40 + LONE, softmax(3 * VECTORS[:, :5], 1), VECTORS[:, 5:7]])
    case = Case("auto", {"out": wanted}, last_ops={"out": "Concat"})
    assert case.criteria == [("class", "out", 1), ("error", "out[0:1,6:8]", 5)]
    classes, rest = case.score({"out": wanted + np.eye(8)[0] * LONE.std()}).parts
    assert (classes.drop, rest.drop) == pytest.approx((0, 100 / 3**0.5))
    unknown = Case("auto", {"logits": VECTORS}, last_ops={"logits": "Concat"})
    assert unknown.criteria == [("class", "logits", 1), ("error", "logits", 5)]


def test_a_label_that_names_the_best_class_is_held_to_the_tasks_budget(monkeypatch):
    def labelled(logits):
        return {"label": np.array(list("abcd"), object)[logits.argmax(1)], "logits": logits}

    monkeypatch.setattr("bitwright.metrics.classification.low_margin._DRAWS", 5_000)
    rng, options = np.random.default_rng(0), {"last_ops": {"label": "ArgMax"}, "size": 64}
    wanted = rng.normal(0, 2, (40, 64, 4))
    found = wanted + rng.normal(0, 0.1, wanted.shape)
    cases = [Case("auto", labelled(each), **options) for each in wanted]
    scores = [case.score(labelled(each)).parts[1] for case, each in zip(cases, found, strict=True)]
    changed = 100 * (wanted.argmax(-1) != found.argmax(-1)).mean(1)
    assert cases[0].criteria == [("class", "logits", 1), ("agreement", "label", 1)]
    assert np.mean([x.drop for x in scores]) == pytest.approx(changed.mean(), rel=0.2)
    assert np.std([x.drop for x in scores]) < 0.5 * changed.std()
    assert np.mean([x.upper > changed.mean() for x in scores]) >= 0.85
    assert cases[0].score(labelled(wanted[0]) | {"label": np.full(64, "e", object)}).parts[1].drop == 100
    outputs = labelled(VECTORS[:, :4])
    other = outputs | {"label": VECTORS[:, 4:8].argmax(1)}
    assert Case("auto", other, last_ops={"label": "ArgMax"}).criteria[1] == ("error", "label", 5)


def test_what_a_function_does_not_read_is_held_to_the_error():
    def one(wanted, found):
        return np.abs(wanted["logits"] - found["logits"]).max()

    def every(wanted, found):
        return max(np.abs(wanted[name] - array).max() for name, array in found.items())

    assert Case(one, HEADS).criteria == [("one", "logits", 1), ("error", "style_logits", "age", 5)]
    assert Case(every, HEADS).criteria == [("every", "logits", "style_logits", "age", 1)]
