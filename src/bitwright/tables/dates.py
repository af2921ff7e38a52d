"""Dates and times as spreadsheets write them, as seconds from 1970. Without a zone they count as UTC.

A date such as 01/02/03 depends on the order of its fields. An order is one of `ORDERS`, or the empty string
while it is unknown.
"""

import math
import re
from collections.abc import Iterable
from datetime import date
from itertools import product

from bitwright.tables.numbers import MOSTLY, is_missing

DAY_FIRST = "day first"
MONTH_FIRST = "month first"
YEAR_FIRST = "year first"
ORDERS = (DAY_FIRST, MONTH_FIRST, YEAR_FIRST)
DOTTED_DAY_FIRST = "day first, if dotted"
"""An order that settles only dates like 31.12.24. Older models have it."""

# A field with this many values is the day. Were it the year, the dates would span nearly all of 2001 to 2031.
_MOST_OF_A_MONTH = 29
# How many more impossible dates an order may leave than the best order does. One slip, such as 24-02-30, must
# not turn a whole column round.
_SLIPS = 1
# The filled cells of a column that `are_dates` looks at. Set by hand.
_CELLS_CHECKED = 200
# A longer cell is text, and is not matched against the patterns. Set by hand.
_LONGEST_DATE = 60
# Two-digit years from here up are of the 1900s, as POSIX has it.
_FIRST_YEAR_OF_THE_1900S = 69

_EPOCH = date(1970, 1, 1).toordinal()
_DAY_SECONDS = 86400
_MONTH_NAMES = "january february march april may june july august september october november december"
_MONTH_NUMBERS = {
    name[:letters]: str(number)
    for (number, name), letters in product(enumerate(_MONTH_NAMES.split(), 1), (3, 4, None))
}
"""By the whole name, and by its first three or four letters."""

_WEEKDAY = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*[., ]+")
_TIME = re.compile(
    r"(?:^|[ t,]+)(\d{1,3}):([0-5]\d)(?::([0-6]\d(?:[.,]\d+)?))?\s?(?:([ap])m)?"
    r" ?(?:z|utc|gmt)?(?:([+-])(\d\d):?(\d\d)?)?$"
)
_FULL_YEAR_FIRST = re.compile(r"(\d{4})([-/.])(\d\d?)\2(\d\d?)")
_YEAR_AND_MONTH = re.compile(r"(\d{4})[-/](\d\d)")
_ANY_ORDER = re.compile(r"(\d\d?)([-/.])(\d\d?)\2(\d{4}|\d\d?)")
_BETWEEN_WORDS = re.compile(r"(?:(?<=\d)(?:st|nd|rd|th))?[-/., ]+")

_Fields = tuple[str, str, str]
"""The digits of a year, a month and a day."""


def _fields_of_any_order(first: str, mark: str, second: str, last: str) -> dict[str, _Fields]:
    """Read three numbers under each order that their lengths allow."""
    is_dotted = mark == "."
    ends_in_full_year = len(last) == 4
    if is_dotted and not ends_in_full_year and min(len(first), len(second), len(last)) < 2:
        return {}  # a version, such as 1.2.10
    day_first = (last, second, first)
    month_first = (last, first, second)
    by_order = {}
    if len(last) > 1:
        by_order[DAY_FIRST] = day_first
        # With dots, nobody writes the month first.
        by_order[MONTH_FIRST] = day_first if is_dotted else month_first
    if len(first) == 2 and not ends_in_full_year:
        by_order[YEAR_FIRST] = (first, second, last)
    elif is_dotted:
        by_order[YEAR_FIRST] = day_first
    return by_order


def _fields_with_month_name(text: str) -> dict[str, _Fields]:
    """Read a date such as `3rd may 2024`, `2024 may 3`, `03-may-24` or `may 2024`."""
    words = _BETWEEN_WORDS.split(text)
    months = [_MONTH_NUMBERS[word] for word in words if word in _MONTH_NUMBERS]
    numbers = [word for word in words if word.isdecimal()]
    if len(months) != 1 or len(numbers) not in (1, 2) or len(words) != 1 + len(numbers):
        return {}
    if len(numbers[0]) != 4:
        numbers.reverse()  # the year comes last, unless a whole one comes first
    has_day = len(numbers) == 2
    year = numbers[0]
    day = numbers[1] if has_day else "1"
    if len(year) == 4 or (len(year) == 2 and has_day):
        return dict.fromkeys(ORDERS, (year, months[0], day))
    return {}


def _fields_by_order(text: str) -> dict[str, _Fields]:
    match = _FULL_YEAR_FIRST.fullmatch(text)
    if match:
        year, _, month, day = match.groups()
        return dict.fromkeys(ORDERS, (year, month, day))
    match = _YEAR_AND_MONTH.fullmatch(text)
    if match:
        year, month = match.groups()
        return dict.fromkeys(ORDERS, (year, month, "1"))
    match = _ANY_ORDER.fullmatch(text)
    if match:
        return _fields_of_any_order(*match.groups())
    return _fields_with_month_name(text)


def _full_year(digits: str) -> int:
    year = int(digits)
    if len(digits) == 4:
        return year
    century = 1900 if year >= _FIRST_YEAR_OF_THE_1900S else 2000
    return century + year


