"""Solves the mixed-integer program that chooses recipes, with HiGHS.

SciPy has this solver too, but some of its builds print to stdout whatever the options say.
"""

from collections.abc import Sequence
from typing import NamedTuple

import highspy
import numpy as np
from scipy import sparse

from bitwright.records import Array

# The most nodes of branch and bound. The costs are estimates, so proving a plan the very best would buy
# nothing. Set by hand.
_MOST_NODES = 200
# How many of the options that the relaxation leaves out are tried at first: those it finds cheapest to take.
# Set by hand.
_NEAR_OPTIONS = 120
# A variable within this of 0 or 1 counts as whole.
_TOLERANCE = 1e-6
# The relaxation's bound on a variable. It is never reached, since the constraints keep each one under 1.
_LOOSE_BOUND = 2.0


class Constraints(NamedTuple):
    """`low <= matrix @ variables <= high`.

    Attributes:
        matrix: [constraints, variables], sparse or dense.
        low: [constraints].
        high: [constraints].
    """

    matrix: "sparse.sparray | Array"
    low: Array
    high: Array

    @classmethod
    def between(cls, matrix: "sparse.sparray | Array", low: float, high: float) -> "Constraints":
        """Give every row of a matrix the same bounds."""
        count = matrix.shape[0]
        return cls(matrix, np.full(count, low, np.float64), np.full(count, high, np.float64))

    @classmethod
    def joined(cls, parts: Sequence["Constraints"]) -> "Constraints":
        """Put several sets of constraints together, in order. The first must be sparse."""
        matrix = sparse.vstack([part.matrix for part in parts])
        low = np.concatenate([part.low for part in parts])
        high = np.concatenate([part.high for part in parts])
        return cls(matrix, low, high)


def _relaxation(objective: Array, usable: Array, constraints: Constraints, gap: float) -> "highspy.Highs":
    solver = highspy.Highs()
    solver.setOptionValue("output_flag", False)
    solver.setOptionValue("mip_max_nodes", _MOST_NODES)
    solver.setOptionValue("mip_allow_restart", False)
    solver.setOptionValue("mip_rel_gap", gap)
    count = len(objective)
    solver.addVars(count, np.zeros(count), np.where(usable, _LOOSE_BOUND, 0.0))
    solver.changeColsCost(count, np.arange(count), objective)
    matrix, low, high = constraints
    rows = sparse.csr_array(matrix)
    solver.addRows(len(low), low, high, rows.nnz, rows.indptr, rows.indices, rows.data)
    return solver


def _run(solver: "highspy.Highs") -> Array | None:
    solver.run()
    if solver.getInfo().primal_solution_status != highspy.kSolutionStatusFeasible:
        return None
    return np.array(solver.getSolution().col_value)


def _promising_options(shares: Array, reduced_costs: Array, usable: Array, layer_of_option: Array) -> Array:
    """Mark the options that the relaxation uses or nearly would, and all those of the layers that it splits.

    The arguments and the result are all [options].
    """
    is_fraction = np.abs(shares - 0.5) < 0.5 - _TOLERANCE
    is_of_split_layer = np.isin(layer_of_option, layer_of_option[is_fraction])
    promising = (shares > _TOLERANCE) | is_of_split_layer
    cost_of_taking = np.where(usable & (shares < _TOLERANCE), reduced_costs, np.inf)
    promising[np.argsort(cost_of_taking, kind="stable")[:_NEAR_OPTIONS]] = True
    return np.asarray(promising & usable)


def minimize(
    objective: Array, usable: Array, layer_of_option: Array, constraints: Constraints, gap: float
) -> Array | None:
    """Minimize `objective @ variables`, where the first variables are options, which must be 0 or 1.

    The linear relaxation settles nearly every layer. So whole numbers are sought among the options that it
    finds promising, and among all only if that fails.

    Args:
        objective: [variables]: their prices.
        usable: bool [variables]. The others are held at 0.
        layer_of_option: [options]: a number that is equal for the options of one layer.
        constraints: What the variables must satisfy.
        gap: How far from the best the answer may be, as a share of its price.

    Returns:
        [variables], or None if no solution was found.
    """
    solver = _relaxation(objective, usable, constraints, gap)
    relaxed = _run(solver)
    if relaxed is None:
        return None
    count = len(layer_of_option)
    options = np.arange(count)
    reduced_costs = np.array(solver.getSolution().col_dual)
    promising = _promising_options(relaxed[:count], reduced_costs[:count], usable[:count], layer_of_option)
    solver.changeColsIntegrality(count, options, np.ones(count, np.uint8))
    for is_open in (promising, usable[:count]):
        solver.changeColsBounds(count, options, np.zeros(count), is_open.astype(float))
        solution = _run(solver)
        if solution is not None:
            return solution
    return None
