"""An observer's contents as plain arrays, and back, with every claim checked."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bitwright.calibration.sketch import LARGEST_KEY, Sketch
from bitwright.support.errors import InputError

VERSION = 1
_ARRAYS = {
    "header": (np.int64, 1),
    "moments": (np.float64, 2),
    "sizes": (np.int64, 1),
    "keys": (np.int32, 1),
    "counts": (np.int64, 1),
    "exact": (np.float64, 2),
}


@dataclass(frozen=True, eq=False)
class State:
    axis: int | None
    exact_values: int
    batches: int
    sketches: list[Sketch]
    """One for each channel."""
    exact: NDArray[Any] | None
    """The values themselves, a row for each channel, while there are few enough."""

    def to_arrays(self) -> dict[str, NDArray[Any]]:
        sketches = self.sketches
        header = [VERSION, self.axis is not None, self.axis or 0, self.exact_values, self.batches]
        return {
            "header": np.array(header, np.int64),
            "moments": np.array([(s.min, s.max, s.mean, s.std_dev) for s in sketches]).reshape(-1, 4),
            "sizes": np.array([s.keys.size for s in sketches], np.int64),
            "keys": np.concatenate([Sketch().keys, *(s.keys for s in sketches)]),
            "counts": np.concatenate([Sketch().counts, *(s.counts for s in sketches)]),
            "exact": np.empty((0, 0)) if self.exact is None else np.array(self.exact, np.float64, order="C"),
        }


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise InputError(f"This is not a sound observer state: {problem}. Calibrate again.")


def from_arrays(arrays: Mapping[str, NDArray[Any]]) -> State:
    header = np.asarray(arrays.get("header", ()))
    if header.dtype == np.int64 and header.ndim == 1 and header.size and header[0] > VERSION:
        raise InputError(
            f"This observer has format version {header[0]}, and this release reads up to {VERSION}. "
            "Upgrade bitwright."
        )
    for name, (dtype, rank) in _ARRAYS.items():
        array = arrays.get(name)
        sound = isinstance(array, np.ndarray) and array.dtype == dtype and array.ndim == rank
        _require(sound, f"it has no {rank}-D {np.dtype(dtype)} array '{name}'")
    _, moments, sizes, keys, counts, exact = (arrays[name] for name in _ARRAYS)
    _require(header.size == 5 and header[0] == VERSION and header[3:].min() >= 0, "its header is wrong")
    _, per_channel, axis, exact_values, batches = header.tolist()
    _require(moments.shape == (sizes.size, 4) and (per_channel or sizes.size <= 1), "its channels disagree")
    _require((sizes > 0).all() and sum(sizes.tolist()) == keys.size == counts.size, "its bins disagree")
    _require((counts > 0).all() and counts.sum(dtype=np.float64) < 2**62, "a count is out of range")
    _require(((keys >= -LARGEST_KEY) & (keys <= LARGEST_KEY)).all(), "a bin is out of range")
    _require(np.isfinite(moments).all(), "a statistic is not finite")
    sketches = []
    for (low, high, mean, spread), stop, size in zip(moments.tolist(), np.cumsum(sizes), sizes, strict=True):
        own_keys, own_counts = keys[stop - size : stop].copy(), counts[stop - size : stop].copy()
        _require((np.diff(own_keys) > 0).all(), "its bins are out of order")
        sketch = Sketch(int(own_counts.sum()), low, high, mean, spread, own_keys, own_counts)
        lows, highs = sketch.edges()
        _require(lows[0] == low <= high == highs[-1] and spread >= 0, "its extremes do not match its bins")
        sketches.append(sketch)
    _require(len({sketch.count for sketch in sketches}) <= 1, "its channels have different counts")
    if exact.size:
        whole = sketches and exact.shape == (len(sketches), sketches[0].count) and exact.size <= exact_values
        matches = whole and (exact.min(1) == moments[:, 0]).all() and (exact.max(1) == moments[:, 1]).all()
        _require(matches, "its values do not match its statistics")
    return State(
        axis if per_channel else None, exact_values, batches, sketches, exact.copy() if exact.size else None
    )
