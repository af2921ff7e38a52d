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


def covering(low: float, high: float) -> QuantizationParams:
    """Return the uint8 mapping of a range, widened to hold 0, as ONNX asks."""
    return QuantizationParams.from_min_max(min(low, 0), max(high, _SMALLEST_HIGH), QuantizationType.UINT8)


def _ends_around_zero(low: float, high: float) -> Array:
    return np.array([min(low, 0), max(high, 0)])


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
        return cls(stats, covering(*ends), observer.histogram(_HISTOGRAM_BINS))
