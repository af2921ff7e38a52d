"""Stress samples of lengths that the user's samples lack."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from bitwright.data.stress.base import Stressor, Use
from bitwright.data.stress.sequences import Frame, Layout, Steps, concatenate
from bitwright.records import Batch, StatePairs

TIMES_LONGER = 4  # than the longest sample, where the model has no limit
SHORT_TOKENS = (8, 16, 12)  # of a text itself: about a query's, or a short sentence's
_FRACTIONS = (1, 1 / 4, 1 / 2, 1 / 4, 1 / 4)  # of the longest length, which the samples take in turn
_MOST_SAMPLES = (32, 32, 96)  # for each use. By hand: more would tighten a bound by little
_QUERIES = 6  # by hand: a few more than a bound over queries needs


def _in_turn(samples: Sequence[Steps], count: int) -> list[Steps]:
    """So many samples to start from. Where they are grouped, a few of each group come first."""
    each = max(count // _QUERIES, 2)
    taken = Counter[int | None]()
    turns = []
    for sample in samples:
        turns.append(0 if sample.group is None else taken[sample.group] // each)
        taken[sample.group] += 1
    ordered = [samples[place] for place in np.argsort(turns, kind="stable")]
    return list(itertools.islice(itertools.cycle(ordered), count))


def _shuffled_over_and_over(samples: Sequence[Steps], rng: np.random.Generator) -> Iterator[Steps]:
    """A text that soon repeats itself would be far easier for a language model than a real one."""
    while True:
        yield from (samples[place] for place in rng.permutation(len(samples)))


@dataclass(frozen=True, eq=False)
class LongInputs(Stressor):
    """A sample, continued with others up to the longest length."""

    layout: Layout
    frame: Frame
    longest: int
    least: int
    """The shortest length that is worth trying."""
    batch_steps: int
    """In a batch of the user's, which is the unit of work."""
    name = "long inputs"
    share = 0.25
    allowance = 0.17
    allowance_to_count = 0.17

    def _lengthened(self, sample: Steps, others: Iterator[Steps], length: int) -> Steps:
        end = len(sample) - self.frame.closing
        parts = [sample.take(slice(end))]
        total = len(sample)
        while total < length:
            other = next(others)
            parts.append(other.take(self.frame.last_text(other)))
            total += len(parts[-1])
        return self.frame.fitted(concatenate([*parts, sample.take(slice(end, None))]), length)

    def longest_batch(self, samples: Sequence[Steps]) -> Batch:
        """One to try the model on."""
        size = self.layout.fixed_batch or 1
        longest = self._lengthened(samples[0], itertools.cycle(samples), self.longest)
        return self.layout.join([longest] * size, self.ids(Use.CALIBRATION, 0, size))

    def _lengths(self, use: Use, steps: float, runs: int) -> list[int]:
        """Of each run: as many as the steps pay for, and short ones to make up the least number."""
        needed = -(-use.least // (self.layout.fixed_batch or 1))
        longest = self.longest
        if (
            use is Use.SEARCH
        ):  # which runs them for every trial, and so does without a length that is too dear
            longest = max(min(longest, int(steps / needed)), self.least)
        offered = [max(round(longest * part), self.least) for part in _FRACTIONS]
        lengths: list[int] = []
        for length in itertools.islice(itertools.cycle(offered), max(runs, needed)):
            still_needed = max(needed - len(lengths) - 1, 0)
            if not lengths or sum(lengths) + length + still_needed * self.least <= steps:
                lengths.append(length)
            elif len(lengths) < needed:
                lengths.append(self.least)
        return lengths

    def derive(self, batches: Sequence[Batch], use: Use, most: float, seed: int) -> Sequence[Batch]:
        samples = [sample for batch in batches for sample in self.layout.split(batch)]
        if not samples:
            return []
        size = self.layout.fixed_batch or 1
        runs = min(len(samples), _MOST_SAMPLES[use]) // size
        lengths = self._lengths(use, most * self.batch_steps / size, runs)
        starts = iter(_in_turn(samples, size * len(lengths)))
        usual_steps = sum(map(len, samples)) / len(batches)
        others = _shuffled_over_and_over(samples, np.random.default_rng([seed, use]))
        made = []
        for number, length in enumerate(lengths):
            longer = [self._lengthened(next(starts), others, length) for _ in range(size)]
            batch = self.layout.join(longer, self.ids(use, number * size, size))
            made.append(replace(batch, weight=size * length / usual_steps))
        return made


@dataclass(frozen=True, eq=False)
class ShortInputs(Stressor):
    """The beginning of a text."""

    layout: Layout
    frame: Frame
    name = "short inputs"

    def derive(self, batches: Sequence[Batch], use: Use, most: float, seed: int) -> Sequence[Batch]:
        """They cost so little that each of the user's batches gives one, whatever `most` is."""
        made: list[Batch] = []
        count = 0
        for batch, tokens in zip(batches, itertools.cycle(SHORT_TOKENS)):
            samples = self.layout.split(batch)
            if len(samples) == batch.size:
                length = min(self.frame.opening + tokens + self.frame.closing, *map(len, samples))
                shorter = [self.frame.fitted(sample, length) for sample in samples]
                joined = self.layout.join(shorter, self.ids(use, count, batch.size))
                made.append(replace(joined, weight=length / max(map(len, samples))))
                count += batch.size
        return made


@dataclass(frozen=True, eq=False)
class LongStream(Stressor):
    """The steps of a stream over and over, with the state carried on."""

    steps: int
    """In all of the user's data."""
    state: StatePairs = ()
    name = "a long stream"

    def derive(self, batches: Sequence[Batch], use: Use, most: float, seed: int) -> Sequence[Batch]:
        alike = [batch for batch in batches if batch.size == batches[0].size]  # another size starts afresh
        count = TIMES_LONGER * (self.steps if use is Use.CHECK else len(alike))
        made = []
        for number, batch in zip(range(count), itertools.cycle(alike)):
            ids = self.ids(use, number * batch.size, batch.size)
            made.append(replace(batch, ids=ids, label=None, stress=True))
        return made
