"""Works out how a delimited text file is laid out: its separator, title, header and decimal mark.

The `csv` module splits the cells. Its `Sniffer` knows no titles, decimal commas or tables of one column.
The shares and counts in these rules were chosen by hand, to read what spreadsheets and corpora hold.
"""

import csv
import logging
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import dropwhile, islice, pairwise, takewhile
from pathlib import Path
from typing import NamedTuple

from bitwright.support.errors import InputError
from bitwright.tables.numbers import MOSTLY, is_missing, is_number, metric_names
from bitwright.tables.text import MAX_LINE, TextFile
from bitwright.tables.units import is_units_row

Record = str | list[str]
"""A row: its line if that has no quotes, since most rows never need splitting; otherwise its cells."""
Row = tuple[int, list[str]]

WHOLE_LINE = "\n"  # the separator of a table with one column
MAX_COLUMNS, _MAX_CELL_LINES, _MAX_TITLE_ROWS = 1_000_000, 100_000, 20
_MAX_UNITS_ROWS = 2
_YEAR = re.compile("(19|20)[0-9][0-9]")
_SAMPLE_LINES, _SAMPLE_CHARACTERS, _SAMPLE_CELLS = 1000, 1 << 20, 30_000


class Dialect(NamedTuple):
    separator: str
    names: list[str]  # empty strings if there is no header
    has_header: bool
    first_line: int  # no row of data starts before it
    decimal: str | None  # None where the file does not settle it
    units: list[Row]  # the rows between the header and the data


def split(record: Record, separator: str) -> list[str]:
    if not isinstance(record, str):
        return record
    return record.split() if separator == " " else record.split(separator)


def records(
    lines: Iterable[tuple[int, str]], separator: str, path: Path, empty: Record | None = None
) -> Iterator[tuple[int, Record]]:
    """The rows, each with the line on which it starts. One of empty cells is skipped, or is `empty`."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    source, ahead = iter(lines), deque[tuple[int, str]]()
    blank = f" \t\n\r\u00a0\x1a{separator}"
    delimiter = "\x1f" if separator == WHOLE_LINE else separator

    def peek(line: str) -> Iterator[str]:
        """A quoted cell may span lines. They stay `ahead`, in case the quote proves to be a stray one."""
        yield line
        yield from (text for _, text in ahead)
        for item in islice(source, _MAX_CELL_LINES - 1 - len(ahead)):
            ahead.append(item)
            yield item[1]

    while item := ahead.popleft() if ahead else next(source, None):
        number, line = item
        if '"' not in line:
            if line.strip(blank):
                yield number, line.rstrip("\n")
            elif empty and separator not in (" ", WHOLE_LINE) and separator in line:
                yield number, empty
            continue
        reader = csv.reader(peek(line), delimiter=delimiter, strict=True, skipinitialspace=True)
        try:
            cells, spanned = next(reader), reader.line_num - 1
            if spanned and separator == "\t" and len(cells) == line.count("\t") + 1 > 1:
                tabs = {text.count("\t") for _, text in islice(ahead, spanned)}
                if tabs == {line.count("\t")}:
                    raise csv.Error("each line is a whole row: two stray quotes only happened to pair up")
            for _ in range(spanned):
                ahead.popleft()
        except csv.Error:
            # Tab-separated corpora leave quotes unescaped, and people leave a space after a closing one.
            if separator in ("\t", WHOLE_LINE):
                cells = line.rstrip("\n").split(separator)
            elif line.count('"') % 2 == 0:
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            else:
                way_out = 'Close it, or write it as "".'
                raise InputError(f"{path}, row {number}: a quote opens and never closes. {way_out}") from None
        if "".join(cells).strip():
            yield number, cells
        elif empty:
            yield number, empty


def _sample(file: TextFile) -> list[tuple[int, str]]:
    sample, size = [], 0
    for item in islice(dropwhile(lambda item: not item[1].strip(), file), _SAMPLE_LINES):
        sample.append(item)
        if (size := size + len(item[1])) > _SAMPLE_CHARACTERS and len(sample) > 2 * _MAX_TITLE_ROWS:
            break
    return sample


def _rows(sample: list[tuple[int, str]], separator: str, path: Path) -> list[Row]:
    rows = []
    with suppress(InputError):  # the sample can end inside a quoted cell; a real fault is met again later
        for number, record in records(sample, separator, path):
            rows.append((number, split(record, separator)))
    return [row for row in rows if row[1]]


def _usual_width(rows: list[Row]) -> tuple[int, int]:
    """The commonest number of cells in a row, and how many rows have it."""
    counts = Counter(len(cells) for _, cells in rows)
    return max(counts.items(), key=lambda item: (item[1], item[0]), default=(1, 0))


def _looks_like_name(cell: str) -> bool:
    text = cell.strip()
    return len(text) <= 60 and len(text.split()) <= 4 and not text.endswith((".", "!", ","))


def _is_one_column(rows: list[Row], share: float, sample: list[tuple[int, str]]) -> bool:
    """Whether the commas that split `share` of these rows alike are decimal commas, or are in sentences."""
    lone = [len(cells) == 1 for _, cells in rows]
    mixed = any(lone[lone.index(False) if lone[0] else _MAX_TITLE_ROWS :])
    prose = mixed and share < 0.9 and any(", " in text for _, text in sample)
    return prose or (any(lone) and all(is_number(",".join(cells)) for _, cells in rows[lone[0] :]))


def _choose_separator(sample: list[tuple[int, str]], path: Path) -> str:
    best, best_share = WHOLE_LINE, 0.0
    for separator in "\t;|,":  # the later ones are likelier to turn up inside cells, so they lose ties
        rows = _rows(sample, separator, path)
        width, count = _usual_width(rows)
        share = count / len(rows) if width > 1 else 0.0
        fits = share >= 0.5 and not (separator == "," and _is_one_column(rows, share, sample))
        if fits and share > best_share:
            best, best_share = separator, share
    if best == WHOLE_LINE:
        rows = _rows(sample, " ", path)
        width, count = _usual_width(rows)
        body = [cell for _, cells in rows[len(rows) // 2 :] for cell in cells][:_SAMPLE_CELLS]
        if width > 1 and count >= 0.7 * len(rows) and sum(map(is_number, body)) > 0.6 * len(body):
            return " "
    return best


def name_key(name: str) -> str:
    """What is left of a column's name when case and spacing are ignored."""
    return " ".join(name.split()).casefold()


