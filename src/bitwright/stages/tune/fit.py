"""Finds the price of each kind of work that predicts some measured times best."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
from scipy.optimize import least_squares

from bitwright.backends.cost_model import Processor
from bitwright.records import Array

# The pull towards the class's own figures. It settles the prices that the models cannot tell apart.
_PULL = 0.1


class Prediction(Protocol):
    def __call__(self, processor: Processor, /) -> float:
        """Estimate one plan's seconds as the search would, at this processor's prices."""


@dataclass(frozen=True)
class Timing:
    """One plan's measured seconds, with what predicts them."""

    predict: Prediction
    seconds: float


def _log_misses(timings: Sequence[Timing], processor: Processor) -> Array:
    return np.log([timing.predict(processor) / timing.seconds for timing in timings])


def misses(timings: Sequence[Timing], processor: Processor) -> Array:
    """Return by what share each prediction is over its measured time, or that over it: [timings]."""
    return np.asarray(np.expm1(np.abs(_log_misses(timings, processor))))


def fit(timings: Sequence[Timing], start: Processor) -> Processor:
    """Fit the prices as logarithms, so that they stay positive, and give them three digits."""
    as_it_stands = np.log(list(start.nanoseconds.values()))
    of_this_speed = as_it_stands - np.median(_log_misses(timings, start))

    def priced_at(prices: Sequence[float] | Array) -> Processor:
        return replace(start, nanoseconds=dict(zip(start.nanoseconds, prices, strict=True)))

    def residuals(log_prices: Array) -> Array:
        missed = _log_misses(timings, priced_at(np.exp(log_prices)))
        return np.append(missed, _PULL * (log_prices - of_this_speed))

    fitted = np.exp(least_squares(residuals, of_this_speed, ftol=1e-3).x)
    return priced_at([float(f"{price:.3g}") for price in fitted])
