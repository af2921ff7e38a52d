"""What the search and the verification rely on, for every metric."""

from functools import partial

import numpy as np
import pytest
import scoring
from scoring import scenes, score, tones, transcripts, yolo

from bitwright import InputError

RNG = np.random.default_rng(0)
OUTPUTS = {
    "class": RNG.normal(0, 2, (32, 12, 5)),
    "multilabel": RNG.normal(0, 2, (32, 12, 5)),
    "entities": RNG.normal(0, 2, (32, 12, 5)),
    "embedding": RNG.normal(size=(32, 12, 16)),
    "perplexity": RNG.normal(0, 2, (32, 12, 400)).astype(np.float32),
    "error": RNG.normal(size=(32, 12, 5)),
    "ctc": transcripts(RNG, frames=12),
    "rank": RNG.normal(size=(32, 1)),
    "audio": tones(RNG),
    "detection": yolo(*scenes(RNG)),
}
Case = partial(scoring.Case, class_names=("O", "B-A", "I-A", "B-B", "I-B"))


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


@pytest.mark.parametrize(
    "name", ["class", "multilabel", "entities", "embedding", "perplexity", "error", "ctc"]
)
def test_padding_is_left_out(name):
    mask = np.arange(12) < np.random.default_rng(0).integers(2, 13, (32, 1))
    case, found = (
        Case(name, {"y": OUTPUTS[name]}, mask=mask),
        np.where(mask[..., None], OUTPUTS[name], np.nan),
    )
    assert case.score({"y": found}).drop == pytest.approx(0, abs=1e-9)
    assert case.loss({"y": found}) == pytest.approx(0, abs=1e-12)


@pytest.mark.parametrize("name", OUTPUTS)
def test_three_samples_give_no_bound(name):
    wanted = OUTPUTS[name][:3]
    result = Case(name, {"y": wanted}).score(
        {"y": wanted * np.random.default_rng(1).normal(1, 0.01, wanted.shape)}
    )
    assert result.drop < result.upper == np.inf


VECTORS = RNG.normal(size=(8, 32))


def test_a_metric_that_cannot_apply_is_refused():
    for name, wanted, message in (
        ("f1", VECTORS, "no metric 'f1'"),
        ("detection", VECTORS, "needs boxes"),
        ("class", np.arange(8), "needs a float output"),
        ("error", VECTORS * np.nan, "NaN"),
    ):
        with pytest.raises(InputError, match=message):
            score(name, wanted, wanted)
