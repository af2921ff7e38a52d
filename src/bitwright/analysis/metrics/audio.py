"""Models that make sound: the distance between log-mel spectrograms, which is deaf to phase."""

from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from bitwright.analysis.metrics.base import Floats, Metric, bounded, by_sample, checked, ratio, real_positions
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

    def _changes(self, batch: Batch, digest: list[Array], outputs: Tensors) -> list[Array]:
        """In the natural log of each band's amplitude."""
        floors = [max(_FLOOR * float(wanted.max(initial=0)), 1e-10) for wanted in digest]
        triples = zip(digest, self.digest(batch, outputs), floors, strict=True)
        return [
            0.5 * np.log((found + floor) / (wanted + floor), dtype=np.float64)
            for wanted, found, floor in triples
        ]

    def distance(self, batch: Batch, digest: list[Array], outputs: Tensors) -> float:
        return float(np.mean([np.mean(change**2) for change in self._changes(batch, digest, outputs)]))

    def observe(self, batch: Batch, digest: list[Array], outputs: Tensors) -> Floats:
        return np.array(
            [(np.abs(change).sum(), change.size) for change in self._changes(batch, digest, outputs)]
        )

    def score(self, seen: Sequence[Floats], samples: int) -> Score:
        drop, error, groups = ratio(*np.concatenate(seen).T)
        return bounded(drop, error, groups, samples, {"decibels": drop * 20 / np.log(10)})
