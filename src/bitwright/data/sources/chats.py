"""Tells whether the user's data is chats or plain text, and reads either for a chat model."""

import os
from pathlib import Path

from bitwright.data.chat.rows import Chats, chats_in_files, chats_in_list
from bitwright.data.chat.samples import chat_samples, text_as_chats
from bitwright.data.samples import SampleSet
from bitwright.data.sources.listing import ARRAY_SUFFIXES, having, list_files, text_files
from bitwright.data.sources.values import UNNAMED_DATA, as_corpus
from bitwright.data.text.documents import open_corpus
from bitwright.records import DataOptions, Signature


def _text_paths(source: object) -> list[Path]:
    if not isinstance(source, str | os.PathLike):
        return []
    path = Path(source)
    files = list_files(path) if path.is_dir() else [path]
    if having(files, *ARRAY_SUFFIXES):
        return []
    return text_files(files)


def open_chats(source: object, data_options: DataOptions) -> Chats | None:
    """Open the user's data if it is chats. Naming a column of text says that it is not.

    Raises:
        InputError: If a file cannot be read.
    """
    if data_options.text_column:
        return None
    if isinstance(source, list | tuple):
        return chats_in_list(UNNAMED_DATA, source)
    return chats_in_files(_text_paths(source), data_options.encoding)


def is_plain_text(source: object) -> bool:
    """Tell whether data that is not chats is files of text, or a list of texts."""
    if isinstance(source, list | tuple):
        return bool(source) and isinstance(source[0], str)
    return bool(_text_paths(source))


def samples_for_chat_model(
    name: str, source: object, signature: Signature, data_options: DataOptions
) -> SampleSet:
    """Survey chats or plain text, which messages call `name`.

    Raises:
        InputError: If the data cannot be read, or does not fit the model.
    """
    chats = open_chats(source, data_options)
    if chats:
        return chat_samples(name, chats, signature, data_options)
    if isinstance(source, list | tuple):
        corpus = as_corpus(source)
    else:
        corpus = open_corpus(_text_paths(source), data_options)
    return text_as_chats(name, corpus, signature, data_options)
