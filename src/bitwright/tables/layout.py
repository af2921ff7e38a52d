"""Works out how a delimited text file is laid out: its separator, title, header and decimal mark."""

import csv
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise
from pathlib import Path

from bitwright.errors import InputError
from bitwright.tables.numbers import decimal_marks, is_missing, is_number
from bitwright.tables.text import MAX_LINE

Record = str | list[str]
"""A row: its line if that has no quotes, since most rows never need splitting; otherwise its cells."""
Row = tuple[int, list[str]]

WHOLE_LINE = "\n"
"""The separator of a table with one column."""
MAX_COLUMNS = 1_000_000
_MAX_CELL_LINES = 100_000
_MAX_TITLE_ROWS = 20
_YEAR = re.compile("(19|20)[0-9][0-9]")
_SAMPLE_LINES, _SAMPLE_CHARACTERS, _SAMPLE_CELLS = 1000, 1 << 20, 30_000


@dataclass(frozen=True)
class Layout:
    separator: str
    names: tuple[str, ...] | None
    width: int
    first_line: int
    """No row of data starts before this line."""
    decimal: str | None
    """None where the file does not settle it."""


def split(record: Record, separator: str) -> list[str]:
    if not isinstance(record, str):
        return record
    return record.split() if separator == " " else record.split(separator)


