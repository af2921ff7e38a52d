"""What every metric offers, and the checks and statistics that they share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from bitwright.records import LEAST_FOR_BOUND, Array, Batch, Run, Score, Tensors
from bitwright.support.errors import InputError

Floats = NDArray[np.float64]
_GROUPS = 16  # of samples, for the jackknife. By hand: a steady error against the time to score each
_LEAST_GROUPS = 4  # by hand: the error of fewer is itself too unsure
UNSEEN = 2.3  # -ln(0.1): with no event seen, this many may still be expected, at 90%


class NotFiniteError(Exception):
    """A candidate's output cannot be scored."""


class Reference(NamedTuple):
    shapes: dict[str, tuple[int, ...]]
    digest: Any


class Metric(ABC):
    """Compares a candidate's outputs with a compact digest of the float model's."""

    name: str
    description: str  # what the drop means
    outputs: tuple[str, ...]  # those that it needs
    default_budget: float = 1.0
    power: int = 2  # the drop grows roughly as the amplitude of the noise to this power
    gain: float = 1.0  # and is about `gain * loss ** (power / 2)`. Rough, by hand: it only weighs judges
    smooth = True  # its loss is not a mere count
    counts_decisions = False  # its drop comes from the few decisions that change, so it needs many samples
    learns_from_float = False  # it gains from the float model's outputs on samples that it does not score
    per_token = False  # each token is a sample, so a few long texts are enough
    averages_wide_outputs = False  # where a sample has many outputs, its loss is a steady mean over them
    needs_batch_invariance = False  # its outputs are stored, and compared with those of other batches
    any_shape: Collection[str] = ()  # outputs that may have another shape than the float model's
    unread: Mapping[str, Array | None] = {}  # of joined outputs: the columns that it does not read, or all

    @property
    def judged(self) -> tuple[str, ...]:
        """The outputs that need no other judge, but for what is `unread`."""
        return self.outputs

    @property
    def subjects(self) -> tuple[str, ...]:
        """What it judges, for people to read."""
        return self.judged

    def margins(self) -> Mapping[int, float]:
        """By each sample that it has studied: how far the float model was from deciding otherwise."""
        return {}

    def learn_from_float(self, batch: Batch, outputs: Tensors) -> None:  # noqa: B027 (few metrics do)
        """See the float model's outputs for one more batch."""

    def running(self, run: Run) -> "Metric":
        """The metric for this candidate, if it needs to run the model itself."""
        return self

    @abstractmethod
    def digest(self, batch: Batch, outputs: Tensors) -> Any:
        """What is kept of the float model's outputs."""

    @abstractmethod
    def distance(self, batch: Batch, digest: Any, outputs: Tensors) -> float: ...

    @abstractmethod
    def observe(self, batch: Batch, digest: Any, outputs: Tensors) -> Any:
        """What the score needs to know of one batch."""

    @abstractmethod
    def score(self, observed: Sequence[Any], samples: int) -> Score: ...

    @np.errstate(all="ignore")
    def reference(self, batch: Batch, outputs: Tensors) -> Reference:
        """A small, picklable stand-in for the float model's outputs."""
        try:
            return Reference({x: np.shape(outputs[x]) for x in self.outputs}, self.digest(batch, outputs))
        except NotFiniteError:
            message = "The float model's outputs are not finite on this data. Check its range."
            raise InputError(message) from None

    def mismatch(self, reference: Reference, outputs: Tensors) -> str | None:
        for name, shape in reference.shapes.items():
            if name not in outputs:
                return f"The output {name!r} is missing."
            if name not in self.any_shape and (found := np.shape(outputs[name])) != shape:
                return f"The output {name!r} has the shape {list(found)}, not {list(shape)}."
        return None

    @np.errstate(all="ignore")
    def loss(self, batch: Batch, reference: Reference, outputs: Tensors) -> float:
        """A smooth mean loss, quadratic in small noise so that layers' losses add. Infinite on failure."""
        with suppress(NotFiniteError):
            if not self.mismatch(reference, outputs):
                value = self.distance(batch, reference.digest, outputs)
                return max(value, 0.0) if math.isfinite(value) else math.inf
        return math.inf

    def tally(self, run: Run) -> "Tally":
        return Tally(self.running(run))


