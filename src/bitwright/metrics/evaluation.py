"""Scores candidates against the float model's outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from bitwright.metrics.base import Metric, Reference
from bitwright.records.batch import Batch
from bitwright.records.progress import Progress, track
from bitwright.records.reading import StatePairs
from bitwright.records.score import Score
from bitwright.runtime.driver import Run, run_all
from bitwright.scratch import Scratch


@dataclass(frozen=True, eq=False)
class EvaluationSet:
    """Batches, with a digest of the float model's answer to each."""

    metric: Metric
    batches: Sequence[Batch]
    state: StatePairs
    references: Mapping[int, Reference]

    @classmethod
    def record(
        cls, run: Run, metric: Metric, batches: Sequence[Batch], state: StatePairs, scratch: Scratch
    ) -> Self:
        references = scratch.cache()
        for index, (batch, outputs) in enumerate(run_all(run, batches, state)):
            references[index] = metric.reference(batch, outputs)
        return cls(metric, batches, state, references)

    def evaluate(self, run: Run, stage: str, progress: Progress) -> tuple[Score, float]:
        """The metric's score, and its smooth loss for the mean sample."""
        tally, loss, samples = self.metric.tally(), 0.0, 0
        results = track(run_all(run, self.batches, self.state), stage, progress, len(self.batches))
        for (batch, outputs), reference in zip(results, self.references.values(), strict=True):
            tally.add(batch, reference, outputs)
            loss += batch.size * self.metric.loss(batch, reference, outputs)
            samples += batch.size
        return tally.result(), loss / samples
