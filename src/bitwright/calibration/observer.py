"""A streaming observer of a tensor's values, and the statistics that it gives."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Self

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from bitwright.calibration import ranges
from bitwright.calibration.sketch import NotFiniteError, Sketch, summarize
from bitwright.calibration.state import State, from_arrays
from bitwright.support.errors import InputError
from bitwright.support.files import PathLike, atomic_write
from bitwright.tensor.checks import member, not_finite, real_array
from bitwright.tensor.params import QuantizationType

METHODS = ("minmax", "percentile", *ranges.SEARCHES)
_MOST_PIECES = 1024  # small batches are joined before their headers outweigh them
_MOST_BINS = 2**24


@dataclass(frozen=True)
class CalibStats:
    """A summary of values. `p99` is the nearest-rank 99th percentile of their magnitudes."""

    __module__ = "bitwright"
    min: float
    max: float
    mean: float
    std_dev: float
    p99: float
    suggested_scale: float

    @staticmethod
    def collect(batches: Iterable[Any]) -> "CalibStats":
        """Pool the values of any iterable of array-likes, in memory that does not grow with the data."""
        try:
            stream = iter(batches)
        except TypeError as error:
            raise InputError(f"Pass an iterable of batches, not {type(batches).__name__}.") from error
        observer = Observer()
        for batch in stream:
            observer.update(batch)
        return observer.stats()


class Observer:
    """Gathers statistics of bounded size, for a whole tensor or for each channel along `axis`.

    It keeps the values themselves until there are more than `exact_values` in all, and answers from a
    histogram after that. Give each thread its own observer, and merge them.
    """

    __module__ = "bitwright"

    def __init__(self, axis: int | None = None, exact_values: int = 2**20) -> None:
        if axis is not None and not (isinstance(axis, int | np.integer) and abs(axis) <= 64):
            raise InputError(f"axis is {axis!r}. Pass an axis number, or None for the whole tensor.")
        if not isinstance(exact_values, int | np.integer) or not 0 <= exact_values < 2**63:
            raise InputError(f"exact_values is {exact_values!r}. Pass a whole number, 0 or more.")
        self._axis = None if axis is None else int(axis)
        self._exact_values = int(exact_values)
        self._batches = 0
        self._sketches: list[Sketch] = []
        self._pieces: list[NDArray[Any]] = []

    @property
    def axis(self) -> int | None:
        return self._axis

    @property
    def count(self) -> int:
        """How many values were seen, over all channels."""
        return len(self._sketches) * self._sketches[0].count if self._sketches else 0

    @property
    def min(self) -> Any:
        """The least value: a float, or an array with one for each channel."""
        return self._by_channel([sketch.min for sketch in self._seen()])

    @property
    def max(self) -> Any:
        """The greatest value: a float, or an array with one for each channel."""
        return self._by_channel([sketch.max for sketch in self._seen()])

    def update(self, batch: Any) -> None:
        """Add a batch's values. A batch that is refused leaves the observer as it was."""
        what = f"Batch {self._batches}"
        array = real_array(batch, what) if self._axis is not None else _pooled(batch, what)
        if array.size:
            rows = self._rows(array, what)
            try:
                sketches = [summarize(row) for row in rows]
            except NotFiniteError:
                raise not_finite(array, what) from None
            self._absorb(sketches, [rows], what)
        self._batches += 1

    def merge(self, other: "Observer") -> "Observer":
        """A new observer that has seen the data of both. Neither is changed."""
        if not isinstance(other, Observer) or other._axis != self._axis:
            raise InputError(f"Cannot merge {self!r} with {other!r}. Both must be observers of one axis.")
        merged = Observer(self._axis, min(self._exact_values, other._exact_values))
        for part in (self, other):
            if part._sketches:
                merged._absorb(part._sketches, part._pieces, "The other observer")
            merged._batches += part._batches
        return merged

    def stats(self, channel: int | None = None) -> CalibStats:
        """The statistics of all the values, or of one channel's."""
        sketch, exact = self._select(channel)
        p99 = _ranked(sketch, exact, _nearest_rank(99, sketch.count), absolute=True)
        scale = (p99 or max(-sketch.min, sketch.max) or 1.0) / 127
        return CalibStats(sketch.min, sketch.max, sketch.mean, sketch.std_dev, p99, scale)

    def range(
        self,
        method: str = "minmax",
        qtype: QuantizationType | str = QuantizationType.UINT8,
        symmetric: bool = False,
        *,
        percentile: float = 99.99,
    ) -> tuple[Any, Any]:
        """The `(low, high)` to quantize to: floats, or arrays with one for each channel."""
        if method not in METHODS:
            raise InputError(f"{method!r} is not a range method. Choose from {', '.join(METHODS)}.")
        if not isinstance(percentile, int | float | np.number) or not 50 < percentile <= 100:
            raise InputError(f"percentile is {percentile!r}. Pass a number above 50, up to 100.")
        qtype = member(QuantizationType, qtype, "quantization type")
        found = [
            _range(*self._select(channel), method, qtype, bool(symmetric), percentile)
            for channel, _ in enumerate(self._seen())
        ]
        return self._by_channel([low for low, _ in found]), self._by_channel([high for _, high in found])

    def histogram(
        self, bins: int = 64, channel: int | None = None
    ) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        """Counts and edges of equal bins from min to max, as `numpy.histogram` gives them."""
        if not isinstance(bins, int | np.integer) or not 1 <= bins <= _MOST_BINS:
            raise InputError(f"bins is {bins!r}. Pass a whole number from 1 to {_MOST_BINS:,}.")
        sketch, exact = self._select(channel)
        margin = 0.5 * (sketch.min == sketch.max)
        edges = 2 * np.linspace((sketch.min - margin) / 2, (sketch.max + margin) / 2, bins + 1)
        if exact is None:
            below = np.rint(ranges.Density.of_sketch(sketch).below(edges[1:-1])).astype(np.int64)
        else:
            below = np.searchsorted(np.sort(exact), edges[1:-1])
        return np.diff(np.concatenate([[0], below, [sketch.count]])), edges

    def state(self) -> dict[str, NDArray[Any]]:
        """Everything the observer knows, as plain arrays."""
        return State(self._axis, self._exact_values, self._batches, self._sketches, self._exact()).to_arrays()

    @classmethod
    def from_state(cls, state: Mapping[str, NDArray[Any]]) -> Self:
        known = from_arrays(state)
        observer = cls(known.axis, known.exact_values)
        observer._batches, observer._sketches = known.batches, known.sketches
        observer._pieces = [] if known.exact is None else [known.exact]
        return observer

    def save(self, path: PathLike) -> None:
        """Write a safetensors file."""
        with atomic_write(path) as file:
            file.write(safetensors.numpy.save(self.state()))

    @classmethod
    def load(cls, path: PathLike) -> Self:
        try:
            state = safetensors.numpy.load_file(path)
        except (OSError, safetensors.SafetensorError, TypeError, ValueError, AttributeError) as error:
            raise InputError(f"Cannot read {path} ({error}). Name a file from Observer.save.") from error
        try:
            return cls.from_state(state)
        except InputError as error:
            raise InputError(f"{path}: {error}") from error

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Observer):
            return NotImplemented
        return all(map(np.array_equal, self.state().values(), other.state().values()))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).from_state, (self.state(),)

    def __repr__(self) -> str:
        return f"Observer(axis={self._axis}, count={self.count})"

    def _rows(self, array: NDArray[Any], what: str) -> NDArray[Any]:
        if self._axis is None:
            return array.ravel("K")[None]
        if not -array.ndim <= self._axis < array.ndim:
            raise InputError(f"{what} has shape {array.shape}, with no axis {self._axis}. Check the axis.")
        return np.moveaxis(array, self._axis, 0).reshape(array.shape[self._axis], -1)

    def _absorb(self, sketches: list[Sketch], pieces: list[NDArray[Any]], what: str) -> None:
        whole = bool(pieces) and (bool(self._pieces) or not self._sketches)
        if self._sketches:
            if len(sketches) != len(self._sketches):
                raise InputError(
                    f"{what} has {len(sketches)} channels along axis {self._axis}, "
                    f"and earlier data had {len(self._sketches)}. Check the axis."
                )
            sketches = [old + new for old, new in zip(self._sketches, sketches, strict=True)]
        self._sketches = sketches
        if whole and self.count <= self._exact_values:
            for piece in pieces:
                self._pieces.append(piece.astype("f4" if np.can_cast(piece.dtype, "f4") else "f8"))
            if len(self._pieces) > _MOST_PIECES:
                self._exact()
        else:
            self._pieces = []

    def _exact(self) -> NDArray[Any] | None:
        if len(self._pieces) > 1:
            self._pieces = [np.concatenate(self._pieces, axis=1)]
        return self._pieces[0] if self._pieces else None

    def _seen(self) -> list[Sketch]:
        if not self._sketches:
            last = f"every batch up to batch {self._batches - 1} is empty"
            reason = last if self._batches else "no batch was given"
            raise InputError(f"There are no values: {reason}. Pass at least one value.")
        return self._sketches

    def _select(self, channel: int | None) -> tuple[Sketch, NDArray[Any] | None]:
        sketches, exact = self._seen(), self._exact()
        if channel is None:
            return sum(sketches, Sketch()), None if exact is None else exact.ravel()
        if not isinstance(channel, int | np.integer) or not -len(sketches) <= channel < len(sketches):
            raise InputError(f"There is no channel {channel!r}. Choose from 0 to {len(sketches) - 1}.")
        return sketches[channel], None if exact is None else exact[channel]

    def _by_channel(self, values: list[float]) -> Any:
        return values[0] if self._axis is None else np.array(values)


