"""Numbers as spreadsheets write them."""

import math
import re

MISSING = frozenset(
    {"", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "-nan", "null", "none", "?", "\\n"}
    | {mark * count for mark in ".-\u2013\u2014" for count in (1, 2, 3)}
)
"""Cells that stand for no value in a column of numbers, in lower case."""
MOSTLY = 0.7  # by hand: a column with this share of numbers is one of numbers, so its typos are reported

_WORDS = {"true": 1.0, "false": 0.0} | {
    sign + word: float(sign + word) for sign in ("", "+", "-") for word in ("inf", "infinity")
}
_CURRENCY = re.compile(r"^([+-]?)[$€£¥]\s?|\s?[$€£¥]$")
_OWED = re.compile(r"^(?:([$€£¥]?)\s?\(([^+-].*)\)|([^+-].*)-)$")  # negative, as in accounts
_TO_ASCII = {0x2212: "-"} | {0xFEE0 + code: chr(code) for code in range(0x21, 0x7F)}  # full-width forms
_SPACES = " '\u00a0\u202f\u2009\u2019"


def _pattern(decimal: str, group: str) -> re.Pattern[str]:
    point = re.escape(decimal)
    whole = rf"[0-9]+|[1-9][0-9]{{0,2}}(?:[{group}{_SPACES}][0-9]{{3}})+"
    return re.compile(rf"[+-]?(?:(?:{whole})(?:{point}[0-9]*)?|{point}[0-9]+)(?:e[+-]?[0-9]+)?")


_STYLES = {
    decimal: (_pattern(decimal, group), str.maketrans(decimal, ".", group + _SPACES))
    for decimal, group in (".,", ",.")
}


def is_missing(cell: str) -> bool:
    return cell.strip().lower() in MISSING


def metric_names(cell: str) -> dict[str, float]:
    """The cell's value under each decimal mark with which it is a number."""
    text = cell.strip().lower().translate(_TO_ASCII)
    if text in MISSING or text in _WORDS:
        return dict.fromkeys(_STYLES, _WORDS.get(text, math.nan))
    if len(text) > 400:
        return {}
    text = _OWED.sub(r"-\1\2\3", text) if text[-1] in ")-" else text
    text = _CURRENCY.sub(r"\1", text)
    exponent = "e-2" if text.endswith("%") and "e" not in text else ""
    text = text[:-1].rstrip() if exponent else text
    return {
        decimal: float(text.translate(to_python) + exponent)
        for decimal, (pattern, to_python) in _STYLES.items()
        if pattern.fullmatch(text)
    }


def is_number(cell: str) -> bool:
    return not is_missing(cell) and bool(metric_names(cell))


def parse_number(cell: str, decimal: str | None) -> float:
    """A cell's value, or NaN if it is missing. The `ValueError` says what is wrong with it."""
    found = metric_names(cell)
    if not found:
        raise ValueError("is not a number. Correct it, or leave the cell empty")
    if decimal in found:
        return found[decimal]
    first, *others = found.values()
    if others and others[0] != first and not math.isnan(first):
        raise ValueError(
            f"could be {first:g} or {others[0]:g}. Save the numbers without thousands separators, "
            "with a decimal point and commas between the columns"
        )
    return first
