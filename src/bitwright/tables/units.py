"""Finds units of measure: in a row under the header, or typed beside each number."""

import re
from collections import Counter
from collections.abc import Collection, Sequence

from bitwright.tables import dates
from bitwright.tables.numbers import MOSTLY, is_missing, is_number

_LONGEST_UNIT = 30  # by hand: "micrograms per cubic metre" fits
_DASHES = re.compile(r"[-\u2013\u2014]{1,3}")  # the unit of a count or a ratio
_BRACKETED = re.compile(r"[(\[<{].*[)\]>}]")
_BAD_NUMBER = re.compile(r"[<>~+-]?\s*[0-9](?!/)|#[A-Z]")  # as in 1O, <0.5 and #DIV/0!, but not 1/s
_NUMBER_AND_UNIT = re.compile(r"[+-]?[0-9][0-9.,]*\s?([^0-9\s.,].{0,15})")


def shared_unit(cells: Collection[str]) -> str | None:
    """The unit, such as kg in `1.5 kg`, that follows a number in most of these cells."""
    units = Counter(found[1] for found in map(_NUMBER_AND_UNIT.fullmatch, cells) if found)
    for unit, count in units.most_common(1):
        if count >= MOSTLY * len(cells):
            return unit
    return None


def _could_be_unit(cell: str) -> bool:
    if len(cell) > _LONGEST_UNIT or _BAD_NUMBER.match(cell):
        return False
    return not is_number(cell) and not dates.metric_names(cell)


def _holds_numbers(column: list[str]) -> bool:
    filled = [cell for cell in column if not is_missing(cell)][:50]
    return sum(map(is_number, filled)) >= MOSTLY * len(filled) > 0


def is_units_row(row: Sequence[str], below: Sequence[Sequence[str]]) -> bool:
    """Whether a row holds no value: only marks that the rows `below` it never have in the same column.

    A dash may also stand for a missing number, so it counts only if no number below is a dash.
    """
    cells = {column: cell.strip() for column, cell in enumerate(row) if cell.strip()}
    if not all(map(_could_be_unit, cells.values())):
        return False
    over_numbers = []
    over_text = []
    has_dashes_below = False
    for index, cell in cells.items():
        column = [other[index].strip() for other in below if index < len(other)]
        if _holds_numbers(column):
            over_numbers.append(cell)
            has_dashes_below |= any(map(_DASHES.fullmatch, column))
        elif cell in column and not is_missing(cell):
            return False
        elif not (is_missing(cell) or _BRACKETED.fullmatch(cell) or dates.are_dates(column)):
            over_text.append(cell)
    names = [cell for cell in over_numbers if not is_missing(cell)]
    if over_text:  # it may be a text with one bad label, or with the same word for each of its gaps
        return len(set(names)) > 1
    only_dashes = bool(over_numbers) and all(map(_DASHES.fullmatch, over_numbers))
    return bool(names) or (only_dashes and not has_dashes_below)
