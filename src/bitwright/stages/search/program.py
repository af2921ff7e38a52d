"""One recipe for each layer: a multiple-choice knapsack on loss, bytes, time and memory (as in HAWQ-V3)."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import highspy
import numpy as np
from scipy import sparse

from bitwright.recipes.catalog import Choices, Recipe
from bitwright.recipes.costs import Costs
from bitwright.records import Array

# The costs are estimates, so proving a plan the very best would buy nothing.
_SOLVER = {"output_flag": False, "mip_max_nodes": 200, "mip_allow_restart": False}
_NEAR, _WHOLE = 120, 1e-6
_LEAST_SAVING = 0.1
"""A plan counts as quantized if it takes at least this share off the layers that may change."""


class Totals(NamedTuple):
    """Prices in an objective, or limits."""

    loss: float
    nbytes: float
    seconds: float
    memory: float = 0.0


UNLIMITED = Totals(math.inf, math.inf, math.inf, math.inf)


def _minimize(
    objective: Array, usable: Array, owner: Array, rows: Any, low: Array, high: Array, gap: float
) -> Array | None:
    """[variables], 0 unless `usable`, with `low <= rows @ x <= high`. The first are whole: each is an option
    of the layer that is its `owner`.

    The relaxation settles nearly every layer. So whole numbers are sought among the options that it uses or
    nearly would, and those of layers that it splits; and among all only if that fails.

    SciPy has this solver too, but some of its builds print to stdout whatever the options say.
    """
    solver, rows, options = highspy.Highs(), sparse.csr_array(rows), np.arange(len(owner))
    for option, value in (_SOLVER | {"mip_rel_gap": gap}).items():
        solver.setOptionValue(option, value)

    def solve() -> Array | None:
        solver.run()
        feasible = solver.getInfo().primal_solution_status == highspy.kSolutionStatusFeasible
        return np.array(solver.getSolution().col_value) if feasible else None

    solver.addVars(len(objective), np.zeros(len(objective)), 2.0 * usable)  # the rows keep them under 1
    solver.changeColsCost(len(objective), np.arange(len(objective)), objective)
    solver.addRows(len(low), low, high, rows.nnz, rows.indptr, rows.indices, rows.data)
    if (relaxed := solve()) is None:
        return None
    share, allowed = relaxed[options], usable[options]
    regret = np.where(allowed & (share < _WHOLE), np.array(solver.getSolution().col_dual)[options], np.inf)
    near = (share > _WHOLE) | np.isin(owner, owner[np.abs(share - 0.5) < 0.5 - _WHOLE])
    near[np.argsort(regret, kind="stable")[:_NEAR]] = True
    solver.changeColsIntegrality(len(owner), options, np.ones(len(owner), np.uint8))
    for opened in (near & allowed, allowed):
        solver.changeColsBounds(len(owner), options, np.zeros(len(owner)), opened.astype(float))
        if (found := solve()) is not None:
            break
    return found


@dataclass(frozen=True)
class Point:
    """A plan with its estimated totals."""

    choices: Choices
    loss: float
    nbytes: float
    seconds: float
    memory: float


@dataclass(frozen=True, eq=False)
class Program:
    costs: Costs
    allowed: Mapping[str, Sequence[Recipe]]
    other_bytes: float = 0.0
    """What the file holds beside its layers, learnt from the plans that were built."""
    most_memory: float = math.inf
    gap: float = 1e-3
    """How far from the best a plan may be, as a share of its price."""

    @property
    def can_shrink(self) -> bool:
        return any(
            recipes[1:] and self._totals(name, recipes[0]).nbytes for name, recipes in self.allowed.items()
        )

    @cached_property
    def options(self) -> list[tuple[str, Recipe]]:
        return [(name, r) for name, recipes in self.allowed.items() for r in self._undominated(name, recipes)]

    @cached_property
    def _most_bytes(self) -> float:
        sizes = [[self._totals(name, r).nbytes for r in recipes] for name, recipes in self.allowed.items()]
        return sum(max(each) - _LEAST_SAVING * (max(each) - min(each)) for each in sizes)

    @cached_property
    def _linked(self) -> set[str]:
        return {name for link in self.costs.links for name in (link.first, link.second)}

    def _totals(self, name: str, recipe: Recipe) -> Totals:
        cost = self.costs.layers[name].costs[recipe]
        return Totals(cost.loss, cost.nbytes, cost.seconds, cost.memory)

    def _undominated(self, name: str, recipes: Sequence[Recipe]) -> list[Recipe]:
        kept: dict[Recipe, Totals] = {}
        for recipe in sorted(recipes, key=lambda recipe: self._totals(name, recipe)):
            own = self._totals(name, recipe)
            rivals = (
                totals
                for other, totals in kept.items()
                if other.kernel == recipe.kernel or name not in self._linked
            )
            if not any(
                rival.nbytes <= own.nbytes and rival.seconds <= own.seconds and rival.memory <= own.memory
                for rival in rivals
            ):
                kept[recipe] = own
        return list(kept)

    @cached_property
    def _structure(self) -> tuple[Any, Array, Array]:
        """Each layer takes one recipe, and a link's variable is at least 1 if its ends' kernels differ."""
        links, count = self.costs.links, len(self.options)
        row = {name: index for index, name in enumerate(self.allowed)}
        places, shape = (
            ([row[name] for name, _ in self.options], range(count)),
            (len(row), count + len(links)),
        )
        rows, own = (
            [sparse.csr_array((np.ones(count), places), shape)],
            sparse.eye_array(len(links), shape[1], k=count),
        )
        for kernel in dict.fromkeys(recipe.kernel for name, recipe in self.options if name in self._linked):
            has = sparse.csr_array(
                ([float(recipe.kernel == kernel) for _, recipe in self.options], places), shape
            )
            rows.append(
                own - has[[row[link.first] for link in links]] + has[[row[link.second] for link in links]]
            )
        low, high = np.repeat([(1, 1), (0, math.inf)], [len(row), (len(rows) - 1) * len(links)], axis=0).T
        return sparse.vstack(rows), low, high

    @cached_property
    def _table(self) -> Array:
        """[4, variables]: each one's totals. That of a link which may not be crossed is infinite."""
        links = [Totals(0, 0, link.seconds) for link in self.costs.links]
        return np.array([*(self._totals(*option) for option in self.options), *links]).T

    @property
    def _outside(self) -> Totals:
        return Totals(0, self.other_bytes, self.costs.other.seconds, self.costs.other.memory)

    def point(self, choices: Choices) -> Point:
        crossed = [
            Totals(0, 0, x.seconds)
            for x in self.costs.links
            if choices[x.first].kernel != choices[x.second].kernel
        ]
        parts = [self._outside, *crossed, *(self._totals(*choice) for choice in choices.items())]
        return Point(choices, *np.sum(parts, axis=0).tolist())

    def solve(self, prices: Totals, limits: Totals = UNLIMITED) -> Point | None:
        """The cheapest plan within the limits, or None if there is none."""
        room = np.minimum(limits, UNLIMITED._replace(memory=self.most_memory)) - self._outside
        room[1] = min(room[1], self._most_bytes)
        if (room < 0).any():
            return None
        room = np.maximum(room, 1e-300)
        usable = (np.isfinite(self._table) & (self._table <= room[:, None])).all(axis=0)
        rows, limited, (structure, low, high) = (
            np.where(usable, self._table, 0),
            np.isfinite(room),
            self._structure,
        )
        # Scaled so that the solver's absolute tolerances are far below one byte in a file.
        objective = np.array(prices) @ rows
        objective *= 1000 / max(objective.max(), 1e-300)
        matrix = sparse.vstack([structure, 1e4 * (rows[limited] / room[limited, None])])
        low, high = np.append(low, [-math.inf] * limited.sum()), np.append(high, [1e4] * limited.sum())
        owner = np.unique([name for name, _ in self.options], return_inverse=True)[1]
        found = _minimize(objective, np.asarray(usable), owner, matrix, low, high, self.gap)
        if found is None:
            return None
        return self.point(dict(option for option, x in zip(self.options, found, strict=False) if x > 0.5))

    def safest(self, limits: Totals = UNLIMITED) -> Point | None:
        """Prices that span many magnitudes hide the small ones, so solve again below the first answer."""
        found = self.solve(Totals(1, 0, 0), limits)
        if found is None or found.loss == 0:
            return found
        return self.solve(Totals(1, 0, 0), limits._replace(loss=found.loss * 1.001)) or found
