"""The fixed 8-bit mapping of an activation, from the observer's view of its sample."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from bitwright import tuning
from bitwright.calibration.activations import Sample
from bitwright.calibration.observer import CalibStats, Observer
from bitwright.records import Array
from bitwright.tensor.params import QuantizationParams, QuantizationType

# The bins of the histogram that the report shows.
_HISTOGRAM_BINS = 48
_SMALLEST_HIGH = 1e-20  # gives a tensor of zeros a range of some width
_LEAST_NOISE = 1e-30  # keeps values that round exactly from a division by zero


def covering(low: float, high: float) -> QuantizationParams:
    """Return the uint8 mapping of a range, widened to hold 0, as ONNX asks."""
    return QuantizationParams.from_min_max(min(low, 0), max(high, _SMALLEST_HIGH), QuantizationType.UINT8)


def _ends_around_zero(low: float, high: float) -> Array:
    return np.array([min(low, 0), max(high, 0)])


def _headroom(sample: Sample, params: QuantizationParams) -> float:
    """Return the factor by which a sparse tensor's range can be widened at little cost.

    Neurons that seldom fire reach several times their calibrated peak on new data. Between firings they give
    0, which has a code of its own, so wider steps add little noise.
    """
    rows = sample.rows.astype(np.float64)
    power = np.square(rows).mean()
    if not power:
        return 1.0
    crest_factor = sample.peak.max() / power**0.5
    wanted = crest_factor / tuning.SPARSE_CREST

    in_steps = rows / params.scale
    noise = np.square((in_steps - np.rint(in_steps)) * params.scale).mean() / power
    affordable = (tuning.HEADROOM_NOISE / max(noise, _LEAST_NOISE)) ** 0.5
    return float(np.clip(min(wanted, affordable), 1, tuning.MOST_HEADROOM))


@dataclass(frozen=True, eq=False)
class Activation:
    """A tensor's static quantization, and the statistics behind it.

    Attributes:
        stats: Those of the sample, but with the extremes of all the data.
        params: The uint8 mapping.
        histogram: The sample's counts, [bins], and their edges, [bins + 1].
    """

    stats: CalibStats
    params: QuantizationParams
    histogram: tuple[Array, Array]

    @classmethod
    def of(cls, sample: Sample) -> Self:
        """Choose the range with the least squared error on the sample, and widen it towards the extremes.

        The sample misses rare peaks, and clipping a peak harms a model far more than its squared error says.
        A sparse tensor also gets room beyond the extremes.
        """
        observer = Observer(exact_values=0)
        observer.update(sample.rows)
        stats = replace(observer.stats(), min=float(sample.low.min()), max=float(sample.high.max()))
        extremes = _ends_around_zero(stats.min, stats.max)
        best = extremes
        if observer.min < observer.max:
            best = _ends_around_zero(*observer.range("mse"))
        reach = tuning.MOST_RANGE_WIDENING * (best[1] - best[0])
        ends = best + np.clip(tuning.RANGE_TOWARDS_EXTREMES * (extremes - best), -reach, reach)
        ends *= 1 + tuning.FEW_POSITIONS_MARGIN / int(sample.count) ** 0.5
        ends *= _headroom(sample, covering(*ends))
        return cls(stats, covering(*ends), observer.histogram(_HISTOGRAM_BINS))
