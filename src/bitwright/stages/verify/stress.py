"""Scores plans on the stress samples, with a second look where those are too few to tell.

On a handful of long inputs, one word that the float model was unsure of makes a bound wide. So where a plan's
drop keeps the budget and only such a bound does not, more samples are made, for it and for all later plans.
"""

from collections.abc import Callable, Mapping, Sequence

from bitwright.metrics.checks import SAMPLES, checks_of, widened
from bitwright.metrics.evaluation import EvaluationSet, evaluate_stress
from bitwright.model.stress import InputSet
from bitwright.records import Run, Score


class StressCheck:
    """The stress samples of one job's check.

    Args:
        sets: One for each kind.
        enlarged: Adds to the samples of one kind, if it can.
        record: Runs the float model on samples.
    """

    def __init__(
        self,
        sets: Sequence[EvaluationSet],
        enlarged: Callable[[InputSet], InputSet | None],
        record: Callable[[Sequence[InputSet]], list[EvaluationSet]],
    ) -> None:
        self._first = {each.inputs.name: each for each in sets}
        self._latest = dict(self._first)
        self._enlarged = enlarged
        self._record = record

    def scores(self, plan: Run, stage: str, own: Score, own_loss: float, errors: float) -> dict[str, Score]:
        """Like `evaluate_stress`, with so many standard `errors` added to each bound."""

        def on(sets: Sequence[EvaluationSet]) -> dict[str, Score]:
            found = evaluate_stress(sets, plan, stage, own, own_loss)
            return {name: widened(score, errors) for name, score in found.items()}

        scores = on(list(self._latest.values()))
        in_doubt = self._in_doubt(widened(own, errors), scores)
        not_yet_enlarged = [each.inputs for each in in_doubt if each is self._first[each.inputs.name]]
        larger = self._record(list(filter(None, map(self._enlarged, not_yet_enlarged))))
        self._latest |= {each.inputs.name: each for each in larger}
        return scores | on(larger)

    def behind(self, scores: Mapping[str, Score]) -> list[InputSet]:
        """The samples that a plan's scores were taken on."""
        inputs = []
        for name, score in scores.items():
            latest = self._latest[name].inputs
            inputs.append(latest if latest.samples == score.samples else self._first[name].inputs)
        return inputs

    def _in_doubt(self, own: Score, scores: Mapping[str, Score]) -> list[EvaluationSet]:
        """The kinds whose bounds are all that keeps a plan from being confirmed."""
        if not scores:
            return []
        metrics = next(iter(self._first.values())).metrics
        checks = checks_of(metrics, own, scores)
        unconfirmed = {check.inputs for check in checks if not check.is_confirmed}
        if SAMPLES in unconfirmed or not all(check.is_kept for check in checks):
            return []
        return [each for name, each in self._latest.items() if name in unconfirmed]
