"""Sound as the steps of a stream, in the frames that Silero's voice detector takes since its release 5."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from bitwright.data.audio.features import LONGEST_SECONDS
from bitwright.data.audio.files import load_clip
from bitwright.data.samples import file_key
from bitwright.records import Array, DataOptions, Signature, Tensors
from bitwright.support.errors import InputError
from bitwright.support.events import assume

_SOUND = "input"
_RATE = "sr"
_STATE = "state"
_USUAL_RATE = 16_000
_FRAME_AT_RATE = {16_000: 512, 8_000: 256}
_FRAMES_PER_CONTEXT = 8  # each frame follows the last eighth of the one before
# A job reads a stream's steps from only two places, so short excerpts let it hear many clips. Both by hand.
_STREAM_FRAMES = 4096
_MOST_CLIPS = 64


def is_voice_detector(signature: Signature) -> bool:
    """Tell whether a model takes sound, a state and a rate, by Silero's names, and nothing else."""
    return {spec.name for spec in signature.inputs} == {_SOUND, _STATE, _RATE}


def detector_rate(data_options: DataOptions) -> int:
    """Give the samples a second that the detector will hear at.

    Raises:
        InputError: If the user named a rate that it does not know.
    """
    rate = data_options.sample_rate or _USUAL_RATE
    if rate not in _FRAME_AT_RATE:
        raise InputError(
            f"Silero's voice detector does not hear at {rate} Hz. Give --sample-rate 16000 or 8000: clips "
            "are resampled to it."
        )
    return rate


def detector_steps(clips: Sequence[Path], rate: int) -> Tensors:
    """Join excerpts of clips into one stream, and cut that into frames. The clips' content picks them."""
    frame = _FRAME_AT_RATE[rate]
    chosen = sorted({file_key(clip): clip for clip in clips}.items())[:_MOST_CLIPS]
    length = frame * (_STREAM_FRAMES // len(chosen))
    assume(
        "preprocessing",
        f"Silero's frames at {rate:,} Hz, of one stream that joins up to {length / rate:.0f} seconds from "
        f"each of {len(chosen)} clips",
    )
    excerpts = [_excerpt(clip, key, rate, length) for key, clip in chosen]
    context = frame // _FRAMES_PER_CONTEXT
    stream = np.concatenate([np.zeros(context), *excerpts], dtype=np.float32)
    frames = sliding_window_view(stream, context + frame)[::frame]
    return {_SOUND: frames, _RATE: np.array(rate)}


def _excerpt(clip: Path, key: int, rate: int, length: int) -> Array:
    sound, _ = load_clip(clip, rate, max(length, LONGEST_SECONDS * rate))
    start = key % max(len(sound) - length + 1, 1)
    return sound[start : start + length]
