"""Splits delimited text into rows and cells. The `csv` module reads the rows that have quotes."""

import csv
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from bitwright.support.errors import InputError
from bitwright.tables.text import MAX_LINE, Line

Record = str | list[str]
"""A row: its line if that has no quotes, since most rows never need splitting; otherwise its cells."""

WHOLE_LINE = "\n"
"""The separator of a table with one column."""
# The most lines that a quoted cell may span, which bounds the cost of a stray quote. Set by hand.
_MAX_CELL_LINES = 100_000
_BLANKS = " \t\n\r\u00a0\x1a"  # the last is the end-of-file mark of DOS
_UNUSED_DELIMITER = "\x1f"  # what `csv` is told to split on, where there is one column


class Row(NamedTuple):
    """A row's cells, and the number of the line on which it starts."""

    line: int
    cells: list[str]


def split(record: Record, separator: str) -> list[str]:
    """Return a row's cells. A separator of one space stands for any run of white space."""
    if not isinstance(record, str):
        return record
    if separator == " ":
        return record.split()
    return record.split(separator)


def _peek(line: str, ahead: deque[Line], source: Iterator[Line]) -> Iterator[str]:
    """Yield a line and those after it. They stay `ahead`, in case its quote proves to be a stray one."""
    yield line
    for _, text in ahead:
        yield text
    for number, text in islice(source, _MAX_CELL_LINES - 1 - len(ahead)):
        ahead.append((number, text))
        yield text


def _are_whole_rows(line: str, cells: list[str], following: Iterable[Line]) -> bool:
    """Whether each of the lines that `csv` joined is a whole row, so that two stray quotes just paired up."""
    tabs = line.count("\t")
    return tabs > 0 and len(cells) == tabs + 1 and all(text.count("\t") == tabs for _, text in following)


def _quoted_cells(line: str, separator: str, ahead: deque[Line], source: Iterator[Line]) -> list[str] | None:
    """Read the row that starts on a line with quotes, and use up the later lines that it spans.

    Returns:
        Its cells, or None if a quote opens and never closes.
    """
    delimiter = _UNUSED_DELIMITER if separator == WHOLE_LINE else separator
    reader = csv.reader(_peek(line, ahead, source), delimiter=delimiter, strict=True, skipinitialspace=True)
    try:
        cells = next(reader)
    except csv.Error:
        return _cells_with_stray_quotes(line, separator)
    later_lines = reader.line_num - 1
    if later_lines and separator == "\t" and _are_whole_rows(line, cells, islice(ahead, later_lines)):
        return _cells_with_stray_quotes(line, separator)
    for _ in range(later_lines):
        ahead.popleft()
    return cells


def _cells_with_stray_quotes(line: str, separator: str) -> list[str] | None:
    if separator in ("\t", WHOLE_LINE):  # corpora leave quotes unescaped
        return line.rstrip("\n").split(separator)
    if line.count('"') % 2 == 0:  # people leave a space after a closing quote
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    return None


def records(
    lines: Iterable[Line], separator: str, path: Path, empty: Record | None = None
) -> Iterator[tuple[int, Record]]:
    """Yield each row, after the number of the line on which it starts.

    Args:
        lines: The numbered lines.
        separator: One character, or `WHOLE_LINE`.
        path: The file, for messages.
        empty: What to yield for a row of empty cells. By default it is skipped, as a blank line always is.

    Raises:
        InputError: A quote opens and never closes.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    source = iter(lines)
    ahead: deque[Line] = deque()
    blanks = _BLANKS + separator
    while True:
        numbered_line = ahead.popleft() if ahead else next(source, None)
        if numbered_line is None:
            return
        number, line = numbered_line
        if '"' not in line:
            if line.strip(blanks):
                yield number, line.rstrip("\n")
            elif empty and separator not in (" ", WHOLE_LINE) and separator in line:
                yield number, empty
            continue
        cells = _quoted_cells(line, separator, ahead, source)
        if cells is None:
            raise InputError(
                f'{path}, row {number}: a quote opens and never closes. Close it, or write it as "".'
            )
        if "".join(cells).strip():
            yield number, cells
        elif empty:
            yield number, empty


def rows_of_sample(sample: Sequence[Line], separator: str, path: Path) -> list[Row]:
    """Split a file's first lines into rows, up to any quote that does not close."""
    rows = []
    with suppress(InputError):  # the sample can end inside a quoted cell; a real fault is met again later
        for number, record in records(sample, separator, path):
            cells = split(record, separator)
            if cells:
                rows.append(Row(number, cells))
    return rows


def usual_width(rows: Sequence[Row]) -> tuple[int, int]:
    """Return the commonest number of cells in a row, the greater if two tie, and how many rows have it."""
    counts = Counter(len(row.cells) for row in rows)
    width = max(counts, key=lambda width: (counts[width], width), default=1)
    return width, counts[width]


def cells_of(rows: Iterable[Row]) -> list[str]:
    """Return the cells of all these rows, in one list."""
    cells = []
    for row in rows:
        cells += row.cells
    return cells
