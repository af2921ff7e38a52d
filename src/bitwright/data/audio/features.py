"""From a waveform to a model's input, as its preprocessor_config.json says."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from bitwright.data.libraries import INSTALL, installed, quietly
from bitwright.records import Array, DataOptions
from bitwright.support.errors import InputError

_WHISPER = "WhisperFeatureExtractor"
_WAV2VEC2 = "Wav2Vec2FeatureExtractor"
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


def _rate(config: Mapping[str, Any], given: int | None) -> int:
    stated = config.get("sampling_rate") or given
    if stated is None:
        raise InputError(
            "Nothing says what rate the model hears at. Put its preprocessor_config.json beside it, or give "
            "--sample-rate: usually 16000 for speech, 8000 for telephone calls, and 22050, 32000, 44100 or "
            "48000 for music and other sounds."
        )
    rate = int(stated)
    if not 1000 <= rate <= 384_000:
        raise ValueError(f"a rate of {rate}")
    if given not in (None, rate):
        raise InputError(f"--sample-rate is {given}, and the model's config says {rate}. Leave it out.")
    return rate


def _kind(config: Mapping[str, Any]) -> str:
    """The name of the extractor's class. Only wav2vec2's oldest configs have none."""
    named = config.get("feature_extractor_type") or config.get("audio_processor_type")
    if named:
        return str(named)
    if config.get("feature_size", 1) == 1 and "do_normalize" in config:
        return _WAV2VEC2
    raise InputError(
        "The model's preprocessor config does not say which features it takes. "
        "Add its feature_extractor_type, or give the features as arrays, in a .npz."
    )


def _is_plain_whisper(config: Mapping[str, Any]) -> bool:
    pads_with_zeros = not config.get("padding_value") and config.get("padding_side", "right") == "right"
    return _kind(config) == _WHISPER and pads_with_zeros and not config.get("dither")


def _whisper(config: Mapping[str, Any], rate: int) -> Extractor:
    size = int(config.get("n_fft", 400))
    hop = int(config.get("hop_length", 160))
    window = int(config.get("chunk_length", 30) * rate)
    filters = _mel_filters(int(config.get("feature_size", 80)), size, rate)
    return Extractor(_WHISPER, rate, window, partial(_log_mel, filters, size, hop, window))


def _extractor(config: Mapping[str, Any], rate: int) -> Extractor:
    window = _LONGEST * rate
    if not config:
        return Extractor("the waveform", rate, window, np.asarray)
    if _is_plain_whisper(config):
        return _whisper(config, rate)
    kind = _kind(config)
    if kind != _WAV2VEC2:
        return Extractor(kind, rate, window, _by_transformers(kind, config, rate))
    return Extractor(kind, rate, window, _standardized if config.get("do_normalize", True) else np.asarray)


def extractor(data_options: DataOptions) -> Extractor:
    """The model's features; or without a config, the waveform itself.

    Raises:
        InputError: If nothing gives the sample rate, or the config is malformed.
    """
    config = data_options.audio_processor or {}
    if "AutoFeatureExtractor" in str(config.get("auto_map")):
        raise InputError(
            "The model's feature extractor needs its own code, which is never run. Give its features as "
            "arrays, in a .npz."
        )
    try:
        return _extractor(config, _rate(config, data_options.sample_rate))
    except InputError:
        raise
    except (TypeError, ValueError) as error:
        raise InputError(
            f"The model's preprocessor config is not as expected ({error}). Fetch it again."
        ) from error
