"""Gathers what a search found for the report: its reasons, and the other plans that there were."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

from bitwright import tuning
from bitwright.recipes.catalog import IN_FLOAT, Choices
from bitwright.recipes.costs import Explanation, FrontPoint, LayerCosts
from bitwright.records import Layer
from bitwright.records.findings import Stop
from bitwright.stages.search.estimates import Estimates, Rate
from bitwright.stages.search.program import Point
from bitwright.stages.search.reasons import reason_for
from bitwright.support.threads import in_parallel

# The drops at which the front has points, in budgets. Set by hand.
_FRONT = (0.03, 0.1, 0.3, 0.6, 1, 2, 5)
# How far from the best a point of the front may be, as a share of its price. Set by hand, to solve sooner.
_FRONT_GAP = 0.01
_ABOUT_THE_SAME_LOSS = 1.5  # times a plan's. With exactly its own, no layer could leave float


def explain(
    estimates: Estimates, layers: Sequence[Layer], chosen: Choices | None, prefer: str
) -> Explanation:
    """Explain a search from the costs that it weighed. Nothing is run.

    Args:
        estimates: What the search knew at its end.
        layers: Those to give a reason for.
        chosen: The plan that ships, if there is one.
        prefer: The value of `--prefer`.
    """
    reasons = {}
    if chosen:
        reasons = {layer.name: reason_for(estimates, layer, chosen[layer.name], prefer) for layer in layers}
    layer_costs = estimates.program.costs.layers
    by_width = {name: _drops_by_width(costs, estimates.rate) for name, costs in layer_costs.items()}
    explained = Explanation(
        estimates.verdicts, reasons, _front(estimates, chosen), estimates.trials, by_width
    )
    if not chosen:
        return explained
    point = estimates.program.point(chosen)
    return replace(
        explained,
        restraint=_restraint(estimates, point, prefer),
        is_held_to_float=_is_held_to_float(estimates, point, prefer),
    )


def _is_clearly_smaller(other: Point | None, chosen: Point) -> bool:
    return other is not None and other.nbytes < tuning.CLEARLY_SMALLER * chosen.nbytes


def _is_held_to_float(estimates: Estimates, chosen: Point, prefer: str) -> bool:
    costs = estimates.program.costs
    if not costs.is_held_to_float or prefer != "balanced":
        return False
    free = estimates.preference(prefer).best_at_any_cost(_ABOUT_THE_SAME_LOSS * chosen.loss)
    is_worse_than_float = free is not None and (
        free.memory > costs.as_light_as_float
        or free.seconds > tuning.AS_FAST_AS_FLOAT * costs.in_float.seconds
    )
    return is_worse_than_float and _is_clearly_smaller(free, chosen)


def _restraint(estimates: Estimates, chosen: Point, prefer: str) -> Stop | None:
    """Lift one limit after another, until a plan that may lose everything is clearly smaller."""
    everything = estimates.rate.loss(1)
    rough = replace(estimates, program=replace(estimates.program, gap=_FRONT_GAP))
    if not estimates.spends:
        return "config"
    if _is_clearly_smaller(rough.preference(prefer).best(everything), chosen):
        return None
    if _is_clearly_smaller(rough.preference(prefer).best_at_any_cost(everything), chosen):
        return "float"
    unlimited = replace(rough, program=replace(rough.program, most_memory=math.inf))
    if _is_clearly_smaller(unlimited.preference(prefer).best_at_any_cost(everything), chosen):
        return "memory"
    return "smallest"


def _drops_by_width(layer: LayerCosts, rate: Rate) -> dict[float, float]:
    drops = {}
    for bits in IN_FLOAT:
        cost = layer.of_weights_alone(bits)
        if cost is None:  # the width is offered only with an integer kernel
            cost = next((cost for recipe, cost in layer.costs.items() if recipe.bits == bits), None)
        if bits <= 8 and cost:
            drops[bits] = rate.drop(cost.loss)
    return drops


def _front(estimates: Estimates, chosen: Choices | None) -> tuple[FrontPoint, ...]:
    """The chosen plan among its alternatives, from the smallest drop to the largest."""
    program = estimates.program
    points = [point for point in _alternatives(estimates) if point.choices != chosen]
    if chosen:
        points.append(program.point(chosen))

    in_float = program.costs.in_float
    front = []
    for point in points:
        smaller = in_float.nbytes / point.nbytes
        faster = in_float.seconds / point.seconds
        front.append(FrontPoint(point.choices, estimates.drop(point), smaller, faster))
    return tuple(sorted(front, key=lambda point: point.drop))


def _alternatives(estimates: Estimates) -> list[Point]:
    """The smallest and the fastest plans, from far under the budget to far over it, each once."""
    if not estimates.program.can_shrink:
        return []
    budget = estimates.config.max_accuracy_drop_percent or 1
    limits = [estimates.rate.loss(share * budget / 100) for share in _FRONT]
    rough = replace(estimates, program=replace(estimates.program, gap=_FRONT_GAP))

    def best(question: tuple[float, str]) -> Point | None:
        limit, prefer = question
        return rough.preference(prefer).best(limit)

    answers = in_parallel(best, itertools.product(limits, ("size", "speed")))
    by_recipes = {tuple(point.choices.values()): point for point in answers if point}
    return list(by_recipes.values())
