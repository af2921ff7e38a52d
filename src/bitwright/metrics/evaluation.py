"""Scores candidates against the float model's outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from bitwright.events import track
from bitwright.graph.prepare import Prepared
from bitwright.metrics.base import Reference
from bitwright.metrics.task import Task
from bitwright.records import Batch, Score
from bitwright.runtime.driver import Run, run_all
from bitwright.runtime.session import Session


@dataclass(frozen=True, eq=False)
class EvaluationSet:
    """Batches, with a digest of the float model's answer to each."""

    task: Task
    batches: Sequence[Batch]
    references: Mapping[int, Reference]

    @classmethod
    def record(cls, prepared: Prepared, task: Task, batches: Sequence[Batch], stage: str) -> Self:
        run, references = Session.of(prepared.reference, prepared.scratch), prepared.scratch.cache()
        for index, (batch, outputs) in enumerate(
            track(run_all(run, batches, task.state), stage, len(batches))
        ):
            references[index] = task.metric.reference(batch, outputs)
        return cls(task, batches, references)

    def evaluate(self, run: Run, stage: str) -> tuple[Score, float]:
        """The metric's score, and its smooth loss for the mean sample."""
        tally, loss, samples = self.task.metric.tally(run), 0.0, 0
        results = track(run_all(run, self.batches, self.task.state), stage, len(self.batches))
        for (batch, outputs), reference in zip(results, self.references.values(), strict=True):
            tally.add(batch, reference, outputs)
            loss += batch.size * self.task.metric.loss(batch, reference, outputs)
            samples += batch.size
        return tally.result(), loss / samples
