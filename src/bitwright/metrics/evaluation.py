"""Scores candidates against the float model's outputs."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from bitwright.backends.onnx_runtime.session import RunError, Session
from bitwright.graph.prepare import Prepared
from bitwright.metrics.base import Reference, failed
from bitwright.metrics.carry import carried_over
from bitwright.metrics.task import Task
from bitwright.model.running import Results, run_all
from bitwright.records import Batch, Run, Score, Tensors
from bitwright.support.cache import Cache
from bitwright.support.errors import InputError
from bitwright.support.events import fall_back, track

Load = Callable[[], Run]


def float_model(prepared: Prepared) -> Load:
    """Loads it once, if it is needed at all."""
    return functools.cache(lambda: Session.of(prepared.reference, prepared.scratch))


def _answers(load: Load, task: Task, batches: Sequence[Batch]) -> Results:
    def known(batch: Batch) -> tuple[Batch, Tensors]:
        return batch, {name: np.stack([task.answers[at][name] for at in batch.ids]) for name in task.outputs}

    if all(at in task.answers for batch in batches for at in batch.ids):
        return map(known, batches)
    return run_all(load(), batches, task.state)


@dataclass(frozen=True, eq=False)
class EvaluationSet:
    """Batches, with a digest of the float model's answer to each."""

    task: Task
    batches: Sequence[Batch]
    references: Mapping[int, Reference]
    spare: int = 0
    """The last so many batches need not be typical, and only sharpen the first judge's drop and bound."""

    @classmethod
    def record(
        cls, load: Load, task: Task, batches: Sequence[Batch], stage: str, cache: Cache, spare: int = 0
    ) -> Self:
        def references() -> Mapping[int, Reference]:
            found = cache.scratch.cache()
            answers = track(_answers(load, task, batches), stage, len(batches))
            for index, (batch, outputs) in enumerate(answers):
                found[index] = task.metric.reference(batch, outputs)
            return found

        return cls(task, batches, cache.kept((stage, len(batches)), references), spare)

    def evaluate(self, run: Run, stage: str) -> tuple[Score, float]:
        """The score, and the smooth loss of the mean sample."""
        metric_set = self.task.metric
        tally = metric_set.tally(run)
        with_spare = metric_set.criteria[0].metric.tally(run)
        loss = 0.0
        samples = 0
        results = track(run_all(run, self.batches, self.task.state), stage, len(self.batches))
        for index, (batch, outputs) in enumerate(results):
            reference = self.references[index]
            if self.spare:
                with_spare.add(batch, reference.digest[0], outputs)
            if index < len(self.batches) - self.spare:
                tally.add(batch, reference, outputs)
                loss += batch.size * metric_set.loss(batch, reference, outputs)
                samples += batch.size
        score = tally.result()
        if self.spare and score.parts:
            first = replace(with_spare.result(), details=score.details, notes=score.notes)
            score = metric_set.joined([first, *score.parts[1:]])
        return score, loss / samples


def record_stress(
    load: Load, task: Task, stress: Mapping[str, Sequence[Batch]], stage: str, cache: Cache
) -> dict[str, EvaluationSet]:
    """A set for each kind of stress samples, unless the float model does not take them."""
    sets = {}
    for name, batches in stress.items():
        carrying = replace(task, state=task.state_of(name))
        try:
            sets[name] = EvaluationSet.record(load, carrying, batches, f"{stage}: {name}", cache)
        except InputError as error:
            fall_back(__name__, f"Nothing is checked on {name}, since the float model fails there. {error}")
    return sets


def evaluate_stress(
    sets: Mapping[str, EvaluationSet], run: Run, stage: str, own: Score, own_loss: float
) -> dict[str, Score]:
    """A candidate's score on each kind, given its score and smooth loss on the user's samples.

    Only the drop counts: free text on such inputs is often nonsense.
    """
    scores = {}
    for name, samples in sets.items():
        try:
            score, loss = samples.evaluate(run, f"{stage}: {name}")
        except RunError as error:
            scores[name] = failed(sum(batch.size for batch in samples.batches), str(error))
        except InputError:
            fall_back(__name__, f"Nothing is checked on {name}, since the metric finds nothing to score.")
        else:
            ratio = loss / own_loss if own_loss else math.inf
            scores[name] = _without_failure(carried_over(samples.task.metric, own, score, ratio))
    return scores


def _without_failure(score: Score) -> Score:
    if not math.isfinite(score.drop):
        return score
    return replace(score, failure=None, parts=tuple(map(_without_failure, score.parts)))
