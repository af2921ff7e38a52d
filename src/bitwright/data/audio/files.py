"""Reads a sound file: by libsndfile, or else by FFmpeg, if PyAV is installed."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from bitwright.data.libraries import INSTALL_MEDIA, installed
from bitwright.records import Array
from bitwright.records.data_options import HIGHEST_SAMPLE_RATE, LOWEST_SAMPLE_RATE
from bitwright.support.errors import InputError

_SOUNDFILE_SUFFIXES = (
    *(".wav", ".wave", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff", ".aifc", ".au", ".snd"),
    *(".caf", ".w64", ".rf64", ".sph", ".nist", ".voc"),
)
_FFMPEG_SUFFIXES = (
    ".m4a",
    ".m4b",
    ".aac",
    ".mp4",
    ".3gp",
    ".webm",
    ".weba",
    ".mka",
    ".wma",
    ".amr",
    ".ac3",
    ".wv",
)
AUDIO_SUFFIXES = (*_SOUNDFILE_SUFFIXES, *_FFMPEG_SUFFIXES)
# Only containers that hold their own sound. A playlist would have FFmpeg open other files and addresses.
_CONTAINERS = "mov,aac,matroska,asf,amr,ac3,wv,caf,ogg,wav"
# A shorter clip is refused, since a convolutional encoder has no frame to give for it.
_SHORTEST_SECONDS = 0.05


class _Decoded(NamedTuple):
    sound: Array  # [samples], the mean of the channels
    rate: int


def missing_sound_library(path: Path) -> str | None:
    """Return the command that installs what this file needs, if that is absent."""
    if path.suffix.lower() in _FFMPEG_SUFFIXES and not installed("av"):
        return INSTALL_MEDIA
    return None


def _samples_to_read(seconds: float, rate: int, path: Path) -> int:
    """One more than the time takes, which shows whether the clip goes on."""
    if not LOWEST_SAMPLE_RATE <= rate <= HIGHEST_SAMPLE_RATE:
        raise InputError(f"{path} claims {rate:,} samples a second, so it is damaged. Remove it.")
    return int(np.ceil(seconds * rate)) + 1


def _by_soundfile(path: Path, seconds: float) -> _Decoded:
    import soundfile

    with path.open("rb") as stream, soundfile.SoundFile(stream) as file:
        wanted = _samples_to_read(seconds, file.samplerate, path)
        channels = file.read(wanted, "float32", always_2d=True)
        return _Decoded(channels.mean(axis=1), file.samplerate)


def _by_ffmpeg(path: Path, seconds: float) -> _Decoded:
    import av

    with path.open("rb") as stream, av.open(stream, options={"format_whitelist": _CONTAINERS}) as container:
        if not container.streams.audio:
            raise ValueError("it has no sound track")
        track = container.streams.audio[0]
        rate = track.rate or 0
        wanted = _samples_to_read(seconds, rate, path)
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
    """Try each library, since recorders often give an m4a or WebM file the name of a WAV."""
    readers = [_by_soundfile]
    if installed("av"):
        readers.append(_by_ffmpeg)
    if path.suffix.lower() in _FFMPEG_SUFFIXES:
        readers.reverse()
    errors: list[Exception] = []
    for reader in readers:
        try:
            return reader(path, seconds)
        except InputError:
            raise
        except Exception as error:  # the two libraries' errors share no base class
            errors.append(error)
    cause = errors[0]
    reason = getattr(cause, "error_string", None) or getattr(cause, "strerror", None) or cause
    message = f"Cannot read {path} as sound: {str(reason).rstrip('.')}. Remove it, or save it again."
    raise InputError(message) from cause


def load_clip(path: Path, rate: int, most: int) -> tuple[Array, bool]:
    """Read the start of a sound file, mixed to one channel.

    Args:
        path: The file.
        rate: The samples a second to resample it to.
        most: The most samples to return, at that rate.

    Returns:
        The waveform, [samples], and whether the clip goes on after it.

    Raises:
        InputError: If the file is missing, empty or damaged.
    """
    from scipy.signal import resample_poly

    if not path.is_file():  # opening a pipe would wait for ever
        raise InputError(f"There is no sound file {path}. Check the path.")
    seconds = most / rate
    sound, file_rate = _decode(path, seconds)
    if len(sound) < _SHORTEST_SECONDS * file_rate or not np.isfinite(sound).all():
        raise InputError(f"{path} is empty, cut short or damaged. Remove it, or save it again.")
    goes_on = len(sound) == _samples_to_read(seconds, file_rate, path)
    return resample_poly(sound, rate, file_rate)[:most], goes_on