def _words(cells: list[str]) -> int:
    return sum(bool(cell.strip()) and not is_number(cell) for cell in cells)


def _is_title(rows: list[Row], width: int) -> bool:
    """Whether the first of these rows stands above the table."""
    (number, cells), (next_number, following) = rows[:2]
    if width == 1:  # text above a gap and a name, or above the name of a column of numbers
        above_name = len(rows) > 2 and number + 1 < next_number == rows[2][0] - 1
        above_numbers = is_number(rows[-1][1][0]) and not is_number(following[0])
        return not is_number(cells[0]) and ((above_name and _looks_like_name(following[0])) or above_numbers)
    if not cells[0].strip() or is_number(cells[0]):
        return False
    filled, words = sum(bool(cell.strip()) for cell in cells), _words(following)
    names_below = any(_words(row) == width > _words(after) for (_, row), (_, after) in pairwise(rows[1:5]))
    if filled == 1:  # a title, unless it is a row of data like the next, with its other cells missing
        adjoins = len(cells) == width and next_number == number + 1
        return names_below or not (adjoins and words < width and _words(following[:1]))
    if len(cells) != width and (cells[0].startswith("#") or (words == width and len(cells) > width)):
        return filled != width
    if len(cells) < width and filled <= 3 and words > filled + 1:
        return True
    return filled < width and words == width and (names_below or filled * 2 <= width)


def _skip_titles(rows: list[Row], width: int) -> list[Row]:
    start, most = 0, min(_MAX_TITLE_ROWS, len(rows) - 1)
    while start < most and _is_title(rows[start : start + _MAX_TITLE_ROWS], width):
        start += 1
    return rows[start:]


def _counts_up(numbers: list[str], least: int) -> bool:
    runs = ([str(first + step) for step in range(len(numbers))] for first in (0, 1))
    return len(numbers) >= least and numbers in runs


