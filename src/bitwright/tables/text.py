"""From a file's bytes to text, whichever way it was saved."""

import codecs
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TextIO

from bitwright.errors import InputError
from bitwright.files import PathLike

MAX_LINE = 1 << 26
"""Characters in one line or cell."""

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_NOT_TEXT = (
    (b"PK\x03\x04", "a workbook or a zip archive. Save it as CSV"),
    (b"\xd0\xcf\x11\xe0", "an Excel workbook. Save it as CSV"),
    (b"\x1f\x8b", "compressed with gzip. Unpack it first"),
)


def _utf8_or_windows(file: BinaryIO, path: Path) -> str:
    decoder = codecs.getincrementaldecoder("utf-8")()
    lines, accents = 1, False
    try:
        while block := file.read(1 << 20):
            accents |= not decoder.decode(block).isascii()
            lines += block.count(b"\n")
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        before = error.object[: error.start]
        if accents or not before.isascii():
            line = lines + before.count(b"\n")
            raise InputError(
                f"{path} starts as UTF-8, but line {line} is not UTF-8. Save the whole file as UTF-8."
            ) from None
        return "cp1252"
    return "utf-8"


def detect_encoding(path: PathLike) -> str:
    """The codec of a text file: by its byte order mark, or UTF-16, UTF-8 and Windows-1252 in that order."""
    path = Path(path)
    try:
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is a folder, a pipe or a device. Name a saved file.")
        with path.open("rb") as file:
            head = file.read(4096)
            for mark, encoding in _MARKS:
                if head.startswith(mark):
                    return encoding
            for magic, what in _NOT_TEXT:
                if head.startswith(magic):
                    raise InputError(f"{path} is {what}.")
            if b"\0" in head:
                even, odd = head[::2].count(0), head[1::2].count(0)
                if min(even, odd) * 8 > max(even, odd) or max(even, odd) * 32 < len(head):
                    raise InputError(f"{path} is not text: it holds zero bytes. Save it as UTF-8 text.")
                return "utf-16-le" if odd > even else "utf-16-be"
            file.seek(0)
            return _utf8_or_windows(file, path)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}. Check the path.") from error


@contextmanager
def open_text(path: PathLike, encoding: str | None = None) -> Iterator[TextIO]:
    """Open a text file in its detected encoding, without a byte order mark and with every line end as LF.

    A failure to read or decode inside the block becomes an `InputError`.
    """
    encoding = encoding or detect_encoding(path)
    try:
        with Path(path).open(encoding=encoding) as file:
            yield file
    except UnicodeError as error:
        raise InputError(f"{path} is not valid {encoding} text. Save it as UTF-8.") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}. Check the path.") from error


def numbered_lines(path: PathLike, encoding: str | None = None) -> Iterator[tuple[int, str]]:
    """Each line, with its line end, and its number from 1."""
    with open_text(path, encoding) as file:
        number = 0
        while line := file.readline(MAX_LINE):
            number += 1
            if len(line) >= MAX_LINE:
                raise InputError(f"{path}, line {number} is over {MAX_LINE:,} characters long. Split it.")
            yield number, line
