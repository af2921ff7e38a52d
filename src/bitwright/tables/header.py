"""Tells apart the rows at the top of a delimited file: titles, the header, and the data.

The counts in these rules were set by hand, to read what spreadsheets and corpora hold.
"""

import re
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from bitwright.support.errors import InputError
from bitwright.tables.numbers import holds_numbers, is_missing, is_number
from bitwright.tables.splitting import Row, cells_of

MAX_TITLE_ROWS = 20
"""The most rows that may stand above the header."""
# The most characters of a cell that looks like a column's name.
_LONGEST_NAME = 60
# The most words of such a cell.
_MOST_WORDS_IN_NAME = 4
# The rows under a possible title in which a header is looked for.
_ROWS_BELOW_TITLE = 4
# The most filled cells of a short row that counts as a title, such as "Exported, 2024-05-01".
_MOST_CELLS_IN_TITLE = 3
# The fewest cells 0, 1, 2, ... that are taken for the numbers that pandas gives to columns without names.
_LEAST_NUMBERED_COLUMNS = 3
# Up to so many such cells are as likely to be data, if the rows below hold only whole numbers.
_MOST_NUMBERED_BY_CHANCE = 5
# The rows below that are checked for that.
_ROWS_CHECKED_FOR_WHOLE_NUMBERS = 20
# The rows under a row of years in which another year shows that years are data.
_ROWS_CHECKED_FOR_YEARS = 3

_YEAR = re.compile("(19|20)[0-9][0-9]")


def name_key(name: str) -> str:
    """Return what is left of a column's name when case and spacing are ignored."""
    return " ".join(name.split()).casefold()


def find_named_header(rows: Sequence[Row], width: int, expect: Sequence[str]) -> int | None:
    """Find the first row near the top that holds all the column names that the user gave.

    Args:
        rows: The file's first rows.
        width: Their usual number of cells. The header has more than half as many.
        expect: The user's columns. Those given by position are ignored.

    Returns:
        Its index in `rows`. None if there is none, or no name was given.
    """
    wanted = {name_key(name) for name in expect if not name.strip().lstrip("-").isdecimal()}
    if not wanted:
        return None
    for index, row in enumerate(rows[: MAX_TITLE_ROWS + 1]):
        if len(row.cells) * 2 > width and wanted <= set(map(name_key, row.cells)):
            return index
    return None


def _looks_like_name(cell: str) -> bool:
    text = cell.strip()
    is_short = len(text) <= _LONGEST_NAME and len(text.split()) <= _MOST_WORDS_IN_NAME
    return is_short and not text.endswith((".", "!", ","))


def _is_text(cell: str) -> bool:
    return bool(cell.strip()) and not is_number(cell)


def _count_text(row: Row) -> int:
    return sum(map(_is_text, row.cells))


def _is_title_of_one_column(rows: Sequence[Row]) -> bool:
    """Whether the first row is text above a gap and a name, or above the name of a column of numbers."""
    first, second = rows[:2]
    if is_number(first.cells[0]):
        return False
    has_gap_below = first.line + 1 < second.line
    second_adjoins_third = len(rows) > 2 and second.line + 1 == rows[2].line
    if has_gap_below and second_adjoins_third and _looks_like_name(second.cells[0]):
        return True
    return is_number(rows[-1].cells[0]) and not is_number(second.cells[0])


def _has_header_below(rows: Sequence[Row], width: int) -> bool:
    """Whether a row soon after the first is all text, and the row after that is not."""
    text_counts = [_count_text(row) for row in rows[1 : 1 + _ROWS_BELOW_TITLE]]
    return any(upper == width and lower < width for upper, lower in pairwise(text_counts))


