"""Statistics for choosing static scales."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from bitwright.errors import InputError


@dataclass(frozen=True)
class CalibStats:
    """A summary of values. `p99` is the nearest-rank 99th percentile of their magnitudes."""

    min: float
    max: float
    mean: float
    std_dev: float
    p99: float
    suggested_scale: float

    @staticmethod
    def collect(batches: Iterable[Any]) -> "CalibStats":
        """Pool the values of any iterable of array-likes, in memory that does not grow with the data."""
        from bitwright.calibration.observer import Observer  # the observer returns this class

        try:
            stream = iter(batches)
        except TypeError as error:
            raise InputError(f"Pass an iterable of batches, not {type(batches).__name__}.") from error
        observer = Observer()
        for batch in stream:
            observer.update(batch)
        return observer.stats()