def records(lines: Iterable[tuple[int, str]], separator: str, path: Path) -> Iterator[tuple[int, Record]]:
    """The rows that are not empty, each with the line on which it starts."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    source = iter(lines)
    again: deque[tuple[int, str]] = deque()
    taken: list[tuple[int, str]] = []
    blank = f" \t\n\r\u00a0\x1a{separator}"
    delimiter = "\x1f" if separator == WHOLE_LINE else separator

    def feed() -> Iterator[str]:
        yield taken[0][1]
        while len(taken) < _MAX_CELL_LINES and (more := again.popleft() if again else next(source, None)):
            taken.append(more)
            yield more[1]

    while item := again.popleft() if again else next(source, None):
        number, line = item
        if '"' not in line:
            if line.strip(blank):
                yield number, line.rstrip("\n")
            continue
        taken[:] = [item]
        try:
            cells = next(csv.reader(feed(), delimiter=delimiter, strict=True, skipinitialspace=True))
        except csv.Error:
            again.extendleft(reversed(taken[1:]))
            # Tab-separated corpora leave quotes unescaped, and people leave a space after a closing one.
            if separator in ("\t", WHOLE_LINE):
                cells = line.rstrip("\n").split(separator)
            elif line.count('"') % 2 == 0:
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            else:
                raise InputError(
                    f'{path}, row {number}: a quote opens and never closes. Close it, or write it as "".'
                ) from None
        else:
            if separator == "\t" and len(taken) > 1 and len(cells) == line.count("\t") + 1 > 1:
                counts = {text.count("\t") for _, text in taken}
                if len(counts) == 1:  # each line is a whole row: two stray quotes only happened to pair up
                    again.extendleft(reversed(taken[1:]))
                    cells = line.rstrip("\n").split(separator)
        if any(cell.strip() for cell in cells):
            yield number, cells


def _sample(lines: Iterable[tuple[int, str]]) -> list[tuple[int, str]]:
    sample: list[tuple[int, str]] = []
    size = 0
    for item in lines:
        if sample or item[1].strip():
            sample.append(item)
            size += len(item[1])
        if len(sample) >= _SAMPLE_LINES or (size > _SAMPLE_CHARACTERS and len(sample) > 2 * _MAX_TITLE_ROWS):
            break
    return sample


def _rows(sample: list[tuple[int, str]], separator: str, path: Path) -> list[Row]:
    rows = []
    try:
        for number, record in records(sample, separator, path):
            rows.append((number, split(record, separator)))
    except InputError:  # the sample can end inside a quoted cell; a real fault is met again when reading
        pass
    return [row for row in rows if row[1]]


def _usual_width(rows: list[Row]) -> tuple[int, int]:
    """The commonest number of cells in a row, and how many rows have it."""
    counts = Counter(len(cells) for _, cells in rows)
    return max(counts.items(), key=lambda item: (item[1], item[0]), default=(1, 0))


def _looks_like_name(cell: str) -> bool:
    text = cell.strip()
    return len(text) <= 60 and len(text.split()) <= 4 and not text.endswith((".", "!", ","))


def _choose_separator(sample: list[tuple[int, str]], path: Path) -> str:
    best, best_share = WHOLE_LINE, 0.0
    for separator in "\t;|,":  # the later ones are likelier to turn up inside cells, so they lose ties
        rows = _rows(sample, separator, path)
        width, count = _usual_width(rows)
        if width < 2:
            continue
        share = count / len(rows)
        lone = [cells for _, cells in rows if len(cells) == 1]
        if separator == "," and lone:
            whole = [",".join(cells) for _, cells in rows]
            first_lone = len(rows[0][1]) == 1
            below = rows[next(index for index, row in enumerate(rows) if row[1][1:]) :]
            mixed = any(len(cells) == 1 for _, cells in below[0 if first_lone else _MAX_TITLE_ROWS :])
            prose = mixed and share < 0.9 and any(", " in text for _, text in sample)
            if prose or all(map(is_number, whole[first_lone:])):
                continue  # one column, of decimal commas or of sentences
        if share >= 0.5 and share > best_share:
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


def _is_title_of_one_column(rows: list[Row]) -> bool:
    """Text above a gap and a name, or above the name of a column of numbers."""
    numbers = [is_number(cells[0]) for _, cells in rows]
    gap = len(rows) > 2 and rows[0][0] + 1 < rows[1][0] == rows[2][0] - 1
    return not numbers[0] and ((gap and _looks_like_name(rows[1][1][0])) or (numbers[-1] and not numbers[1]))


def _is_title(rows: list[Row], width: int) -> bool:
    """Whether the first of these rows stands above the table."""
    if width == 1:
        return _is_title_of_one_column(rows)
    (number, cells), (next_number, following) = rows[:2]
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
    for start in range(min(_MAX_TITLE_ROWS, len(rows) - 1)):
        if not _is_title(rows[start : start + _MAX_TITLE_ROWS], width):
            return rows[start:]
    return rows[min(_MAX_TITLE_ROWS, len(rows) - 1) :]


def _counts_up(numbers: list[str], least: int) -> bool:
    runs = ([str(first + step) for step in range(len(numbers))] for first in (0, 1))
    return len(numbers) >= least and numbers in runs


def _has_years(body: list[list[str]]) -> bool:
    return any(_YEAR.fullmatch(cell.strip()) for cells in body[:3] for cell in cells[1:])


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
        column = [
            cells[index].strip() for cells in body if index < len(cells) and not is_missing(cells[index])
        ]
        if is_number(text):
            numbers.append(text)
        elif not is_missing(text):
            repeats |= text in column
            if column and sum(map(is_number, column[:50])) >= 0.7 * len(column[:50]):
                named.append(text)
    years = all(map(_YEAR.fullmatch, numbers)) and numbers == sorted(set(numbers)) and not _has_years(body)
    if named and len(numbers) >= len(named) and not years and not _counts_up(numbers, 2):
        raise InputError(
            f"{path}, row {number}, column {texts.index(named[0]) + 1}: {named[0][:40]!r} is not a number, "
            "but the row does not look like a header either. Correct the cell, or name every column."
        )
    if named or (years and len(numbers) > 1):
        return True
    return not numbers and not repeats and sum(map(_looks_like_name, counted)) * 2 > len(texts)


def find_layout(
    lines: Iterable[tuple[int, str]], path: Path, header: bool | None, expect: Sequence[str]
) -> Layout:
    """Judge the layout from the file's first lines."""
    sample = _sample(lines)
    declared = re.fullmatch(r'"?sep=([,;|\t:])"?\s*', sample[0][1], re.IGNORECASE) if sample else None
    sample = sample[1:] if declared else sample
    separator = declared[1] if declared else _choose_separator(sample, path)
    rows = _rows(sample, separator, path)
    if not rows:
        next(records(sample, separator, path), None)
        raise InputError(f"{path} has no rows. Check that it is the right file.")
    width, _ = _usual_width(rows)
    if width > MAX_COLUMNS:
        raise InputError(f"{path} has {width:,} columns, and the limit is {MAX_COLUMNS:,}. Drop some.")
    rows = rows[: max(2 * _MAX_TITLE_ROWS, _SAMPLE_CELLS // width)]
    wanted = {name_key(name) for name in expect if not name.strip().lstrip("-").isdecimal()}
    holders = (
        index
        for index, (_, cells) in enumerate(islice(rows, _MAX_TITLE_ROWS + 1))
        if wanted and header is not False and len(cells) * 2 > width and wanted <= set(map(name_key, cells))
    )
    if (start := next(holders, None)) is not None:
        rows, header = rows[start:], True
    else:
        rows = _skip_titles(rows, width)
        header = _is_header(rows, path) if header is None else header
    number, first = rows[0]
    body = rows[1:] if header else rows
    width = max(width, len(first)) if header else width
    while width > 1 and not any(cells[width - 1 : width] and cells[width - 1].strip() for _, cells in rows):
        if not header and width == _usual_width(rows)[0] - 1:
            break
        width -= 1  # a separator at the end of every row
    marks = decimal_marks(cell for _, cells in body for cell in cells)
    if not marks and separator != ";":
        marks = (
            {"."}
            if not any("," in cell and is_number(cell) for _, cells in body for cell in cells)
            else marks
        )
    decimal = next(iter(marks)) if len(marks) == 1 else None
    names = tuple(" ".join(cell.split()) for cell in (first + [""] * width)[:width]) if header else None
    return Layout(separator, names, width, number + header, decimal)
