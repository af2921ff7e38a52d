"""Finds what is wrong with the data before the model's weights are fetched, loaded or exported."""

import os
from pathlib import Path
from typing import Any

from bitwright.data.text.documents import open_corpus
from bitwright.data.text.tokenizer import Tokenizer
from bitwright.records import DataOptions
from bitwright.support.errors import InputError
from bitwright.tables.formats import SUFFIXES


def check_data_exists(data: Any) -> None:
    """Fail if the data is named by a path that leads nowhere."""
    if not isinstance(data, str | os.PathLike):
        return
    try:
        Path(data).stat()
    except (FileNotFoundError, NotADirectoryError, ValueError) as error:
        raise InputError(f"There is no file or folder {data}. Check the path of the data.") from error
    except OSError as error:
        raise InputError(f"Cannot read {data}: {error.strerror or error}.") from error


def check_texts(data: Any, data_options: DataOptions) -> None:
    """Fail if the data is a file of texts whose columns or tokenizer are not found.

    Args:
        data: As the user gave it. Anything but a table or a .txt file is left to its own reader.
        reading: With what the model's own files say.
    """
    has_other_inputs = data_options.image_processor is not None or data_options.audio_processor is not None
    if data_options.tokenizer is None or has_other_inputs or not isinstance(data, str | os.PathLike):
        return
    path = Path(data)
    suffix = path.suffix.lower()
    if suffix not in (*SUFFIXES, ".txt") or suffix == ".json" or not path.is_file():
        return
    try:
        open_corpus([path], data_options)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from error
    Tokenizer(data_options.tokenizer)
