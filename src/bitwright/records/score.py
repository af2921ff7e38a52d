"""What a candidate model loses, by one metric."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

LEAST_FOR_BOUND = 8
"""Samples. By simulation: on 8, the class metric's 90% bound holds 85% of the time, and it worsens below."""


@dataclass(frozen=True)
class Score:
    """The drop, its one-sided 90% upper bound and its standard error, all in percent.

    The bound is infinite where there are too few samples to give one.
    """

    drop: float
    upper: float
    samples: int
    standard_error: float = 0.0
    details: Mapping[str, float] = field(default_factory=dict)
    failure: str | None = None
    """Why the drop is infinite, or the model fails whatever its drop."""
    notes: tuple[str, ...] = ()
    """What the user should know before trusting it."""
    parts: tuple["Score", ...] = ()
    """Each judge's own, where this stands for a panel of them."""
    is_carried_over: bool = False
    """It is estimated from the score on other samples, and from how much more the outputs moved here."""

    def keeps(self, budget: float, strict: bool = False) -> bool:
        return self.failure is None and (self.upper if strict else self.drop) <= budget

    def samples_needed(self, budget: float) -> int | None:
        """About how many held-out samples would bring the bound under `budget`; None if that is not known."""
        if self.upper <= budget:
            return self.samples
        if not self.drop < budget or not math.isfinite(self.upper):
            return None
        return math.ceil(self.samples * ((self.upper - self.drop) / (budget - self.drop)) ** 2)
