"""One recipe for each layer: a multiple-choice knapsack on loss, bytes, time and memory (as in HAWQ-V3).

The program has a variable of 0 or 1 for each option, which is a layer with one of its recipes. After those it
has a variable for each link, which is 1 if the link's two layers use different kernels.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from bitwright.recipes.catalog import Choices, Recipe
from bitwright.recipes.costs import Costs
from bitwright.records import Array
from bitwright.stages.search.solver import Constraints, minimize

# A plan counts as quantized if it takes at least this share off the layers that may change. Set by hand.
_LEAST_SAVING = 0.1
# The dearest variable's price, and each limit, as the solver sees them. They are large so that its absolute
# tolerances are far below one byte in a file.
_OBJECTIVE_SCALE = 1000
_LIMIT_SCALE = 1e4
# The factor on the first answer's loss that limits the second search for the safest plan. Set by hand.
_SAFEST_SLACK = 1.001
_TINY = 1e-300  # keeps a limit or a price of 0 from a division by zero


class Totals(NamedTuple):
    """A number for each thing that a plan costs: its amount, its price in an objective, or its limit."""

    loss: float
    nbytes: float
    seconds: float
    memory: float = 0.0


UNLIMITED = Totals(math.inf, math.inf, math.inf, math.inf)
_LOSS_ONLY = Totals(loss=1, nbytes=0, seconds=0)


def _time_only(seconds: float) -> Totals:
    return Totals(loss=0, nbytes=0, seconds=seconds)


def _is_no_larger_or_slower(rival: Totals, totals: Totals) -> bool:
    return rival.nbytes <= totals.nbytes and rival.seconds <= totals.seconds and rival.memory <= totals.memory


@dataclass(frozen=True)
class Point:
    """A plan with its estimated totals, for the whole model."""

    choices: Choices
    loss: float
    nbytes: float
    seconds: float
    memory: float


@dataclass(frozen=True, eq=False)
class Program:
    """The plans to choose from, and what each is estimated to cost.

    Attributes:
        costs: Those of each layer's recipes, of the links, and of what lies outside the layers.
        allowed: The recipes that each layer may take, by its name.
        other_bytes: What the file holds beside its layers, learnt from the plans that were built.
        most_memory: A limit on the peak memory of every plan, in bytes.
        gap: How far from the best a plan may be, as a share of its price.
    """

    costs: Costs
    allowed: Mapping[str, Sequence[Recipe]]
    other_bytes: float = 0.0
    most_memory: float = math.inf
    gap: float = 1e-3

    @property
    def can_shrink(self) -> bool:
        """Whether a layer that takes up bytes has a choice of recipes."""
        return any(
            len(recipes) > 1 and self._totals(name, recipes[0]).nbytes
            for name, recipes in self.allowed.items()
        )

    @cached_property
    def options(self) -> list[tuple[str, Recipe]]:
        """Each layer's name with each of its recipes that no other beats in every way."""
        options = []
        for name, recipes in self.allowed.items():
            options += [(name, recipe) for recipe in self._undominated(name, recipes)]
        return options

    def point(self, choices: Choices) -> Point:
        """Estimate the totals of a plan, which gives a recipe for each layer."""
        parts = [self._outside]
        for link in self.costs.links:
            if choices[link.first].kernel != choices[link.second].kernel:
                parts.append(_time_only(link.seconds))
        parts += [self._totals(name, recipe) for name, recipe in choices.items()]
        loss, nbytes, seconds, memory = np.sum(parts, axis=0).tolist()
        return Point(choices, loss, nbytes, seconds, memory)

    def solve(self, prices: Totals, limits: Totals = UNLIMITED) -> Point | None:
        """Find the cheapest plan that counts as quantized.

        Args:
            prices: What a unit of each total costs.
            limits: The most that each total may be, for the whole model.

        Returns:
            The plan, or None if none is within the limits.
        """
        room = np.array(self._room_for_layers(limits))
        if (room < 0).any():
            return None
        room = np.maximum(room, _TINY)
        table = self._totals_by_variable
        usable = np.asarray((np.isfinite(table) & (table <= room[:, None])).all(axis=0))
        table = np.where(usable, table, 0)

        objective = np.array(prices) @ table
        objective *= _OBJECTIVE_SCALE / max(objective.max(), _TINY)
        is_limited = np.isfinite(room)
        shares_of_room = table[is_limited] / room[is_limited, None]
        within_limits = Constraints.between(_LIMIT_SCALE * shares_of_room, -math.inf, _LIMIT_SCALE)
        constraints = Constraints.joined([self._structure, within_limits])
        _, layer_of_option = np.unique([name for name, _ in self.options], return_inverse=True)

        solution = minimize(objective, usable, layer_of_option, constraints, self.gap)
        if solution is None:
            return None
        chosen = [option for option, value in zip(self.options, solution, strict=False) if value > 0.5]
        return self.point(dict(chosen))

    def safest(self, limits: Totals = UNLIMITED) -> Point | None:
        """Find the plan with the least loss, or None if none is within the limits."""
        first = self.solve(_LOSS_ONLY, limits)
        if first is None or first.loss == 0:
            return first
        # Prices that span many magnitudes hide the small ones. This limit rules out the large ones.
        second = self.solve(_LOSS_ONLY, limits._replace(loss=first.loss * _SAFEST_SLACK))
        return second or first

    def _totals(self, name: str, recipe: Recipe) -> Totals:
        cost = self.costs.layers[name].costs[recipe]
        return Totals(cost.loss, cost.nbytes, cost.seconds, cost.memory)

    @property
    def _outside(self) -> Totals:
        """The totals of what lies outside the layers."""
        return Totals(0, self.other_bytes, self.costs.other.seconds, self.costs.other.memory)

    def _room_for_layers(self, limits: Totals) -> Totals:
        outside = self._outside
        return Totals(
            loss=limits.loss - outside.loss,
            nbytes=min(limits.nbytes - outside.nbytes, self._most_layer_bytes),
            seconds=limits.seconds - outside.seconds,
            memory=min(limits.memory, self.most_memory) - outside.memory,
        )

    @cached_property
    def _most_layer_bytes(self) -> float:
        """The most bytes that the layers may take in a plan that counts as quantized."""
        by_layer = []
        for name, recipes in self.allowed.items():
            sizes = [self._totals(name, recipe).nbytes for recipe in recipes]
            by_layer.append(max(sizes) - _LEAST_SAVING * (max(sizes) - min(sizes)))
        return sum(by_layer)

    @cached_property
    def _linked_layers(self) -> set[str]:
        return {link.first for link in self.costs.links} | {link.second for link in self.costs.links}

    def _undominated(self, name: str, recipes: Sequence[Recipe]) -> list[Recipe]:
        """Leave out each recipe that loses more than another, and is no smaller, faster or lighter.

        A linked layer's kernel has a price of its own, so only its recipes of the same kernel are compared.
        """
        kept: dict[Recipe, Totals] = {}
        is_linked = name in self._linked_layers
        for recipe in sorted(recipes, key=lambda recipe: self._totals(name, recipe)):
            totals = self._totals(name, recipe)
            rivals = [rival for rival in kept if not is_linked or rival.kernel == recipe.kernel]
            if not any(_is_no_larger_or_slower(kept[rival], totals) for rival in rivals):
                kept[recipe] = totals
        return list(kept)

    @cached_property
    def _totals_by_variable(self) -> Array:
        """[4, variables]. The time of a link whose layers must use the same kernel is infinite."""
        of_options = [self._totals(name, recipe) for name, recipe in self.options]
        of_links = [_time_only(link.seconds) for link in self.costs.links]
        return np.array(of_options + of_links).T

    @cached_property
    def _structure(self) -> Constraints:
        """Each layer takes one recipe, and a link's variable is at least 1 if its layers' kernels differ."""
        links = self.costs.links
        option_count = len(self.options)
        variable_count = option_count + len(links)
        row_of_layer = {name: row for row, name in enumerate(self.allowed)}
        option_places = ([row_of_layer[name] for name, _ in self.options], range(option_count))
        shape = (len(row_of_layer), variable_count)

        options_of_layer = sparse.csr_array((np.ones(option_count), option_places), shape)
        parts = [Constraints.between(options_of_layer, 1, 1)]

        # For each kernel: link >= (the first layer uses it) - (the second layer uses it).
        link_variables = sparse.eye_array(len(links), variable_count, k=option_count)
        first_rows = [row_of_layer[link.first] for link in links]
        second_rows = [row_of_layer[link.second] for link in links]
        linked_kernels = [recipe.kernel for name, recipe in self.options if name in self._linked_layers]
        for kernel in dict.fromkeys(linked_kernels):
            has_kernel = np.array([recipe.kernel == kernel for _, recipe in self.options], np.float64)
            uses_kernel = sparse.csr_array((has_kernel, option_places), shape)
            slack = link_variables - uses_kernel[first_rows] + uses_kernel[second_rows]
            parts.append(Constraints.between(slack, 0, math.inf))
        return Constraints.joined(parts)
