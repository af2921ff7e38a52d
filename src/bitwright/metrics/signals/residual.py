"""Outputs that are close to an input, as an autoencoder's or a denoiser's: the user reads the difference."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr, ndtri

from bitwright.metrics.arrays import Flags, Floats, real_places, require_finite, subsample
from bitwright.metrics.base import Metric
from bitwright.metrics.bounds import Estimate, bounded_score, jackknife
from bitwright.metrics.evidence import Evidence
from bitwright.metrics.signals.parts import holds_measures
from bitwright.records import Array, Batch, Score, Tensors
from bitwright.records.voice import GIVEN_PROSODY, PROSODY

_CLOSE = 0.25  # of the output's variance. With a larger residual, `error` is about as strict
_ROUNDING = 1e-6  # of a value: a difference under this is only float32's rounding
_EIGHT_BITS = 0.75  # in percent: about what 8-bit weights lose of an output's spread. By hand
# In percent: the most of a residual that may go for that reason. By hand: an error of 15% raises the
# reconstruction error by 2%.
_LOOSEST_BUDGET = 15.0
_SCALES = (1.0, 1 / 255, 255.0)  # a picture may go in as bytes and come out from 0 to 1, or the other way
_MOST_VALUES = 1 << 17  # of one sample. By hand: it bounds the digest
_LEAST_POWER = 0.25  # of the median sample's residual power. By hand: so that a blank sample cannot dominate
_ALARM_RATE = 0.01  # by hand: the share of normal samples that an alarm is usually set to ring for
_LEAST_SCORE_SPREAD = 0.1  # of log reconstruction errors. By hand: made-up noise is more even than real data
_LEAST_VARIANCE_KEPT = 0.25  # of those scores' variance, that the candidate's are taken to have. By hand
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


def _places(batch: Batch, shape: tuple[int, ...]) -> Array:
    """List the flat indices of the values that are compared, in order."""
    return subsample(real_places(batch, shape), _MOST_VALUES * batch.size, batch)


def _finite_pairs(output_name: str, input_name: str, evidence: Evidence) -> tuple[Floats, Floats] | None:
    """Sample [values] of an output and of an input at the same places, if the two have the same size."""
    output_parts = []
    input_parts = []
    for batch, outputs in evidence.results():
        output = outputs[output_name]
        given = batch.inputs[input_name]
        if given.size != output.size or given.dtype.kind not in "fiu":
            return None
        places = _places(batch, output.shape)
        output_parts.append(output.reshape(-1)[places].astype(np.float64))
        input_parts.append(given.reshape(-1)[places].astype(np.float64))
    output_values = np.concatenate(output_parts)
    input_values = np.concatenate(input_parts)
    finite = np.isfinite(output_values) & np.isfinite(input_values)
    if not finite.any():
        return None
    return output_values[finite], input_values[finite]


def _copies_of(output_name: str, input_name: str, evidence: Evidence) -> list[Copy]:
    """Try each scale at which an output could be close to an input."""
    pairs = _finite_pairs(output_name, input_name, evidence)
    if pairs is None:
        return []
    output, given = pairs
    copies = []
    for scale in _SCALES:
        power = float(np.mean((output - scale * given) ** 2))
        if _ROUNDING**2 * np.mean(output**2) < power < _CLOSE * output.var():
            closeness = math.sqrt(output.var() / power)
            copies.append(Copy(output_name, input_name, scale, power, closeness))
    return copies


def find_copies(evidence: Evidence) -> list[Copy]:
    """Pair each output that is close to an input with the closest. One that only hands it on is left out."""
    fed_back = {GIVEN_PROSODY, *(name for _, name in evidence.data_options.state_pairs)}
    input_names = [name for name in evidence.batches[0].inputs if name not in fed_back]
    copies = []
    for spec in evidence.scored:
        if spec.name in PROSODY or not holds_measures(spec.name, evidence):
            continue
        options = []
        for input_name in input_names:
            options += _copies_of(spec.name, input_name, evidence)
        if options:
            copies.append(max(options, key=lambda copy: copy.closeness))
    return copies


class _DifferenceMetric(Metric[Array, Floats]):
    """Reads an output's difference from an input. The output still needs its other metric."""

    def __init__(self, copy: Copy) -> None:
        self.outputs = (copy.output,)
        self._copy = copy

    @property
    def covered(self) -> tuple[str, ...]:
        return ()

    @property
    def subjects(self) -> tuple[str, ...]:
        return self.outputs

    def digest(self, batch: Batch, outputs: Tensors) -> Array:
        output = outputs[self._copy.output]
        return np.asarray(output.reshape(-1)[_places(batch, output.shape)])

    def distance(self, batch: Batch, digest: Array, outputs: Tensors) -> float:
        errors = np.subtract(self.digest(batch, outputs), digest, dtype=np.float64)
        return float(errors @ errors / max(len(errors), 1) / self._copy.power)

    def observe(self, batch: Batch, digest: Array, outputs: Tensors) -> Floats:
        """Return [3, samples]: mean squares of the float model's residual, the candidate's, and the error."""
        output = outputs[self._copy.output]
        given = batch.inputs[self._copy.input]
        if given.size != output.size:  # this length comes out padded or cut, so there is no difference
            return np.zeros((3, 0))
        places = _places(batch, output.shape)
        source = self._copy.scale * given.reshape(-1)[places].astype(np.float64)
        known = np.isfinite(source)
        before = (digest - source)[known]
        after = require_finite((output.reshape(-1)[places] - source)[known])

        owner = places[known] * batch.size // max(output.size, 1)
        counts = np.bincount(owner)
        sums = np.stack([np.bincount(owner, values**2) for values in (before, after, after - before)])
        has_values = counts > 0
        return np.asarray(sums[:, has_values] / counts[has_values], np.float64)

    def _power_floor(self, powers: Floats) -> float:
        """Give the least that a sample's residual power counts as, from the float model's, [samples]."""
        usual = float(np.median(powers)) or self._copy.power
        return _LEAST_POWER * usual


