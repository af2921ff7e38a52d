"""Detects a text file's encoding, from a sample of bounded size.

charset-normalizer makes the choice, but from few candidates: offered every code page, it misreads a quarter
of one-line Western files.
"""

import codecs
import math
import re
from pathlib import Path

from charset_normalizer import from_bytes

from bitwright.support.errors import InputError

# The bytes at a file's start that show its type and its zeros. Set by hand.
_HEAD_BYTES = 4096
# The characters of the sample. charset-normalizer scores 2,560 bytes, and checks that the rest decodes.
_SAMPLE_CHARACTERS = 1 << 14
# The characters that are scanned at a time for that sample. Set by hand.
_BLOCK_CHARACTERS = 1 << 16
# The most that is read on, to end a block with a whole line. Set by hand.
_LINE_END_CHARACTERS = 1 << 20
# UTF-16 has at least so many times more zeros at even places than at odd ones, or the reverse. Set by hand.
_ZEROS_IMBALANCE = 8
# And it has at least one of those zeros in so many bytes. Set by hand.
_BYTES_PER_ZERO = 32
# Text is damaged UTF-8 if at most one in so many of its non-ASCII characters is invalid. Set by hand.
_CHARACTERS_PER_INVALID = 2
# Text is Western if at most one in so many of its non-ASCII bytes suggests another script. Set by hand.
_BYTES_PER_OTHER_SCRIPT = 10

_UTF_16_OR_32 = ["utf_16", "utf_32", "utf_16_le", "utf_16_be"]
_WIDE_MARKS = (
    codecs.BOM_UTF16_LE,
    codecs.BOM_UTF16_BE,
    codecs.BOM_UTF32_BE,
)  # UTF-32LE's begins as the first
# The code pages of other Latin alphabets are left out: they would be taken for cp1252, and it for them.
_CODE_PAGES = ["cp1252", "cp1251", "cp1253", "cp1255", "cp1256", "cp932", "gb18030", "cp949", "cp950"]
_OTHER_SCRIPT = re.compile(rb"[\x80-\xff]{4,}|[\x81\x8d\x8f\x90\x9d]")  # a run, or a gap in cp1252
_NOT_TEXT = {
    b"PK\x03\x04": "a workbook or a zip archive. Save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save it as CSV",
    b"\x1f\x8b": "compressed with gzip. Unpack it first",
}


def _is_utf_16_or_32(head: bytes) -> bool:
    if head.startswith(_WIDE_MARKS):
        return True
    fewer_zeros, more_zeros = sorted((head[0::2].count(0), head[1::2].count(0)))
    is_one_sided = fewer_zeros * _ZEROS_IMBALANCE <= more_zeros
    return bool(head) and is_one_sided and more_zeros * _BYTES_PER_ZERO >= len(head)


def _non_ascii_cells(path: Path) -> str:
    """Gather the cells that are not ASCII, one to a line. Only they tell anything, and they may come late.

    Bytes that are not UTF-8 come back as surrogates.
    """
    sample = ""
    with path.open(encoding="utf-8", errors="surrogateescape") as file:
        while len(sample) < _SAMPLE_CHARACTERS:
            block = file.read(_BLOCK_CHARACTERS) + file.readline(_LINE_END_CHARACTERS)
            if not block:
                break
            if block.isascii():
                continue
            lines = [line for line in block.split("\n") if not line.isascii()]
            cells = re.split("[,;\t]", ",".join(lines))
            sample += "".join(f"{cell}\n" for cell in cells if not cell.isascii())
    return sample


def _sample_and_candidates(path: Path) -> tuple[bytes, list[str]]:
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
        rest_of_line = file.readline(_HEAD_BYTES)
    for magic, description in _NOT_TEXT.items():
        if head.startswith(magic):
            raise InputError(f"{path} is {description}.")
    if _is_utf_16_or_32(head):
        whole_lines = head + rest_of_line
        return whole_lines + bytes(-len(whole_lines) % 4), _UTF_16_OR_32  # zeros complete the last line end
    if 0 in head:
        raise InputError(f"{path} is not text: it holds zero bytes. Save it as UTF-8 text.")

    text = _non_ascii_cells(path)
    raw = text.encode(errors="surrogateescape")
    valid_utf_8 = text.encode(errors="ignore")
    ascii_count = len(text.encode("ascii", "ignore"))
    invalid_bytes = len(raw) - len(valid_utf_8)
    if _CHARACTERS_PER_INVALID * invalid_bytes <= len(text) - ascii_count:
        return valid_utf_8, ["utf_8"]  # damaged UTF-8 is refused by its line, not read as a code page
    other_script_bytes = sum(map(len, _OTHER_SCRIPT.findall(raw)))
    if _BYTES_PER_OTHER_SCRIPT * other_script_bytes <= len(raw) - ascii_count:
        return raw, ["cp1252"]
    return raw, _CODE_PAGES


def detect_encoding(path: Path) -> str:
    """Return the name of a text file's encoding.

    Raises:
        InputError: The file is not text, or no candidate fits it.
        OSError: It cannot be read.
    """
    sample, candidates = _sample_and_candidates(path)
    # Tables of symbols and numbers look like noise to the library, so no threshold may rule them out.
    match = from_bytes(sample, cp_isolation=candidates, threshold=math.inf, preemptive_behaviour=False).best()
    if match is None:
        raise InputError(f"Cannot tell the encoding of {path}. Name it with --encoding, or save it as UTF-8.")
    return match.encoding
