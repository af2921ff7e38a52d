"""Finds what is wrong with the data before the model's weights are fetched, loaded or exported."""

import os
from collections.abc import Sequence
from pathlib import Path

from bitwright.data.text.documents import open_corpus
from bitwright.data.text.tokenizer import Tokenizer
from bitwright.records import DataOptions
from bitwright.sources.chat_use import ChatUse, check_chats, is_given_chats
from bitwright.support.errors import InputError
from bitwright.tables.formats import SUFFIXES


def check_data_exists(data: object) -> None:
    """Check that the data is there, if it is named by a path.

    Raises:
        InputError: If the path leads nowhere.
    """
    if not isinstance(data, str | os.PathLike):
        return
    try:
        Path(data).stat()
    except (FileNotFoundError, NotADirectoryError, ValueError) as error:
        raise InputError(f"There is no file or folder {data}. Check the path of the data.") from error
    except OSError as error:
        raise InputError(f"Cannot read {data}: {error.strerror or error}.") from error


def check_texts(
    data: object, data_options: DataOptions, chat: ChatUse | None, files: Sequence[str] = ()
) -> None:
    """Check that a file of texts has its columns, and that its tokenizer opens.

    Args:
        data: As the user gave it. Anything but a table or a .txt file is left to its own reader.
        data_options: The user's, filled in from the model's own files.
        chat: What the job allows a chat model.
        files: Those of the model's folder, if it has one.

    Raises:
        InputError: If the file, a column or the tokenizer cannot be read.
    """
    if chat and is_given_chats(chat, data_options, files):
        check_chats(chat)
        return
    takes_media = data_options.image_processor is not None or data_options.audio_processor is not None
    if data_options.tokenizer is None or takes_media or not isinstance(data, str | os.PathLike):
        return
    path = Path(data)
    suffix = path.suffix.lower()
    holds_texts = suffix in (*SUFFIXES, ".txt") and suffix != ".json"
    if not holds_texts or not path.is_file():
        return
    try:
        open_corpus([path], data_options)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from error
    Tokenizer(data_options.tokenizer)
