"""Error relative to each channel's spread about its mean."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from bitwright.metrics.arrays import Flags, Floats
from bitwright.records import Array

_IDLE_FLOOR = 0.25  # under an idle channel's spread, as a share of the median channel's. By hand
_PROBABILITY_FLOOR = 0.05  # the most that that floor is, if the channel is a probability. By hand
_ACTIVE_FLOOR = 0.01  # under another channel's variance, as a share of what the first rows showed. By hand
_IDLE = 0.25  # an idle channel's median deviation over its standard one. By hand: a normal one has 0.67
_ROUNDING = 1e-6  # of a value: a spread under this is only float32's rounding
_LEAST_ROWS = 8  # to take a spread from. By hand


class Sums(NamedTuple):
    """Sums over the rows of each group, where a group is a sample or a batch."""

    error: Floats  # [groups, channels]: of the squared errors
    deviation: Floats  # of the float model's deviations from the centre
    square: Floats  # of the squares of those
    rows: Floats  # [groups]: how many there are


def _median_of_positive(variance: Floats) -> float:
    return float(np.median(variance[variance > 0])) if variance.any() else 0.0


@dataclass(frozen=True, eq=False)
class Spread:
    """What a few of the float model's rows showed of each channel. All fields are [channels]."""

    centre: Floats
    variance: Floats
    is_idle: Flags
    """It holds about one value in most rows, so its own spread is no fair scale."""
    is_probability: Flags

    @classmethod
    def of(cls, table: Array) -> Self:
        """Measure a table, [rows, channels]. Values that are not finite count as 0."""
        table = np.where(np.isfinite(table), table, 0).astype(np.float64)
        if not len(table):
            table = np.zeros((1, table.shape[1]))
        centre = table.mean(0)
        deviation = table.std(0)
        median_deviation = np.median(np.abs(table - np.median(table, axis=0)), axis=0)
        is_idle = median_deviation <= np.maximum(_IDLE * deviation, _ROUNDING * np.abs(centre))
        is_probability = ((table >= 0) & (table <= 1)).all(0) & (centre > 0)
        return cls(centre, deviation**2, is_idle, is_probability)

    def floored(self, variance: Floats) -> Floats:
        """Raise the variances of the [channels] to where they are a fair scale for an error.

        Probabilities keep their own scale beside pixels. Where nothing varies, the scale is the size.
        """
        variance = np.where(variance > (_ROUNDING * self.centre) ** 2, variance, 0)
        if not variance.any():
            variance = np.where(self.is_idle, self.centre**2, self.variance)
        floor = _IDLE_FLOOR**2 * _median_of_positive(variance) or 1e-12
        idle_floors = np.where(self.is_probability, min(floor, _PROBABILITY_FLOOR**2), floor)
        floors = np.where(self.is_idle, idle_floors, _ACTIVE_FLOOR * self.variance)
        return np.maximum(variance, floors)

    def sums(self, baseline: Array, squares: Array, owner: Array) -> Sums:
        """Sum one batch.

        Args:
            baseline: The float model's values, [rows, channels].
            squares: The candidate's squared errors, [rows, channels].
            owner: The group that each row belongs to, [rows].
        """
        finite = np.isfinite(baseline)
        centre = self.centre
        if baseline.shape[1] != len(centre):
            # A table whose width turned out to vary comes as one channel, which stands for them all.
            centre = baseline.mean(where=finite)
        deviations = np.where(finite, np.subtract(baseline, centre, dtype=np.float64), 0)
        membership = (owner == np.unique(owner)[:, None]).astype(np.float64)  # [groups, rows]
        every_channel = np.ones_like(self.centre)
        return Sums(
            error=membership @ squares * every_channel,
            deviation=membership @ deviations * every_channel,
            square=membership @ deviations**2 * every_channel,
            rows=membership.sum(1),
        )

    def error(self, sums: Sums, kept: Flags) -> float:
        """Compute the RMS over the channels of the error over the spread, from the kept [groups]."""
        rows = max(sums.rows[kept].sum(), 1)
        mean_error = sums.error[kept].sum(0) / rows
        if rows < _LEAST_ROWS and self.variance.any():
            variance = self.variance
        else:
            mean = sums.deviation[kept].sum(0) / rows
            variance = sums.square[kept].sum(0) / rows - mean**2
        return float(np.sqrt(np.mean(mean_error / self.floored(variance))))


class Magnitude(Spread):
    """Error relative to the values' size, for those whose zero means something: counts and sparse weights."""

    @classmethod
    def of(cls, table: Array) -> Self:
        """Measure values of any shape, as one channel."""
        power = float(np.square(table, dtype=np.float64).sum()) / max(table.size, 1)
        return cls(
            centre=np.zeros(1),
            variance=np.array([power or 1.0]),
            is_idle=np.zeros(1, bool),
            is_probability=np.zeros(1, bool),
        )

    def error(self, sums: Sums, kept: Flags) -> float:
        power = float(sums.square[kept].sum()) or float(self.variance[0])
        return float(np.sqrt(sums.error[kept].sum() / power))
