"""Error relative to each channel's spread about its mean. Its thresholds are by hand."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from bitwright.metrics.base import Floats
from bitwright.records import Array

_FLOOR, _PROBABILITY_FLOOR = 0.25, 0.05  # under an idle channel: of the median spread, and as a probability
_IDLE = 0.25  # an idle channel's median deviation, over its standard one; a normal distribution has 0.67
_ROUNDING = 1e-6  # of a value: a spread under this is only float32's rounding
_LEAST_ROWS = 8  # to take a spread from


class Sums(NamedTuple):
    """Over the rows of each part of the data: [parts, channels], but for the count."""

    error: Floats
    deviation: Floats  # from the centre
    square: Floats
    rows: Floats  # [parts]


def _median(variance: Floats) -> float:
    return float(np.median(variance[variance > 0])) if variance.any() else 0.0


@dataclass(frozen=True, eq=False)
class Spread:
    """What a few of the float model's rows showed of each channel. All are [channels]."""

    centre: Floats
    variance: Floats
    idle: NDArray[np.bool_]
    """It holds about one value in most rows, so its own spread is no fair scale."""
    probability: NDArray[np.bool_]

    @classmethod
    def of(cls, table: Array) -> Self:
        """From [rows, channels]."""
        table = np.where(np.isfinite(table), table, 0).astype(np.float64)
        table = table if len(table) else np.zeros((1, table.shape[1]))
        centre, spread = table.mean(0), table.std(0)
        usual = np.median(np.abs(table - np.median(table, axis=0)), axis=0)
        idle = usual <= np.maximum(_IDLE * spread, _ROUNDING * np.abs(centre))
        return cls(centre, spread**2, idle, ((table >= 0) & (table <= 1)).all(0) & (centre > 0))

    def floored(self, variance: Floats) -> Floats:
        """Probabilities keep their own scale beside pixels. Where nothing varies, the scale is the size."""
        variance = np.where(variance > (_ROUNDING * self.centre) ** 2, variance, 0)
        if not variance.any():
            variance = np.where(self.idle, self.centre**2, self.variance)
        floor = _FLOOR**2 * _median(variance) or 1e-12
        floors = np.where(self.probability, min(floor, _PROBABILITY_FLOOR**2), floor)
        return np.maximum(variance, np.where(self.idle, floors, 0.01 * self.variance))

    def sums(self, wanted: Array, squares: Array, owner: Array) -> Sums:
        """From the float model's [rows, channels], their squared errors, and the part that each is of."""
        finite = np.isfinite(wanted)
        # A table whose width turned out to vary comes as one channel, which stands for them all.
        centre = self.centre if wanted.shape[1] == len(self.centre) else wanted.mean(where=finite)
        deviation = np.where(finite, np.subtract(wanted, centre, dtype=np.float64), 0)
        members = (owner == np.unique(owner)[:, None]).astype(np.float64)
        error, first, second = (
            members @ side * np.ones_like(self.centre) for side in (squares, deviation, deviation**2)
        )
        return Sums(error, first, second, members.sum(1))

    def error(self, sums: Sums, kept: NDArray[np.bool_]) -> float:
        """The RMS over the channels, for the kept parts."""
        rows = max(sums.rows[kept].sum(), 1)
        error, mean, square = (side[kept].sum(0) / rows for side in sums[:3])
        few = rows < _LEAST_ROWS and self.variance.any()
        return float(np.sqrt(np.mean(error / self.floored(self.variance if few else square - mean**2))))


class Magnitude(Spread):
    """Error relative to the values' size, for those whose zero means something: counts and sparse weights."""

    @classmethod
    def of(cls, table: Array) -> Self:
        """From [rows, 1]."""
        power = float(np.square(table, dtype=np.float64).sum()) / max(table.size, 1)
        return cls(np.zeros(1), np.array([power or 1.0]), np.zeros(1, bool), np.zeros(1, bool))

    def error(self, sums: Sums, kept: NDArray[np.bool_]) -> float:
        power = float(sums.square[kept].sum()) or float(self.variance[0])
        return float(np.sqrt(sums.error[kept].sum() / power))
