"""The interface of a metric, and the tally that takes one through a set of batches."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, NamedTuple

import numpy as np

from bitwright.metrics.arrays import NotFiniteError
from bitwright.records import Array, Batch, Run, Score, Tensors
from bitwright.support.errors import InputError

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    # With these defaults, code that only hands digests on can say plain `Metric`. Python has them from 3.13.
    Digest = TypeVar("Digest", default=Any)
    Observation = TypeVar("Observation", default=Any)
else:
    from typing import TypeVar

    Digest = TypeVar("Digest")
    Observation = TypeVar("Observation")


class Reference(NamedTuple, Generic[Digest]):
    """A small, picklable stand-in for the float model's outputs on one batch."""

    shapes: dict[str, tuple[int, ...]]  # of the outputs that the metric reads
    digest: Digest


class Metric(ABC, Generic[Digest, Observation]):
    """Compares a candidate's outputs with a compact digest of the float model's.

    A metric gives two numbers. Its *loss* is smooth, and guides the search. Its *drop* is in the terms of the
    task, and is held against the budget. A subclass implements four steps:

        digest(float outputs)                 -> Digest, for one batch
        distance(Digest, candidate's outputs) -> the loss of that batch
        observe(Digest, candidate's outputs)  -> Observation, for that batch
        score(all Observations)               -> the drop and its bound

    Stages learn how to treat a metric from the traits below, and never from its name.
    """

    name: str
    description: str
    """What the drop means, for the report."""
    outputs: tuple[str, ...]
    """The names of the outputs that it reads."""
    default_budget: float = 1.0
    """The drop that is allowed if the user names none, in percent."""
    power: int = 2
    """The drop grows roughly as the amplitude of the noise to this power."""
    gain: float = 1.0
    """The drop is about `gain * loss ** (power / 2)`. It is rough and by hand, as it only weighs criteria."""
    smooth: bool = True
    """Whether its loss can guide the search. A mere count of changes cannot."""
    counts_decisions: bool = False
    """Whether its drop comes from the few decisions that change, so that a tight bound needs many samples."""
    learns_from_float: bool = False
    """Whether it gains from the float model's outputs on samples that it does not score.

    If so, a stage hands those to `learn_from_float`, and can then ask for `margins`.
    """
    per_token: bool = False
    """Whether each token counts as a sample, so that a few long texts are enough."""
    needs_batch_invariance: bool = False
    """Whether users store the outputs and compare them across batches, so the batch must not sway them."""
    any_shape: Collection[str] = ()
    """The outputs that may have another shape than the float model's."""
    unread: Mapping[str, Array | None] = {}
    """For an output that joins several heads: the columns that still need a metric, or None for all."""

    @property
    def covered(self) -> tuple[str, ...]:
        """The outputs that need no other metric, apart from what is `unread`."""
        return self.outputs

    @property
    def subjects(self) -> tuple[str, ...]:
        """The names of what it checks, for people to read."""
        return self.covered

    def learn_from_float(self, batch: Batch, outputs: Tensors) -> None:
        """Take note of the float model's outputs for one more batch, which need not be scored."""

    def margins(self) -> Mapping[int, float]:
        """Say how far the float model was from deciding otherwise.

        Returns:
            A margin in logits for each sample that `learn_from_float` has seen, by the sample's id.
        """
        return {}

    def running(self, run: Run) -> "Metric[Digest, Observation]":
        """Return the metric for one candidate. Only a metric that runs the model itself needs `run`."""
        return self

    @abstractmethod
    def digest(self, batch: Batch, outputs: Tensors) -> Digest:
        """Reduce the float model's outputs for a batch to what the metric needs. It must be picklable."""

    @abstractmethod
    def distance(self, batch: Batch, digest: Digest, outputs: Tensors) -> float:
        """Compute the `loss` of a candidate's outputs, whose shapes are known to fit.

        Raises:
            NotFiniteError: If the outputs cannot be scored.
        """

    @abstractmethod
    def observe(self, batch: Batch, digest: Digest, outputs: Tensors) -> Observation:
        """Reduce a candidate's outputs for a batch to what `score` needs.

        Raises:
            NotFiniteError: If the outputs cannot be scored.
        """

    @abstractmethod
    def score(self, observed: Sequence[Observation], samples: int) -> Score:
        """Estimate the drop and its upper bound.

        Args:
            observed: One observation for each batch. There is at least one.
            samples: How many samples those batches hold.

        Raises:
            InputError: If the data holds nothing that the metric can score.
        """

    @np.errstate(all="ignore")
    def reference(self, batch: Batch, outputs: Tensors) -> Reference[Digest]:
        """Record what candidates are compared with on one batch.

        Args:
            batch: The samples.
            outputs: The float model's outputs for them.

        Raises:
            InputError: If those outputs are not finite.
        """
        shapes = {name: np.shape(outputs[name]) for name in self.outputs}
        try:
            return Reference(shapes, self.digest(batch, outputs))
        except NotFiniteError:
            message = "The float model's outputs are not finite on this data. Check its range."
            raise InputError(message) from None

    def mismatch(self, reference: Reference[Digest], outputs: Tensors) -> str | None:
        """Say in a sentence which of a candidate's outputs is missing or has the wrong shape, if one does."""
        for name, float_shape in reference.shapes.items():
            if name not in outputs:
                return f"The output {name!r} is missing."
            if name in self.any_shape:
                continue
            shape = np.shape(outputs[name])
            if shape != float_shape:
                return f"The output {name!r} has the shape {list(shape)}, not {list(float_shape)}."
        return None

    @np.errstate(all="ignore")
    def loss(self, batch: Batch, reference: Reference[Digest], outputs: Tensors) -> float:
        """Compute a smooth mean loss. It is quadratic in small noise, so that the losses of layers add up.

        Args:
            batch: The samples.
            reference: What `reference` recorded for them.
            outputs: The candidate's outputs for them.

        Returns:
            The loss, which is infinite if the outputs cannot be scored.
        """
        try:
            if self.mismatch(reference, outputs):
                return math.inf
            distance = self.distance(batch, reference.digest, outputs)
        except NotFiniteError:
            return math.inf
        if not math.isfinite(distance):
            return math.inf
        return max(distance, 0.0)

    def tally(self, run: Run) -> "Tally[Digest, Observation]":
        """Start to score the candidate that `run` runs."""
        return Tally(self.running(run))


