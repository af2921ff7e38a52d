"""Several judges, each with its own budget, as the one metric that the search sees."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from bitwright.metrics.base import Metric, Reference, failed
from bitwright.records import Batch, Score, Tensors
from bitwright.runtime.driver import Run

_LEAST_BUDGET = 1e-9  # stands for a budget of 0 in a ratio


@dataclass(frozen=True)
class Judge:
    metric: Metric
    budget: float
    """In percent; infinite where there is none."""
    flag: str = "--max-drop"
    """What sets the budget."""

    @property
    def scale(self) -> float:
        """The drop that counts as its whole budget, when judges are weighed against each other."""
        return max(self.budget, _LEAST_BUDGET) if self.budget < math.inf else self.metric.default_budget

    @property
    def price(self) -> float:
        """Roughly, the share of the noise's power that its budget allows, for each unit of its loss."""
        return float((100 * self.metric.gain / self.scale) ** (2 / self.metric.power))


class Panel(Metric):
    """The first judge leads: the panel gives every drop in its units.

    The panel's drop is that of the judge who has used most of its budget, so it is within the leader's
    budget just when every judge is within its own.
    """

    def __init__(self, judges: Sequence[Judge], readings: Sequence[str], why: str) -> None:
        self.judges, self.readings, self.why = tuple(judges), tuple(readings), why
        lead = judges[0].metric
        self.name = readings[0] if readings else lead.name
        self.description, self.power = lead.description, lead.power
        self.counts_decisions = lead.counts_decisions
        self.default_budget, self.studies = lead.default_budget, any(x.metric.studies for x in judges)
        self.outputs = tuple(dict.fromkeys(name for judge in judges for name in judge.metric.outputs))
        # A count of changed labels is no guide to a layer's sensitivity, where there is a better one.
        smooth = any(judge.metric.smooth for judge in judges)
        self._weights = [x.price / judges[0].price * (x.metric.smooth == smooth) for x in judges]

    @property
    def budget(self) -> float:
        return self.judges[0].budget

    def running(self, run: Run) -> "Panel":
        judges = [replace(judge, metric=judge.metric.running(run)) for judge in self.judges]
        return Panel(judges, self.readings, self.why)

    def study(self, batch: Batch, outputs: Tensors) -> None:
        for judge in self.judges:
            judge.metric.study(batch, outputs)

    def margins(self) -> Mapping[int, float]:
        return self.judges[0].metric.margins()

    def digest(self, batch: Batch, outputs: Tensors) -> list[Reference]:
        return [judge.metric.reference(batch, outputs) for judge in self.judges]

    def mismatch(self, reference: Reference, outputs: Tensors) -> str | None:
        found = (
            x.metric.mismatch(own, outputs) for x, own in zip(self.judges, reference.digest, strict=True)
        )
        return next(filter(None, found), None)

    def distance(self, batch: Batch, digest: list[Reference], outputs: Tensors) -> float:
        each = zip(self.judges, self._weights, digest, strict=True)
        return sum(weight * judge.metric.loss(batch, own, outputs) for judge, weight, own in each if weight)

    def observe(self, batch: Batch, digest: list[Reference], outputs: Tensors) -> list[Any]:
        """The labels are those of the leader's task."""
        batches = [batch, *[replace(batch, label=None)] * (len(digest) - 1)]
        each = zip(self.judges, batches, digest, strict=True)
        return [judge.metric.observe(given, own.digest, outputs) for judge, given, own in each]

    def score(self, observed: Sequence[list[Any]], samples: int) -> Score:
        each = zip(self.judges, zip(*observed, strict=True), strict=True)
        return self.joined([judge.metric.score(own, samples) for judge, own in each])

    def joined(self, parts: Sequence[Score]) -> Score:
        """The panel's score, from each judge's."""
        if not all(math.isfinite(part.drop) for part in parts):
            return failed(parts[0].samples)
        drop, upper = self._worst([x.drop for x in parts]), self._worst([x.upper for x in parts])
        error = self._worst([x.drop + x.standard_error for x in parts]) - drop
        return replace(parts[0], drop=drop, upper=upper, standard_error=error, parts=tuple(parts))

    def _worst(self, drops: Sequence[float]) -> float:
        """The others' drops are made to grow with the noise as the leader's does."""
        others = zip(self.judges[1:], drops[1:], strict=True)
        shares = ((drop / judge.scale) ** (self.power / judge.metric.power) for judge, drop in others)
        return float(max([drops[0], *(self.judges[0].scale * share for share in shares)]))

    def verdicts(self, score: Score) -> list[tuple[Judge, Score]]:
        """Each judge with its own score. Outputs that cannot be scored fail them all."""
        return list(zip(self.judges, score.parts or [score] * len(self.judges), strict=True))

    def objections(self, score: Score, strict: bool = False) -> list[tuple[Judge, Score]]:
        return [(judge, own) for judge, own in self.verdicts(score) if not own.keeps(judge.budget, strict)]

    def samples_needed(self, score: Score) -> int | None:
        counts = [own.samples_needed(judge.budget) for judge, own in self.verdicts(score)]
        return None if None in counts else max(filter(None, counts), default=None)
