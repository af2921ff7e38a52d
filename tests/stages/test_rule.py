"""The one rule that picks the plan to ship, on made-up scores."""

import numpy as np
import pytest
from scipy.stats import norm
from scoring import Case

from bitwright import tuning
from bitwright.metrics.carry import carried_over
from bitwright.metrics.checks import checks_of, forecast, widened, widening
from bitwright.recipes.costs import Candidate, Trial
from bitwright.records import Score
from bitwright.stages.verify.rule import choose_plan

METRIC = Case("class", {"logits": np.random.default_rng(0).normal(size=(16, 3))}).metric
CANDIDATES = [
    Candidate({}),
    Candidate({}),
    Candidate({}, is_safest=True),
    Candidate({}, is_safest=True),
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


@pytest.mark.parametrize(("first_drop", "checked"), [(1.5, [0, 1]), (4, [0, 2]), (30, [0, 3])])
def test_after_the_safest_plan_fails_only_one_that_should_keep_the_budget_is_tried(first_drop, checked):
    ladder = [Candidate({}, is_safest=True, share_of_safest=share) for share in (1, 0.5, 0.2, 0)]
    trials, place = choose_plan(ladder, lambda at: trial(0.9 if at else first_drop, 40), METRIC, strict=False)
    assert (list(trials), place) == (checked, checked[-1])


@pytest.mark.parametrize(("bound", "shipped"), [(1.49, 0), (1.51, 2)])
def test_stress_samples_may_lose_half_as_much_again(bound, shipped):
    found = choose_plan(CANDIDATES, lambda _: trial(*CONFIRMED, long=(1.2, bound)), METRIC, strict=False)
    assert found[1] == shipped


@pytest.mark.parametrize("aimed", [0.57, 1.001, 1.78])
def test_trying_several_plans_does_not_wear_the_bound_out(aimed):
    """The worst cases: a plan is just over the budget, and the plans' estimates err independently."""
    rng = np.random.default_rng(0)
    drops = aimed * np.array(tuning.CANDIDATE_SHARES)

    def shares_wrong(factor):
        def check(place):
            error = 0.2 * drops[place]
            found = drops[place] + rng.normal(0, error)
            return Trial({}, widened(Score(found, found + error * norm.ppf(0.9), 64, error), factor), 0, 0)

        runs = [
            choose_plan(
                [Candidate({}, relative_drop=x) for x in tuning.CANDIDATE_SHARES], check, METRIC, True
            )
            for _ in range(3000)
        ]
        shipped = np.array(
            [(drops[place], trials[place].score.upper) for trials, place in runs if place is not None]
        )
        return np.mean(shipped[:, 0] > 1), np.mean(shipped[:, 0] > shipped[:, 1])

    over_budget, over_bound = shares_wrong(widening(len(drops)))
    assert over_budget < 0.1
    assert over_bound < 0.13
    assert shares_wrong(0)[1] > 1.5 * over_bound
    assert widening(1) == 0


@pytest.mark.parametrize(("bound", "order", "shipped"), [(0.3, [2, 0], 0), (0.9, [2], 2), (3, [2, 4], 4)])
def test_a_check_says_which_plan_is_worth_the_next(bound, order, shipped):
    shares = [3, 1.5, 1, 0.5, 0.25]
    candidates = [*(Candidate({}, relative_drop=share) for share in shares), Candidate({}, is_safest=True)]
    checked = []

    def check(place):
        checked.append(place)
        return trial(0.1, bound * shares[place])

    assert choose_plan(candidates, check, METRIC, strict=False)[1] == shipped
    assert checked == order


def test_a_counted_drop_is_carried_over_to_few_stress_samples():
    def joint_score(drop, upper, samples):
        return METRIC.joined([Score(drop, upper, samples)] * len(METRIC.criteria))

    own = joint_score(0.2, 0.4, 128)
    carried = carried_over(METRIC, own, joint_score(0.0, 9.0, 8), loss_ratio=3).parts[0]
    assert (carried.drop, carried.upper, carried.is_carried_over) == (
        pytest.approx(0.6),
        pytest.approx(1.2),
        True,
    )
    assert carried_over(METRIC, own, joint_score(5.0, 9.0, 8), loss_ratio=3).drop == 5
    assert carried_over(METRIC, own, joint_score(0.7, 0.9, 8), loss_ratio=3).upper == 0.9
    assert carried_over(METRIC, own, joint_score(0.0, 9.0, 128), loss_ratio=3).upper == 9


def test_the_forecast_is_the_bound_that_the_held_out_samples_will_give():
    metric = Case("similarity", {"embedding": np.random.default_rng(0).normal(size=(16, 8))}).metric
    checks = checks_of(
        metric,
        Score(0.4, 0.6, 64),
        {"long": Score(0.9, 1.2, 16, 0.3)},
    )
    assert forecast(checks, {"held-out samples": 4, "long": 16}, 0) == pytest.approx(0.4 + 4 * 0.2)
    assert forecast(checks, {"held-out samples": 64, "long": 64}, 1) == pytest.approx((0.9 + 0.3) / 1.5)
