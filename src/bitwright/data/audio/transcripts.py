"""The transcripts of sound files, from the metadata files that Hugging Face's audio folders have."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from bitwright.data.labels import first_column
from bitwright.data.roles import quoted
from bitwright.records import Array, DataOptions
from bitwright.support.errors import InputError
from bitwright.support.hub import read_config
from bitwright.tables.formats import open_table

_METADATA_FILES = ("metadata.csv", "metadata.tsv", "metadata.jsonl")
_FILE_COLUMNS = ("file_name", "file", "path", "audio")
_TEXT_COLUMNS = ("transcription", "transcript", "text", "sentence", "normalized_text")


def _path_key(path: Path) -> str:
    return os.path.normpath(path).casefold()


def _read_metadata(path: Path, data_options: DataOptions, notes: list[str]) -> dict[str, str]:
    """The transcripts in one file, by the `_path_key` of their clips."""
    named_column = data_options.label_column
    expected_names = [named_column] if named_column else []
    table = open_table(path, None, expected_names, data_options.encoding)
    file_column = first_column(table, _FILE_COLUMNS)
    text_column = first_column(table, _TEXT_COLUMNS)
    if named_column:
        text_column = table.column(named_column)
    if file_column is None or text_column is None:
        raise InputError(
            f"{path} has the columns {quoted(table.names)}. Call that of the clips `file_name`, and "
            "that of the transcripts `transcription`, or name it with --label-column."
        )
    texts = {}
    for file_name, text in zip(table.text(file_column), table.text(text_column), strict=True):
        if file_name:
            clip = path.parent / file_name.replace("\\", "/")
            texts[_path_key(clip)] = text
    notes += table.notes
    return texts


def read_transcripts(
    files: Sequence[Path], clips: Sequence[Path], data_options: DataOptions, notes: list[str]
) -> list[str]:
    """Read the transcript of each clip, which is empty if it has none.

    Args:
        files: All that lie with the clips, among which are the metadata files.
        clips: The sound files.
        data_options: The encoding, and any name for the column of transcripts.
        notes: Receives what the user should know of how they were read.

    Raises:
        InputError: If a metadata file lacks the column of clips or that of transcripts.
    """
    texts: dict[str, str] = {}
    for path in files:
        if path.name.lower() in _METADATA_FILES:
            texts |= _read_metadata(path, data_options, notes)
    keys = [_path_key(clip) for clip in clips]
    unused = len(texts.keys() - set(keys))
    if unused:
        notes.append(
            f"{unused:,} of the {len(texts):,} transcripts name no clip in the folder, and are not used."
        )
    return [texts.get(key, "") for key in keys]


def ctc_symbols(data_options: DataOptions) -> Mapping[str, int]:
    """Read the number of each character of a CTC model. Any other model has none."""
    if isinstance(data_options.tokenizer, str) and data_options.blank is not None:
        return read_config(Path(data_options.tokenizer, "vocab.json"))
    return {}


def spell(text: str, symbols: Mapping[str, int]) -> Array:
    """Write a transcript as [1, characters] in a CTC model's symbols and case, with a bar between words."""
    numbers = []
    for character in "|".join(text.split()):
        symbol = character if character in symbols else character.swapcase()
        if symbol in symbols:
            numbers.append(symbols[symbol])
    return np.array([numbers], np.int64)
