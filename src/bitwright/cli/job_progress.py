"""How far a whole job has come, and how long the rest should take."""

import time
from collections.abc import Callable, Mapping

Shares = Mapping[str, float]
"""Each stage's usual part of a job's time, in order, by how the stage's name begins."""

# Rounded, from the stages' times for the models of benchmarks/models.py.
_CALIBRATING = {
    "prepare": 3,
    "write with the float model": 5,
    "find low margins": 5,
    "calibrate": 19,
    "smooth": 3,
}
_MEASURING = {"measure sensitivity": 24, "follow errors on": 4, "run the float model": 4, "try plan 1": 4}
_SEARCHING = {"try plan 2": 7, "try plan 3": 4, "try plan 4": 2}
_VERIFYING = {"run on held-out data": 5, "verify plan": 8, "time the result": 8}

ANALYZE = _CALIBRATING | _MEASURING
QUANTIZE = _CALIBRATING | _MEASURING | _SEARCHING | _VERIFYING
REPLAY = _CALIBRATING | _VERIFYING

# The share of a job that must have run before its pace says anything. Set by hand.
_LEAST_SHARE_SEEN = 0.1
# From this many seconds on, the time left is given in minutes. Set by hand.
_LEAST_SECONDS_AS_MINUTES = 100


class JobProgress:
    """Adds up the progress of a job's stages. Printing it gives the share done and the time left.

    A stage that is passed over, or comes from the cache, brings the end nearer and leaves the pace alone.

    Args:
        shares: The stages that the job may have.
        clock: Gives the time in seconds.

    Attributes:
        done: The share of the job that lies behind, from 0 to 1.
    """

    def __init__(self, shares: Shares, clock: Callable[[], float] = time.monotonic) -> None:
        total = sum(shares.values())
        self._shares = {name: share / total for name, share in shares.items()}
        self._clock = clock
        self._start = clock()
        self._worked: dict[str, float] = {}
        self.done = 0.0

    def advance(self, stage: str, done: int, total: int) -> None:
        """Note that `done` of a stage's `total` steps are finished. A stage without a share is ignored."""
        earlier = 0.0
        for name, share in self._shares.items():
            if stage.startswith(name):
                worked = max(self._worked.get(name, 0), share * done / max(total, 1))
                self._worked[name] = worked
                self.done = min(max(self.done, earlier + worked), 1)
                return
            earlier += share

    def seconds_left(self) -> float | None:
        """Estimate the time left from the stages that ran, or return None if too little has."""
        worked = sum(self._worked.values())
        if worked < _LEAST_SHARE_SEEN:
            return None
        elapsed = self._clock() - self._start
        return elapsed * (1 - self.done) / worked

    def __str__(self) -> str:
        done = f"{self.done:.0%} of the job"
        left = self.seconds_left()
        if left is None or left < 1:
            return done
        if left >= _LEAST_SECONDS_AS_MINUTES:
            return f"{done}, about {left / 60:.0f} min left"
        return f"{done}, about {left:.0f} s left"
