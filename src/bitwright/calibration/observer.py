"""A streaming observer of a tensor's values, and the statistics that it gives."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import ArrayLike, NDArray

from bitwright.calibration.distribution import METHODS, Distribution
from bitwright.calibration.sketch import NotFiniteError, Sketch, summarize
from bitwright.calibration.state import State
from bitwright.records import Array
from bitwright.support.errors import InputError
from bitwright.support.files import PathLike, atomic_write
from bitwright.tensor.checks import member, not_finite, real_array
from bitwright.tensor.params import QuantizationType

PerChannel: TypeAlias = Any
"""A float, or float64 [channels] if the observer has an axis. A union would make every caller test which."""

# So many kept batches are joined into one array, before their headers outweigh them. Set by hand.
_MOST_PIECES = 1024
# Limits the memory that a histogram can ask for. Set by hand.
_MOST_BINS = 2**24
_MOST_AXES = 64  # NumPy's own limit
_LARGEST_INT8 = 127


@dataclass(frozen=True)
class CalibStats:
    """A summary of some values, from `CalibStats.collect` or `Observer.stats`.

    Attributes:
        min: The least value.
        max: The greatest value.
        mean: The mean of the values.
        std_dev: Their population deviation, which is accurate even when the mean dwarfs it.
        p99: The nearest-rank 99th percentile of their magnitudes. It is exact while the observer keeps the
            values, by default up to 2**20 of them, and within 0.4% beyond.
        suggested_scale: A symmetric int8 scale: `p99 / 127`. If `p99` is 0, the greatest magnitude takes its
            place, and if that is 0 too, 1 does.
    """

    __module__ = "bitwright"
    min: float
    max: float
    mean: float
    std_dev: float
    p99: float
    suggested_scale: float

    @staticmethod
    def collect(batches: Iterable[ArrayLike]) -> "CalibStats":
        """Summarize all the values of some batches, in memory that does not grow with the data.

        Args:
            batches: Array-likes of real numbers, of any shapes. They may be ragged, or come from a generator.

        Returns:
            The statistics of all their values together.

        Raises:
            InputError: There are no values, or a batch holds a NaN, an infinity or something that is not a
                real number. The message names the batch, counting from 0.
        """
        try:
            stream = iter(batches)
        except TypeError as error:
            raise InputError(f"Pass an iterable of batches, not {type(batches).__name__}.") from error
        observer = Observer()
        for batch in stream:
            observer.update(batch)
        return observer.stats()


class Observer:
    """Gathers statistics of bounded size from a stream of batches, and chooses a range to quantize them to.

    It keeps the values themselves at first. Once there are too many, it answers from a histogram with 128
    fixed bins to each power of two, which typically takes some tens of kB a channel. An observer is not
    thread-safe: give each thread its own, and merge them.

    Args:
        axis: The axis whose channels are observed apart, or None to observe the whole tensor.
        exact_values: The most values to keep, over all channels.

    Raises:
        InputError: `axis` or `exact_values` is not a whole number in range.
    """

    __module__ = "bitwright"

    def __init__(self, axis: int | None = None, exact_values: int = 2**20) -> None:
        if axis is not None and not (isinstance(axis, int | np.integer) and abs(axis) <= _MOST_AXES):
            raise InputError(f"axis is {axis!r}. Pass an axis number, or None for the whole tensor.")
        if not isinstance(exact_values, int | np.integer) or not 0 <= exact_values < 2**63:
            raise InputError(f"exact_values is {exact_values!r}. Pass a whole number, 0 or more.")
        self._axis = None if axis is None else int(axis)
        self._exact_values = int(exact_values)
        self._batches = 0
        self._sketches: list[Sketch] = []  # one for each channel, once there are values
        self._pieces: list[Array] = []  # each [channels, count]: either all the values, or none

    @property
    def axis(self) -> int | None:
        """The axis whose channels are observed apart, or None."""
        return self._axis

    @property
    def count(self) -> int:
        """How many values were seen, over all channels."""
        if not self._sketches:
            return 0
        return len(self._sketches) * self._sketches[0].count

    @property
    def min(self) -> PerChannel:
        """The least value: a float, or an array [channels] if there is an axis."""
        self._require_values()
        return self._per_channel([sketch.min for sketch in self._sketches])

    @property
    def max(self) -> PerChannel:
        """The greatest value: a float, or an array [channels] if there is an axis."""
        self._require_values()
        return self._per_channel([sketch.max for sketch in self._sketches])

    def update(self, batch: ArrayLike) -> None:
        """Add a batch's values. A batch that is refused leaves the observer as it was.

        Args:
            batch: Real numbers in any shape, and ragged too if there is no axis. float32 and narrower types
                are the fastest.

        Raises:
            InputError: The batch holds a NaN, an infinity or something that is not a real number, lacks the
                axis, or has another number of channels than earlier batches.
        """
        batch_name = f"Batch {self._batches}"
        array = (
            _flattened_if_ragged(batch, batch_name) if self._axis is None else real_array(batch, batch_name)
        )
        if array.size:
            channels = self._split_channels(array, batch_name)
            try:
                sketches = [summarize(channel) for channel in channels]
            except NotFiniteError:
                raise not_finite(array, batch_name) from None
            self._absorb(sketches, [channels], batch_name)
        self._batches += 1

    def merge(self, other: "Observer") -> "Observer":
        """Combine two observers. Counts and extremes do not depend on how the data was split between them.

        Args:
            other: An observer of the same axis and channels.

        Returns:
            A new observer that has seen the data of both, with the lesser of their `exact_values`. Neither of
            the two is changed.

        Raises:
            InputError: Their axes or their numbers of channels differ.
        """
        if not isinstance(other, Observer) or other._axis != self._axis:
            raise InputError(f"Cannot merge {self!r} with {other!r}. Both must be observers of one axis.")
        merged = Observer(self._axis, min(self._exact_values, other._exact_values))
        for part in (self, other):
            if part._sketches:
                merged._absorb(part._sketches, part._pieces, "The other observer")
            merged._batches += part._batches
        return merged

    def stats(self, channel: int | None = None) -> CalibStats:
        """Summarize the values seen so far.

        Args:
            channel: The index of one channel, or None for all the values.

        Returns:
            Their extremes, moments and 99th percentile.

        Raises:
            InputError: There are no values, or there is no such channel.
        """
        distribution = self._distribution(channel)
        sketch = distribution.sketch
        p99 = distribution.magnitude_percentile(99)
        reach = p99 or sketch.peak or 1.0
        return CalibStats(sketch.min, sketch.max, sketch.mean, sketch.std_dev, p99, reach / _LARGEST_INT8)

    def range(
        self,
        method: str = "minmax",
        qtype: QuantizationType | str = QuantizationType.UINT8,
        symmetric: bool = False,
        *,
        percentile: float = 99.99,
    ) -> tuple[PerChannel, PerChannel]:
        """Choose the range to quantize the values to, as `QuantizationParams.from_min_max` takes it.

        Args:
            method: `"minmax"` covers every value. `"percentile"` cuts each tail, or the magnitudes if the
                range is symmetric. `"mse"` has the least squared error of rounding and clipping together.
                `"kl"` has the least KL divergence, as in TensorRT's entropy calibration; at 16 bits it is
                `"minmax"`. `"aciq"` is the analytic optimum for a Gaussian or a Laplace fit (Banner et al.,
                2019), whichever errs less.
            qtype: The type of the codes, or its name. For `FLOAT16` the range covers every value.
            symmetric: Whether the range is centred on 0.
            percentile: Where the method `"percentile"` cuts: above 50, up to 100.

        Returns:
            `(low, high)`: two floats, or two arrays [channels] if there is an axis.

        Raises:
            InputError: There are no values, or an argument is not one of those above.
        """
        if method not in METHODS:
            raise InputError(f"{method!r} is not a range method. Choose from {', '.join(METHODS)}.")
        if not isinstance(percentile, int | float | np.number) or not 50 < percentile <= 100:
            raise InputError(f"percentile is {percentile!r}. Pass a number above 50, up to 100.")
        qtype = member(QuantizationType, qtype, "quantization type")
        self._require_values()
        lows = []
        highs = []
        for channel in range(len(self._sketches)):
            low, high = self._distribution(channel).range(method, qtype, bool(symmetric), percentile)
            lows.append(low)
            highs.append(high)
        return self._per_channel(lows), self._per_channel(highs)

    def histogram(
        self, bins: int = 64, channel: int | None = None
    ) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        """Count the values in equal bins from the least to the greatest, as `numpy.histogram` does.

        Args:
            bins: The number of bins, from 1 to 2**24.
            channel: The index of one channel, or None for all the values.

        Returns:
            The counts, [bins], and the edges, [bins + 1]. Beyond `exact_values`, counts are interpolated.

        Raises:
            InputError: There are no values, there is no such channel, or `bins` is out of range.
        """
        if not isinstance(bins, int | np.integer) or not 1 <= bins <= _MOST_BINS:
            raise InputError(f"bins is {bins!r}. Pass a whole number from 1 to {_MOST_BINS:,}.")
        return self._distribution(channel).histogram(bins)

    def state(self) -> dict[str, Array]:
        """Return everything that the observer knows, as plain arrays by name, for `from_state`."""
        state = State(self._axis, self._exact_values, self._batches, self._sketches, self._joined_pieces())
        return state.to_arrays()

    @classmethod
    def from_state(cls, state: Mapping[str, Array]) -> Self:
        """Make an observer that goes on from where another stood.

        Args:
            state: What the other's `state()` returned.

        Raises:
            InputError: The arrays are damaged, or come from a newer release.
        """
        checked = State.from_arrays(state)
        observer = cls(checked.axis, checked.exact_values)
        observer._batches = checked.batches
        observer._sketches = checked.sketches
        if checked.exact is not None:
            observer._pieces = [checked.exact]
        return observer

    def save(self, path: PathLike) -> None:
        """Write the observer's state to a versioned safetensors file, atomically.

        Args:
            path: The file to make or replace.

        Raises:
            InputError: The path is a folder, a pipe or a device.
            OutputError: The file cannot be written.
        """
        with atomic_write(path) as file:
            file.write(safetensors.numpy.save(self.state()))

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Read an observer back.

        Args:
            path: A file that `save` wrote.

        Raises:
            InputError: The file is missing or damaged, or comes from a newer release.
        """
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

    def __reduce__(self) -> tuple[Callable[[Mapping[str, Array]], Self], tuple[dict[str, Array]]]:
        return type(self).from_state, (self.state(),)

    def __repr__(self) -> str:
        return f"Observer(axis={self._axis}, count={self.count})"

    def _split_channels(self, array: Array, batch_name: str) -> Array:
        """Return [channels, count]. Without an axis there is one channel."""
        if self._axis is None:
            return array.ravel("K")[None]
        if not -array.ndim <= self._axis < array.ndim:
            raise InputError(
                f"{batch_name} has shape {array.shape}, with no axis {self._axis}. Check the axis."
            )
        return np.moveaxis(array, self._axis, 0).reshape(array.shape[self._axis], -1)

    def _absorb(self, sketches: list[Sketch], pieces: list[Array], source_name: str) -> None:
        """Add new data, given as each channel's sketch and, if they are known, the values themselves."""
        has_old_values = bool(self._pieces) or not self._sketches
        if self._sketches:
            if len(sketches) != len(self._sketches):
                raise InputError(
                    f"{source_name} has {len(sketches)} channels along axis {self._axis}, "
                    f"and earlier data had {len(self._sketches)}. Check the axis."
                )
            sketches = [old + new for old, new in zip(self._sketches, sketches, strict=True)]
        self._sketches = sketches
        if not has_old_values or not pieces or self.count > self._exact_values:
            self._pieces = []
            return
        for piece in pieces:
            dtype = np.float32 if np.can_cast(piece.dtype, np.float32) else np.float64
            self._pieces.append(piece.astype(dtype))
        if len(self._pieces) > _MOST_PIECES:
            self._joined_pieces()

    def _joined_pieces(self) -> Array | None:
        """Join the kept values into one array, [channels, count], and return it. None if none are kept."""
        if len(self._pieces) > 1:
            self._pieces = [np.concatenate(self._pieces, axis=1)]
        return self._pieces[0] if self._pieces else None

    def _require_values(self) -> None:
        if self._sketches:
            return
        reason = "no batch was given"
        if self._batches:
            reason = f"every batch up to batch {self._batches - 1} is empty"
        raise InputError(f"There are no values: {reason}. Pass at least one value.")

    def _distribution(self, channel: int | None) -> Distribution:
        self._require_values()
        exact = self._joined_pieces()
        if channel is None:
            all_values = None if exact is None else exact.ravel()
            return Distribution(sum(self._sketches, Sketch()), all_values)
        channels = len(self._sketches)
        if not isinstance(channel, int | np.integer) or not -channels <= channel < channels:
            raise InputError(f"There is no channel {channel!r}. Choose from 0 to {channels - 1}.")
        channel_values = None if exact is None else exact[channel]
        return Distribution(self._sketches[channel], channel_values)

    def _per_channel(self, values: list[float]) -> float | NDArray[np.float64]:
        return values[0] if self._axis is None else np.array(values)


def _parts_of(batch: object) -> list[object]:
    if isinstance(batch, list | tuple) or (isinstance(batch, np.ndarray) and batch.ndim):
        return list(batch)
    return []


def _flattened_if_ragged(batch: object, batch_name: str, depth: int = 0) -> Array:
    """Return a batch as an array: of its own shape, or [count] if its rows differ in length."""
    try:
        return real_array(batch, batch_name)
    except InputError:
        parts = _parts_of(batch)
        if not parts or depth == _MOST_AXES:
            raise
    return np.concatenate([_flattened_if_ragged(part, batch_name, depth + 1).ravel() for part in parts])
