"""The one rule that picks the plan to ship, on made-up scores."""

import numpy as np
import pytest
from scipy.stats import norm
from scoring import Case

from bitwright.metrics.checks import checks_of, forecast, widened, widening
from bitwright.recipes.costs import Candidate, Trial
from bitwright.records import Score
from bitwright.stages.verify import choose_plan

METRIC = Case("class", {"logits": np.random.default_rng(0).normal(size=(16, 3))}).metric
CANDIDATES = [
    Candidate({}),
    Candidate({}),
    Candidate({}, is_safest=True),
    Candidate({}, is_safest=True, is_last_resort=True),
]
CONFIRMED, UNCONFIRMED, OVER = (0.5, 0.9), (0.5, 1.1), (1.2, 2.0)


def trial(drop, upper, **stress):
    return Trial({}, Score(drop, upper, 64), 0, 0, {name: Score(*x, 64) for name, x in stress.items()})


@pytest.mark.parametrize(
    ("scores", "shipped", "strictly", "checked"),
    [
        ([CONFIRMED, CONFIRMED, CONFIRMED, CONFIRMED], 0, 0, 1),
        ([UNCONFIRMED, CONFIRMED, CONFIRMED, CONFIRMED], 1, 1, 2),
        ([OVER, UNCONFIRMED, CONFIRMED, CONFIRMED], 2, 2, 3),
        ([UNCONFIRMED, UNCONFIRMED, UNCONFIRMED, UNCONFIRMED], 2, None, 3),
        ([UNCONFIRMED, UNCONFIRMED, UNCONFIRMED, CONFIRMED], 2, 3, 3),
        ([UNCONFIRMED, UNCONFIRMED, OVER, UNCONFIRMED], 3, None, 4),
        ([UNCONFIRMED, UNCONFIRMED, OVER, OVER], None, None, 4),
    ],
)
def test_the_first_confirmed_plan_ships_or_else_the_safest(scores, shipped, strictly, checked):
    trials, place = choose_plan(CANDIDATES, lambda at: trial(*scores[at]), METRIC, strict=False)
    assert (place, len(trials)) == (shipped, checked)
    assert choose_plan(CANDIDATES, lambda at: trial(*scores[at]), METRIC, strict=True)[1] == strictly


@pytest.mark.parametrize(("bound", "shipped"), [(1.49, 0), (1.51, 2)])
def test_stress_samples_may_lose_half_as_much_again(bound, shipped):
    found = choose_plan(CANDIDATES, lambda _: trial(*CONFIRMED, long=(1.2, bound)), METRIC, strict=False)
    assert found[1] == shipped


def test_trying_several_plans_does_not_wear_the_bound_out():
    """The worst case: every plan is just over the budget, and their estimates err independently."""
    rng, count, runs = np.random.default_rng(0), 5, 4000

    def share_shipped(factor):
        def check(place):
            drop = 1.0001 + rng.normal(0, 0.1)
            return Trial({}, widened(Score(drop, drop + 0.1 * norm.ppf(0.9), 64), factor(place)), 0, 0)

        candidates = [Candidate({})] * count
        return np.mean([choose_plan(candidates, check, METRIC, True)[1] is not None for _ in range(runs)])

    assert share_shipped(lambda place: widening(place, count)) == pytest.approx(0.1, abs=0.015)
    assert share_shipped(lambda place: 1) > 0.35
    assert widening(0, 1) == 1


def test_the_forecast_is_the_bound_that_the_held_out_samples_will_give():
    checks = checks_of(METRIC, Score(0.4, 0.6, 64), {"long": Score(0.9, 1.2, 16)})
    assert forecast(checks, {"held-out samples": 4, "long": 16}, 1) == pytest.approx(0.4 + 4 * 0.2)
    assert forecast(checks, {"held-out samples": 64, "long": 64}, 2) == pytest.approx((0.9 + 0.3) / 1.5)
