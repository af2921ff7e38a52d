"""Works out how a delimited text file is laid out: its separator, title, header and decimal mark.

The `Sniffer` of the `csv` module knows no titles, decimal commas or tables of one column.
The shares and counts in these rules were set by hand, to read what spreadsheets and corpora hold.
"""

import logging
import re
from collections.abc import Sequence
from itertools import dropwhile, islice, takewhile
from pathlib import Path
from typing import NamedTuple

from bitwright.support.errors import InputError
from bitwright.tables.header import MAX_TITLE_ROWS, find_named_header, is_header, without_titles
from bitwright.tables.numbers import is_number, possible_numbers
from bitwright.tables.splitting import WHOLE_LINE, Row, cells_of, records, rows_of_sample, usual_width
from bitwright.tables.text import Line, TextFile
from bitwright.tables.units import is_units_row

MAX_COLUMNS = 1_000_000
"""The most columns of a table that is read from text."""
# The most lines that the layout is inferred from.
_SAMPLE_LINES = 1000
# Long lines end that sample once it has so many characters.
_SAMPLE_CHARACTERS = 1 << 20
# The most cells of the sample that are parsed as numbers.
_SAMPLE_CELLS = 30_000
# The lines that the sample keeps however long they are, so that data follows the titles.
_LEAST_SAMPLE_LINES = 2 * MAX_TITLE_ROWS
# The share of the rows that a separator must split alike.
_SEPARATOR_SHARE = 0.5
# The share that commas must split alike, where some rows have none and the text has sentences.
_COMMA_SHARE_IN_PROSE = 0.9
# The share that spaces must split alike.
_SPACE_SHARE = 0.7
# Spaces separate columns only if over this share of the cells that they give are numbers.
_NUMBERS_BETWEEN_SPACES = 0.6
# The most rows of units under a header. Some loggers write more than one.
_MAX_UNITS_ROWS = 2

_SEPARATORS = "\t;|,"  # the later ones are likelier to turn up inside cells, so they lose ties
_DECLARED_SEPARATOR = re.compile(r'"?sep=([,;|\t:])"?\s*', re.IGNORECASE)  # a first line that Excel obeys


class Dialect(NamedTuple):
    """The layout of a delimited text file.

    Attributes:
        separator: One character, or `WHOLE_LINE`.
        names: One for each column. They are empty strings if there is no header.
        has_header: Whether a row names the columns.
        first_line: No row of data starts before this line.
        decimal: The decimal mark, or None where the file does not settle it.
        units: The rows between the header and the data.
    """

    separator: str
    names: list[str]
    has_header: bool
    first_line: int
    decimal: str | None
    units: list[Row]


def _first_lines(file: TextFile) -> list[Line]:
    sample = []
    characters = 0
    from_first_text = dropwhile(lambda line: not line[1].strip(), file)
    for number, text in islice(from_first_text, _SAMPLE_LINES):
        sample.append((number, text))
        characters += len(text)
        if characters > _SAMPLE_CHARACTERS and len(sample) > _LEAST_SAMPLE_LINES:
            break
    return sample


def _commas_are_in_sentences(rows: Sequence[Row], share: float, sample: Sequence[Line]) -> bool:
    """Whether commas that split `share` of the rows alike are punctuation in a table of one column."""
    is_unsplit = [len(row.cells) == 1 for row in rows]
    # Unsplit rows at the top may be titles, or the column's name.
    start = is_unsplit.index(False) if is_unsplit[0] else MAX_TITLE_ROWS
    if share >= _COMMA_SHARE_IN_PROSE or not any(is_unsplit[start:]):
        return False
    return any(", " in text for _, text in sample)


def _commas_are_decimal_marks(rows: Sequence[Row]) -> bool:
    """Whether some rows have no comma, and every row is one number, but for the column's name."""
    if all(len(row.cells) > 1 for row in rows):
        return False
    body = rows[1:] if len(rows[0].cells) == 1 else rows
    return all(is_number(",".join(row.cells)) for row in body)


def _share_split_alike(sample: Sequence[Line], separator: str, path: Path) -> float:
    """Return the share of rows that a separator splits into the usual number of cells, or 0 if unfit."""
    rows = rows_of_sample(sample, separator, path)
    width, count = usual_width(rows)
    if width == 1:
        return 0.0
    share = count / len(rows)
    if share < _SEPARATOR_SHARE:
        return 0.0
    if separator == "," and (
        _commas_are_in_sentences(rows, share, sample) or _commas_are_decimal_marks(rows)
    ):
        return 0.0
    return share


