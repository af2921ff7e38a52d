"""A folder or list of sound files as samples, with their transcripts."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from bitwright.data.audio.features import Extractor, extractor
from bitwright.data.audio.files import load_clip
from bitwright.data.media import nearly_all_blank
from bitwright.data.roles import fits, fixed, quoted
from bitwright.data.samples import SampleSet, Unit, file_key
from bitwright.records import Array, DataOptions, Signature, Tensors, TensorSpec
from bitwright.support.errors import InputError
from bitwright.support.events import assume
from bitwright.support.hub import read_config
from bitwright.tables.formats import open_table

_METADATA = ("metadata.csv", "metadata.tsv", "metadata.jsonl")
_FILE_COLUMNS = ("file_name", "file", "path", "audio")
_TEXT_COLUMNS = ("transcription", "transcript", "text", "sentence", "normalized_text")
_SILENT = 1e-4  # of full scale: three steps of 16 bits


def transcripts(
    files: Sequence[Path], clips: Sequence[Path], data_options: DataOptions, notes: list[str]
) -> list[str]:
    """For each clip, from the metadata files that Hugging Face's audio folders have. Empty if it has none."""
    known: dict[str, str] = {}
    for path in (file for file in files if file.name.lower() in _METADATA):
        table = open_table(path, None, list(filter(None, [data_options.label_column])), data_options.encoding)
        name, text = (
            next((at for x in names if (at := table.find(x)) is not None), None)
            for names in (_FILE_COLUMNS, _TEXT_COLUMNS)
        )
        text = table.column(data_options.label_column) if data_options.label_column else text
        if name is None or text is None:
            raise InputError(
                f"{path} has the columns {quoted(table.names)}. Call that of the clips `file_name`, and "
                "that of the transcripts `transcription`, or name it with --label-column."
            )
        rows = zip(table.text(name), table.text(text), strict=True)
        known |= {
            os.path.normpath(path.parent / file.replace("\\", "/")).casefold(): x for file, x in rows if file
        }
        notes += table.notes
    keys = [os.path.normpath(clip).casefold() for clip in clips]
    if absent := len(known.keys() - set(keys)):
        notes.append(
            f"{absent:,} of the {len(known):,} transcripts name no clip in the folder, and are not used."
        )
    return [known.get(key, "") for key in keys]


def _spelled(text: str, symbols: dict[str, int]) -> Array:
    """A transcript in a CTC model's characters, in the case that it has. Its words end with a bar."""
    cased = (x if x in symbols else x.swapcase() for x in "|".join(text.split()))
    return np.array([[symbols[x] for x in cased if x in symbols]], np.int64)


def _input(name: str, signature: Signature, own: Extractor) -> tuple[TensorSpec, Extractor]:
    spec, *others = sorted(signature.inputs, key=lambda spec: "mask" in spec.name)
    if len(spec.shape or ()) == 2 and (length := fixed(spec, 1)):
        features = own.features
        own = replace(own, window=length, features=lambda x: np.pad(features(x), (0, length - len(x))))
    shape = (None, *own(np.sin(np.arange(own.rate, dtype=np.float32))).shape)
    if spec.dtype.kind != "f" or not fits(shape, spec) or any(x.name != "attention_mask" for x in others):
        raise InputError(
            f"{name} holds sound, and {own.name} does not fill the model's inputs "
            f"({quoted(x.name for x in signature.inputs)}). "
            "Put the model's preprocessor_config.json beside it, or give its inputs as arrays, in a .npz."
        )
    return spec, own


def _refuse_silence(name: str, clips: Sequence[Path], own: Extractor) -> None:
    """A silent clip is an ordinary input, but nearly all of them show nothing of how the model hears."""

    def is_silent(clip: Path) -> bool:
        sound, _ = load_clip(clip, own.rate, own.window)
        middle = sound[len(sound) // 20 : -len(sound) // 20]  # resampling bends an offset at the ends
        return bool(np.ptp(middle) < 2 * _SILENT)

    if nearly_all_blank(clips, is_silent):
        raise InputError(f"{name} has little but silence. Give clips like those that the model will hear.")


def audio_samples(
    name: str, clips: Sequence[Path], files: Sequence[Path], signature: Signature, data_options: DataOptions
) -> SampleSet:
    """`files` are all that lie with the clips."""
    (spec, own), notes = _input(name, signature, extractor(data_options)), list[str]()
    texts, home = transcripts(files, clips, data_options, notes), data_options.tokenizer
    symbols = (
        read_config(Path(home, "vocab.json"))
        if isinstance(home, str) and data_options.blank is not None
        else {}
    )
    assume("preprocessing", f"{own.name}, of one channel at {own.rate:,} Hz")
    _refuse_silence(name, clips, own)

    def fetch(numbers: Sequence[int]) -> Iterator[tuple[int, Unit]]:
        cut = 0
        for number in numbers:
            sound, longer = load_clip(clips[number], own.rate, own.window)
            cut, features = cut + longer, own(sound).astype(spec.dtype)
            text = "" if longer else texts[number]
            label = np.array([text]) if data_options.generation_config else None
            label = _spelled(text, symbols) if symbols and text else label
            yield number, Unit({spec.name: features}, label, None if symbols else features.shape)
        if cut:
            seconds = f"{own.window / own.rate:g} seconds"
            notes.append(message := f"{cut:,} of the clips are longer than {seconds}, and were cut there.")
            assume("clips", message)

    def collate(units: Sequence[Tensors]) -> Tensors:
        features = np.stack([unit[spec.name] for unit in units])
        masks = (x for x in signature.inputs if x is not spec)
        return {spec.name: features} | {x.name: np.ones(features.shape[:2], x.dtype) for x in masks}

    keys = np.fromiter(map(file_key, clips), np.uint64)
    fingerprint = hashlib.sha256(keys.tobytes() + repr((own.name, own.rate, own.window)).encode()).hexdigest()
    return SampleSet(
        np.ones(len(clips), np.int64),
        fingerprint,
        fetch,
        collate,
        notes,
        fixed(spec, 0),
        2 * own.window,
        keys=keys,
    )
