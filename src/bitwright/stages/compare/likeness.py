"""How alike two tensors are, as a ratio of signal to noise in decibels."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from bitwright.backends.base import Shape
from bitwright.records import Array

EXACT_DB = 100.0
"""The highest ratio that is reported. Float32 rounding alone comes near it."""
_MASKED = 1e30  # a value of this size or more is an attention mask's, and no signal
_LEAST_PER_CHANNEL = 8  # the values that fitting a channel needs, on average. Set by hand
_TINY = 1e-300  # keeps a constant channel from a division by zero


@dataclass(frozen=True, eq=False)
class Sketch:
    """A sample of one tensor from each of a few batches, with NaN at padded positions."""

    shape: Shape
    """The whole tensor's, for the first batch."""
    parts: Sequence[Array]
    """Each has the tensor's rank."""

    @property
    def kind(self) -> Hashable:
        """Equal for sketches whose values line up."""
        return self.shape, tuple(part.shape for part in self.parts)

    def flat(self) -> Array:
        """Return all values, as float64 [values]."""
        return np.concatenate([part.ravel() for part in self.parts]).astype(np.float64)

    def by_channel(self, axis: int | None) -> Array | None:
        """Arrange the values by their place along an axis, or all in one channel for None.

        Returns:
            float64 [values, channels]; or None if the axis changes length, and so is not one of channels.
        """
        if axis is None:
            return self.flat()[:, None]
        channels = self.parts[0].shape[axis]
        if any(part.shape[axis] != channels for part in self.parts):
            return None
        rows = [np.moveaxis(part, axis, -1).reshape(-1, channels) for part in self.parts]
        return np.concatenate(rows).astype(np.float64)


def is_signal(values: Array) -> Array:
    """Mark the values that count: not NaN, not infinite and not a mask's."""
    return np.asarray(np.abs(values) < _MASKED)


def snr(a: Array, b: Array) -> float | None:
    """Measure the power of `a` over that of the difference, for two arrays of one shape.

    Returns:
        The ratio in dB, or None if `b` is not finite where `a` is.
    """
    a = a.astype(np.float64)
    b = b.astype(np.float64)
    is_real = is_signal(a)
    a = a[is_real]
    b = b[is_real]
    if not is_signal(b).all():
        return None
    return _decibels(float(a @ a), float((a - b) @ (a - b)))


def fitted_snr(a: Sketch, b: Sketch) -> float | None:
    """As `snr`, but blind to a factor and an offset for each channel, be it axis 1 or the last."""
    values = a.flat()
    best = snr(values, b.flat())
    if best is None:
        return None
    signal = float((values[is_signal(values)] ** 2).sum())
    rank = len(a.shape)
    axes = {None, 1, rank - 1} if rank > 1 else {None}
    for axis in axes:
        a_channels = a.by_channel(axis)
        b_channels = b.by_channel(axis)
        if a_channels is None or b_channels is None:
            continue
        noise = _residual(a_channels, b_channels)
        if math.isfinite(noise):
            best = max(best, _decibels(signal, noise))
    return best


def _decibels(signal: float, noise: float) -> float:
    if noise <= signal * 10 ** (-EXACT_DB / 10):
        return EXACT_DB
    if not signal:
        return -EXACT_DB
    return max(10 * math.log10(signal / noise), -EXACT_DB)


def _residual(a: Array, b: Array) -> float:
    """The squared error that is left when each channel of `b`, [values, channels], is fitted to `a`."""
    is_real = is_signal(a)
    counts = is_real.sum(axis=0)
    if counts.sum() < _LEAST_PER_CHANNEL * np.count_nonzero(counts):
        return math.inf

    def centred(values: Array) -> Array:
        means = np.where(is_real, values, 0).sum(axis=0) / np.maximum(counts, 1)
        return np.where(is_real, values - means, 0)

    a = centred(a)
    b = centred(b)
    factors = (a * b).sum(axis=0) / np.maximum((b * b).sum(axis=0), _TINY)
    errors = ((a - factors * b) ** 2).sum(axis=0)
    unbiased = errors * counts / np.maximum(counts - 2, 1)  # two fitted numbers soak up two values' noise
    return float(unbiased.sum())
