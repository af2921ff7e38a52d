"""How far a whole job has come, and how long the rest should take."""

import time
from collections.abc import Callable, Mapping

Shares = Mapping[str, float]
"""Each stage's usual part of a job's time, in order, by how the stage's name begins."""
# Rounded, from the stages' times for the models of benchmarks/models.py.
_FIRST = {
    "prepare": 3,
    "write with the float model": 5,
    "find the close calls": 5,
    "calibrate": 19,
    "smooth": 3,
}
ANALYZE = _FIRST | {
    "measure sensitivity": 24,
    "follow errors on": 4,
    "run the float model": 4,
    "try plan 1": 4,
}
_LAST = {"run on held-out data": 5, "verify plan": 8, "time the result": 8}
QUANTIZE = ANALYZE | {"try plan 2": 7, "try plan 3": 4, "try plan 4": 2} | _LAST
REPLAY = _FIRST | _LAST
_LEAST_SEEN = 0.1  # of the job, before its pace says anything


class Course:
    """A stage that is passed over, or comes from the cache, brings the end nearer and leaves the pace."""

    def __init__(self, shares: Shares, clock: Callable[[], float] = time.monotonic) -> None:
        self._shares = {name: share / sum(shares.values()) for name, share in shares.items()}
        self._clock, self._start = clock, clock()
        self._worked: dict[str, float] = {}
        self.done = 0.0

    def advance(self, stage: str, done: int, total: int) -> None:
        names = list(self._shares)
        if name := next((name for name in names if stage.startswith(name)), None):
            self._worked[name] = max(self._worked.get(name, 0), self._shares[name] * done / max(total, 1))
            before = sum(self._shares[earlier] for earlier in names[: names.index(name)])
            self.done = min(max(self.done, before + self._worked[name]), 1)

    def seconds_left(self) -> float | None:
        worked = sum(self._worked.values())
        return (self._clock() - self._start) * (1 - self.done) / worked if worked >= _LEAST_SEEN else None

    def __str__(self) -> str:
        text, left = f"{self.done:.0%} of the job", self.seconds_left()
        if left is None or left < 1:
            return text
        return f"{text}, about {f'{left / 60:.0f} min' if left >= 100 else f'{left:.0f} s'} left"
