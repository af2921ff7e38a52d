"""From a file's bytes to lines of text."""

import codecs
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from bitwright.support.errors import InputError
from bitwright.tables.encodings import detect_encoding

Line = tuple[int, str]
"""A line's number, from 1, and its text. Whatever ended it in the file has become LF."""

MAX_LINE = 1 << 26
"""The most characters in one line or cell."""
_BYTE_ORDER_MARK = "\ufeff"


def _cannot_read(path: Path, error: OSError) -> InputError:
    return InputError(f"Cannot read {path}: {error.strerror or error}. Check the path.")


class TextFile:
    """A text file and its encoding. It holds no open file, and each iteration starts from the top.

    Attributes:
        path: The file.
        encoding: Python's name for its encoding.
        notes: What the user should be told: that an encoding other than UTF-8 was detected.
    """

    def __init__(self, path: Path, encoding: str | None = None) -> None:
        """Check the file, and detect its encoding unless that is given.

        Raises:
            InputError: The file cannot be read or is not text, or there is no such encoding.
        """
        self.path = path
        try:
            if path.exists() and not path.is_file():
                raise InputError(f"{path} is a folder, a pipe or a device. Name a saved file.")
            with path.open(encoding=encoding or detect_encoding(path)) as file:
                self.encoding = codecs.lookup(file.encoding).name
        except (LookupError, TypeError):
            raise InputError(f"There is no encoding {encoding!r}. Name one like cp1251 or gbk.") from None
        except OSError as error:
            raise _cannot_read(path, error) from error
        self.notes: list[str] = []
        if not encoding and self.encoding != "utf-8":
            self.notes = [
                f"Read {path} as {self.encoding}. If that is wrong, name its encoding with --encoding."
            ]

    def __iter__(self) -> Iterator[Line]:
        """Yield the numbered lines.

        Raises:
            InputError: A line is too long or is not in the file's encoding, or the file cannot be read.
        """
        path = self.path
        number = 0
        try:
            with path.open(encoding=self.encoding) as file:
                if file.read(1) != _BYTE_ORDER_MARK:
                    file.seek(0)
                lines = iter(partial(file.readline, MAX_LINE), "")
                for number, line in enumerate(lines, 1):
                    if len(line) >= MAX_LINE:
                        raise InputError(f"{path}, line {number} is over {MAX_LINE:,} characters. Split it.")
                    yield number, line
        except UnicodeError as error:
            bad_line = number + 1
            if isinstance(error, UnicodeDecodeError):  # the decoder works some lines ahead
                bad_line += error.object[: error.start].count(b"\n")
            raise InputError(
                f"{path}, line {bad_line} is not {self.encoding.upper()}. "
                "Name the file's encoding with --encoding, or save it all as UTF-8."
            ) from None
        except OSError as error:
            raise _cannot_read(path, error) from error
