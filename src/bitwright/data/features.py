"""From a waveform to a model's input, as its preprocessor_config.json says."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from bitwright.data.libraries import INSTALL, installed, quietly
from bitwright.errors import InputError
from bitwright.records import Array, Reading

_USUAL_RATE = 16_000
_LONGEST = 30  # seconds, where the model has no window. By hand: attention's memory grows with its square


@dataclass(frozen=True)
class Extractor:
    name: str
    rate: int
    window: int
    """The most samples of a clip that are used."""
    features: Callable[[Array], Array]

    def __call__(self, sound: Array) -> Array:
        return np.asarray(self.features(sound[: self.window]), np.float32)


def _standardized(sound: Array) -> Array:
    return np.asarray((sound - sound.mean()) / np.sqrt(sound.var() + 1e-7))


def _mel_filters(bands: int, size: int, rate: int) -> Array:
    """[bands, frequencies]: triangles of equal area up to 8 kHz, on Slaney's scale, which bends at 1 kHz."""
    octave = 27 / np.log(6.4)
    mels = np.linspace(0, 15 + octave * np.log(8), bands + 2)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp((mels - 15) / octave))
    hertz = np.linspace(0, rate // 2, size // 2 + 1)
    triangles = [np.interp(hertz, edges[at : at + 3], (0, 1, 0)) for at in range(bands)]
    return np.asarray(triangles * (2 / (edges[2:] - edges[:-2]))[:, None])


def _log_mel(filters: Array, size: int, hop: int, window: int, sound: Array) -> Array:
    """[bands, frames], as in Whisper (Radford et al. 2022)."""
    padded = np.pad(np.pad(sound, (0, window - len(sound))), size // 2, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, size)[::hop][:-1]
    power = np.abs(np.fft.rfft(frames * np.hanning(size + 1)[:-1])) ** 2
    levels = np.log10(np.maximum(filters @ power.T, 1e-10))
    return np.asarray((np.maximum(levels, levels.max() - 8) + 4) / 4)


def _by_transformers(kind: str, config: Mapping[str, Any], rate: int) -> Callable[[Array], Array]:
    if not installed("transformers"):
        raise InputError(f"Only transformers has the model's {kind}. To use it: {INSTALL}.")
    import transformers

    def features(sound: Array) -> Array:
        with quietly(f"The model's {kind} fails", "Give its features as arrays, in a .npz."):
            own = getattr(transformers, kind)
            if not issubclass(own, transformers.SequenceFeatureExtractor):
                raise TypeError("it is no feature extractor")
            made = own.from_dict(dict(config))(sound, sampling_rate=rate)
            return np.asarray(made[own.model_input_names[0]][0])

    return features


def extractor(reading: Reading) -> Extractor:
    """Without a config, the model gets the waveform itself."""
    config = reading.audio_processor or {}
    kind = str(config.get("feature_extractor_type", "Wav2Vec2FeatureExtractor" if config else "the waveform"))
    try:
        rate = int(config.get("sampling_rate", reading.sample_rate or _USUAL_RATE))
        if not 1000 <= rate <= 384_000:
            raise ValueError(f"a rate of {rate}")
        if reading.sample_rate not in (None, rate):
            raise InputError(
                f"--sample-rate is {reading.sample_rate}, and the model's config says {rate}. Leave it out."
            )
        if kind == "WhisperFeatureExtractor" and not config.get("dither"):
            size, window = int(config.get("n_fft", 400)), int(config.get("chunk_length", 30) * rate)
            filters = _mel_filters(int(config.get("feature_size", 80)), size, rate)
            return Extractor(
                kind,
                rate,
                window,
                partial(_log_mel, filters, size, int(config.get("hop_length", 160)), window),
            )
    except InputError:
        raise
    except (TypeError, ValueError) as error:
        raise InputError(
            f"The model's preprocessor config is not as expected ({error}). Fetch it again."
        ) from error
    if config and kind != "Wav2Vec2FeatureExtractor":
        return Extractor(kind, rate, _LONGEST * rate, _by_transformers(kind, config, rate))
    return Extractor(
        kind, rate, _LONGEST * rate, _standardized if config.get("do_normalize", config) else np.asarray
    )
