"""The candidates and the correction loop, on tables of costs and with no model."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest

from bitwright import AnalysisConfig, BudgetError, tuning
from bitwright.recipes.catalog import FLOAT, IN_FLOAT, RECIPES
from bitwright.recipes.costs import Builder, Cost, Costs, LayerCosts, Link, Trial
from bitwright.records.score import Score
from bitwright.records.settings import Settings
from bitwright.stages.search.candidates import choose
from bitwright.stages.search.estimates import estimate
from bitwright.stages.search.explain import explain
from bitwright.stages.search.program import UNLIMITED, Program, Totals
from bitwright.stages.verify.rule import first_to_check

STATIC = {recipe.bits: recipe for recipe in reversed(RECIPES) if recipe.kernel.name == "static"}
LOOSE = AnalysisConfig(1, 1, 1)
GRAPH_BYTES = 7000


def table(count=24, seed=0):
    """Layers of unequal size and sensitivity, whose loss falls fourfold with each bit."""
    rng, layers = np.random.default_rng(seed), {}
    for number in range(count):
        size, gain = int(rng.integers(10, 90)) * 1000, rng.lognormal(-3, 1)
        costs = {FLOAT: Cost(0, 4 * size, size * 2e-9, 4 * size)}
        costs |= {
            r: Cost(gain * 4.0**-bits, size * bits // 8, size * 1e-9, size * (1 + (bits < 8)))
            for bits, r in STATIC.items()
        }
        layers[f"layer{number}"] = LayerCosts(STATIC[8], costs[STATIC[8]].loss, costs, FLOAT)
    total = sum(layer.costs[FLOAT].nbytes for layer in layers.values())
    return Costs(layers, (), Cost(0, total + GRAPH_BYTES, total * 6e-10, total), Cost(0, 0, total * 1e-10))


class Model:
    """Stands for a model whose real drop is some function of the summed losses."""

    def __init__(self, costs, drop=lambda loss: 100 * loss, spread=0.0):
        self.costs, self.to_drop, self.spread, self.runs = costs, drop, spread, []

    def loss(self, choices):
        return sum(self.costs.layers[name].costs[recipe].loss for name, recipe in choices.items())

    def drop(self, choices):
        return self.to_drop(self.loss(choices))

    def weigh(self, choices):
        return GRAPH_BYTES + sum(
            self.costs.layers[name].costs[recipe].nbytes for name, recipe in choices.items()
        )

    def run(self, choices):
        self.runs.append(choices)
        drop = self.drop(choices)
        return Trial(
            choices,
            Score(drop, (1 + 2 * self.spread) * drop, 64, self.spread * drop),
            drop / 100,
            self.weigh(choices),
            forecast=(1 + 2 * self.spread) * drop,
        )

    def search(self, budget=1, config=LOOSE, has_bound=True, **settings):
        config = replace(config, max_accuracy_drop_percent=budget)
        return choose(
            self.costs,
            Builder(self.run, self.weigh),
            config,
            Settings(**{"prefer": "size"} | settings),
            has_bound,
        )

    def plans(self, **options):
        """From the first that would be checked."""
        candidates = self.search(**options).candidates
        return [candidate.choices for candidate in candidates[first_to_check(candidates) :]]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "drop",
    [lambda x: 100 * x, lambda x: 100 * x * (1 + 500 * x), lambda x: 100 * x / (1 + 30 * x)],
    ids=["losses add", "worse than their sum", "better than their sum"],
)
def test_the_loop_lands_just_under_the_budget(drop, seed):
    model = Model(table(seed=seed), drop)
    assert 0.7 < model.drop(model.plans()[0]) <= 1
    assert len(model.runs) <= 1 + Settings().work.corrections
    assert all(one != other for one, other in itertools.combinations(model.runs, 2))


def widths(choices):
    return {recipe.bits for recipe in choices.values()}


def test_the_candidates_go_from_the_preferred_to_the_safest():
    model = Model(table(), spread=0.2)
    candidates = model.search().candidates
    narrow = [x for x in candidates if x.relative_drop and not x.is_safest]
    safest, *_, last_resort = candidates[len(narrow) :]
    assert narrow[0].relative_drop > 2
    assert narrow[-1].relative_drop < 0.25
    assert all(x.is_safest for x in candidates[len(narrow) :])
    assert (widths(safest.choices), safest.is_safest) == ({8}, True)
    assert (widths(last_resort.choices), last_resort.is_safest) == ({8, 32}, True)
    for smaller, safer in itertools.pairwise(x.choices for x in candidates):
        assert model.drop(safer) < model.drop(smaller)
        assert model.weigh(safer) > model.weigh(smaller)


def test_without_a_bound_no_budget_is_spent():
    model = Model(table())
    first, *safer = model.plans(has_bound=False)
    assert widths(first) == {8}
    assert all(widths(plan) == {8, 32} for plan in safer)


def test_the_safest_plan_has_floats_where_8_bits_would_take_most_of_the_budget():
    model = Model(table())
    all_eight = model.drop(dict.fromkeys(model.costs.layers, STATIC[8]))
    safest = model.plans(budget=1.2 * all_eight, has_bound=False)[0]
    assert widths(safest) == {8, 32}
    assert 0.5 * all_eight < model.drop(safest) <= 0.6 * all_eight


@pytest.mark.parametrize("spread", [0.1, 0.5, 1.0])
def test_the_search_aims_the_bound_and_not_the_drop(spread):
    model = Model(table(), spread=spread)
    assert 0.7 < (1 + 2 * spread) * model.drop(model.plans()[0]) <= 1


def test_a_cliff_is_backed_away_from():
    model = Model(table(), lambda loss: 100 * loss if loss < 2e-3 else 25.0)
    assert 0 < model.drop(model.plans()[0]) < 0.2


def test_if_nothing_passes_the_safest_plan_is_left_to_verify():
    model = Model(table(), lambda loss: 5 + loss)
    candidates = model.search().candidates
    for candidate in candidates[first_to_check(candidates) :]:
        assert candidate.is_safest
        assert min(widths(candidate.choices)) == 8


def test_a_wrecked_model_is_scaled_from_its_milder_layers():
    costs = table()
    model = Model(costs, lambda loss: 100 * loss if loss < 1e-5 else math.inf)
    found = estimate(costs, Builder(model.run, model.weigh), LOOSE, Settings())
    assert [list(run.values()).count(STATIC[8]) for run in model.runs] == [24, 12]
    assert found.rate.drop(1e-6) == pytest.approx(1e-6)


def test_a_size_is_met_with_the_graph_counted():
    model = Model(table())
    (plan,) = model.plans(max_size=600_000)
    assert 590_000 < model.weigh(plan) <= 600_000
    with pytest.raises(BudgetError, match="smallest allowed"):
        model.search(max_size=1000)


def test_layers_over_the_float_threshold_leave_no_plan():
    with pytest.raises(BudgetError, match="over the float threshold"):
        Model(table()).search(config=AnalysisConfig(0, 0, 0))


def test_the_front_holds_the_chosen_plan_with_its_true_figures():
    model = Model(table(8))
    search = model.search()
    plan = search.candidates[0].choices
    front = explain(search.estimates, (), plan, "size").front
    (chosen,) = (point for point in front if point.choices == plan)
    assert (chosen.drop, chosen.smaller) == pytest.approx(
        (model.drop(plan), model.costs.in_float.nbytes / model.weigh(plan))
    )
    assert [point.drop for point in front] == sorted(point.drop for point in front)


@pytest.mark.parametrize("seed", range(8))
def test_the_program_agrees_with_brute_force(seed):
    rng, recipes = np.random.default_rng(seed), (FLOAT, IN_FLOAT[8], STATIC[8], STATIC[4])
    names = list("abcde")

    def cost(recipe):
        seconds = rng.uniform(0.3, 0.6) if recipe.integer else 1.0
        return Cost(rng.random() * (32 - recipe.bits) * 1e-7, 1000 * recipe.bits, seconds)

    layers = {name: LayerCosts(recipes[2], 0, {r: cost(r) for r in recipes}, FLOAT) for name in names}
    links = tuple(Link(first, second, 0.4) for first, second in itertools.pairwise(names))
    program = Program(Costs(layers, links, Cost(0, 160_000, 6), Cost(0, 0, 1)), dict.fromkeys(names, recipes))
    points = [program.point(dict(zip(names, c, strict=True))) for c in itertools.product(recipes, repeat=5)]
    best = min(p.nbytes / 1e5 + p.seconds for p in points if p.loss <= 3e-6 and p.nbytes < 145_000)
    found = program.solve(Totals(0, 1e-5, 1), UNLIMITED._replace(loss=3e-6))
    assert found.loss <= 3e-6
    assert found.nbytes / 1e5 + found.seconds == pytest.approx(best, rel=3e-3)


def test_layers_that_one_node_computes_are_integer_together():
    costs = table(2)
    cheap, dear = costs.layers.values()
    cheap.costs[STATIC[8]], dear.costs[STATIC[8]] = Cost(1, 10, 0), Cost(9, 10, 0)
    for layer in (cheap, dear):
        layer.costs[IN_FLOAT[8]] = Cost(0, 10, 1)
    allowed = dict.fromkeys(costs.layers, (FLOAT, IN_FLOAT[8], STATIC[8]))
    for links, integer in (((), 1), ((Link(*costs.layers, math.inf),), 0)):
        point = Program(replace(costs, links=links), allowed).solve(
            Totals(0, 0, 1), UNLIMITED._replace(loss=5)
        )
        assert sum(recipe.integer for recipe in point.choices.values()) == integer


def test_without_a_config_the_default_spends_the_budget_and_with_one_it_keeps_the_cap():
    model = Model(table(), lambda loss: 10 * loss)
    sizes = [model.weigh(model.plans(prefer="balanced", configured=x)[0]) for x in (False, True)]
    spent, capped = (model.costs.in_float.nbytes / size for size in sizes)
    assert spent > 11
    assert 8 <= capped < 8.3


def test_a_limit_on_memory_is_kept_or_refused():
    model = Model(table())
    weights = model.costs.in_float.memory // 4
    search = model.search(max_memory=weights * 3 // 2)
    assert (
        1.4 * weights < search.estimates.program.point(search.candidates[0].choices).memory <= 1.5 * weights
    )
    with pytest.raises(BudgetError, match="No plan peaks under"):
        model.search(max_memory=weights - 1)


def test_no_plan_is_much_more_aggressive_than_any_that_was_tried():
    for seed in range(4):
        model = Model(table(seed=seed))
        plan = model.plans(effort="quick")[0]
        assert model.drop(plan) < 1.35 * max(map(model.drop, model.runs))


def test_a_search_that_overshot_both_ways_goes_on_until_the_budget_is_well_spent():
    model = Model(table(), lambda x: 100 * x * (1 + (x / 0.002) ** 2))
    assert 0.65 < model.drop(model.plans()[0]) <= 1
    assert len(model.runs) > 1 + Settings().work.corrections


class FewObjects(Model):
    """Its drop counts the few objects that are lost, and its bound is over the budget even if none is."""

    def __init__(self, costs, drop, seed):
        super().__init__(costs, drop)
        self.rng = np.random.default_rng(seed)

    def run(self, choices):
        trial = super().run(choices)
        counted = 0.5 * self.rng.poisson(trial.score.drop / 0.5)
        score = Score(counted, 1.3 * counted + 1.4, 64)
        return replace(trial, score=score, loss=self.loss(choices), forecast=score.upper)


def test_where_no_bound_can_keep_the_budget_the_drop_is_aimed_at_half_of_it():
    costs = table(count=10)
    at_eight = Model(costs).loss(dict.fromkeys(costs.layers, STATIC[8]))
    drops = []
    for seed in range(6):
        model = FewObjects(costs, lambda loss: 3 * loss / at_eight, seed)
        first, *safer = (x.choices for x in model.search().candidates if x.is_safest)
        assert all(model.drop(plan) < model.drop(first) for plan in safer)
        drops.append(model.drop(first))
    assert 0.2 < min(drops) < np.median(drops) < 0.7
    assert max(drops) < 1


def test_a_few_ruinous_layers_do_not_set_the_scale_for_the_others():
    costs = table()
    ruinous = costs.layers["layer0"]
    prices = {recipe: replace(cost, loss=1e5 * cost.loss) for recipe, cost in ruinous.costs.items()}
    layers = costs.layers | {"layer0": replace(ruinous, loss=1e5 * ruinous.loss, costs=prices)}
    model = Model(replace(costs, layers=layers))
    found = estimate(
        model.costs, Builder(model.run, model.weigh), replace(LOOSE, max_accuracy_drop_percent=1), Settings()
    )
    assert [run["layer0"] for run in model.runs] == [STATIC[8], FLOAT]
    assert found.eight_bit_trial.choices == model.runs[1]


def smallest_is_worst(kind):
    """A table in which any weights under 8 bits take more memory, or more time, than float."""
    costs = table()
    layers = {}
    for name, layer in costs.layers.items():
        worse = {kind: (2 if kind == "memory" else 1.095) * getattr(layer.costs[FLOAT], kind)}
        prices = {r: replace(cost, **worse) if r.bits < 8 else cost for r, cost in layer.costs.items()}
        if kind == "seconds":  # or only the fastest plans would be looked at anyway
            prices[STATIC[8]] = replace(prices[STATIC[8]], seconds=layer.costs[FLOAT].seconds)
        layers[name] = replace(layer, costs=prices)
    seconds = costs.other.seconds + sum(layer.costs[FLOAT].seconds for layer in layers.values())
    in_float = replace(costs.in_float, seconds=1.001 * seconds)
    return replace(costs, layers=layers, in_float=in_float, is_held_to_float=True)


@pytest.mark.parametrize("kind", ["memory", "seconds"])
def test_a_large_models_default_plan_is_no_heavier_and_no_slower_than_float(kind):
    costs = smallest_is_worst(kind)
    most = getattr(costs.in_float, kind) * (tuning.AS_FAST_AS_FLOAT if kind == "seconds" else 1)

    def totals(costs, prefer):
        found = Model(costs).search(prefer=prefer, budget=5)
        return [getattr(found.estimates.program.point(each.choices), kind) for each in found.candidates]

    assert max(totals(costs, "balanced")) <= most
    assert max(totals(costs, "size")) > most
    assert max(totals(replace(costs, is_held_to_float=False), "balanced")) > most
