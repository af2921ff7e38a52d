"""Scores candidates against the float model's outputs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from bitwright.cache import Cache
from bitwright.events import report, track
from bitwright.graph.prepare import Prepared
from bitwright.metrics.base import Reference
from bitwright.metrics.task import Task
from bitwright.records import Batch, Score, Tensors
from bitwright.runtime.driver import Results, Run, run_all
from bitwright.runtime.session import Session


def _answers(prepared: Prepared, task: Task, batches: Sequence[Batch]) -> Results:
    def known(batch: Batch) -> tuple[Batch, Tensors]:
        return batch, {name: np.stack([task.answers[at][name] for at in batch.ids]) for name in task.outputs}

    if all(at in task.answers for batch in batches for at in batch.ids):
        return map(known, batches)
    return run_all(Session.of(prepared.reference, prepared.scratch), batches, task.state)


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
            found = prepared.scratch.cache()
            for index, (batch, outputs) in enumerate(
                track(_answers(prepared, task, batches), stage, len(batches))
            ):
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
