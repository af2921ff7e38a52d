"""What a candidate model loses, by one metric."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Score:
    """The drop, its one-sided 90% upper bound and its standard error, all in percent."""

    drop: float
    upper: float
    samples: int
    standard_error: float = 0.0
    details: Mapping[str, float] = field(default_factory=dict)
    failure: str | None = None
    """Why the drop is infinite, if it is."""

    def samples_needed(self, budget: float) -> int | None:
        """About how many held-out samples would bring the bound under `budget`; None if no number would."""
        if self.upper <= budget:
            return self.samples
        if not self.drop < budget or not math.isfinite(self.upper):
            return None
        return math.ceil(self.samples * ((self.upper - self.drop) / (budget - self.drop)) ** 2)
