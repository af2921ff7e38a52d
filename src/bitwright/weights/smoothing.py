"""Moves the spread between channels from activations into weights (SmoothQuant, Xiao et al. 2022)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from bitwright import tuning
from bitwright.records import Array
from bitwright.weights.int8 import LARGEST_CODE, Grid

# Enough of a layer's columns to rank the strengths by. Set by hand.
_COLUMNS = 192
# Enough of its input's positions for the same. Set by hand.
_POSITIONS = 512
# A channel's peak counts as at least a share of the median: this over the root of the positions seen, and at
# most 1. Set by hand.
_PEAK_FLOOR_FACTOR = 20
# The least that this share can be. Set by hand.
_LEAST_PEAK_FLOOR = 0.2
# A channel's largest weight counts as at least this share of the median. Set by hand.
_WEIGHT_FLOOR = 0.05

_UINT8_STEPS = 255
_TINY = 1e-30  # these two keep zeros from a division by zero
_TINY_POWER = 1e-300


@dataclass(frozen=True, eq=False)
class Consumer:
    """A layer that reads the tensor to be smoothed, and what is known of that input.

    Attributes:
        weights: [rows, columns].
        channel: [rows, columns]: the input channel that each weight multiplies. [rows, 1] if columns agree.
        low: [channels]: the input's least values.
        high: [channels]: its greatest values.
        sample: [positions, channels]: some of its values, with massive activations scaled down.
        per_token: Whether each position will be quantized with a scale of its own.
        tokens: Whether its positions are tokens or samples, and not pixels.
    """

    weights: Array
    channel: Array
    low: Array
    high: Array
    sample: Array
    per_token: bool
    tokens: bool = False

    @property
    def sparse(self) -> bool:
        """Whether its channels are neurons that seldom fire. A small one, if amplified, would then clip."""
        if self.per_token or not self.tokens:
            return False
        peaks = np.maximum(self.high, -self.low)
        deviations = np.sqrt(np.square(self.sample).mean(axis=0))
        crest_factors = peaks / (deviations + _TINY)
        return bool(np.median(crest_factors) > tuning.SPARSE_CREST)

    @property
    def columns_share_channels(self) -> bool:
        """Whether a row multiplies the same channel in every column."""
        return bool(self.channel.shape[1] == 1)

    def thinned(self) -> "Consumer":
        """Return a copy with only as many columns and positions as `choose_factors` needs."""
        stride = max(self.weights.shape[1] // _COLUMNS, 1)
        channel = self.channel if self.columns_share_channels else self.channel[:, ::stride]
        weights = np.ascontiguousarray(self.weights[:, ::stride], np.float64)
        return replace(self, weights=weights, channel=channel, sample=self.sample[:_POSITIONS])

    def error(self, factors: Array) -> float:
        """Estimate the output's squared error at 8 bits, as a share of its power.

        Args:
            factors: [channels]: what the input is divided by, and the weights are multiplied by.
        """
        weights = self.weights * factors[self.channel]
        channel_power = np.square(self.sample, dtype=np.float64).mean(axis=0) / factors**2
        input_power = channel_power[self.channel]
        weight_steps = Grid.around(weights, paired=True).scale.astype(np.float64)
        activation_noise = self._activation_step(factors) ** 2 * np.square(weights).sum()
        weight_noise = tuning.GPTQ_LEAVES * (input_power * weight_steps**2).sum()
        noise = (activation_noise + weight_noise) / 12  # rounding leaves a twelfth of a squared step
        output_power = (np.square(weights) * input_power).sum()
        return float(noise / max(output_power, _TINY_POWER))

    def _activation_step(self, factors: Array) -> float | np.floating:
        step: float | np.floating
        if self.per_token:
            token_peaks = np.abs(self.sample / factors).max(axis=1)
            step = np.sqrt(np.square(token_peaks).mean()) / LARGEST_CODE
        else:
            high = max((self.high / factors).max(), 0)
            low = min((self.low / factors).min(), 0)
            step = (high - low) / _UINT8_STEPS
        return step


def _floored(sizes: Array, share: float) -> Array:
    """Raise sizes to a share of their median.

    A channel that was small in calibration may not stay so, and must not be amplified without end.
    """
    floor = share * np.median(sizes[sizes > 0]) if sizes.any() else 1
    return np.asarray(np.maximum(sizes, floor), np.float64)


def _weight_peaks(consumers: Sequence[Consumer], channels: int) -> Array:
    """Return [channels]: the largest weight that multiplies each channel, as a share of its column's peak."""
    peaks = np.zeros(channels)
    for consumer in consumers:
        magnitudes = np.abs(consumer.weights)
        shares = magnitudes / np.maximum(magnitudes.max(axis=0), _TINY)
        if consumer.columns_share_channels:
            shares = shares.max(axis=1, keepdims=True)
        np.maximum.at(peaks, consumer.channel, shares)
    return peaks


def _peak_floor(consumers: Sequence[Consumer], positions: int) -> float:
    if any(consumer.sparse for consumer in consumers):
        return 1.0
    return float(np.clip(_PEAK_FLOOR_FACTOR / positions**0.5, _LEAST_PEAK_FLOOR, 1))


def _total_error(consumers: Sequence[Consumer], factors: Array) -> float:
    return sum(consumer.error(factors) for consumer in consumers)


def choose_factors(consumers: Sequence[Consumer], peak: Array, count: int, worth: float) -> Array | None:
    """Choose what to divide each channel of a tensor by.

    Args:
        consumers: The layers that read the tensor.
        peak: [channels]: its largest magnitudes.
        count: The number of positions that the peaks were taken from. The fewer, the less they are trusted.
        worth: The factor by which smoothing must cut the estimated error.

    Returns:
        float32 [channels], with a median of 1. None if no strength cuts the error by more than `worth`.
    """
    channels = len(peak)
    activation_peaks = _floored(peak, _peak_floor(consumers, count))
    weight_peaks = _floored(_weight_peaks(consumers, channels), _WEIGHT_FLOOR)
    best_factors = None
    error_to_beat = _total_error(consumers, np.ones(channels)) / worth
    for strength in tuning.SMOOTHING_STRENGTHS:
        factors = activation_peaks**strength / weight_peaks ** (1 - strength)
        factors /= np.median(factors)
        error = _total_error(consumers, factors)
        if error < error_to_beat:
            best_factors = factors.astype(np.float32)
            error_to_beat = error
    return best_factors