class Tally(Generic[Digest, Observation]):
    """Gathers one candidate's batches, in a few numbers each, and scores them."""

    def __init__(self, metric: Metric[Digest, Observation]) -> None:
        self._metric = metric
        self._samples = 0
        self._observed: list[Observation] = []
        self._failure: str | None = None

    @np.errstate(all="ignore")
    def add(self, batch: Batch, reference: Reference[Digest], outputs: Tensors) -> None:
        """Take in one batch. Outputs that cannot be scored raise nothing here, and fail the `result`.

        Args:
            batch: The samples.
            reference: What the metric's `reference` recorded for them.
            outputs: The candidate's outputs for them.
        """
        self._samples += batch.size
        if self._failure is None:
            self._failure = self._metric.mismatch(reference, outputs)
        if self._failure is not None:
            return
        try:
            self._observed.append(self._metric.observe(batch, reference.digest, outputs))
        except NotFiniteError:
            self._failure = "The outputs have values that are not finite."

    @np.errstate(all="ignore")
    def result(self) -> Score:
        """Score the batches that have been added.

        Raises:
            InputError: If they hold nothing that the metric can score.
        """
        if self._failure is None and self._observed:
            score = self._metric.score(self._observed, self._samples)
            if math.isfinite(score.drop):
                return score
        return failed(self._samples, self._failure)


def failed(samples: int, why: str | None = None) -> Score:
    """Make the score of a candidate that cannot be scored: an infinite drop.

    Args:
        samples: How many samples it was tried on.
        why: The cause, as a sentence.
    """
    return Score(math.inf, math.inf, samples, math.inf, failure=why or "The drop is not a finite number.")