def _nothing_lost(samples: int) -> Score:
    return bounded_score(Estimate(0.0, 0.0, samples), samples, {})


class ResidualMetric(_DifferenceMetric):
    """Compares the error with the size of each sample's residual."""

    name = "residual"
    description = "the error of the output's difference from the input, over the size of that difference"
    default_budget = 5.0
    power = 1

    def __init__(self, copy: Copy, evidence: Evidence) -> None:
        super().__init__(copy)
        # A model without a skip connection rounds all of the signal, however little of it is residual.
        if copy.input not in evidence.spec(copy.output).skips_from:
            reachable = min(round(_EIGHT_BITS * copy.closeness), _LOOSEST_BUDGET)
            self.default_budget = float(max(self.default_budget, reachable))

    def score(self, observed: Sequence[Floats], samples: int) -> Score:
        before, after, errors = np.concatenate(observed, axis=1)
        if not len(before):
            return _nothing_lost(samples)
        shares = errors / np.maximum(before, self._power_floor(before))
        estimate = jackknife(lambda kept: float(np.sqrt(shares[kept].mean())), len(shares))
        details = {"reconstruction_error_rise": 100 * (after.sum() / before.sum() - 1)}
        return bounded_score(estimate, samples, details)


class AlarmMetric(_DifferenceMetric):
    """Estimates the change in an alarm that rings where a sample's mean squared residual is high.

    Too few samples lie near its threshold to count them, so the logarithms of those scores are taken as
    normal. Scores that fall miss anomalies, and count as much as those that rise.
    """

    name = "alarms"
    description = "false alarms added for each 100 normal samples, where the float model rings for one"
    smooth = False  # the residual's loss stands for it
    counts_decisions = True

    def score(self, observed: Sequence[Floats], samples: int) -> Score:
        before, after, _ = np.concatenate(observed, axis=1)
        if not len(before):
            return _nothing_lost(samples)
        floor = self._power_floor(before)
        scores = np.log(np.maximum(before, floor))
        changes = np.log(np.maximum(after, floor)) - scores
        deviations = scores - np.median(scores)
        spread = max(_MAD_TO_SPREAD * float(np.median(np.abs(deviations))), _LEAST_SCORE_SPREAD)
        threshold = -float(ndtri(_ALARM_RATE)) * spread
        deviations = deviations.clip(-threshold, threshold)  # the data may hold anomalies

        def added_alarms(kept: Flags) -> float:
            added_variance = float((deviations + changes)[kept].var() - deviations[kept].var())
            new_spread = math.sqrt(max(spread**2 + added_variance, _LEAST_VARIANCE_KEPT * spread**2))
            # How far the percentile at which the alarm rings has moved.
            rise = float(changes[kept].mean()) + threshold * (new_spread / spread - 1)
            return float(ndtr((abs(rise) - threshold) / spread)) - _ALARM_RATE

        return bounded_score(jackknife(added_alarms, len(changes)), samples, {})


def residual_metrics(evidence: Evidence) -> list[Metric]:
    """Fit the residual and alarm metrics to each output that is close to an input.

    Raises:
        InputError: If there is no such output.
    """
    copies = find_copies(evidence)
    if not copies:
        raise evidence.unfit("residual", "an output that is close to one of its inputs")
    metrics: list[Metric] = []
    for copy in copies:
        metrics += [ResidualMetric(copy, evidence), AlarmMetric(copy)]
    return metrics
