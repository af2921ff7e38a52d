"""An output that is close to an input is scored by their difference too."""

import numpy as np
import pytest
from scoring import Case

from bitwright import InputError

RNG = np.random.default_rng(0)
CLEAN = RNG.normal(size=(256, 64))
NOISY = CLEAN + RNG.normal(0, 0.2, CLEAN.shape)


@pytest.mark.parametrize(
    ("given", "output", "metric_names"),
    [
        (NOISY, CLEAN, "error residual"),
        (NOISY.reshape(-1, 1, 8, 8), CLEAN, "error residual"),
        ((128 + 25 * NOISY).astype(np.uint8), (128 + 25 * CLEAN) / 255, "error residual"),
        (np.where(RNG.random(NOISY.shape) < 0.2, np.nan, NOISY), CLEAN, "error residual"),
        (NOISY, NOISY, "error"),
        (NOISY, CLEAN[::-1], "error"),
    ],
)
def test_a_copy_is_told_by_its_values(given, output, metric_names):
    case = Case("auto", {"out": output}, {"x": given})
    assert case.metric.metric_names == tuple(metric_names.split())
    assert case.score({"out": output}).drop == pytest.approx(0, abs=1e-9)
    assert case.score({"out": output * np.nan}).failure


def test_the_error_is_over_the_size_of_the_difference():
    noise = np.random.default_rng(1).normal(0, 0.03, CLEAN.shape)
    case = Case("auto", {"out": CLEAN}, {"x": NOISY})
    error, residual, _ = (score := case.score({"out": CLEAN + noise})).parts
    assert (error.drop, residual.drop) == pytest.approx((3, 15), rel=0.05)
    assert case.metric.objections(score)[0][0].metric.name == "residual"
    assert case.loss({"out": CLEAN + 2 * noise}) == pytest.approx(4 * case.loss({"out": CLEAN + noise}))


def test_false_alarms_are_those_that_many_samples_show():
    rng = np.random.default_rng(0)
    given = rng.normal(size=(40_000, 64))
    wanted = given + rng.normal(0, 0.05, given.shape) * np.exp(rng.normal(0, 0.1, (len(given), 1)))
    found = wanted + rng.normal(0, 0.02, given.shape)
    before, after = (np.square(side - given).mean(1) for side in (wanted, found))
    added = 100 * np.mean(after > np.quantile(before, 0.99)) - 1
    case = Case("residual", {"out": wanted[:512]}, {"x": given[:512]})
    assert [criterion[0] for criterion in case.criteria] == ["residual", "alarms", "error"]
    assert case.score({"out": found[:512]}).parts[1].drop == pytest.approx(added, rel=0.35)


def test_a_model_that_copies_nothing_is_refused():
    with pytest.raises(InputError, match="close to one of its inputs"):
        Case("residual", {"out": CLEAN})
