"""Lists the files in a folder of data."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from bitwright.data.audio.files import AUDIO_SUFFIXES
from bitwright.data.images.files import IMAGE_SUFFIXES
from bitwright.support.errors import InputError
from bitwright.tables.formats import SUFFIXES as TABLE_SUFFIXES

# The most files in a folder of data. By hand: it bounds the time.
MAX_FILES = 2_000_000
# The most levels of folders below it. By hand, likewise.
MAX_DEPTH = 16
ARRAY_SUFFIXES = (".npz", ".npy")
TEXT_SUFFIXES = (".txt", ".text", ".md")


def _natural_order(path: Path) -> tuple[list[str | int], str]:
    """Orders step9 before step10, which matters to a streaming model."""
    pieces: list[str | int] = list(re.split(r"([0-9]+)", path.name))
    pieces[1::2] = [int(digits) for digits in pieces[1::2]]
    return pieces, path.name


def list_files(folder: Path) -> list[Path]:
    """List every file below a folder in natural order, apart from hidden ones and archivers' leavings.

    Raises:
        InputError: If the folder cannot be read, is too deep or has too many files.
    """
    visited: set[Path] = set()  # links may lead in a circle

    def walk(here: Path, depth: int) -> Iterator[Path]:
        if depth > MAX_DEPTH:
            raise InputError(f"{folder} has folders more than {MAX_DEPTH} deep. Name one nearer the samples.")
        visited.add(here.resolve())
        for path in sorted(here.iterdir(), key=_natural_order):
            if path.name.startswith(".") or path.name == "__MACOSX":
                continue
            if path.is_file():
                yield path
            elif path.is_dir() and path.resolve() not in visited:
                yield from walk(path, depth + 1)

    try:
        files = list(islice(walk(folder, 0), MAX_FILES + 1))
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or folder}: {error.strerror}.") from error
    if len(files) > MAX_FILES:
        raise InputError(f"{folder} has over {MAX_FILES:,} files. Give a folder with a sample of them.")
    return files


def having(files: Sequence[Path], *suffixes: str) -> list[Path]:
    """Keep the files that have one of these lower-case suffixes, in any case."""
    return [file for file in files if file.suffix.lower() in suffixes]


def text_files(files: Sequence[Path]) -> list[Path]:
    """Keep the files that a model of text reads: the tables, or else the plain text, or else the .json."""
    candidates = having(files, *TABLE_SUFFIXES) or having(files, *TEXT_SUFFIXES) or having(files, ".json")
    return [file for file in candidates if file.stem.upper() not in ("README", "LICENSE")]


def sample_files(folder: Path) -> list[Path]:
    """List the files below a folder that some model would read as data.

    Raises:
        InputError: As `list_files` does.
    """
    suffixes = (*ARRAY_SUFFIXES, *IMAGE_SUFFIXES, *AUDIO_SUFFIXES, *TABLE_SUFFIXES, *TEXT_SUFFIXES)
    return having(list_files(folder), *suffixes)