def _seconds_from_midnight_utc(time: re.Match[str]) -> float:
    hour, minute, second, am_or_pm, zone_sign, zone_hours, zone_minutes = time.groups(default="0")
    hours = int(hour)
    if am_or_pm == "a":
        hours %= 12
    elif am_or_pm == "p":
        hours = hours % 12 + 12
    within_hour = 60 * int(minute) + float(second.replace(",", "."))
    local_seconds = 3600 * hours + within_hour
    zone_seconds = 3600 * int(zone_hours) + 60 * int(zone_minutes)
    if zone_sign == "-":
        return local_seconds + zone_seconds
    return local_seconds - zone_seconds


def _without_weekday(cell: str) -> str:
    return _WEEKDAY.sub("", cell.strip().lower())


def possible_dates(cell: str) -> dict[str, float]:
    """Return a cell's seconds from 1970 under each order with which it is a date. A time alone has day 0."""
    if len(cell) > _LONGEST_DATE:
        return {}
    text = _without_weekday(cell)
    seconds = 0.0
    time = _TIME.search(text)
    if time:
        seconds = _seconds_from_midnight_utc(time)
        text = text[: time.start()]
        if not text:
            return dict.fromkeys(ORDERS, seconds)
    by_order = {}
    for order, (year, month, day) in _fields_by_order(text).items():
        try:
            days = date(_full_year(year), int(month), int(day)).toordinal() - _EPOCH
        except (ValueError, OverflowError):
            continue
        by_order[order] = days * _DAY_SECONDS + seconds
    return by_order


def are_dates(sample: Iterable[str]) -> bool:
    """Whether some cells of a column are filled, and the first of those are `MOSTLY` dates or times."""
    filled = [cell for cell in sample if not is_missing(cell)][:_CELLS_CHECKED]
    dates = [cell for cell in filled if possible_dates(cell)]
    return bool(filled) and len(dates) >= MOSTLY * len(filled)


def _match_ambiguous(cell: str) -> re.Match[str] | None:
    return _ANY_ORDER.match(_without_weekday(cell))


def needs_order(cell: str) -> bool:
    """Whether a cell starts with a date whose meaning may depend on the order."""
    return _match_ambiguous(cell) is not None


def ambiguous_dates(cells: Iterable[str]) -> set[str]:
    """Return the different dates, without their times, whose meaning may depend on the order."""
    return {match[0] for match in map(_match_ambiguous, cells) if match}


def _fills_a_month(dates: Iterable[float]) -> bool:
    days = {date.fromordinal(_EPOCH + int(seconds // _DAY_SECONDS)).day for seconds in dates}
    return len(days) >= _MOST_OF_A_MONTH


def find_order(cells: Iterable[str]) -> str:
    """Find the order that a column's cells show, however they are arranged.

    13/02/2024 shows it alone. 24-03-15 does not, but a column shows which field runs through a month's days.

    Returns:
        One of `ORDERS`, or the empty string if the cells do not settle it.
    """
    texts = ambiguous_dates(cells)
    all_dotted = all("." in text for text in texts)
    orders = (DAY_FIRST, YEAR_FIRST) if all_dotted else ORDERS
    possibilities = [possible_dates(text) for text in texts]
    valid_dates = {}
    for order in orders:
        valid_dates[order] = [by_order[order] for by_order in possibilities if order in by_order]
    most_valid = max(map(len, valid_dates.values()))

    plausible = [order for order in orders if len(valid_dates[order]) >= most_valid - _SLIPS]
    filling_a_month = [order for order in plausible if _fills_a_month(valid_dates[order])]
    if len(filling_a_month) == 1:
        return filling_a_month[0]
    best_fitting = [order for order in orders if len(valid_dates[order]) == most_valid]
    if len(best_fitting) == 1:
        return best_fitting[0]
    return ""


def _only_meaning(by_order: dict[str, float]) -> float:
    first_field_by_value: dict[float, str] = {}
    for order, seconds in by_order.items():
        first_field_by_value.setdefault(seconds, order.removesuffix(" first"))
    if len(first_field_by_value) > 1:
        choices = " or the ".join(sorted(first_field_by_value.values()))
        raise ValueError(f"could have the {choices} first. Write the dates like 2024-12-31")
    return next(iter(by_order.values()))


def parse_date(cell: str, order: str) -> float:
    """Return a cell's seconds from 1970, or NaN if it is missing.

    Args:
        cell: The text.
        order: Its column's order, or the empty string.

    Raises:
        ValueError: The cell is no date under that order, or is ambiguous without one. The message is written
            to follow the quoted cell.
    """
    if is_missing(cell) or cell == "NaT":
        return math.nan
    by_order = possible_dates(cell)
    if not by_order:
        raise ValueError("is not a date, as others in its column are. Correct it")
    if order == DOTTED_DAY_FIRST:
        match = _match_ambiguous(cell)
        is_dotted = match is not None and match[2] == "."
        order = DAY_FIRST if is_dotted else ""
    if order in by_order:
        return by_order[order]
    if order:
        raise ValueError(f"is not a date with the {order}, as others in its column are. Correct it")
    return _only_meaning(by_order)
