"""Reads the files of Kokoro's speakers. Each has a style for every length of sentence."""

import re
import zipfile
from pathlib import Path

import numpy as np

from bitwright.records import Array
from bitwright.support.errors import InputError
from bitwright.support.npz import open_arrays

FOLDER = "voices"
"""Where the hub keeps them, in the model's folder."""
IN_FOLDER = re.compile(rf"{FOLDER}/\w+\.bin")
_WIDTH = 256
_MOST_PHONEMES = 510  # for which a style is used
_MOST_BYTES = 4 * _WIDTH * 4096  # of a speaker: eight times what one takes


def style_files(path: Path) -> list[Path]:
    """List the files that a path stands for."""
    if path.is_dir():
        return sorted(file for file in path.iterdir() if file.suffix.lower() == ".bin")
    return [path]


def read_styles(path: Path) -> dict[str, Array]:
    """Read a speaker's file of raw float32, a folder of those, or an archive of several speakers.

    Returns:
        By each speaker's name, [lengths, 1, width].

    Raises:
        InputError: If there is no speaker, or a file cannot be read or holds something else.
    """
    styles: dict[str, Array] = {}
    try:
        for file in style_files(path):
            styles |= _from_archive(file) if zipfile.is_zipfile(file) else {file.stem: _from_raw(file)}
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}. Check --voices.") from error
    if not styles:
        raise _not_styles(path)
    return styles


def _from_raw(file: Path) -> Array:
    if file.stat().st_size > _MOST_BYTES:
        raise _not_styles(file)
    return _by_length(np.fromfile(file, "<f4"), file)


def _from_archive(file: Path) -> dict[str, Array]:
    with open_arrays(file) as arrays:
        return {name: _by_length(stored.read(), file) for name, stored in arrays.items()}


def _by_length(values: Array, file: Path) -> Array:
    if values.dtype.kind != "f" or not values.size or values.size % _WIDTH or not np.isfinite(values).all():
        raise _not_styles(file)
    return values.reshape(-1, 1, _WIDTH)[:_MOST_PHONEMES]


def _not_styles(path: Path) -> InputError:
    return InputError(
        f"{path} does not hold Kokoro's styles, which are rows of {_WIDTH} floats. Give --voices the .bin "
        "files that came with the ONNX model. torch's .pt files are pickles, and are not read."
    )
