"""Reads a sound file: by libsndfile, or else by FFmpeg, if PyAV is installed."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from bitwright.data.libraries import installed
from bitwright.records import Array
from bitwright.support.errors import InputError

_BY_SOUNDFILE = (
    *(".wav", ".wave", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff", ".aifc", ".au", ".snd"),
    *(".caf", ".w64", ".rf64", ".sph", ".nist", ".voc"),
)
_BY_FFMPEG = (".m4a", ".m4b", ".aac", ".mp4", ".3gp", ".webm", ".weba", ".mka", ".wma", ".amr", ".ac3", ".wv")
AUDIO_SUFFIXES = (*_BY_SOUNDFILE, *_BY_FFMPEG)
# Only containers that hold their own sound. A playlist would have FFmpeg open other files and addresses.
_CONTAINERS = "mov,aac,matroska,asf,amr,ac3,wv,caf,ogg,wav"
_SHORTEST = 0.05  # seconds. A convolutional encoder has no frame to give for less
_RATES = range(1000, 384_001)


class _Decoded(NamedTuple):
    sound: Array  # [samples], the mean of the channels
    rate: int


def missing_sound_library(path: Path) -> str | None:
    """The command that installs what this file needs, if that is absent."""
    is_missing = path.suffix.lower() in _BY_FFMPEG and not installed("av")
    return "pip install 'bitwright[media]'" if is_missing else None


def _count(seconds: float, rate: int, path: Path) -> int:
    """The samples to read: one more than the time takes, which shows whether the clip goes on."""
    if rate not in _RATES:
        raise InputError(f"{path} claims {rate:,} samples a second, so it is damaged. Remove it.")
    return int(np.ceil(seconds * rate)) + 1


def _by_soundfile(path: Path, seconds: float) -> _Decoded:
    import soundfile

    with path.open("rb") as stream, soundfile.SoundFile(stream) as file:
        channels = file.read(_count(seconds, file.samplerate, path), "float32", always_2d=True)
        return _Decoded(channels.mean(axis=1), file.samplerate)


def _by_ffmpeg(path: Path, seconds: float) -> _Decoded:
    import av

    with path.open("rb") as stream, av.open(stream, options={"format_whitelist": _CONTAINERS}) as container:
        if not container.streams.audio:
            raise ValueError("it has no sound track")
        track = container.streams.audio[0]
        rate = track.rate or 0
        wanted = _count(seconds, rate, path)
        to_floats = av.AudioResampler(format="fltp", rate=rate)
        pieces = [np.zeros(0, np.float32)]
        length = 0
        for frame in container.decode(track):
            for converted in to_floats.resample(frame):
                pieces.append(converted.to_ndarray().mean(axis=0))
                length += converted.samples
            if length >= wanted:
                break
    return _Decoded(np.concatenate(pieces)[:wanted], rate)


def _decode(path: Path, seconds: float) -> _Decoded:
    """By the file's content, since recorders often give an m4a or WebM file the name of a WAV."""
    readers = [_by_soundfile, _by_ffmpeg] if installed("av") else [_by_soundfile]
    if path.suffix.lower() in _BY_FFMPEG:
        readers.reverse()
    errors: list[Exception] = []
    for reader in readers:
        try:
            return reader(path, seconds)
        except InputError:
            raise
        except Exception as error:  # the two libraries' errors share no base class
            errors.append(error)
    why = getattr(errors[0], "error_string", None) or getattr(errors[0], "strerror", None) or errors[0]
    message = f"Cannot read {path} as sound: {str(why).rstrip('.')}. Remove it, or save it again."
    raise InputError(message) from errors[0]


def load_clip(path: Path, rate: int, most: int) -> tuple[Array, bool]:
    """Up to `most` samples of one channel at this rate, and whether the clip goes on.

    Raises:
        InputError: If the file is missing, empty or damaged.
    """
    from scipy.signal import resample_poly

    if not path.is_file():  # opening a pipe would wait for ever
        raise InputError(f"There is no sound file {path}. Check the path.")
    seconds = most / rate
    sound, own_rate = _decode(path, seconds)
    if len(sound) < _SHORTEST * own_rate or not np.isfinite(sound).all():
        raise InputError(f"{path} is empty, cut short or damaged. Remove it, or save it again.")
    goes_on = len(sound) == _count(seconds, own_rate, path)
    return resample_poly(sound, rate, own_rate)[:most], goes_on
