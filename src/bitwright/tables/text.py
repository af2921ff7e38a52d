"""From a file's bytes to lines of text."""

import codecs
import math
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from charset_normalizer import from_bytes

from bitwright.support.errors import InputError

MAX_LINE = 1 << 26  # characters in one line or cell
_SAMPLE_CHARACTERS = 1 << 14  # charset-normalizer scores 2,560 bytes, and checks that the rest decodes
_UTF_16_OR_32 = ["utf_16", "utf_32", "utf_16_le", "utf_16_be"]
# The code pages of other Latin alphabets are left out: they would be taken for cp1252, and it for them.
_CODE_PAGES = ["cp1252", "cp1251", "cp1253", "cp1255", "cp1256", "cp932", "gb18030", "cp949", "cp950"]
_OTHER_SCRIPT = re.compile(rb"[\x80-\xff]{4,}|[\x81\x8d\x8f\x90\x9d]")  # a run, or a gap in cp1252
_NOT_TEXT = {
    b"PK\x03\x04": "a workbook or a zip archive. Save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save it as CSV",
    b"\x1f\x8b": "compressed with gzip. Unpack it first",
}


def _candidates(path: Path) -> tuple[bytes, list[str]]:
    """A bounded sample of the file, and the encodings to offer for it."""
    with path.open("rb") as raw:
        head = raw.read(4096) + raw.readline(4096)
    for magic, what in _NOT_TEXT.items():
        if head.startswith(magic):
            raise InputError(f"{path} is {what}.")
    fewer, more = sorted((head[:4096:2].count(0), head[1:4096:2].count(0)))
    marked = head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE))
    if marked or (fewer * 8 <= more and more * 32 >= len(head[:4096]) > 0):
        return head + bytes(-len(head) % 4), _UTF_16_OR_32  # the zeros complete the last line end
    if more:
        raise InputError(f"{path} is not text: it holds zero bytes. Save it as UTF-8 text.")
    text = ""  # only the cells that are not ASCII tell anything, and the first may come late
    with path.open(encoding="utf-8", errors="surrogateescape") as file:
        while len(text) < _SAMPLE_CHARACTERS and (block := file.read(1 << 16) + file.readline(1 << 20)):
            lines = [] if block.isascii() else [line for line in block.split("\n") if not line.isascii()]
            text += "".join(f"{cell}\n" for cell in re.split("[,;\t]", ",".join(lines)) if not cell.isascii())
    sample, valid = text.encode(errors="surrogateescape"), text.encode(errors="ignore")
    in_ascii, damaged = len(text.encode("ascii", "ignore")), len(sample) - len(valid)
    if 2 * damaged <= len(text) - in_ascii:  # damaged UTF-8 is refused by its line, not read as a code page
        return valid, ["utf_8"]
    # Offered every code page, the library misreads a quarter of one-line Western files.
    western = 10 * sum(map(len, _OTHER_SCRIPT.findall(sample))) <= len(sample) - in_ascii
    return sample, ["cp1252"] if western else _CODE_PAGES


def _detect(path: Path) -> str:
    sample, offered = _candidates(path)
    # Tables of symbols and numbers look like noise to the library, so no threshold may rule them out.
    match = from_bytes(sample, cp_isolation=offered, threshold=math.inf, preemptive_behaviour=False).best()
    if match is None:
        raise InputError(f"Cannot tell the encoding of {path}. Name it with --encoding, or save it as UTF-8.")
    return match.encoding


class TextFile:
    """A text file and its encoding. Iterating gives each line's number, from 1, and its text with its LF."""

    def __init__(self, path: Path, encoding: str | None = None) -> None:
        self.path = path
        try:
            if path.exists() and not path.is_file():
                raise InputError(f"{path} is a folder, a pipe or a device. Name a saved file.")
            with path.open(encoding=encoding or _detect(path)) as file:
                self.encoding = codecs.lookup(file.encoding).name
        except (LookupError, TypeError):
            raise InputError(f"There is no encoding {encoding!r}. Name one like cp1251 or gbk.") from None
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror or error}. Check the path.") from error
        note = f"Read {path} as {self.encoding}. If that is wrong, name its encoding with --encoding."
        self.notes = [] if encoding or self.encoding == "utf-8" else [note]

    def __iter__(self) -> Iterator[tuple[int, str]]:
        path, number = self.path, 0
        try:
            with path.open(encoding=self.encoding) as file:
                if file.read(1) != "\ufeff":
                    file.seek(0)
                for number, line in enumerate(iter(partial(file.readline, MAX_LINE), ""), 1):
                    if len(line) >= MAX_LINE:
                        raise InputError(f"{path}, line {number} is over {MAX_LINE:,} characters. Split it.")
                    yield number, line
        except UnicodeError as error:
            ahead = error.object[: error.start].count(b"\n") if isinstance(error, UnicodeDecodeError) else 0
            raise InputError(
                f"{path}, line {number + ahead + 1} is not {self.encoding.upper()}. "
                "Name the file's encoding with --encoding, or save it all as UTF-8."
            ) from None
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror or error}. Check the path.") from error