def _is_numbers_between_spaces(sample: Sequence[Line], path: Path) -> bool:
    rows = rows_of_sample(sample, " ", path)
    width, count = usual_width(rows)
    if width == 1 or count < _SPACE_SHARE * len(rows):
        return False
    cells = cells_of(rows[len(rows) // 2 :])[:_SAMPLE_CELLS]
    return sum(map(is_number, cells)) > _NUMBERS_BETWEEN_SPACES * len(cells)


def _choose_separator(sample: Sequence[Line], path: Path) -> str:
    shares = {separator: _share_split_alike(sample, separator, path) for separator in _SEPARATORS}
    best = max(shares, key=lambda separator: shares[separator])
    if shares[best] > 0:
        return best
    return " " if _is_numbers_between_spaces(sample, path) else WHOLE_LINE


def _find_separator(sample: list[Line], path: Path) -> tuple[str, list[Line]]:
    """Return the separator, and the sample without a first line that declares it."""
    if sample:
        _, first_text = sample[0]
        declared = _DECLARED_SEPARATOR.fullmatch(first_text)
        if declared:
            return declared[1], sample[1:]
    return _choose_separator(sample, path), sample


def _find_top(
    rows: list[Row], width: int, header: bool | None, expect: Sequence[str], path: Path
) -> tuple[list[Row], bool]:
    """Return the rows from the table's first, and whether that is a header."""
    named_header = find_named_header(rows, width, expect)
    if named_header is not None and header is not False:
        return rows[named_header:], True
    rows = without_titles(rows, width)
    if header is None:
        header = is_header(rows, path)
    return rows, header


def _is_empty_column(rows: Sequence[Row], index: int) -> bool:
    return not any(index < len(row.cells) and row.cells[index].strip() for row in rows)


def _column_names(rows: Sequence[Row], width: int, has_header: bool) -> list[str]:
    """Name each column, but for the empty ones that a separator at the end of every row makes."""
    names = rows[0].cells if has_header else []
    width = max(width, len(names))
    while width > 1 and _is_empty_column(rows, width - 1):
        if not has_header and width == usual_width(rows)[0] - 1:
            break  # without a header, only one is dropped
        width -= 1
    padded = names + [""] * width
    return padded[:width]


def _units_rows(body: list[Row]) -> list[Row]:
    """Return the first of the rows under a header, if they hold units. The last row is always data."""
    data_rows = body[_MAX_UNITS_ROWS:] or body[-1:]
    data_cells = [row.cells for row in data_rows]
    candidates = body[:-1][:_MAX_UNITS_ROWS]
    return list(takewhile(lambda row: is_units_row(row.cells, data_cells), candidates))


def _decimal_mark(body: Sequence[Row], separator: str) -> str | None:
    """A cell that is a number under just one mark is evidence for it. Without any, `1,234` is ambiguous."""
    proven_marks: set[str] = set()
    has_number_with_comma = False
    for cell in cells_of(body):
        if "," not in cell and "." not in cell:
            continue
        by_mark = possible_numbers(cell)
        if len(by_mark) == 1:
            proven_marks.update(by_mark)
        if by_mark and "," in cell:
            has_number_with_comma = True
    if len(proven_marks) == 1:
        return proven_marks.pop()
    if proven_marks or has_number_with_comma or separator == ";":
        return None
    return "."


def sniff(file: TextFile, header: bool | None, expect: Sequence[str]) -> Dialect:
    """Infer a file's dialect from its first lines.

    Args:
        file: The delimited text.
        header: Whether it has a row of names, or None to infer that too.
        expect: The column names that the user gave. A row near the top that holds them is the header.

    Raises:
        InputError: The file has no rows or too many columns, or its first row is neither names nor data.
    """
    path = file.path
    separator, sample = _find_separator(_first_lines(file), path)
    rows = rows_of_sample(sample, separator, path)
    if not rows:
        next(records(sample, separator, path), None)  # which raises, if an open quote is the cause
        raise InputError(f"{path} has no rows. Check that it is the right file.")
    width, _ = usual_width(rows)
    if width > MAX_COLUMNS:
        raise InputError(f"{path} has {width:,} columns, and the limit is {MAX_COLUMNS:,}. Drop some.")
    rows = rows[: max(_LEAST_SAMPLE_LINES, _SAMPLE_CELLS // width)]

    table_rows, has_header = _find_top(rows, width, header, expect, path)
    first_line, _ = sample[0]
    if table_rows[0].line > rows[0].line:
        first_line = table_rows[0].line
        message = "Left out what stands above row %d of %s, as a title."
        logging.getLogger(__name__).info(message, first_line, path)

    body = table_rows
    units = []
    if has_header:
        units = _units_rows(table_rows[1:])
        first_line = table_rows[len(units)].line + 1
        body = table_rows[1 + len(units) :]
    names = _column_names(table_rows, width, has_header)
    return Dialect(separator, names, has_header, first_line, _decimal_mark(body, separator), units)
