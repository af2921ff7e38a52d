"""Several metrics, each with its own budget, as the one metric that the search sees."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from bitwright.metrics.base import Metric, Reference, failed
from bitwright.records import Batch, Run, Score, Tensors

_LEAST_BUDGET = 1e-9  # stands for a budget of 0 in a ratio

References = list[Reference[object]]
"""A metric set's digest: each criterion's reference, in order."""


@dataclass(frozen=True)
class Criterion:
    """One metric with its budget."""

    metric: Metric
    budget: float
    """In percent. It is infinite where there is none."""
    flag: str = "--max-drop"
    """The flag that sets the budget, for messages."""

    @property
    def scale(self) -> float:
        """The drop that counts as the whole budget when criteria are weighed: never 0 or infinite."""
        if self.budget < math.inf:
            return max(self.budget, _LEAST_BUDGET)
        return self.metric.default_budget

    @property
    def price(self) -> float:
        """Roughly, the share of the noise power that its budget allows which each unit of its loss takes."""
        return float((100 * self.metric.gain / self.scale) ** (2 / self.metric.power))


class MetricSet(Metric[References, list[object]]):
    """All the criteria of a job. The first one leads: the set gives every drop in its units.

    The set's drop is that of the criterion that has used most of its budget. So it is within the leader's
    budget exactly when every criterion is within its own.

    The set has the leader's traits, but `learns_from_float` and `needs_batch_invariance` hold for it if they
    hold for any criterion.

    Args:
        criteria: At least one criterion.
        metric_names: The names that would choose these criteria again. A user's function has none.
        why: Why they were chosen, for the report.
    """

    def __init__(self, criteria: Sequence[Criterion], metric_names: Sequence[str], why: str) -> None:
        self.criteria = tuple(criteria)
        self.metric_names = tuple(metric_names)
        self.why = why

        metrics = [criterion.metric for criterion in criteria]
        lead = metrics[0]
        self.name = metric_names[0] if metric_names else lead.name
        self.description = lead.description
        self.default_budget = lead.default_budget
        self.power = lead.power
        self.counts_decisions = lead.counts_decisions
        self.per_token = lead.per_token
        self.needs_batch_invariance = any(metric.needs_batch_invariance for metric in metrics)
        self.learns_from_float = any(metric.learns_from_float for metric in metrics)

        outputs: list[str] = []
        for metric in metrics:
            outputs += metric.outputs
        self.outputs = tuple(dict.fromkeys(outputs))
        self._weights = _loss_weights(criteria)

    @property
    def budget(self) -> float:
        """The leader's budget, in percent."""
        return self.criteria[0].budget

    @property
    def is_user_function(self) -> bool:
        """Whether the leader is a user's function, which can score only the user's samples as given."""
        return not self.metric_names

    def running(self, run: Run) -> "MetricSet":
        criteria = [replace(criterion, metric=criterion.metric.running(run)) for criterion in self.criteria]
        return MetricSet(criteria, self.metric_names, self.why)

    def learn_from_float(self, batch: Batch, outputs: Tensors) -> None:
        for criterion in self.criteria:
            criterion.metric.learn_from_float(batch, outputs)

    def margins(self) -> Mapping[int, float]:
        return self.criteria[0].metric.margins()

    def digest(self, batch: Batch, outputs: Tensors) -> References:
        return [criterion.metric.reference(batch, outputs) for criterion in self.criteria]

    def mismatch(self, reference: Reference[References], outputs: Tensors) -> str | None:
        for criterion, part in zip(self.criteria, reference.digest, strict=True):
            problem = criterion.metric.mismatch(part, outputs)
            if problem:
                return problem
        return None

    def distance(self, batch: Batch, digest: References, outputs: Tensors) -> float:
        losses = []
        for criterion, weight, reference in zip(self.criteria, self._weights, digest, strict=True):
            if weight:
                losses.append(weight * criterion.metric.loss(batch, reference, outputs))
        return sum(losses)

    def observe(self, batch: Batch, digest: References, outputs: Tensors) -> list[object]:
        observations = []
        for criterion, reference in zip(self.criteria, digest, strict=True):
            observations.append(criterion.metric.observe(batch, reference.digest, outputs))
            batch = replace(batch, label=None)  # the labels are those of the leader's task
        return observations

    def score(self, observed: Sequence[list[object]], samples: int) -> Score:
        by_criterion = zip(*observed, strict=True)
        parts = []
        for criterion, observations in zip(self.criteria, by_criterion, strict=True):
            parts.append(criterion.metric.score(observations, samples))
        return self.joined(parts)

    def joined(self, parts: Sequence[Score]) -> Score:
        """Make the set's score.

        Args:
            parts: Each criterion's score, in order.

        Returns:
            The leader's score, with the worst drop and bound of them all, and with `parts`.
        """
        if not all(math.isfinite(part.drop) for part in parts):
            return failed(parts[0].samples)
        drop = self._worst([part.drop for part in parts])
        upper = self._worst([part.upper for part in parts])
        error = self._worst([part.drop + part.standard_error for part in parts]) - drop
        return replace(parts[0], drop=drop, upper=upper, standard_error=error, parts=tuple(parts))

    def _worst(self, drops: Sequence[float]) -> float:
        """Take the largest drop, once each is in the leader's units and grows with the noise as its does."""
        in_lead_units = [drops[0]]
        for criterion, drop in zip(self.criteria[1:], drops[1:], strict=True):
            share = (drop / criterion.scale) ** (self.power / criterion.metric.power)
            in_lead_units.append(self.criteria[0].scale * share)
        return float(max(in_lead_units))

    def verdicts(self, score: Score) -> list[tuple[Criterion, Score]]:
        """Pair each criterion with its part of the set's score. Unscorable outputs fail them all."""
        parts = score.parts or [score] * len(self.criteria)
        return list(zip(self.criteria, parts, strict=True))

    def objections(self, score: Score, strict: bool = False) -> list[tuple[Criterion, Score]]:
        """List the criteria that are not met, each with its own score.

        Args:
            score: The set's score.
            strict: Whether the upper bounds must be within their budgets too.
        """
        verdicts = self.verdicts(score)
        return [(criterion, part) for criterion, part in verdicts if not part.keeps(criterion.budget, strict)]

    def samples_needed(self, score: Score) -> int | None:
        """Estimate how many held-out samples would confirm every budget, or give None if that is unknown."""
        counts = [part.samples_needed(criterion.budget) for criterion, part in self.verdicts(score)]
        if None in counts:
            return None
        return max(filter(None, counts), default=None)


def _loss_weights(criteria: Sequence[Criterion]) -> list[float]:
    """Weigh each criterion's loss against the leader's."""
    has_smooth = any(criterion.metric.smooth for criterion in criteria)
    weights = []
    for criterion in criteria:
        if has_smooth and not criterion.metric.smooth:
            weights.append(0.0)  # a count of changed labels is a poorer guide to a layer's sensitivity
        else:
            weights.append(criterion.price / criteria[0].price)
    return weights
