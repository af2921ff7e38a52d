"""Stress samples of lengths that the user's samples lack."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from bitwright import tuning
from bitwright.data.stress.base import Stressor, Use
from bitwright.data.stress.sequences import Frame, Layout, Steps, concatenate
from bitwright.records import Batch, StatePairs

# Where the model has no limit, long inputs are this many times as long as the longest sample. By hand.
TIMES_LONGER = 4
# The lengths that short texts take in turn, without special tokens: about a query's, or a short sentence's.
SHORT_TOKENS = (8, 16, 12)
# The shares of the longest length that long inputs take in turn. By hand.
_LENGTH_SHARES = (1, 1 / 4, 1 / 2, 1 / 4, 1 / 4)
# The most long inputs for each use. By hand: more would tighten a bound by little.
_MOST_SAMPLES = {Use.CALIBRATION: 32, Use.SEARCH: 32, Use.CHECK: 96, Use.SECOND_LOOK: 32}
# The queries that long inputs are spread over. By hand: a few more than a bound over queries needs.
_QUERIES = 6


def _starting_samples(samples: Sequence[Steps], count: int) -> list[Steps]:
    """`count` samples to lengthen, repeated if need be. If they have queries, a few of each come first."""
    per_query = max(count // _QUERIES, 2)
    earlier_in_query: Counter[int] = Counter()
    rounds = []
    for sample in samples:
        if sample.group is None:
            rounds.append(0)
        else:
            rounds.append(earlier_in_query[sample.group] // per_query)
            earlier_in_query[sample.group] += 1
    ordered = [samples[place] for place in np.argsort(rounds, kind="stable")]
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
    """The longest length to try, in steps."""
    least: int
    """The shortest length that is worth trying."""
    batch_steps: int
    """The steps in a batch of the user's, which is the unit of work."""
    name = "long inputs"
    share = tuning.LONG_CALIBRATION_SHARE
    allowance = tuning.LONG_ALLOWANCE
    allowance_to_count = tuning.LONG_ALLOWANCE
    can_make_more = True

    @staticmethod
    def least_for(lengths: Sequence[int]) -> int:
        """Return the shortest length that is worth trying, for samples of these lengths."""
        return 2 * max(lengths)

    def _lengthened(self, sample: Steps, others: Iterator[Steps], length: int) -> Steps:
        """The sample with the texts of others put in before its closing tokens."""
        text_end = len(sample) - self.frame.closing
        parts = [sample.take(slice(text_end))]
        total = len(sample)
        while total < length:
            other = next(others)
            parts.append(other.take(self.frame.last_text(other)))
            total += len(parts[-1])
        parts.append(sample.take(slice(text_end, None)))
        return self.frame.fitted(concatenate(parts), length)

    def longest_batch(self, samples: Sequence[Steps]) -> Batch:
        """Make one batch of the longest length from these samples, to see whether the model runs on it."""
        size = self.layout.fixed_batch or 1
        longest = self._lengthened(samples[0], itertools.cycle(samples), self.longest)
        return self.layout.join([longest] * size, self.ids(Use.CALIBRATION, 0, size))

    def _lengths(self, use: Use, affordable_steps: float, most_runs: int) -> list[int]:
        """The length of each run: as many as the steps pay for, and short ones up to the least number."""
        least_runs = math.ceil(use.least / (self.layout.fixed_batch or 1))
        longest = self.longest
        if use is Use.SEARCH:
            # The search runs them for every trial, and so does without a length that is too dear.
            longest = max(min(longest, int(affordable_steps / least_runs)), self.least)
        offered = [max(round(longest * share), self.least) for share in _LENGTH_SHARES]
        lengths: list[int] = []
        for length in itertools.islice(itertools.cycle(offered), max(most_runs, least_runs)):
            later_runs_needed = max(least_runs - len(lengths) - 1, 0)
            total_steps = sum(lengths) + length + later_runs_needed * self.least
            if not lengths or total_steps <= affordable_steps:
                lengths.append(length)
            elif len(lengths) < least_runs:
                lengths.append(self.least)
        return lengths

    def derive(self, batches: Sequence[Batch], use: Use, most: float, seed: int) -> Sequence[Batch]:
        samples: list[Steps] = []
        for batch in batches:
            samples += self.layout.split(batch)
        if not samples:
            return []
        size = self.layout.fixed_batch or 1
        most_runs = min(len(samples), _MOST_SAMPLES[use]) // size
        lengths = self._lengths(use, most * self.batch_steps / size, most_runs)
        starts = iter(_starting_samples(samples, size * len(lengths)))
        usual_batch_steps = sum(map(len, samples)) / len(batches)
        others = _shuffled_over_and_over(samples, np.random.default_rng([seed, use]))
        derived = []
        for number, length in enumerate(lengths):
            lengthened = [self._lengthened(next(starts), others, length) for _ in range(size)]
            batch = self.layout.join(lengthened, self.ids(use, number * size, size))
            derived.append(replace(batch, weight=size * length / usual_batch_steps))
        return derived


@dataclass(frozen=True, eq=False)
class ShortInputs(Stressor):
    """The beginning of a text."""

    layout: Layout
    frame: Frame
    name = "short inputs"

    def derive(self, batches: Sequence[Batch], use: Use, most: float, seed: int) -> Sequence[Batch]:
        """They cost so little that each of the user's batches gives one, whatever `most` is."""
        derived: list[Batch] = []
        sample_count = 0
        for batch, text_tokens in zip(batches, itertools.cycle(SHORT_TOKENS)):
            samples = self.layout.split(batch)
            if len(samples) != batch.size:  # some were empty
                continue
            sample_lengths = [len(sample) for sample in samples]
            length = min(self.frame.opening + text_tokens + self.frame.closing, *sample_lengths)
            shortened = [self.frame.fitted(sample, length) for sample in samples]
            joined = self.layout.join(shortened, self.ids(use, sample_count, batch.size))
            derived.append(replace(joined, weight=length / max(sample_lengths)))
            sample_count += batch.size
        return derived


@dataclass(frozen=True, eq=False)
class LongStream(Stressor):
    """The steps of a stream over and over, with the state carried on."""

    steps: int
    """The steps in all of the user's data."""
    state: StatePairs = ()
    name = "a long stream"

    def derive(self, batches: Sequence[Batch], use: Use, most: float, seed: int) -> Sequence[Batch]:
        alike = [batch for batch in batches if batch.size == batches[0].size]  # another size starts afresh
        usual_steps = self.steps if use is Use.CHECK else len(alike)
        derived = []
        for number, batch in zip(range(TIMES_LONGER * usual_steps), itertools.cycle(alike)):
            ids = self.ids(use, number * batch.size, batch.size)
            derived.append(replace(batch, ids=ids, label=None, stress=True))
        return derived
