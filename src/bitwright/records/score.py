"""What a candidate model loses, by one metric."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

# The fewest samples that give an upper bound. By simulation: on 8, the class metric's 90% bound holds 85% of
# the time, and it worsens below.
LEAST_FOR_BOUND = 8


@dataclass(frozen=True)
class Score:
    """A candidate's drop from the float model, and how sure that estimate is.

    Attributes:
        drop: What the candidate loses, in percent.
        upper: The drop's one-sided 90% upper bound. It is infinite where there are too few samples for one.
        samples: How many samples were scored.
        standard_error: The drop's standard error, in percent.
        details: The metric's further figures, by their keys in the report.
        failure: Why the drop is infinite, or why the model fails whatever its drop.
        notes: What the user should know before trusting the score.
        parts: Each criterion's own score, where this is the score of a metric set.
        is_carried_over: Whether it is estimated from the score on other samples, and from how much more the
            outputs moved on these.
    """

    drop: float
    upper: float
    samples: int
    standard_error: float = 0.0
    details: Mapping[str, float] = field(default_factory=dict)
    failure: str | None = None
    notes: tuple[str, ...] = ()
    parts: tuple["Score", ...] = ()
    is_carried_over: bool = False

    def keeps(self, budget: float, strict: bool = False) -> bool:
        """Tell whether the model has no failure and stays within a budget.

        Args:
            budget: The most that may be lost, in percent.
            strict: Whether the upper bound must be within the budget, and not only the drop.
        """
        if self.failure is not None:
            return False
        if strict:
            return self.upper <= budget
        return self.drop <= budget

    def samples_needed(self, budget: float) -> int | None:
        """Estimate how many held-out samples would bring the upper bound within a budget.

        Args:
            budget: The most that may be lost, in percent.

        Returns:
            The count, or None if there is no bound or the drop itself is not under the budget.
        """
        if self.upper <= budget:
            return self.samples
        if not self.drop < budget or not math.isfinite(self.upper):
            return None
        margin = self.upper - self.drop  # which shrinks as the square root of the count
        room = budget - self.drop
        return math.ceil(self.samples * (margin / room) ** 2)
