"""The fixed 8-bit mapping of an activation, from the observer's view of its sample."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from bitwright.calibration.activations import Sample
from bitwright.calibration.observer import CalibStats, Observer
from bitwright.records import Array
from bitwright.tensor.params import QuantizationParams, QuantizationType

# Set by hand: how far a range moves towards the extremes, and by how many of its own widths at most.
_TOWARDS_EXTREMES, _WIDEST = 0.8, 3
_BINS = 48


def covering(low: float, high: float) -> QuantizationParams:
    """The uint8 mapping of a range, widened to hold 0, as ONNX asks."""
    return QuantizationParams.from_min_max(min(low, 0), max(high, 1e-20), QuantizationType.UINT8)


@dataclass(frozen=True, eq=False)
class Activation:
    stats: CalibStats
    """Of the sample, but with the extremes of all the data."""
    params: QuantizationParams
    histogram: tuple[Array, Array]

    @classmethod
    def of(cls, sample: Sample) -> Self:
        """The mapping has the least squared error on the sample, widened towards the extremes.

        The sample misses rare peaks, and clipping a peak harms a model far more than its squared error says.
        """
        observer = Observer(exact_values=0)
        observer.update(sample.rows)
        stats = replace(observer.stats(), min=float(sample.low.min()), max=float(sample.high.max()))
        low, high = observer.range("mse") if observer.min < observer.max else (stats.min, stats.max)
        best, extremes = (np.array([min(a, 0), max(b, 0)]) for a, b in ((low, high), (stats.min, stats.max)))
        reach = _WIDEST * (best[1] - best[0])
        ends = best + np.clip(_TOWARDS_EXTREMES * (extremes - best), -reach, reach)
        ends *= 1 + 2 / int(sample.count) ** 0.5  # few positions understate the range
        return cls(stats, covering(*ends), observer.histogram(_BINS))
