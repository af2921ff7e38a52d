"""Times whole models."""

import time
from collections.abc import Callable, Sequence

import numpy as np

_FEWEST_ROUNDS = 4  # of which the first only warms up
_MOST_ROUNDS = 200


def latencies(calls: Sequence[Callable[[], object]], seconds: float = 1.5) -> list[float]:
    """Measure each call's median time. They are taken in turn, so that a busy moment hits all alike.

    Args:
        calls: What to time.
        seconds: About how long to go on for.
    """
    rounds: list[list[float]] = []
    deadline = time.perf_counter() + seconds
    while len(rounds) < _FEWEST_ROUNDS or (len(rounds) < _MOST_ROUNDS and time.perf_counter() < deadline):
        rounds.append([_time_of(call) for call in calls])
    return [float(median) for median in np.median(rounds[1:], axis=0)]


def _time_of(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start
