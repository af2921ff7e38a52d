"""What the search and the verification rely on, for every metric."""

import numpy as np
import pytest
from scipy.special import softmax
from scoring import Case, pictures, scenes, score, tones, transcripts, yolo

from bitwright import InputError

RNG = np.random.default_rng(0)
OUTPUTS = {
    "class": RNG.normal(0, 2, (32, 12, 5)),
    "embedding": RNG.normal(size=(32, 12, 16)),
    "perplexity": RNG.normal(0, 2, (32, 12, 400)).astype(np.float32),
    "error": RNG.normal(size=(32, 12, 5)),
    "ctc": transcripts(RNG, frames=12),
    "rank": RNG.normal(size=(32, 1)),
    "audio": tones(RNG),
    "detection": yolo(*scenes(RNG)),
}


@pytest.mark.parametrize("name", OUTPUTS)
def test_the_loss_is_zero_for_the_float_model_and_quadratic_near_it(name):
    wanted = OUTPUTS[name]
    case, noise = Case(name, {"y": wanted}), wanted * np.random.default_rng(1).normal(0, 1e-4, wanted.shape)
    assert case.loss({"y": wanted}) == pytest.approx(0, abs=1e-12)
    assert case.score({"y": wanted}).drop == pytest.approx(0, abs=1e-9)
    assert case.loss({"y": wanted + 2 * noise}) / case.loss({"y": wanted + noise}) == pytest.approx(
        4, rel=0.1
    )
    result = case.score({"y": wanted + {"ctc": 10_000, "detection": 150}.get(name, 3000) * noise})
    assert 0 < result.drop < result.upper < np.inf
    assert result.samples == len(wanted)


@pytest.mark.parametrize("name", OUTPUTS)
@pytest.mark.parametrize("fault", [np.nan, np.inf, "shape"])
def test_broken_outputs_fail_without_raising(name, fault):
    case, found = Case(name, {"y": OUTPUTS[name]}), OUTPUTS[name].copy()
    if fault != "shape":
        found[3] = fault
    elif name != "detection":
        found = np.concatenate([found, found], 1)
    else:
        return
    assert case.score({"y": found}).drop == case.loss({"y": found}) == np.inf
    assert case.score({"y": found}).failure


@pytest.mark.parametrize("name", ["class", "embedding", "perplexity", "error", "ctc"])
def test_padding_is_left_out(name):
    mask = np.arange(12) < np.random.default_rng(0).integers(2, 13, (32, 1))
    case, found = (
        Case(name, {"y": OUTPUTS[name]}, mask=mask),
        np.where(mask[..., None], OUTPUTS[name], np.nan),
    )
    assert case.score({"y": found}).drop == pytest.approx(0, abs=1e-9)
    assert case.loss({"y": found}) == pytest.approx(0, abs=1e-12)


TOKENS = {"input_ids": RNG.integers(0, 9000, (8, 6))}
VECTORS = RNG.normal(size=(8, 32))


@pytest.mark.parametrize(
    ("wanted", "outputs", "inputs"),
    [
        ("class", {"logits": RNG.normal(size=(8, 2))}, TOKENS),
        ("class", {"logits": RNG.normal(size=(8, 6, 9))}, TOKENS),
        ("class", {"start_logits": RNG.normal(size=(8, 6)), "end_logits": RNG.normal(size=(8, 6))}, TOKENS),
        ("class", {"out": RNG.normal(size=(8, 1000))}, pictures(8)),
        ("class", {"out": softmax(RNG.normal(size=(8, 5, 4, 4)), 1)}, pictures(8)),
        ("class", {"label": np.arange(8), "out": softmax(VECTORS, 1)}, None),
        ("embedding", {"last_hidden_state": RNG.normal(size=(8, 6, 32)), "pooler_output": VECTORS}, TOKENS),
        ("embedding", {"out": VECTORS / np.linalg.norm(VECTORS, axis=1, keepdims=True)}, None),
        ("perplexity", {"out": RNG.normal(size=(8, 6, 9000)), "present.0.key": VECTORS}, TOKENS),
        ("error", {"out": VECTORS}, None),
        ("error", {"out": RNG.normal(5, 3, (8, 1))}, None),
        ("error", {"out": RNG.normal(size=(8, 4096))}, None),
        ("error", {"logits": VECTORS, "value": RNG.normal(size=(8, 1))}, None),
        ("error", {"out": RNG.uniform(size=(8, 3, 16, 16))}, pictures(8)),
    ],
)
def test_auto(wanted, outputs, inputs):
    case = Case("auto", outputs, inputs)
    assert case.metric.name == wanted
    assert case.score(outputs).drop == pytest.approx(0, abs=1e-9)


def test_a_metric_that_cannot_apply_is_refused():
    for name, wanted, message in (
        ("f1", VECTORS, "no metric 'f1'"),
        ("detection", VECTORS, "needs boxes"),
        ("class", np.arange(8), "needs a float output"),
        ("error", VECTORS * np.nan, "NaN"),
    ):
        with pytest.raises(InputError, match=message):
            score(name, wanted, wanted)