def _is_header(rows: list[Row], path: Path) -> bool:
    (number, first), body = rows[0], [cells for _, cells in rows[1:]]
    texts = [cell.strip() for cell in first]
    counted = [text for text in texts if text]
    if _counts_up(counted, 3) and counted[0] == "0":  # pandas numbers the columns that have no names
        # Among whole numbers the same row is as likely to be data.
        others = [cell for cells in body[:20] for cell in cells]
        if len(counted) > 5 or not all(cell.strip().isdecimal() for cell in others):
            return True
    named, numbers, repeats = [], [], False
    for index, text in enumerate(texts):
        column = [row[index].strip() for row in body if index < len(row) and not is_missing(row[index])]
        if is_number(text):
            numbers.append(text)
        elif not is_missing(text):
            repeats |= text in column
            if column and sum(map(is_number, column[:50])) >= MOSTLY * len(column[:50]):
                named.append(text)
    years_below = any(_YEAR.fullmatch(cell.strip()) for cells in body[:3] for cell in cells[1:])
    years = all(map(_YEAR.fullmatch, numbers)) and numbers == sorted(set(numbers)) and not years_below
    if named and len(numbers) >= len(named) and not years and not _counts_up(numbers, 2):
        raise InputError(
            f"{path}, row {number}, column {texts.index(named[0]) + 1}: {named[0][:40]!r} is not a number, "
            "but the row does not look like a header either. Correct the cell, or name every column."
        )
    if named or (years and len(numbers) > 1):
        return True
    return not numbers and not repeats and sum(map(_looks_like_name, counted)) * 2 > len(texts)


def _units_rows(body: list[Row]) -> list[Row]:
    """The first of the rows under a header, if they hold units. Some loggers write more than one."""
    below = [cells for _, cells in body[_MAX_UNITS_ROWS:] or body[-1:]]
    return list(takewhile(lambda row: is_units_row(row[1], below), body[:-1][:_MAX_UNITS_ROWS]))


def _decimal_mark(body: list[Row], separator: str) -> str | None:
    """A cell that is a number under just one mark is evidence for it. Without any, `1,234` is in doubt."""
    found = {cell: metric_names(cell) for _, cells in body for cell in cells if "," in cell or "." in cell}
    marks = {mark for values in found.values() if len(values) == 1 for mark in values}
    if not marks and separator != ";" and not any("," in cell and found[cell] for cell in found):
        return "."
    return marks.pop() if len(marks) == 1 else None


def sniff(file: TextFile, header: bool | None, expect: Sequence[str]) -> Dialect:
    """Judge the dialect from the file's first lines."""
    path, sample = file.path, _sample(file)
    declared = re.fullmatch(r'"?sep=([,;|\t:])"?\s*', sample[0][1], re.IGNORECASE) if sample else None
    sample = sample[1:] if declared else sample
    separator = declared[1] if declared else _choose_separator(sample, path)
    rows = _rows(sample, separator, path)
    if not rows:
        next(records(sample, separator, path), None)
        raise InputError(f"{path} has no rows. Check that it is the right file.")
    (width, _), top_line = _usual_width(rows), rows[0][0]
    if width > MAX_COLUMNS:
        raise InputError(f"{path} has {width:,} columns, and the limit is {MAX_COLUMNS:,}. Drop some.")
    rows = rows[: max(2 * _MAX_TITLE_ROWS, _SAMPLE_CELLS // width)]
    wanted = {name_key(name) for name in expect if not name.strip().lstrip("-").isdecimal()}
    top = enumerate(cells for _, cells in rows[: _MAX_TITLE_ROWS + 1])
    holders = [at for at, cells in top if len(cells) * 2 > width and wanted <= set(map(name_key, cells))]
    if wanted and holders and header is not False:
        rows, header = rows[holders[0] :], True
    else:
        rows = _skip_titles(rows, width)
        header = _is_header(rows, path) if header is None else header
    number, first = rows[0]
    if titled := number > top_line:
        logging.getLogger(__name__).info("Left out what stands above row %d of %s, as a title.", number, path)
    width = max(width, len(first)) if header else width
    while width > 1 and not any(cells[width - 1 : width] and cells[width - 1].strip() for _, cells in rows):
        if not header and width == _usual_width(rows)[0] - 1:
            break
        width -= 1  # a separator at the end of every row
    names = ((first if header else []) + [""] * width)[:width]
    first_line = number + header if header or titled else sample[0][0]
    units = _units_rows(rows[1:]) if header else []
    if units:
        first_line = units[-1][0] + 1
    decimal = _decimal_mark(rows[header + len(units) :], separator)
    return Dialect(separator, names, header, first_line, decimal, units)
