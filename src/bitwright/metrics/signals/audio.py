"""Models that make sound: the distance between log-mel spectrograms, which is deaf to phase."""

from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from bitwright.metrics.arrays import Floats, by_sample, position_mask, require_finite
from bitwright.metrics.base import Metric
from bitwright.metrics.bounds import bounded_score, jackknife_ratio
from bitwright.metrics.evidence import Evidence
from bitwright.records import Array, Batch, Score, Tensors
from bitwright.records.voice import DURATIONS

_WINDOW = 1024  # values in a frame: HiFi-GAN's
_HOP = 256  # values between frames: HiFi-GAN's
_RATE = 22050  # HiFi-GAN's. It only places the bands, so it serves for a model with any rate
_BANDS = 64  # of the spectrogram. By hand
_FLOOR = 1e-6  # in power: 60 dB below a clip's strongest band. By hand
_LEAST_FLOOR = 1e-10  # for a silent clip, which keeps logarithms finite
_MEL_CORNER = 700  # in hertz: where the mel scale turns from linear to logarithmic


@cache
def _mel_filters() -> Floats:
    """Make triangular filters, [frequencies, bands]."""
    mels = np.linspace(0, np.log1p(_RATE / 2 / _MEL_CORNER), _BANDS + 2)
    edges = _MEL_CORNER * np.expm1(mels)
    frequencies = np.fft.rfftfreq(_WINDOW, 1 / _RATE)
    filters = [np.interp(frequencies, edges[band : band + 3], (0, 1, 0)) for band in range(_BANDS)]
    return np.stack(filters, axis=1)


def _mel_power(clip: Array) -> Floats:
    """Turn [channels, time] into [channels, frames, bands]."""
    padded = np.pad(clip.astype(np.float64), ((0, 0), (_WINDOW // 2, _WINDOW // 2)))
    frames = sliding_window_view(padded, _WINDOW, axis=1)[:, ::_HOP] * np.hanning(_WINDOW)
    power = np.abs(np.fft.rfft(frames)) ** 2
    return np.asarray(power @ _mel_filters())


def recognize_voice(evidence: Evidence) -> str | None:
    """Say why a model's task is `audio`, if it predicts durations and gives one long row for each sample."""
    if DURATIONS not in evidence.outputs[0]:
        return None
    for name, array in evidence.floats.items():
        longest = max(array.shape, default=0)
        if longest >= _WINDOW and array.size == evidence.batches[0].size * longest:
            return f"{name!r} is the sound of a voice."
    return None


class AudioMetric(Metric[list[Array], Floats]):
    """Compares the spectrograms of the two models' waveforms."""

    name = "audio"
    description = "the mean distance between log-mel spectrograms; 1% is about 0.09 dB"
    default_budget = 5.0
    power = 1

    def __init__(self, evidence: Evidence) -> None:
        self.outputs = (evidence.pick("audio", (1, 2, 3, 4), "audio", "wav"),)

    def digest(self, batch: Batch, outputs: Tensors) -> list[Array]:
        """Keep each clip's mel power, [channels, frames, bands]."""
        waves = np.atleast_2d(by_sample(outputs[self.outputs[0]], batch))
        spectrograms = []
        for row, wave in enumerate(waves):
            time_axis = np.argmax(wave.shape)
            clip = np.moveaxis(wave, time_axis, -1).reshape(-1, max(*wave.shape, 1))
            mask = position_mask(batch, (len(waves), clip.shape[1]))
            if mask is not None:
                clip = clip[:, mask[row]]
            spectrograms.append(_mel_power(require_finite(clip)).astype(np.float32))
        return spectrograms

    def _clips(
        self, batch: Batch, digest: list[Array], outputs: Tensors
    ) -> Iterator[tuple[Array, Array, float]]:
        """Yield each clip's spectrogram in the float model and in the candidate, and its floor."""
        for baseline, candidate in zip(digest, self.digest(batch, outputs), strict=True):
            floor = max(_FLOOR * float(baseline.max(initial=0)), _LEAST_FLOOR)
            yield baseline.astype(np.float64), candidate.astype(np.float64), floor

    def distance(self, batch: Batch, digest: list[Array], outputs: Tensors) -> float:
        # In amplitude, since a change of log power would grow as the fourth power of hiss in a silent band.
        losses = []
        for baseline, candidate, floor in self._clips(batch, digest, outputs):
            losses.append(np.mean((candidate**0.5 - baseline**0.5) ** 2 / (baseline + floor)))
        return float(np.mean(losses))

    def observe(self, batch: Batch, digest: list[Array], outputs: Tensors) -> Floats:
        """Return [clips, 2]: the sum of the changes in log amplitude, and their number."""
        rows = []
        for baseline, candidate, floor in self._clips(batch, digest, outputs):
            changes = 0.5 * np.log((candidate + floor) / (baseline + floor))
            rows.append((np.abs(changes).sum(), changes.size))
        return np.array(rows)

    def score(self, observed: Sequence[Floats], samples: int) -> Score:
        changes, counts = np.concatenate(observed).T
        estimate = jackknife_ratio(changes, counts)
        return bounded_score(estimate, samples, {"decibels": estimate.value * 20 / np.log(10)})
