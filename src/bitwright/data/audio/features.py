"""From a waveform to a model's input, as the config of its feature extractor says.

Whisper's and wav2vec2's features are built in, so that a base install can read sound for them. transformers
makes all others.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from bitwright.data.audio.spectrogram import log_mel, mel_filters
from bitwright.data.libraries import INSTALL, installed, quietly
from bitwright.data.processor_files import needs_own_code
from bitwright.records import Array
from bitwright.records.data_options import HIGHEST_SAMPLE_RATE, LOWEST_SAMPLE_RATE, Config, DataOptions
from bitwright.support.errors import InputError

_WHISPER = "WhisperFeatureExtractor"
_WHISPER_DEFAULTS = {"n_fft": 400, "hop_length": 160, "chunk_length": 30, "feature_size": 80}
_WAV2VEC2 = "Wav2Vec2FeatureExtractor"
_WAV2VEC2_EPSILON = 1e-7  # added to the variance, as transformers does
# Where the model has no window, clips are cut here. By hand: attention's memory grows with its square.
LONGEST_SECONDS = 30


@dataclass(frozen=True)
class Extractor:
    """Makes a model's input from a waveform."""

    name: str
    rate: int
    """The samples a second that it takes."""
    window: int
    """The most samples of a clip that are used."""
    features: Callable[[Array], Array]

    def __call__(self, sound: Array) -> Array:
        """Turn a waveform, [samples], into one sample of input in float32, without a batch axis."""
        return np.asarray(self.features(sound[: self.window]), np.float32)


def _standardized(sound: Array) -> Array:
    return np.asarray((sound - sound.mean()) / np.sqrt(sound.var() + _WAV2VEC2_EPSILON))


def _by_transformers(class_name: str, config: Config, rate: int) -> Callable[[Array], Array]:
    if not installed("transformers"):
        raise InputError(f"Only transformers has the model's {class_name}. To use it: {INSTALL}.")
    import transformers

    def features(sound: Array) -> Array:
        with quietly(f"The model's {class_name} fails", "Give its features as arrays, in a .npz."):
            extractor_class = getattr(transformers, class_name)
            if not issubclass(extractor_class, transformers.SequenceFeatureExtractor):
                raise TypeError("it is no feature extractor")
            batch = extractor_class.from_dict(dict(config))(sound, sampling_rate=rate)
            main_input = extractor_class.model_input_names[0]
            return np.asarray(batch[main_input][0])

    return features


def _sample_rate(config: Config, given: int | None) -> int:
    stated = config.get("sampling_rate") or given
    if stated is None:
        raise InputError(
            "Nothing says what rate the model hears at. Put its preprocessor_config.json beside it, or give "
            "--sample-rate: usually 16000 for speech, 8000 for telephone calls, and 22050, 32000, 44100 or "
            "48000 for music and other sounds."
        )
    rate = int(stated)
    if not LOWEST_SAMPLE_RATE <= rate <= HIGHEST_SAMPLE_RATE:
        raise ValueError(f"a rate of {rate}")
    if given not in (None, rate):
        raise InputError(f"--sample-rate is {given}, and the model's config says {rate}. Leave it out.")
    return rate


def _class_name(config: Config) -> str:
    """The name of the extractor's class in transformers. Only wav2vec2's oldest configs have none."""
    named = config.get("feature_extractor_type") or config.get("audio_processor_type")
    if named:
        return str(named)
    if config.get("feature_size", 1) == 1 and "do_normalize" in config:
        return _WAV2VEC2
    raise InputError(
        "The model's preprocessor config does not say which features it takes. "
        "Add its feature_extractor_type, or give the features as arrays, in a .npz."
    )


def _pads_with_silence(config: Config) -> bool:
    return not config.get("padding_value") and config.get("padding_side", "right") == "right"


def _whisper(config: Config, rate: int) -> Extractor:
    settings = {**_WHISPER_DEFAULTS, **config}
    fft_size = int(settings["n_fft"])
    hop = int(settings["hop_length"])
    window = int(settings["chunk_length"] * rate)
    filters = mel_filters(int(settings["feature_size"]), fft_size, rate)
    features = partial(log_mel, filters=filters, fft_size=fft_size, hop=hop, window=window)
    return Extractor(_WHISPER, rate, window, features)


def _build(config: Config, rate: int) -> Extractor:
    window = LONGEST_SECONDS * rate
    if not config:
        return Extractor("the waveform", rate, window, np.asarray)
    name = _class_name(config)
    if name == _WHISPER and _pads_with_silence(config) and not config.get("dither"):
        return _whisper(config, rate)
    if name != _WAV2VEC2:
        return Extractor(name, rate, window, _by_transformers(name, config, rate))
    if config.get("do_normalize", True):
        return Extractor(name, rate, window, _standardized)
    return Extractor(name, rate, window, np.asarray)


def extractor(data_options: DataOptions) -> Extractor:
    """Build the extractor of the model's features. Without a config, it gives the waveform itself.

    Args:
        data_options: The user's options, merged with the model's config by `with_processors`.

    Raises:
        InputError: If nothing gives the sample rate, the config is malformed, or it needs code that is not
            installed or is the model's own.
    """
    config = data_options.audio_processor or {}
    if needs_own_code(config, "AutoFeatureExtractor"):
        raise InputError(
            "The model's feature extractor needs its own code, which is never run. Give its features as "
            "arrays, in a .npz."
        )
    try:
        return _build(config, _sample_rate(config, data_options.sample_rate))
    except InputError:
        raise
    except (TypeError, ValueError) as error:
        raise InputError(
            f"The model's preprocessor config is not as expected ({error}). Fetch it again."
        ) from error
