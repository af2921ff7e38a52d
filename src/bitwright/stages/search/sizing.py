"""Finds the plan for a limit on the size. Sizes are estimates, so each plan is built and weighed."""

from bitwright.recipes.costs import Builder
from bitwright.stages.search.estimates import Estimates
from bitwright.stages.search.program import Point, Totals
from bitwright.support.errors import BudgetError

# These are set by hand.
_ATTEMPTS = 8
_FULL_ENOUGH = 0.99  # of the limit: a first plan that fills less of it is worth another attempt
# Each attempt doubles the margin under the limit, and adds this share of the limit and these bytes.
_MARGIN_SHARE = 1e-4
_MARGIN_BYTES = 16

_SIZE_ONLY = Totals(loss=0, nbytes=1, seconds=0)


def aim_at_size(estimates: Estimates, builder: Builder, limit: int, prefer: str) -> tuple[Estimates, Point]:
    """Find the most accurate plan whose files take at most `limit` bytes.

    Returns:
        The estimates, corrected by the plans that were weighed, and the plan.

    Raises:
        BudgetError: If no allowed plan fits.
    """
    margin = 0.0
    for attempt in range(_ATTEMPTS):
        point = estimates.preference(prefer).within(limit - margin) or estimates.program.solve(_SIZE_ONLY)
        assert point is not None
        nbytes = builder.weigh(point.choices)
        estimates = estimates.knowing_size(point.choices, nbytes)
        leaves_room = attempt == 0 and nbytes <= _FULL_ENOUGH * limit and nbytes < point.nbytes
        if nbytes <= limit and not leaves_room:
            return estimates, point
        margin = 2 * margin + _MARGIN_SHARE * limit + _MARGIN_BYTES
    raise BudgetError(
        f"No plan fits in {limit:,} bytes: the smallest allowed takes {nbytes:,}. Raise the limit, "
        "or loosen the thresholds with the aggressive preset.",
        nbytes,
    )
