"""Scores a model against the float model's outputs."""

import pickle
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from bitwright.metrics import Metric, Reference
from bitwright.records.batch import Batch, Tensors
from bitwright.records.progress import Progress
from bitwright.records.reading import StatePairs
from bitwright.records.score import Score
from bitwright.runtime.driver import run_in_order
from bitwright.runtime.session import Session
from bitwright.threads import in_parallel


def run_all(
    session: Session, batches: Sequence[Batch], state: StatePairs, stage: str, progress: Progress
) -> Iterator[tuple[Batch, Tensors]]:
    """The steps of a stream run in order; other batches run side by side."""
    if state:
        results = run_in_order(session, batches, state)
    else:
        results = in_parallel(lambda batch: (batch, session(batch.inputs)), batches)
    progress(stage, 0, len(batches))
    for done, result in enumerate(results, 1):
        yield result
        progress(stage, done, len(batches))


@dataclass(frozen=True, eq=False)
class Exam:
    """Batches, with a digest of the float model's answers to them."""

    metric: Metric
    batches: Sequence[Batch]
    answers: Path
    """A scratch file of our own, so that memory does not grow with the samples."""
    state: StatePairs

    @classmethod
    def set_by(
        cls,
        session: Session,
        metric: Metric,
        batches: Sequence[Batch],
        state: StatePairs,
        answers: Path,
        stage: str,
        progress: Progress,
    ) -> "Exam":
        with answers.open("wb") as file:
            for batch, outputs in run_all(session, batches, state, stage, progress):
                pickle.dump(metric.reference(batch, outputs), file)
        return cls(metric, batches, answers, state)

    def _references(self) -> Iterator[Reference]:
        with self.answers.open("rb") as file:
            for _ in range(len(self.batches)):
                yield pickle.load(file)

    def sit(self, session: Session, stage: str, progress: Progress) -> tuple[Score, float]:
        """The metric's score, and its smooth loss for the mean sample."""
        tally, loss, samples = self.metric.tally(), 0.0, 0
        results = run_all(session, self.batches, self.state, stage, progress)
        for (batch, outputs), reference in zip(results, self._references(), strict=True):
            tally.add(batch, reference, outputs)
            loss += batch.size * self.metric.loss(batch, reference, outputs)
            samples += batch.size
        return tally.result(), loss / samples
