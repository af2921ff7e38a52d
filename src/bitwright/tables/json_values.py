"""Reads a .json file whole."""

import json
from pathlib import Path

from bitwright.support.errors import InputError
from bitwright.tables.text import TextFile

MAX_FILE_BYTES = 256 << 20


def read_json_values(path: Path, encoding: str | None) -> tuple[list[object], list[str]]:
    """Read a file's one value, or its several: `datasets` writes one a line, whatever the file is called.

    Args:
        path: The file.
        encoding: By default it is detected.

    Returns:
        The values, and notes for the user on how the file was read.

    Raises:
        InputError: If the file is too large, or is not JSON.
    """
    file = TextFile(path, encoding)
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(
            f"{path} is over the limit of {MAX_FILE_BYTES >> 20} MiB for a .json. Give a part of it."
        )
    text = "".join(line for _, line in file).strip()
    decoder = json.JSONDecoder()
    values = []
    place = 0
    try:
        while place < len(text):
            value, place = decoder.raw_decode(text, place)
            values.append(value)
            while text[place : place + 1].isspace():
                place += 1
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}). Mend it, or fetch it again.") from None
    return values, file.notes
