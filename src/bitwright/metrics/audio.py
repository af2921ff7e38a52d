"""Models that make sound: the distance between log-mel spectrograms, which is deaf to phase."""

from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from bitwright.metrics.base import Floats, Metric, bounded, by_sample, checked, ratio, real_positions
from bitwright.records.batch import Array, Batch, Tensors
from bitwright.records.score import Score

_WINDOW, _HOP, _BANDS = 1024, 256, 64
_RATE = 22050
"""Only places the bands, so it need not be the model's own."""
_FLOOR = 1e-6
"""Of a clip's loudest band, in power: 60 dB below it."""


@cache
def _filters() -> Floats:
    mels = np.linspace(0, np.log1p(_RATE / 2 / 700), _BANDS + 2)
    edges, hertz = 700 * np.expm1(mels), np.fft.rfftfreq(_WINDOW, 1 / _RATE)
    return np.stack([np.interp(hertz, edges[band : band + 3], (0, 1, 0)) for band in range(_BANDS)], axis=1)


def _mel_power(clip: Array) -> Floats:
    padded = np.pad(clip.astype(np.float64), ((0, 0), (_WINDOW // 2, _WINDOW // 2)))
    frames = sliding_window_view(padded, _WINDOW, axis=1)[:, ::_HOP] * np.hanning(_WINDOW)
    return np.asarray(np.abs(np.fft.rfft(frames)) ** 2 @ _filters())


class AudioMetric(Metric):
    name = "audio"
    description = "the mean distance between log-mel spectrograms; 1% is about 0.09 dB"
    default_budget = 5.0
    power = 1

    def _spectra(self, batch: Batch, outputs: Tensors) -> list[Floats]:
        waves, spectra = by_sample(outputs[self.outputs[0]], batch), []
        waves = waves.reshape(1, -1) if waves.ndim == 1 else waves
        for place, wave in enumerate(waves):
            clip = np.moveaxis(wave, np.argmax(wave.shape), -1).reshape(-1, max(*wave.shape, 1))
            mask = real_positions(batch, (len(waves), clip.shape[1]))
            spectra.append(_mel_power(checked(clip if mask is None else clip[:, mask[place]])))
        return spectra

    def digest(self, batch: Batch, outputs: Tensors) -> list[Array]:
        return [power.astype(np.float32) for power in self._spectra(batch, outputs)]

    def _pairs(
        self, batch: Batch, digest: list[Array], outputs: Tensors
    ) -> Iterator[tuple[Array, Array, float]]:
        for wanted, found in zip(digest, self.digest(batch, outputs), strict=True):
            floor = max(_FLOOR * float(wanted.max(initial=0)), 1e-10)
            yield wanted.astype(np.float64), found.astype(np.float64), floor

    def distance(self, batch: Batch, digest: list[Array], outputs: Tensors) -> float:
        # In amplitude, since a change of log power would grow as the fourth power of hiss in a silent band.
        pairs = self._pairs(batch, digest, outputs)
        return float(
            np.mean([np.mean((new**0.5 - old**0.5) ** 2 / (old + floor)) for old, new, floor in pairs])
        )

    def observe(self, batch: Batch, digest: list[Array], outputs: Tensors) -> Floats:
        pairs = self._pairs(batch, digest, outputs)
        changes = (0.5 * np.log((new + floor) / (old + floor)) for old, new, floor in pairs)
        return np.array([(np.abs(change).sum(), change.size) for change in changes])

    def score(self, seen: Sequence[Floats], samples: int) -> Score:
        drop, error, groups = ratio(*np.concatenate(seen).T)
        return bounded(drop, error, groups, samples, {"decibels": drop * 20 / np.log(10)})
