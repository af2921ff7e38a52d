"""Times whole models, and lists the nodes that they run."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Node:
    """One node as the runtime ran it."""

    op: str
    inputs: tuple[tuple[int, ...], ...]
    """Their shapes. Weights that were packed at load are left out."""
    values: int
    """In its first output."""
    seconds: float


def latencies(runs: Sequence[Callable[[], object]], seconds: float = 1.5) -> list[float]:
    """Each run's median time. They are taken in turn, so that a busy moment hits all alike."""
    times: list[list[float]] = []
    begun = time.perf_counter()
    while len(times) < 4 or (len(times) < 200 and time.perf_counter() - begun < seconds):
        times.append([])
        for run in runs:
            start = time.perf_counter()
            run()
            times[-1].append(time.perf_counter() - start)
    return [float(median) for median in np.median(times[1:], axis=0)]
