"""Numbers as spreadsheets write them."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

_MISSING_WORDS = ("", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "-nan", "null", "none", "?", "\\n")
_MISSING_MARKS = ".-\u2013\u2014"
MISSING = frozenset(
    [
        *_MISSING_WORDS,
        *_MISSING_MARKS,
        *(2 * mark for mark in _MISSING_MARKS),
        *(3 * mark for mark in _MISSING_MARKS),
    ]
)
"""Cells that stand for no value in a column of numbers, in lower case."""

MOSTLY = 0.7
"""A column with this share of numbers is one of numbers, so its typos are reported. Set by hand."""
# The filled cells of a column that `holds_numbers` looks at. Set by hand.
_CELLS_CHECKED = 50
# A longer cell is text, and is not matched against the patterns. Set by hand.
_LONGEST_NUMBER = 400

_WORDS = {
    "true": 1.0,
    "false": 0.0,
    "inf": math.inf,
    "+inf": math.inf,
    "-inf": -math.inf,
    "infinity": math.inf,
    "+infinity": math.inf,
    "-infinity": -math.inf,
}
_CURRENCY = re.compile(r"^([+-]?)[$€£¥]\s?|\s?[$€£¥]$")
_ACCOUNTING_NEGATIVE = re.compile(r"^(?:([$€£¥]?)\s?\(([^+-].*)\)|([^+-].*)-)$")  # (1.5) or 1.5-
_FULL_WIDTH_TO_ASCII = {0xFEE0 + code: chr(code) for code in range(0x21, 0x7F)}
_TO_ASCII = {ord("\N{MINUS SIGN}"): "-", **_FULL_WIDTH_TO_ASCII}
_GROUPING_SPACES = " '\u00a0\u202f\u2009\u2019"  # these may separate thousands, under either decimal mark


class _Style(NamedTuple):
    """How numbers are written with one decimal mark."""

    pattern: re.Pattern[str]
    to_python: dict[int, int | None]


def _style(decimal_mark: str, thousands_mark: str) -> _Style:
    point = re.escape(decimal_mark)
    separators = thousands_mark + _GROUPING_SPACES
    whole = rf"[0-9]+|[1-9][0-9]{{0,2}}(?:[{separators}][0-9]{{3}})+"
    pattern = re.compile(rf"[+-]?(?:(?:{whole})(?:{point}[0-9]*)?|{point}[0-9]+)(?:e[+-]?[0-9]+)?")
    return _Style(pattern, str.maketrans(decimal_mark, ".", separators))


_STYLES = {".": _style(".", ","), ",": _style(",", ".")}


def is_missing(cell: str) -> bool:
    """Whether a cell stands for no value, as an empty one, `NA` and `-` do."""
    return cell.strip().lower() in MISSING


def possible_numbers(cell: str) -> dict[str, float]:
    """Read a cell with a decimal point, and with a decimal comma.

    It may have thousands separators, a currency sign or a percent sign, or be negative as in accounts.

    Returns:
        Its value under each of the marks `.` and `,` with which it is a number. A missing cell is NaN under
        both.
    """
    text = cell.strip().lower().translate(_TO_ASCII)
    if text in MISSING:
        return dict.fromkeys(_STYLES, math.nan)
    if text in _WORDS:
        return dict.fromkeys(_STYLES, _WORDS[text])
    if len(text) > _LONGEST_NUMBER:
        return {}
    if text[-1] in ")-":
        text = _ACCOUNTING_NEGATIVE.sub(r"-\1\2\3", text)
    text = _CURRENCY.sub(r"\1", text)
    exponent = ""
    if text.endswith("%") and "e" not in text:
        text = text[:-1].rstrip()
        exponent = "e-2"
    return {
        mark: float(text.translate(style.to_python) + exponent)
        for mark, style in _STYLES.items()
        if style.pattern.fullmatch(text)
    }


def is_number(cell: str) -> bool:
    """Whether a cell holds a number, under either decimal mark. A missing cell does not."""
    return not is_missing(cell) and bool(possible_numbers(cell))


def holds_numbers(column: Sequence[str]) -> bool:
    """Whether a column has filled cells, and the first of them are `MOSTLY` numbers."""
    filled = [cell for cell in column if not is_missing(cell)][:_CELLS_CHECKED]
    return bool(filled) and sum(map(is_number, filled)) >= MOSTLY * len(filled)


def parse_number(cell: str, decimal: str | None) -> float:
    """Return a cell's value, or NaN if it is missing.

    Args:
        cell: The text.
        decimal: The table's decimal mark, if it is known. It settles cells such as `1,234`.

    Raises:
        ValueError: The cell is no number, or could be either of two. The message is written to follow the
            quoted cell.
    """
    by_mark = possible_numbers(cell)
    if not by_mark:
        raise ValueError("is not a number. Correct it, or leave the cell empty")
    if decimal in by_mark:
        return by_mark[decimal]
    first, *others = by_mark.values()
    if others and others[0] != first and not math.isnan(first):
        raise ValueError(
            f"could be {first:g} or {others[0]:g}. Save the numbers without thousands separators, "
            "with a decimal point and commas between the columns"
        )
    return first
