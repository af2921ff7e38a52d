"""How the float model's decisions fall among the classes, and whether one class dominates them."""

import itertools
import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from bitwright.metrics.classification.grids import Grid
from bitwright.metrics.evidence import Evidence
from bitwright.model.running import run_in_order
from bitwright.records import Batch, Tensors

_DOMINANT_ODDS = 3  # a class dominates with most decisions, and this many times those of the next. By hand
_UNEVEN_MAP = 4  # the commonest class's pixels over the median class's, in an uneven map. By hand
_LEAST_RARE = 4  # decisions for the other classes, without which there is nothing to score them on. By hand
_MOST_SAMPLES = 512  # that are run to settle the balance. By hand
_SURE = 2.5  # standard errors from the threshold, at which the balance is settled. By hand


@dataclass(frozen=True)
class Balance:
    """The float model's decisions, counted by class."""

    counts: tuple[int, ...]
    """For each class that it chose, the commonest first."""
    commonest: int
    """The number of that class."""

    @property
    def _top_two(self) -> tuple[int, int]:
        padded = (*self.counts, 0, 0)
        return padded[0], padded[1]

    @property
    def is_dominated(self) -> bool:
        """Whether one class takes most decisions, and far more than the next."""
        first, second = self._top_two
        return 2 * first > sum(self.counts) and first >= _DOMINANT_ODDS * second

    @property
    def dominant(self) -> int | None:
        """The number of the class that dominates, if one does."""
        return self.commonest if self.is_dominated else None

    @property
    def is_uneven(self) -> bool:
        """Whether a mean over a map's pixels would hide its smaller classes."""
        if not self.counts:
            return False
        return self.is_dominated or self.counts[0] >= _UNEVEN_MAP * statistics.median(self.counts)

    @property
    def shows_rare_classes(self) -> bool:
        """Whether enough decisions go to the other classes to score those."""
        return sum(self.counts[1:]) >= _LEAST_RARE

    @property
    def is_settled(self) -> bool:
        """Whether more samples would hardly change the other answers."""
        first, second = self._top_two
        total = sum(self.counts)
        # Both conditions of `is_dominated`, in standard errors.
        over_half = (2 * first - total) / math.sqrt(max(total, 1))
        over_odds = (first - _DOMINANT_ODDS * second) / math.sqrt(max(_DOMINANT_ODDS * (first + second), 1))
        lead = min(over_half, over_odds)
        return lead < -_SURE or (lead > _SURE and self.shows_rare_classes)


def _further_results(evidence: Evidence) -> Iterator[tuple[Batch, Tensors]]:
    if evidence.run is not None:
        rest = evidence.calibration[len(evidence.batches) :]
        yield from run_in_order(evidence.run, rest, evidence.data_options.state_pairs)


def balance_of(grid: Grid, evidence: Evidence) -> Balance:
    """Count the float model's decisions in one output.

    The first few samples can look lopsided by chance, so the model runs on more until that is settled.
    """
    results = itertools.chain(evidence.results(), _further_results(evidence))
    counts = np.zeros(1, np.int64)
    balance = Balance((), 0)
    samples = 0
    for batches_done, (batch, outputs) in enumerate(results, 1):
        batch_counts = np.bincount(grid.decisions(batch, outputs), minlength=len(counts))
        counts = batch_counts + np.pad(counts, (0, len(batch_counts) - len(counts)))
        if grid.is_multilabel:
            counts[0] = 0  # a no is not a class
        commonest_first = sorted(counts[counts > 0].tolist(), reverse=True)
        balance = Balance(tuple(commonest_first), int(counts.argmax()))
        samples += batch.size
        has_enough = grid.is_map or balance.is_settled or samples >= _MOST_SAMPLES
        if has_enough and batches_done >= len(evidence.batches):
            break
    return balance