def _is_title(rows: Sequence[Row], width: int) -> bool:
    """Whether the first of these rows, which are at least two, stands above the table."""
    if width == 1:
        return _is_title_of_one_column(rows)
    first, second = rows[:2]
    if not _is_text(first.cells[0]):
        return False
    cells = len(first.cells)
    filled = len([cell for cell in first.cells if cell.strip()])
    text_below = _count_text(second)
    second_is_all_text = text_below == width

    if filled == 1:  # a title, unless it is a row of data like the next, with its other cells missing
        adjoins = cells == width and second.line == first.line + 1
        is_like_next = adjoins and text_below < width and _is_text(second.cells[0])
        return _has_header_below(rows, width) or not is_like_next
    is_comment = cells != width and first.cells[0].startswith("#")
    is_sentence_above_header = cells > width and second_is_all_text
    if is_comment or is_sentence_above_header:
        return filled != width
    if cells < width and filled <= _MOST_CELLS_IN_TITLE and text_below > filled + 1:
        return True
    if filled >= width or not second_is_all_text:
        return False
    return _has_header_below(rows, width) or filled * 2 <= width


def without_titles(rows: list[Row], width: int) -> list[Row]:
    """Leave out the rows that stand above a table of `width` columns. At least one row remains."""
    most = min(MAX_TITLE_ROWS, len(rows) - 1)
    titles = 0
    while titles < most and _is_title(rows[titles : titles + MAX_TITLE_ROWS], width):
        titles += 1
    return rows[titles:]


def _counts_up(numbers: list[str], start: int) -> bool:
    return numbers == [str(start + step) for step in range(len(numbers))]


def _are_pandas_column_numbers(filled: list[str], body: Sequence[Row]) -> bool:
    if len(filled) < _LEAST_NUMBERED_COLUMNS or not _counts_up(filled, 0):
        return False
    if len(filled) > _MOST_NUMBERED_BY_CHANCE:
        return True
    cells_below = cells_of(body[:_ROWS_CHECKED_FOR_WHOLE_NUMBERS])
    return not all(cell.strip().isdecimal() for cell in cells_below)


def _are_years_as_names(numbers: list[str], body: Sequence[Row]) -> bool:
    """Whether the numbers are rising years, and the rows below have years in their first column at most."""
    if not all(map(_YEAR.fullmatch, numbers)) or numbers != sorted(set(numbers)):
        return False
    for row in body[:_ROWS_CHECKED_FOR_YEARS]:
        if any(_YEAR.fullmatch(cell.strip()) for cell in row.cells[1:]):
            return False
    return True


def is_header(rows: Sequence[Row], path: Path) -> bool:
    """Decide whether the first row names the columns.

    Args:
        rows: The file's first rows, without its titles.
        path: The file, for messages.

    Raises:
        InputError: The row is mostly numbers, but has text above a column of numbers.
    """
    first, *body = rows
    cells = [cell.strip() for cell in first.cells]
    filled = [cell for cell in cells if cell]
    if _are_pandas_column_numbers(filled, body):
        return True

    numbers = []
    text_above_numbers = []
    recurs_below = False
    for index, cell in enumerate(cells):
        if is_number(cell):
            numbers.append(cell)
        elif not is_missing(cell):
            column = [row.cells[index].strip() for row in body if index < len(row.cells)]
            recurs_below |= cell in column
            if holds_numbers(column):
                text_above_numbers.append(cell)

    are_years = _are_years_as_names(numbers, body)
    if text_above_numbers:
        are_column_numbers = len(numbers) > 1 and (_counts_up(numbers, 0) or _counts_up(numbers, 1))
        if len(numbers) < len(text_above_numbers) or are_years or are_column_numbers:
            return True
        culprit = text_above_numbers[0]
        raise InputError(
            f"{path}, row {first.line}, column {cells.index(culprit) + 1}: {culprit[:40]!r} is not a number, "
            "but the row does not look like a header either. Correct the cell, or name every column."
        )
    if numbers:
        return are_years and len(numbers) > 1
    return not recurs_below and sum(map(_looks_like_name, filled)) * 2 > len(cells)
