"""Outputs that are close to an input, as an autoencoder's or a denoiser's: the user reads the difference."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr, ndtri

from bitwright.metrics.base import Floats, Metric, bounded, checked, jackknife, real_positions
from bitwright.metrics.evidence import Evidence
from bitwright.metrics.signals.parts import holds_measures
from bitwright.records import Array, Batch, Score, Tensors

_CLOSE = 0.25  # of the output's variance. With a larger residual, `error` is about as strict
_ROUNDING = 1e-6  # of a value: a difference under this is only float32's rounding
# In percent, by hand: about what 8-bit weights lose of an output's spread, and the most of a residual that
# may go for that reason. An error of 15% raises the reconstruction error by 2%.
_EIGHT_BITS = 0.75
_LOOSEST_BUDGET = 15.0
_SCALES = (1.0, 1 / 255, 255.0)  # a picture may go in as bytes and come out from 0 to 1, or the other way
_MOST_VALUES = 1 << 17  # of one sample. By hand: it bounds the digest
_QUIETEST = 0.25  # of the median sample's residual power. By hand: so that a blank sample cannot rule
_ALARM_RATE = 0.01  # by hand: the share of normal samples that an alarm is usually set to ring for
_LEAST_SCORE_SPREAD = 0.1  # of log reconstruction errors. By hand: made-up noise is more even than real data
_MAD_TO_SPREAD = 1.4826  # for a normal distribution


@dataclass(frozen=True)
class Copy:
    """An output that is close to `scale` times an input."""

    output: str
    input: str
    scale: float
    power: float
    """The mean square of their difference."""
    closeness: float
    """The output's spread, over the RMS of that difference."""


def _finite_pairs(name: str, source: str, evidence: Evidence) -> tuple[Floats, Floats] | None:
    """Some values of an output and of an input at the same places, if the two have the same size."""
    outputs = []
    inputs = []
    for batch, output in zip(evidence.batches, evidence.all_of(name), strict=True):
        given = batch.inputs[source]
        if given.size != output.size or given.dtype.kind not in "fiu":
            return None
        places = _places(batch, output.shape)
        outputs.append(output.reshape(-1)[places].astype(np.float64))
        inputs.append(given.reshape(-1)[places].astype(np.float64))
    output = np.concatenate(outputs)
    given = np.concatenate(inputs)
    finite = np.isfinite(output) & np.isfinite(given)
    return (output[finite], given[finite]) if finite.any() else None


def find_copies(evidence: Evidence) -> list[Copy]:
    """Each output that is close to an input, with the closest. One that only hands an input on is none."""
    state = {name for _, name in evidence.data_options.state_pairs}
    sources = [name for name in evidence.batches[0].inputs if name not in state]
    copies = []
    for name in (spec.name for spec in evidence.scored if holds_measures(spec.name, evidence)):
        close = []
        for source in sources:
            pair = _finite_pairs(name, source, evidence)
            if pair is None:
                continue
            output, given = pair
            for scale in _SCALES:
                power = float(np.mean((output - scale * given) ** 2))
                if _ROUNDING**2 * np.mean(output**2) < power < _CLOSE * output.var():
                    close.append(Copy(name, source, scale, power, math.sqrt(output.var() / power)))
        if close:
            copies.append(max(close, key=lambda copy: copy.closeness))
    return copies


