"""A folder or list of sound files as samples, with their transcripts."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from bitwright.data.arrays.named import NamedArrays
from bitwright.data.arrays.samples import ArrayReader
from bitwright.data.audio.features import LONGEST_SECONDS, Extractor, extractor
from bitwright.data.audio.files import load_clip, missing_sound_library
from bitwright.data.audio.frames import detector_rate, detector_steps, is_voice_detector
from bitwright.data.audio.transcripts import ctc_symbols, read_transcripts, spell
from bitwright.data.media import nearly_all_blank, passed_over, readable
from bitwright.data.roles import fits, fixed, quoted
from bitwright.data.samples import SampleSet, Unit, file_key
from bitwright.records import Array, DataOptions, Signature, Tensors, TensorSpec
from bitwright.support.errors import InputError
from bitwright.support.events import assume

# A clip is silent if it swings by less than this share of full scale, which is three steps of 16 bits.
_SILENT_AMPLITUDE = 1e-4
# One part in this many is ignored at each end of a clip, where resampling bends a constant offset.
_EDGE_PARTS = 20
# A rough size of the features for each sample of the window, which decides how many clips fit on disk.
_BYTES_PER_WINDOW_SAMPLE = 2


def _padded_to(length: int, features: Extractor) -> Extractor:
    """For a model that takes waveforms of just one length."""

    def padded(sound: Array) -> Array:
        return np.pad(features.features(sound), (0, length - len(sound)))

    return replace(features, window=length, features=padded)


def _sound_input(name: str, signature: Signature, data_options: DataOptions) -> tuple[TensorSpec, Extractor]:
    """The input that takes the sound, and the extractor that fills it."""
    features = extractor(data_options)
    spec, *others = sorted(signature.inputs, key=lambda spec: "mask" in spec.name)
    fixed_length = fixed(spec, 1)
    if len(spec.shape or ()) == 2 and fixed_length:
        features = _padded_to(fixed_length, features)
    tone = np.sin(np.arange(features.rate, dtype=np.float32))
    shape = (None, *features(tone).shape)
    has_other_inputs = any(other.name != "attention_mask" for other in others)
    if spec.dtype.kind != "f" or not fits(shape, spec) or has_other_inputs:
        raise InputError(
            f"{name} holds sound, and {features.name} does not fill the model's inputs "
            f"({quoted(spec.name for spec in signature.inputs)}). "
            "Put the model's preprocessor_config.json beside it, or give its inputs as arrays, in a .npz."
        )
    return spec, features


def _refuse_silence(name: str, clips: Sequence[Path], rate: int, window: int) -> None:
    """A silent clip is an ordinary input, but if nearly all are, they show nothing of how the model hears."""

    def is_silent(clip: Path) -> bool:
        sound, _ = load_clip(clip, rate, window)
        middle = sound[len(sound) // _EDGE_PARTS : -len(sound) // _EDGE_PARTS]
        return bool(np.ptp(middle) < 2 * _SILENT_AMPLITUDE)

    if nearly_all_blank(clips, is_silent):
        raise InputError(f"{name} has little but silence. Give clips like those that the model will hear.")


def _detector_samples(
    name: str, clips: Sequence[Path], signature: Signature, data_options: DataOptions
) -> SampleSet:
    rate = detector_rate(data_options)
    _refuse_silence(name, clips, rate, LONGEST_SECONDS * rate)
    steps = NamedArrays(name, detector_steps(clips, rate), is_batch=False)
    return ArrayReader(signature, data_options).samples(name, lambda: [steps])


@dataclass(frozen=True, eq=False)
class _ClipReader:
    clips: Sequence[Path]
    transcripts: Sequence[str]
    symbols: Mapping[str, int]
    """A CTC model's characters. Empty for any other model."""
    writes_text: bool
    signature: Signature
    spec: TensorSpec
    features: Extractor
    notes: list[str]

    def _label(self, transcript: str) -> Array | None:
        if self.symbols and transcript:
            return spell(transcript, self.symbols)
        if self.writes_text:
            return np.array([transcript])
        return None

    def fetch(self, numbers: Sequence[int]) -> Iterator[tuple[int, Unit]]:
        cut_count = 0
        for number in numbers:
            sound, was_cut = load_clip(self.clips[number], self.features.rate, self.features.window)
            transcript = self.transcripts[number]
            if was_cut:
                cut_count += 1
                transcript = ""  # it has words that the model does not hear
            values = self.features(sound).astype(self.spec.dtype)
            bucket = None if self.symbols else values.shape  # spelled transcripts differ in length
            yield number, Unit({self.spec.name: values}, self._label(transcript), bucket)
        if cut_count:
            seconds = self.features.window / self.features.rate
            message = f"{cut_count:,} of the clips are longer than {seconds:g} seconds, and were cut there."
            self.notes.append(message)
            assume("clips", message)

    def collate(self, units: Sequence[Tensors]) -> Tensors:
        values = np.stack([unit[self.spec.name] for unit in units])
        inputs = {self.spec.name: values}
        for mask in self.signature.inputs:
            if mask is not self.spec:
                inputs[mask.name] = np.ones(values.shape[:2], mask.dtype)
        return inputs


def audio_samples(
    name: str, clips: Sequence[Path], files: Sequence[Path], signature: Signature, data_options: DataOptions
) -> SampleSet:
    """Survey sound files. Each is one sample, but for a voice detector, which hears them as one stream.

    Args:
        name: What messages call the data.
        clips: The sound files.
        files: All the files of their folder, which may hold their transcripts. Empty for a list of clips.
        signature: The inputs to fill.
        data_options: How to read the clips and make their features.

    Raises:
        InputError: If their features do not fill the model's inputs, or nearly all are silent.
    """
    notes_on_files = passed_over(files, clips, "sound")
    clips = readable(clips, missing_sound_library, notes_on_files)
    if is_voice_detector(signature):
        steps = _detector_samples(name, clips, signature, data_options)
        return replace(steps, notes=[*steps.notes, *notes_on_files])

    spec, features = _sound_input(name, signature, data_options)
    notes: list[str] = []
    transcripts = read_transcripts(files, clips, data_options, notes)
    notes += notes_on_files
    symbols = ctc_symbols(data_options)
    writes_text = bool(data_options.generation_config)
    reader = _ClipReader(clips, transcripts, symbols, writes_text, signature, spec, features, notes)
    assume("preprocessing", f"{features.name}, of one channel at {features.rate:,} Hz")
    _refuse_silence(name, clips, features.rate, features.window)

    keys = np.fromiter(map(file_key, clips), np.uint64)
    settings = repr((features.name, features.rate, features.window))
    return SampleSet(
        sizes=np.ones(len(clips), np.int64),
        fingerprint=hashlib.sha256(keys.tobytes() + settings.encode()).hexdigest(),
        fetch=reader.fetch,
        collate=reader.collate,
        notes=notes,
        fixed_batch=fixed(spec, 0),
        sample_bytes=_BYTES_PER_WINDOW_SAMPLE * features.window,
        keys=keys,
    )
