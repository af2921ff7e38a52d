"""A model's decisions as a grid of scores, and whether one class rules them."""

import itertools
import math
import statistics
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from bitwright.metrics.evidence import Evidence
from bitwright.model.running import run_in_order
from bitwright.records import Array, Batch, Tensors

# By hand: a class rules if it takes most decisions, and this many times those of the next.
_RULING_ODDS = 3
_UNEVEN_MAP = 4  # by hand: the commonest class's pixels, over the median class's
_LEAST_RARE = 4  # by hand: decisions for the other classes, without which there is nothing to judge them by
_MOST_SAMPLES = 512  # by hand: that are run to settle it
_SURE = 2.5  # standard errors


class Grid(ABC):
    """Decisions that lie in one output: one for each sample, token, pixel or label."""

    output: str
    probabilities: bool  # the scores are such, and not logits
    is_map: bool  # it has decisions for each pixel
    independent = False  # each decision is a yes or no to a label. Class 0 is then the no of them all

    @abstractmethod
    def scores(self, batch: Batch, outputs: Tensors) -> Array:
        """[..., scores], without a copy. A lone score stands for two classes."""

    @abstractmethod
    def real(self, batch: Batch, shape: tuple[int, ...]) -> Array:
        """The flat places of the decisions that are not padding, among those laid out in `shape`."""

    def classes(self, chosen: Array, places: Array, shape: tuple[int, ...]) -> Array:
        """The class that each `chosen` score stands for, at these flat places."""
        return chosen

    def rows(self, scores: Array, places: Array) -> Array:
        """[places, scores]"""
        if scores.ndim < 2 or len(places) == math.prod(scores.shape[:-1]):
            return scores.reshape(-1, scores.shape[-1])
        return np.asarray(scores[np.unravel_index(places, scores.shape[:-1])])

    def decisions(self, batch: Batch, outputs: Tensors) -> Array:
        """[decisions]: the class of each that is not padding."""
        scores = self.scores(batch, outputs)
        places = self.real(batch, scores.shape[:-1])
        threshold = 0.5 if self.probabilities else 0.0
        chosen = scores[..., 0] > threshold if scores.shape[-1] == 1 else scores.argmax(axis=-1)
        return self.classes(chosen.reshape(-1)[places].astype(np.int64), places, scores.shape[:-1])


@dataclass(frozen=True)
class Balance:
    """How the float model's decisions fall among the classes."""

    counts: tuple[int, ...]
    """Of the classes that it chose, the commonest first."""
    commonest: int

    @property
    def _top_two(self) -> tuple[int, int]:
        first, second, *_ = (*self.counts, 0, 0)
        return first, second

    @property
    def is_ruled(self) -> bool:
        first, second = self._top_two
        return 2 * first > sum(self.counts) and first >= _RULING_ODDS * second

    @property
    def is_uneven(self) -> bool:
        if not self.counts:
            return False
        return self.is_ruled or self.counts[0] >= _UNEVEN_MAP * statistics.median(self.counts)

    @property
    def shows_rare_classes(self) -> bool:
        return sum(self.counts[1:]) >= _LEAST_RARE

    @property
    def is_settled(self) -> bool:
        """Whether more samples would hardly change the other answers."""
        first, second = self._top_two
        total = sum(self.counts)
        over_half = (2 * first - total) / math.sqrt(max(total, 1))
        over_odds = (first - _RULING_ODDS * second) / math.sqrt(max(_RULING_ODDS * (first + second), 1))
        lead = min(over_half, over_odds)
        return lead < -_SURE or (lead > _SURE and self.shows_rare_classes)


def _more_results(evidence: Evidence) -> Iterator[tuple[Batch, Tensors]]:
    if evidence.run is not None:
        rest = evidence.calibration[len(evidence.batches) :]
        yield from run_in_order(evidence.run, rest, evidence.data_options.state_pairs)


def balance_of(grid: Grid, evidence: Evidence) -> Balance:
    """The first few samples can look lopsided by chance, so the model runs on more until that is settled."""
    results = itertools.chain(zip(evidence.batches, evidence.outputs, strict=True), _more_results(evidence))
    counts = np.zeros(1, np.int64)
    balance = Balance((), 0)
    samples = 0
    for done, (batch, outputs) in enumerate(results, 1):
        own = np.bincount(grid.decisions(batch, outputs), minlength=len(counts))
        counts = own + np.pad(counts, (0, len(own) - len(counts)))
        if grid.independent:
            counts[0] = 0
        balance = Balance(tuple(sorted(counts[counts > 0].tolist(), reverse=True)), int(counts.argmax()))
        samples += batch.size
        enough = grid.is_map or balance.is_settled or samples >= _MOST_SAMPLES
        if enough and done >= len(evidence.batches):
            break
    return balance
