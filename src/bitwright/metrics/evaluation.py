"""Scores candidates against the float model's outputs."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from bitwright.backends import RunError
from bitwright.metrics.base import Reference, failed
from bitwright.metrics.carry import carried_over
from bitwright.metrics.metric_set import MetricSet
from bitwright.model.running import Results
from bitwright.model.stress import InputSet
from bitwright.records import Batch, Run, Score, Tensors
from bitwright.support.cache import Cache
from bitwright.support.errors import InputError
from bitwright.support.events import fall_back, track

FloatAnswers = Mapping[int, Tensors]
"""The float model's outputs for single samples, by their ids."""


@dataclass(frozen=True, eq=False)
class EvaluationSet:
    """Batches, with a digest of the float model's outputs for each."""

    metrics: MetricSet
    inputs: InputSet
    references: Mapping[int, Reference]
    spare: int = 0
    """The last so many batches need not be typical, and only sharpen the leading metric's drop and bound."""

    def evaluate(self, run: Run, stage: str) -> tuple[Score, float]:
        """Score a candidate.

        Args:
            run: The candidate.
            stage: What to report progress as.

        Returns:
            Its score, and the smooth loss of its mean sample.
        """
        batches = self.inputs.batches
        tally = self.metrics.tally(run)
        leader_with_spare = self.metrics.criteria[0].metric.tally(run)
        loss = 0.0
        samples = 0
        results = track(self.inputs.driver.run_batches(run, batches), stage, len(batches))
        for index, (batch, outputs) in enumerate(results):
            reference = self.references[index]
            if self.spare:
                leader_with_spare.add(batch, reference.digest[0], outputs)
            if index < len(batches) - self.spare:
                tally.add(batch, reference, outputs)
                loss += batch.size * self.metrics.loss(batch, reference, outputs)
                samples += batch.size

        score = tally.result()
        if self.spare and score.parts:
            leader = replace(leader_with_spare.result(), details=score.details, notes=score.notes)
            score = self.metrics.joined([leader, *score.parts[1:]])
        return score, loss / samples


@dataclass(frozen=True, eq=False)
class Baseline:
    """What candidates are compared with."""

    metrics: MetricSet
    load: Callable[[], Run]
    """Loads the float model."""
    known: FloatAnswers
    cache: Cache

    def record(
        self, own: InputSet, stress: Sequence[InputSet], stage: str, spare: int = 0
    ) -> tuple[EvaluationSet, list[EvaluationSet]]:
        """Run the float model, which is loaded only if some of its outputs are not at hand.

        Args:
            own: The user's samples.
            stress: Each kind of stress samples.
            stage: What to report progress as.
            spare: See `EvaluationSet.spare`.

        Returns:
            A set for the user's samples, and one for each kind of stress samples that the float model takes.
        """
        load = cache(self.load)
        own_set = EvaluationSet(self.metrics, own, self._references(load, own, stage), spare)
        return own_set, self._stress_sets(load, stress, stage)

    def record_stress(self, stress: Sequence[InputSet], stage: str) -> list[EvaluationSet]:
        """Like `record`, for stress samples alone."""
        return self._stress_sets(cache(self.load), stress, stage)

    def _stress_sets(
        self, load: Callable[[], Run], stress: Sequence[InputSet], stage: str
    ) -> list[EvaluationSet]:
        stress_sets = []
        for inputs in stress:
            try:
                references = self._references(load, inputs, f"{stage}: {inputs.name}")
            except InputError as error:
                message = f"Nothing is checked on {inputs.name}, since the float model fails there. {error}"
                fall_back(__name__, message)
            else:
                stress_sets.append(EvaluationSet(self.metrics, inputs, references))
        return stress_sets

    def _references(self, load: Callable[[], Run], inputs: InputSet, stage: str) -> Mapping[int, Reference]:
        count = len(inputs.batches)

        def record() -> Mapping[int, Reference]:
            references = self.cache.scratch.cache()
            for index, (batch, outputs) in enumerate(track(self._results(load, inputs), stage, count)):
                references[index] = self.metrics.reference(batch, outputs)
            return references

        return self.cache.kept((stage, count), record)

    def _results(self, load: Callable[[], Run], inputs: InputSet) -> Results:
        if all(self.known.keys() >= set(batch.ids.tolist()) for batch in inputs.batches):
            return map(self._known_result, inputs.batches)
        return inputs.driver.run_batches(load(), inputs.batches)

    def _known_result(self, batch: Batch) -> tuple[Batch, Tensors]:
        answers = [self.known[sample] for sample in batch.ids.tolist()]
        return batch, {name: np.stack([answer[name] for answer in answers]) for name in answers[0]}


def evaluate_stress(
    sets: Sequence[EvaluationSet], run: Run, stage: str, own: Score, own_loss: float
) -> dict[str, Score]:
    """Score a candidate on each kind of stress samples.

    Only the drop counts, since free text on such inputs is often nonsense.

    Args:
        sets: One for each kind.
        run: The candidate.
        stage: What to report progress as.
        own: Its score on the user's samples, which may be carried over to a kind with too few.
        own_loss: Its smooth loss on those.
    """
    scores = {}
    for samples in sets:
        name = samples.inputs.name
        try:
            score, loss = samples.evaluate(run, f"{stage}: {name}")
        except RunError as error:
            scores[name] = failed(samples.inputs.samples, str(error))
        except InputError:
            fall_back(__name__, f"Nothing is checked on {name}, since the metric finds nothing to score.")
        else:
            loss_ratio = loss / own_loss if own_loss else math.inf
            scores[name] = _without_failure(carried_over(samples.metrics, own, score, loss_ratio))
    return scores


def _without_failure(score: Score) -> Score:
    if not math.isfinite(score.drop):
        return score
    return replace(score, failure=None, parts=tuple(map(_without_failure, score.parts)))
