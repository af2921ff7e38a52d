"""Dates and times as spreadsheets write them, as seconds from 1970. Without a zone they count as UTC."""

import math
import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import date

from bitwright.tables.numbers import MOSTLY, is_missing

ORDERS = DAY_FIRST, MONTH_FIRST, YEAR_FIRST = "day first", "month first", "year first"
DOTTED_DAY_FIRST = "day first, if dotted"
"""An order that settles only dates like 31.12.24. Older models have it."""
# A field with this many values is the day. Were it the year, the dates would span nearly all of 2001 to 2031.
_MOST_OF_A_MONTH = 29
_NAMES = "january february march april may june july august september october november december"
_MONTHS = {name[:size]: str(month) for month, name in enumerate(_NAMES.split(), 1) for size in (3, 4, 9)}
_EPOCH = date(1970, 1, 1).toordinal()
_WEEKDAY = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*[., ]+")
_TIME = re.compile(
    r"(?:^|[ t,]+)(\d{1,3}):([0-5]\d)(?::([0-6]\d(?:[.,]\d+)?))?\s?(?:([ap])m)?"
    r" ?(?:z|utc|gmt)?(?:([+-])(\d\d):?(\d\d)?)?$"
)
_YEAR_FIRST = re.compile(r"(\d{4})([-/.])(\d\d?)\2(\d\d?)|(\d{4})[-/](\d\d)")
_ANY_ORDER = re.compile(r"(\d\d?)([-/.])(\d\d?)\2(\d{4}|\d\d?)")


def _numeric_days(first: str, mark: str, second: str, last: str) -> dict[str, tuple[str, str, str]]:
    """Year, month and day, under each order. With dots, nobody writes the month first."""
    if mark == "." and len(last) < 4 and (len(first + second) < 4 or len(last) < 2):
        return {}  # a version, such as 1.2.10
    days = {}
    if len(last) > 1:
        days[DAY_FIRST] = (last, second, first)
        days[MONTH_FIRST] = days[DAY_FIRST] if mark == "." else (last, first, second)
    if len(first) == 2 and len(last) < 4:
        days[YEAR_FIRST] = (first, second, last)
    elif mark == ".":
        days[YEAR_FIRST] = days[DAY_FIRST]
    return days


def _days(text: str) -> dict[str, tuple[str, str, str]]:
    """Year, month and day, under each order."""
    if found := _YEAR_FIRST.fullmatch(text):
        return dict.fromkeys(ORDERS, (found[1] or found[5], found[3] or found[6], found[4] or "1"))
    if found := _ANY_ORDER.fullmatch(text):
        return _numeric_days(*found.groups())
    words = re.split(r"(?:(?<=\d)(?:st|nd|rd|th))?[-/., ]+", text)
    months, numbers = [_MONTHS[word] for word in words if word in _MONTHS], list(filter(str.isdecimal, words))
    if len(months) == 1 == len(words) - len(numbers) and len(numbers) in (1, 2):
        year, day, *_ = *(numbers if len(numbers[0]) == 4 else numbers[::-1]), "1"
        if len(year) == 4 or len(year) == len(numbers) == 2:
            return dict.fromkeys(ORDERS, (year, months[0], day))
    return {}


def metric_names(cell: str) -> dict[str, float]:
    """The cell's value under each order with which it is a date. A time alone has day 0."""
    if len(cell) > 60:
        return {}
    text, seconds, found = _WEEKDAY.sub("", cell.strip().lower()), 0.0, {}
    if time := _TIME.search(text):
        hour, minute, second, half, sign, hours, minutes = time.groups("0")
        seconds = 3600 * (int(hour) if half == "0" else int(hour) % 12 + 12 * (half == "p"))
        seconds += 60 * int(minute) + float(second.replace(",", "."))
        seconds += (3600 * int(hours) + 60 * int(minutes)) * (1 if sign == "-" else -1)
        if not (text := text[: time.start()]):
            return dict.fromkeys(ORDERS, seconds)
    for order, (year, month, day) in _days(text).items():
        century = 0 if len(year) == 4 else 1900 if int(year) >= 69 else 2000  # as POSIX has it
        with suppress(ValueError, OverflowError):
            found[order] = (
                date(century + int(year), int(month), int(day)).toordinal() - _EPOCH
            ) * 86400 + seconds
    return found


def are_dates(sample: Iterable[str]) -> bool:
    cells = [cell for cell in sample if not is_missing(cell)][:200]
    return sum(bool(metric_names(cell)) for cell in cells) >= MOSTLY * len(cells) > 0


def _doubtful_date(cell: str) -> re.Match[str] | None:
    return _ANY_ORDER.match(_WEEKDAY.sub("", cell.strip().lower()))


def needs_order(cell: str) -> bool:
    return _doubtful_date(cell) is not None


def doubtful_dates(cells: Iterable[str]) -> set[str]:
    """The different dates, without their times, whose meaning may depend on the order."""
    return {found[0] for found in map(_doubtful_date, cells) if found}


def find_order(cells: Iterable[str]) -> str:
    """The order that a column's cells show, however they are arranged; or the empty string.

    13/02/2024 shows it alone. 24-03-15 does not, but a column shows which field runs through a month's days.
    """
    texts = doubtful_dates(cells)
    dates = [found for found in map(metric_names, texts) if found]
    orders = (DAY_FIRST, YEAR_FIRST) if all("." in text for text in texts) else ORDERS
    columns = {order: [found.get(order) for found in dates] for order in orders}
    misses = {order: columns[order].count(None) for order in orders}
    fewest = min(misses.values())
    # One slip, such as 24-02-30, must not turn a whole column round.
    spread = [order for order in orders if misses[order] <= fewest + 1 and _fills_a_month(columns[order])]
    fitting = [order for order in orders if misses[order] == fewest]
    for candidates in (spread, fitting):
        if len(candidates) == 1:
            return candidates[0]
    return ""


def _fills_a_month(seconds: Iterable[float | None]) -> bool:
    days = {date.fromordinal(_EPOCH + int(each // 86400)).day for each in seconds if each is not None}
    return len(days) >= _MOST_OF_A_MONTH


def parse_date(cell: str, order: str) -> float:
    """A cell's value, or NaN if it is missing. The `ValueError` says what is wrong with it."""
    if is_missing(cell) or cell == "NaT":
        return math.nan
    found = metric_names(cell)
    if not found:
        raise ValueError("is not a date, as others in its column are. Correct it")
    if order == DOTTED_DAY_FIRST:
        numeric = _doubtful_date(cell)
        order = DAY_FIRST if numeric and numeric[2] == "." else ""
    if order in found:
        return found[order]
    if order:
        raise ValueError(f"is not a date with the {order}, as others in its column are. Correct it")
    first_fields = {seconds: each.split()[0] for each, seconds in reversed(found.items())}
    if len(first_fields) > 1:
        choices = " or the ".join(sorted(first_fields.values()))
        raise ValueError(f"could have the {choices} first. Write the dates like 2024-12-31")
    return next(iter(found.values()))