def _pooled(batch: Any, what: str, depth: int = 0) -> NDArray[Any]:
    """A batch as an array, flattened if its rows differ in length."""
    try:
        return real_array(batch, what)
    except InputError:
        nested = isinstance(batch, list | tuple) or (isinstance(batch, np.ndarray) and batch.ndim)
        if not nested or not len(batch) or depth == 64:
            raise
    return np.concatenate([_pooled(part, what, depth + 1).ravel() for part in batch])


def _nearest_rank(percent: float, count: int) -> int:
    return math.ceil(Fraction(str(percent)) * count / 100) - 1


def _ranked(sketch: Sketch, exact: NDArray[Any] | None, rank: int, absolute: bool) -> float:
    if exact is None:
        return sketch.ranked(rank, absolute)
    return float(np.partition(np.abs(exact) if absolute else exact, rank)[rank])


def _range(
    sketch: Sketch,
    exact: NDArray[Any] | None,
    method: str,
    qtype: QuantizationType,
    symmetric: bool,
    percentile: float,
) -> ranges.Range:
    whole = ranges.full_range(sketch.min, sketch.max, symmetric)
    if method == "minmax" or sketch.min == sketch.max or qtype is QuantizationType.FLOAT16:
        return whole
    if method == "percentile":
        rank = _nearest_rank(percentile, sketch.count)
        high = _ranked(sketch, exact, rank, symmetric)
        low = -high if symmetric else _ranked(sketch, exact, sketch.count - 1 - rank, False)
    else:
        density = ranges.Density.of_sketch(sketch) if exact is None else ranges.Density.of_values(exact)
        unit = math.ldexp(0.5, math.frexp(max(-sketch.min, sketch.max))[1])
        low, high = (
            unit * end for end in ranges.SEARCHES[method](density.scaled(unit), qtype.bits, symmetric)
        )
    return (max(low, whole[0]), min(high, whole[1])) if low < high else whole
