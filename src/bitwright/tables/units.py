"""Finds units of measure: in a row under the header, or typed beside each number."""

import re
from collections import Counter
from collections.abc import Collection, Sequence

from bitwright.tables.dates import are_dates, possible_dates
from bitwright.tables.numbers import MOSTLY, holds_numbers, is_missing, is_number

# The most characters of a unit in a row of units. Set by hand: "micrograms per cubic metre" fits.
_LONGEST_UNIT = 30
_DASHES = re.compile(r"[-\u2013\u2014]{1,3}")  # the unit of a count or a ratio
_BRACKETED = re.compile(r"[(\[<{].*[)\]>}]")
_BAD_NUMBER = re.compile(r"[<>~+-]?\s*[0-9](?!/)|#[A-Z]")  # as in 1O, <0.5 and #DIV/0!, but not 1/s
_NUMBER_AND_UNIT = re.compile(r"[+-]?[0-9][0-9.,]*\s?([^0-9\s.,].{0,15})")


def shared_unit(cells: Collection[str]) -> str | None:
    """Return the unit, such as kg in `1.5 kg`, that follows a number in most of these cells, if one does."""
    units = Counter(match[1] for match in map(_NUMBER_AND_UNIT.fullmatch, cells) if match)
    if not units:
        return None
    unit, count = units.most_common(1)[0]
    return unit if count >= MOSTLY * len(cells) else None


def _could_be_unit(cell: str) -> bool:
    if len(cell) > _LONGEST_UNIT or _BAD_NUMBER.match(cell):
        return False
    return not is_number(cell) and not possible_dates(cell)


def is_units_row(row: Sequence[str], below: Sequence[Sequence[str]]) -> bool:
    """Whether a row holds no value, but only marks that the rows below it never have in the same column.

    A dash may also stand for a missing number, so it counts only if no number below is a dash.

    Args:
        row: The cells of a row just under the header.
        below: The cells of some rows of data.
    """
    filled = {index: cell.strip() for index, cell in enumerate(row) if cell.strip()}
    if not all(map(_could_be_unit, filled.values())):
        return False
    over_numbers = []
    over_text = []
    has_dashes_below = False
    for index, cell in filled.items():
        column = [cells[index].strip() for cells in below if index < len(cells)]
        if holds_numbers(column):
            over_numbers.append(cell)
            has_dashes_below |= any(map(_DASHES.fullmatch, column))
        elif is_missing(cell):
            continue
        elif cell in column:
            return False
        elif not _BRACKETED.fullmatch(cell) and not are_dates(column):
            over_text.append(cell)
    units = {cell for cell in over_numbers if not is_missing(cell)}
    if over_text:  # it may be a text with one bad label, or with the same word for each of its gaps
        return len(units) > 1
    if units:
        return True
    only_dashes = bool(over_numbers) and all(map(_DASHES.fullmatch, over_numbers))
    return only_dashes and not has_dashes_below
