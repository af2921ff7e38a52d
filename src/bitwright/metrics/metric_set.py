"""Several judges, each with its own budget, as the one metric that the search sees."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from bitwright.metrics.base import Metric, Reference, failed
from bitwright.records import Batch, Run, Score, Tensors

_LEAST_BUDGET = 1e-9  # stands for a budget of 0 in a ratio


@dataclass(frozen=True)
class Criterion:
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


class MetricSet(Metric):
    """The first judge leads: the panel gives every drop in its units.

    The panel's drop is that of the judge who has used most of its budget, so it is within the leader's
    budget just when every judge is within its own.
    """

    def __init__(self, criteria: Sequence[Criterion], metric_names: Sequence[str], why: str) -> None:
        self.criteria, self.metric_names, self.why = tuple(criteria), tuple(metric_names), why
        lead = criteria[0].metric
        self.name = metric_names[0] if metric_names else lead.name
        self.description, self.power = lead.description, lead.power
        self.counts_decisions = lead.counts_decisions
        self.per_token = lead.per_token
        self.averages_wide_outputs = lead.averages_wide_outputs
        self.needs_batch_invariance = any(each.metric.needs_batch_invariance for each in criteria)
        self.default_budget, self.learns_from_float = (
            lead.default_budget,
            any(x.metric.learns_from_float for x in criteria),
        )
        self.outputs = tuple(
            dict.fromkeys(name for criterion in criteria for name in criterion.metric.outputs)
        )
        # A count of changed labels is no guide to a layer's sensitivity, where there is a better one.
        smooth = any(criterion.metric.smooth for criterion in criteria)
        self._weights = [x.price / criteria[0].price * (x.metric.smooth == smooth) for x in criteria]

    @property
    def budget(self) -> float:
        return self.criteria[0].budget

    @property
    def is_user_function(self) -> bool:
        """Such a function can score only the user's own samples, as they were given."""
        return not self.metric_names

    def running(self, run: Run) -> "MetricSet":
        criteria = [replace(criterion, metric=criterion.metric.running(run)) for criterion in self.criteria]
        return MetricSet(criteria, self.metric_names, self.why)

    def learn_from_float(self, batch: Batch, outputs: Tensors) -> None:
        for criterion in self.criteria:
            criterion.metric.learn_from_float(batch, outputs)

    def margins(self) -> Mapping[int, float]:
        return self.criteria[0].metric.margins()

    def digest(self, batch: Batch, outputs: Tensors) -> list[Reference]:
        return [criterion.metric.reference(batch, outputs) for criterion in self.criteria]

    def mismatch(self, reference: Reference, outputs: Tensors) -> str | None:
        found = (
            x.metric.mismatch(own, outputs) for x, own in zip(self.criteria, reference.digest, strict=True)
        )
        return next(filter(None, found), None)

    def distance(self, batch: Batch, digest: list[Reference], outputs: Tensors) -> float:
        each = zip(self.criteria, self._weights, digest, strict=True)
        return sum(
            weight * criterion.metric.loss(batch, own, outputs) for criterion, weight, own in each if weight
        )

    def observe(self, batch: Batch, digest: list[Reference], outputs: Tensors) -> list[Any]:
        """The labels are those of the leader's task."""
        batches = [batch, *[replace(batch, label=None)] * (len(digest) - 1)]
        each = zip(self.criteria, batches, digest, strict=True)
        return [criterion.metric.observe(given, own.digest, outputs) for criterion, given, own in each]

    def score(self, observed: Sequence[list[Any]], samples: int) -> Score:
        each = zip(self.criteria, zip(*observed, strict=True), strict=True)
        return self.joined([criterion.metric.score(own, samples) for criterion, own in each])

    def joined(self, parts: Sequence[Score]) -> Score:
        """The panel's score, from each judge's."""
        if not all(math.isfinite(part.drop) for part in parts):
            return failed(parts[0].samples)
        drop, upper = self._worst([x.drop for x in parts]), self._worst([x.upper for x in parts])
        error = self._worst([x.drop + x.standard_error for x in parts]) - drop
        return replace(parts[0], drop=drop, upper=upper, standard_error=error, parts=tuple(parts))

    def _worst(self, drops: Sequence[float]) -> float:
        """The others' drops are made to grow with the noise as the leader's does."""
        others = zip(self.criteria[1:], drops[1:], strict=True)
        shares = (
            (drop / criterion.scale) ** (self.power / criterion.metric.power) for criterion, drop in others
        )
        return float(max([drops[0], *(self.criteria[0].scale * share for share in shares)]))

    def verdicts(self, score: Score) -> list[tuple[Criterion, Score]]:
        """Each judge with its own score. Outputs that cannot be scored fail them all."""
        return list(zip(self.criteria, score.parts or [score] * len(self.criteria), strict=True))

    def objections(self, score: Score, strict: bool = False) -> list[tuple[Criterion, Score]]:
        return [
            (criterion, own)
            for criterion, own in self.verdicts(score)
            if not own.keeps(criterion.budget, strict)
        ]

    def samples_needed(self, score: Score) -> int | None:
        counts = [own.samples_needed(criterion.budget) for criterion, own in self.verdicts(score)]
        return None if None in counts else max(filter(None, counts), default=None)
