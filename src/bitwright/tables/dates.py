"""Dates and times as spreadsheets write them, as seconds from 1970. Without a zone they count as UTC."""

import math
import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import date

from bitwright.tables.numbers import MOSTLY, is_missing

ORDERS = DAY_FIRST, MONTH_FIRST = "day first", "month first"
_NAMES = "january february march april may june july august september october november december"
_MONTHS = {name[:size]: str(month) for month, name in enumerate(_NAMES.split(), 1) for size in (3, 4, 9)}
_EPOCH = date(1970, 1, 1).toordinal()
_WEEKDAY = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*[., ]+")
_TIME = re.compile(
    r"(?:^|[ t,]+)(\d{1,3}):([0-5]\d)(?::([0-6]\d(?:[.,]\d+)?))?\s?(?:([ap])m)?"
    r" ?(?:z|utc|gmt)?(?:([+-])(\d\d):?(\d\d)?)?$"
)
_YEAR_FIRST = re.compile(r"(\d{4})([-/.])(\d\d?)\2(\d\d?)|(\d{4})[-/](\d\d)")
_YEAR_LAST = re.compile(r"(\d\d?)([-/.])(\d\d?)\2(\d{4}|\d\d)")


def _days(text: str) -> dict[str, tuple[str, str, str]]:
    """Year, month and day, under each order."""
    if found := _YEAR_FIRST.fullmatch(text):
        return dict.fromkeys(ORDERS, (found[1] or found[5], found[3] or found[6], found[4] or "1"))
    if found := _YEAR_LAST.fullmatch(text):
        first, mark, second, year = found.groups()
        if mark != ".":
            return {DAY_FIRST: (year, second, first), MONTH_FIRST: (year, first, second)}
        version = len(year) == 2 and len(first + second) < 4  # such as 1.2.10
        return {} if version else dict.fromkeys(ORDERS, (year, second, first))
    words = re.split(r"(?:(?<=\d)(?:st|nd|rd|th))?[-/., ]+", text)
    months, numbers = [_MONTHS[word] for word in words if word in _MONTHS], list(filter(str.isdecimal, words))
    if len(months) == 1 == len(words) - len(numbers) and len(numbers) in (1, 2):
        year, day, *_ = *(numbers if len(numbers[0]) == 4 else numbers[::-1]), "1"
        if len(year) == 4 or len(year) == len(numbers) == 2:
            return dict.fromkeys(ORDERS, (year, months[0], day))
    return {}


def readings(cell: str) -> dict[str, float]:
    """The cell's value under each order of day and month with which it is a date. A time alone has day 0."""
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
    return sum(bool(readings(cell)) for cell in cells) >= MOSTLY * len(cells) > 0


def needs_order(cell: str) -> bool:
    return bool(_YEAR_LAST.match(_WEEKDAY.sub("", cell.lower())))


def find_order(cells: Iterable[str]) -> str:
    """The order that the first telling cell shows, as 13/02/2024 does; or the empty string."""
    return next(
        (next(iter(found)) for found in map(readings, filter(needs_order, cells)) if len(found) == 1), ""
    )


def parse_date(cell: str, order: str) -> float:
    """A cell's value, or NaN if it is missing. The `ValueError` says what is wrong with it."""
    if is_missing(cell) or cell == "NaT":
        return math.nan
    found = readings(cell)
    if not found or (order and order not in found):
        raise ValueError(
            f"is not a date{f' with the {order}' if found else ''}, as others in its column are. Correct it"
        )
    if not order and len(set(found.values())) > 1:
        raise ValueError("could have the day or the month first. Write the dates like 2024-12-31")
    return found[order or next(iter(found))]
