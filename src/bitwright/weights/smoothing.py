"""Moves the spread between channels from activations into weights (SmoothQuant, Xiao et al. 2022)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from bitwright.records import Array
from bitwright.weights.int8 import Grid

_STRENGTHS = (0.25, 0.4, 0.55, 0.7, 0.85)  # the paper's alpha, around its usual 0.5
_COLUMNS = 192  # enough of a layer to rank the strengths by
_SPARSE = 8  # peak over deviation. A normal channel has 4 or 5, and one after ViT's Gelu over 10
_GPTQ_LEAVES = 0.4
"""Set by hand: about the share of the weights' rounding error that GPTQ leaves in the output."""


@dataclass(frozen=True, eq=False)
class Consumer:
    """A layer and its input. Activations are by channel; `channel` gives each weight's."""

    weights: Array
    """[rows, columns]."""
    channel: Array
    """[rows, columns], or [rows, 1] if all columns agree."""
    low: Array
    high: Array
    sample: Array
    """[positions, channels], the very loud ones turned down."""
    per_token: bool
    tokens: bool = False
    """Whether its positions are tokens or samples, and not pixels."""

    @property
    def sparse(self) -> bool:
        """Whether its channels are neurons that seldom fire. A quiet one, if amplified, would then clip."""
        crest = np.maximum(self.high, -self.low) / (np.sqrt(np.square(self.sample).mean(axis=0)) + 1e-30)
        return self.tokens and not self.per_token and bool(np.median(crest) > _SPARSE)

    def thinned(self) -> "Consumer":
        every = max(self.weights.shape[1] // _COLUMNS, 1)
        channel = self.channel[:, ::every] if self.channel.shape[1] > 1 else self.channel
        weights = np.ascontiguousarray(self.weights[:, ::every], np.float64)
        return replace(self, weights=weights, channel=channel, sample=self.sample[:512])

    def error(self, factors: Array) -> float:
        """The output's expected squared error at 8 bits, as a share of its power."""
        weights = self.weights * factors[self.channel]
        energy = np.square(self.sample, dtype=np.float64).mean(axis=0) / factors**2
        if self.per_token:
            step = np.sqrt(np.square(np.abs(self.sample / factors).max(axis=1)).mean()) / 127
        else:
            step = (max((self.high / factors).max(), 0) - min((self.low / factors).min(), 0)) / 255
        grid = Grid.around(weights, paired=True).scale.astype(np.float64)
        noise = step**2 * np.square(weights).sum() + _GPTQ_LEAVES * (energy[self.channel] * grid**2).sum()
        return float(noise / 12 / max((np.square(weights) * energy[self.channel]).sum(), 1e-300))


def _floored(sizes: Array, share: float) -> Array:
    """A channel that was quiet in calibration may not stay so, and is not amplified without end."""
    return np.asarray(
        np.maximum(sizes, share * np.median(sizes[sizes > 0]) if sizes.any() else 1), np.float64
    )


def choose_factors(consumers: Sequence[Consumer], peak: Array, count: int, worth: float) -> Array | None:
    """What to divide each channel by, if that cuts the estimated error by more than the factor `worth`.

    `count` is the number of positions that the peaks were taken from: the fewer, the less they are trusted.
    """
    heaviest = np.zeros(len(peak))
    for consumer in consumers:
        sizes = np.abs(consumer.weights) / np.maximum(np.abs(consumer.weights).max(axis=0), 1e-30)
        sizes = sizes if consumer.channel.shape[1] > 1 else sizes.max(axis=1, keepdims=True)
        np.maximum.at(heaviest, consumer.channel, sizes)
    floor = 1.0 if any(consumer.sparse for consumer in consumers) else float(np.clip(20 / count**0.5, 0.2, 1))
    peak, heaviest = _floored(peak, floor), _floored(heaviest, 0.05)
    best, least = None, sum(consumer.error(np.ones(len(peak))) for consumer in consumers) / worth
    for strength in _STRENGTHS:
        factors = peak**strength / heaviest ** (1 - strength)
        factors /= np.median(factors)
        if (error := sum(consumer.error(factors) for consumer in consumers)) < least:
            best, least = factors.astype(np.float32), error
    return best
