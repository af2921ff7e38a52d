"""An observer's contents as plain arrays, and back, with every claim checked.

The arrays are:

    header   int64 [5]: the version, 1 if there is an axis, that axis, `exact_values` and the batches seen.
    moments  float64 [channels, 4]: each channel's min, max, mean and deviation.
    sizes    int64 [channels]: each channel's number of bins.
    keys     int32 [bins]: the keys of the bins, one channel after another.
    counts   int64 [bins]: their counts.
    exact    float64 [channels, count]: the values themselves, or [0, 0] if they are not kept.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from bitwright.calibration.sketch import LARGEST_KEY, Sketch
from bitwright.records import Array
from bitwright.support.errors import InputError

VERSION = 1
_TYPES_AND_RANKS = {
    "header": (np.int64, 1),
    "moments": (np.float64, 2),
    "sizes": (np.int64, 1),
    "keys": (np.int32, 1),
    "counts": (np.int64, 1),
    "exact": (np.float64, 2),
}
_HEADER_FIELDS = 5
_MOMENTS = 4
_MOST_VALUES = 2**62  # so that the counts of two observers add up in int64


@dataclass(frozen=True, eq=False)
class State:
    """All that an observer holds.

    Attributes:
        axis: The axis whose channels are observed apart, if any.
        exact_values: The most values to keep.
        batches: The number of batches seen.
        sketches: One for each channel.
        exact: [channels, count]: the values themselves, while there are few enough.
    """

    axis: int | None
    exact_values: int
    batches: int
    sketches: list[Sketch]
    exact: Array | None

    def to_arrays(self) -> dict[str, Array]:
        """Return new arrays, by name."""
        has_axis = 0 if self.axis is None else 1
        header = [VERSION, has_axis, self.axis or 0, self.exact_values, self.batches]
        moments = [(sketch.min, sketch.max, sketch.mean, sketch.std_dev) for sketch in self.sketches]
        never_empty = [Sketch(), *self.sketches]  # np.concatenate needs at least one array
        exact = np.empty((0, 0))
        if self.exact is not None:
            exact = np.array(self.exact, np.float64, order="C")
        return {
            "header": np.array(header, np.int64),
            "moments": np.array(moments).reshape(-1, _MOMENTS),
            "sizes": np.array([sketch.keys.size for sketch in self.sketches], np.int64),
            "keys": np.concatenate([sketch.keys for sketch in never_empty]),
            "counts": np.concatenate([sketch.counts for sketch in never_empty]),
            "exact": exact,
        }

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> Self:
        """Undo `to_arrays`. The result shares no memory with `arrays`.

        Raises:
            InputError: The arrays are of a newer version, or do not agree with each other.
        """
        _refuse_newer_version(arrays)
        for name, (dtype, rank) in _TYPES_AND_RANKS.items():
            array = arrays.get(name)
            is_sound = isinstance(array, np.ndarray) and array.dtype == dtype and array.ndim == rank
            _require(is_sound, f"it has no {rank}-D {np.dtype(dtype)} array '{name}'")
        _require(arrays["header"].size == _HEADER_FIELDS, "its header is wrong")
        version, has_axis, axis, exact_values, batches = arrays["header"].tolist()
        _require(version == VERSION and exact_values >= 0 and batches >= 0, "its header is wrong")
        _require(has_axis or arrays["sizes"].size <= 1, "its channels disagree")
        sketches = _read_sketches(arrays["moments"], arrays["sizes"], arrays["keys"], arrays["counts"])
        exact = None
        if arrays["exact"].size:
            is_sound = arrays["exact"].size <= exact_values and _values_match(arrays["exact"], sketches)
            _require(is_sound, "its values do not match its statistics")
            exact = arrays["exact"].copy()
        if not has_axis:
            axis = None
        return cls(axis, exact_values, batches, sketches, exact)


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise InputError(f"This is not a sound observer state: {problem}. Calibrate again.")


def _refuse_newer_version(arrays: Mapping[str, Array]) -> None:
    header = np.asarray(arrays.get("header", ()))
    if header.dtype == np.int64 and header.ndim == 1 and header.size and header[0] > VERSION:
        raise InputError(
            f"This observer has format version {header[0]}, and this release reads up to {VERSION}. "
            "Upgrade bitwright."
        )


def _read_sketches(moments: Array, sizes: Array, keys: Array, counts: Array) -> list[Sketch]:
    _require(moments.shape == (sizes.size, _MOMENTS), "its channels disagree")
    _require((sizes > 0).all() and sum(sizes.tolist()) == keys.size == counts.size, "its bins disagree")
    _require((counts > 0).all() and counts.sum(dtype=np.float64) < _MOST_VALUES, "a count is out of range")
    _require(((keys >= -LARGEST_KEY) & (keys <= LARGEST_KEY)).all(), "a bin is out of range")
    _require(np.isfinite(moments).all(), "a statistic is not finite")
    sketches = []
    start = 0
    for (low, high, mean, std_dev), size in zip(moments.tolist(), sizes.tolist(), strict=True):
        channel_keys = keys[start : start + size].copy()
        channel_counts = counts[start : start + size].copy()
        start += size
        _require((np.diff(channel_keys) > 0).all(), "its bins are out of order")
        sketch = Sketch(int(channel_counts.sum()), low, high, mean, std_dev, channel_keys, channel_counts)
        lows, highs = sketch.edges()
        _require(lows[0] == low <= high == highs[-1] and std_dev >= 0, "its extremes do not match its bins")
        sketches.append(sketch)
    _require(len({sketch.count for sketch in sketches}) <= 1, "its channels have different counts")
    return sketches


def _values_match(exact: Array, sketches: Sequence[Sketch]) -> bool:
    if not sketches or exact.shape != (len(sketches), sketches[0].count):
        return False
    lows = [sketch.min for sketch in sketches]
    highs = [sketch.max for sketch in sketches]
    return np.array_equal(exact.min(axis=1), lows) and np.array_equal(exact.max(axis=1), highs)