class Tally:
    """Gathers batches, in a few numbers each, and scores them."""

    def __init__(self, metric: Metric) -> None:
        self._metric, self._samples = metric, 0
        self._observed: list[Any] = []
        self._failure: str | None = None

    @np.errstate(all="ignore")
    def add(self, batch: Batch, reference: Reference, outputs: Tensors) -> None:
        self._samples += batch.size
        self._failure = self._failure or self._metric.mismatch(reference, outputs)
        if self._failure is None:
            try:
                self._observed.append(self._metric.observe(batch, reference.digest, outputs))
            except NotFiniteError:
                self._failure = "The outputs have values that are not finite."

    @np.errstate(all="ignore")
    def result(self) -> Score:
        if self._failure is None and self._observed:
            score = self._metric.score(self._observed, self._samples)
            if math.isfinite(score.drop):
                return score
        return failed(self._samples, self._failure)


def failed(samples: int, why: str | None = None) -> Score:
    return Score(math.inf, math.inf, samples, math.inf, failure=why or "The drop is not a finite number.")


def checked(array: Array) -> Array:
    if not np.isfinite(array).all():
        raise NotFiniteError
    return array


def real_positions(batch: Batch, shape: tuple[int, ...]) -> NDArray[np.bool_] | None:
    """The batch's mask, [samples, positions], if an output of this shape has a value for each position."""
    return batch.mask if batch.mask is not None and batch.mask.shape == shape[:2] else None


def by_sample(array: Array, batch: Batch) -> Array:
    """The array with samples along axis 0; one whose axis 0 is something else counts as one sample."""
    return array if array.shape[:1] == (batch.size,) else array[np.newaxis]


def bounded(
    drop: float,
    error: float,
    groups: int,
    samples: int,
    details: Mapping[str, float],
    slack: float = 0.0,
    notes: Sequence[str] = (),
) -> Score:
    """A score from shares. Too few samples or groups say too little of the spread, and give no bound."""
    drop, enough = max(drop, 0.0), samples >= LEAST_FOR_BOUND and groups >= _LEAST_GROUPS
    margin = float(stdtrit(groups - 1, 0.9)) * error if enough else math.inf
    # Losses are skewed, and a low estimate comes with a low error, so the interval is taken on a log scale.
    upper = drop * math.exp(min(margin / drop, 1.0)) if drop > 0 else 0.0
    upper = max(upper, drop + margin) + slack
    known = {key: float(value) for key, value in details.items() if math.isfinite(value)}
    return Score(
        100 * float(drop), 100 * float(upper), samples, 100 * float(error), known, notes=tuple(notes)
    )


def jackknife(estimate: Callable[[NDArray[np.bool_]], float], count: int) -> tuple[float, float, int]:
    """An estimate from all `count` items, its standard error from leaving out runs of them, and how many.

    Runs of neighbours, rather than scattered items, keep the error honest for the steps of a stream.
    """
    groups = min(count, _GROUPS)
    value = estimate(np.ones(count, bool))
    if groups < 2:
        return value, 0.0, groups
    member = np.arange(count) * groups // count
    partial = np.array([estimate(member != group) for group in range(groups)])
    partial = np.where(np.isfinite(partial), partial, value)
    return value, float(np.sqrt((groups - 1) * partial.var())), groups


def ratio(top: Array, bottom: Array) -> tuple[float, float, int]:
    """The jackknife of a ratio of sums, given each sample's part of both, as [samples]."""
    return jackknife(lambda kept: float(top[kept].sum() / max(bottom[kept].sum(), 1e-300)), len(top))
