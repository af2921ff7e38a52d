"""Scores candidates against the float model's outputs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from bitwright.cache import Cache
from bitwright.events import report, track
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
    def record(
        cls, prepared: Prepared, task: Task, batches: Sequence[Batch], stage: str, cache: Cache
    ) -> Self:
        def references() -> Mapping[int, Reference]:
            run, found = Session.of(prepared.reference, prepared.scratch), prepared.scratch.cache()
            results = track(run_all(run, batches, task.state), stage, len(batches))
            for index, (batch, outputs) in enumerate(results):
                found[index] = task.metric.reference(batch, outputs)
            return found

        return cls(task, batches, cache.kept(stage, references))

    def evaluate(
        self, run: Run, stage: str, settled: Callable[[Score], bool] | None = None
    ) -> tuple[Score, float]:
        """The score, and the smooth loss of the mean sample. It stops halfway if the score is `settled`."""
        tally, loss, samples, count = self.task.metric.tally(run), 0.0, 0, len(self.batches)
        for index, (batch, outputs) in enumerate(
            track(run_all(run, self.batches, self.task.state), stage, count)
        ):
            tally.add(batch, reference := self.references[index], outputs)
            loss += batch.size * self.task.metric.loss(batch, reference, outputs)
            samples += batch.size
            if settled and index + 1 == count // 2 and settled(score := tally.result()):
                report(stage, count, count)
                return score, loss / samples
        return tally.result(), loss / samples