def _places(batch: Batch, shape: tuple[int, ...]) -> Array:
    """The flat places of the values that are compared, in order."""
    count = math.prod(shape)
    mask = real_positions(batch, shape)
    places = np.arange(count)
    if mask is not None and count:
        places = np.flatnonzero(np.repeat(mask, count // mask.size))
    if len(places) > _MOST_VALUES * batch.size:
        rng = np.random.default_rng(np.abs(batch.ids))
        places = places[np.sort(rng.integers(0, len(places), _MOST_VALUES * batch.size))]
    return places


class _OfResidual(Metric):
    """It adds to the output's other judge, and does not stand in for it."""

    def __init__(self, copy: Copy) -> None:
        self.outputs = (copy.output,)
        self._copy = copy

    @property
    def judged(self) -> tuple[str, ...]:
        return ()

    @property
    def subjects(self) -> tuple[str, ...]:
        return self.outputs

    def digest(self, batch: Batch, outputs: Tensors) -> Array:
        output = outputs[self._copy.output]
        return np.asarray(output.reshape(-1)[_places(batch, output.shape)])

    def distance(self, batch: Batch, digest: Array, outputs: Tensors) -> float:
        error = np.subtract(self.digest(batch, outputs), digest, dtype=np.float64)
        return float(error @ error / max(len(error), 1) / self._copy.power)

    def observe(self, batch: Batch, digest: Array, outputs: Tensors) -> Floats:
        """[3, samples]: the mean squares of the float model's residual, the candidate's, and the error."""
        output = outputs[self._copy.output]
        given = batch.inputs[self._copy.input]
        if given.size != output.size:  # this length comes out padded or cut, so there is no difference
            return np.zeros((3, 0))
        places = _places(batch, output.shape)
        source = self._copy.scale * given.reshape(-1)[places].astype(np.float64)
        known = np.isfinite(source)
        before = (digest - source)[known]
        after = checked((output.reshape(-1)[places] - source)[known])
        owner = places[known] * batch.size // max(output.size, 1)
        counts = np.bincount(owner)
        sums = np.stack([np.bincount(owner, side**2) for side in (before, after, after - before)])
        return np.asarray(sums[:, counts > 0] / counts[counts > 0], np.float64)


class ResidualMetric(_OfResidual):
    name = "residual"
    description = "the error of the output's difference from the input, over the size of that difference"
    default_budget = 5.0
    power = 1

    def __init__(self, copy: Copy, evidence: Evidence) -> None:
        """A model without a skip connection rounds all of the signal, however little of it is residual."""
        super().__init__(copy)
        if copy.input not in evidence.spec(copy.output).skips_from:
            reachable = min(round(_EIGHT_BITS * copy.closeness), _LOOSEST_BUDGET)
            self.default_budget = float(max(self.default_budget, reachable))

    def score(self, observed: Sequence[Floats], samples: int) -> Score:
        before, after, errors = np.concatenate(observed, axis=1)
        if not len(before):
            return bounded(0.0, 0.0, samples, samples, {})
        shares = errors / np.maximum(before, _QUIETEST * (np.median(before) or self._copy.power))
        drop, error, groups = jackknife(lambda kept: float(np.sqrt(shares[kept].mean())), len(shares))
        details = {"reconstruction_error_rise": 100 * (after.sum() / before.sum() - 1)}
        return bounded(drop, error, groups, samples, details)


class AlarmMetric(_OfResidual):
    """An alarm rings where a sample's mean squared residual is high.

    Too few samples lie near its threshold to count them, so the logarithms of those scores are taken as
    normal. Scores that fall miss anomalies, and count as much as those that rise.
    """

    name = "alarms"
    counts_decisions = True
    description = "false alarms added for each 100 normal samples, where the float model rings for one"
    smooth = False  # the residual's loss stands for it

    def score(self, observed: Sequence[Floats], samples: int) -> Score:
        before, after, _ = np.concatenate(observed, axis=1)
        if not len(before):
            return bounded(0.0, 0.0, samples, samples, {})
        floor = _QUIETEST * (np.median(before) or self._copy.power)
        scores = np.log(np.maximum(before, floor))
        changes = np.log(np.maximum(after, floor)) - scores
        spread = _MAD_TO_SPREAD * float(np.median(np.abs(scores - np.median(scores))))
        spread = max(spread, _LEAST_SCORE_SPREAD)
        threshold = -float(ndtri(_ALARM_RATE)) * spread
        usual = (scores - np.median(scores)).clip(-threshold, threshold)  # the data may hold anomalies

        def added(kept: NDArray[np.bool_]) -> float:
            growth = float((usual + changes)[kept].var() - usual[kept].var())
            new_spread = math.sqrt(max(spread**2 + growth, spread**2 / 4))
            rise = float(changes[kept].mean()) + threshold * (new_spread / spread - 1)  # of that percentile
            return float(ndtr((abs(rise) - threshold) / spread)) - _ALARM_RATE

        drop, error, groups = jackknife(added, len(changes))
        return bounded(drop, error, groups, samples, {})


def residual_metrics(evidence: Evidence) -> list[Metric]:
    copies = find_copies(evidence)
    if not copies:
        raise evidence.unfit("residual", "an output that is close to one of its inputs")
    return [metric for copy in copies for metric in (ResidualMetric(copy, evidence), AlarmMetric(copy))]
