"""Models that make sound: the distance between log-mel spectrograms, which is deaf to phase."""

from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from bitwright.metrics.base import Floats, Metric, bounded, by_sample, checked, ratio, real_positions
from bitwright.metrics.evidence import Evidence
from bitwright.records import Array, Batch, Score, Tensors

_WINDOW, _HOP, _RATE = 1024, 256, 22050  # HiFi-GAN's. The rate only places the bands, so any model's will do
_BANDS, _FLOOR = 64, 1e-6  # by hand; the floor is in power, 60 dB below a clip's loudest band


@cache
def _filters() -> Floats:
    mels = np.linspace(0, np.log1p(_RATE / 2 / 700), _BANDS + 2)
    edges, hertz = 700 * np.expm1(mels), np.fft.rfftfreq(_WINDOW, 1 / _RATE)
    return np.stack([np.interp(hertz, edges[band : band + 3], (0, 1, 0)) for band in range(_BANDS)], axis=1)


def _mel_power(clip: Array) -> Floats:
    """From [channels, time] to [channels, frames, bands]."""
    padded = np.pad(clip.astype(np.float64), ((0, 0), (_WINDOW // 2, _WINDOW // 2)))
    frames = sliding_window_view(padded, _WINDOW, axis=1)[:, ::_HOP] * np.hanning(_WINDOW)
    return np.asarray(np.abs(np.fft.rfft(frames)) ** 2 @ _filters())


def _pairs(before: list[Array], after: list[Array]) -> Iterator[tuple[Array, Array, float]]:
    """Each clip's two spectrograms, and its floor."""
    for old, new in zip(before, after, strict=True):
        yield old.astype(np.float64), new.astype(np.float64), max(_FLOOR * float(old.max(initial=0)), 1e-10)


class AudioMetric(Metric):
    name = "audio"
    description = "the mean distance between log-mel spectrograms; 1% is about 0.09 dB"
    default_budget = 5.0
    power = 1

    def __init__(self, evidence: Evidence) -> None:
        self.outputs = (evidence.pick("audio", (1, 2, 3, 4), "audio", "wav"),)

    def digest(self, batch: Batch, outputs: Tensors) -> list[Array]:
        waves, spectra = by_sample(outputs[self.outputs[0]], batch), []
        waves = waves.reshape(1, -1) if waves.ndim == 1 else waves
        for place, wave in enumerate(waves):
            clip = np.moveaxis(wave, np.argmax(wave.shape), -1).reshape(-1, max(*wave.shape, 1))
            mask = real_positions(batch, (len(waves), clip.shape[1]))
            spectra.append(_mel_power(checked(clip if mask is None else clip[:, mask[place]])))
        return [power.astype(np.float32) for power in spectra]

    def distance(self, batch: Batch, digest: list[Array], outputs: Tensors) -> float:
        # In amplitude, since a change of log power would grow as the fourth power of hiss in a silent band.
        pairs = _pairs(digest, self.digest(batch, outputs))
        changes = [np.mean((new**0.5 - old**0.5) ** 2 / (old + floor)) for old, new, floor in pairs]
        return float(np.mean(changes))

    def observe(self, batch: Batch, digest: list[Array], outputs: Tensors) -> Floats:
        pairs = _pairs(digest, self.digest(batch, outputs))
        changes = (0.5 * np.log((new + floor) / (old + floor)) for old, new, floor in pairs)
        return np.array([(np.abs(change).sum(), change.size) for change in changes])

    def score(self, observed: Sequence[Floats], samples: int) -> Score:
        drop, error, groups = ratio(*np.concatenate(observed).T)
        return bounded(drop, error, groups, samples, {"decibels": drop * 20 / np.log(10)})
