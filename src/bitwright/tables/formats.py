"""Opens a table as people save it: delimited text, JSON lines or Parquet."""

import json
import logging
import math
import re
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import dropwhile, islice, takewhile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bitwright.support.errors import InputError
from bitwright.tables.dialect import MAX_COLUMNS, Record, records, sniff, split
from bitwright.tables.numbers import is_missing, is_number, metric_names, parse_number
from bitwright.tables.table import Chunk, Table
from bitwright.tables.text import TextFile

_JSON_LINES, _PARQUET = (".jsonl", ".ndjson"), (".parquet", ".pq")
SUFFIXES = (".csv", ".tsv", ".tab", *_JSON_LINES, *_PARQUET)
_CHUNK_CHARACTERS = 1 << 24  # by hand: bounds the memory of rows of long texts
_UNNAMED = re.compile(r"\s*(Unnamed: [0-9.]+)?\s*")  # as pandas writes its index, and reads it back
_TOTALS = ("total", "totals", "grand total", "sum")


def open_table(
    path: Path,
    header: bool | None = None,
    expect: Sequence[str] = (),
    encoding: str | None = None,
    keep_empty: bool = False,
) -> Table:
    """Find a table's format and layout. Any suffix but Parquet's and JSON lines' means delimited text.

    `header` says whether delimited text has a row of names; by default that is judged from the cells.
    Pass as `expect` the column names that the user gave: a row near the top that holds them is the header.
    With `keep_empty`, separators alone are a row. A blank line never is.
    """
    if path.suffix.lower() in _PARQUET:
        return _ParquetTable(path)
    file = TextFile(path, encoding)
    table = (
        _JsonTable(file)
        if path.suffix.lower() in _JSON_LINES
        else _DelimitedTable(file, header, expect, keep_empty)
    )
    table.notes = [*file.notes, *table.notes]
    return table


def _named(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(" ".join(name.split()) or f"column_{index}" for index, name in enumerate(names))


def _index_columns(names: Iterable[str]) -> int:
    return sum(1 for _ in takewhile(_UNNAMED.fullmatch, names))


def _units_note(path: Path, number: int, cells: list[str]) -> str:
    shown = ", ".join([repr(cell.strip()) for cell in cells if cell.strip()][:4])
    return (
        f"Left out row {number} of {path} ({shown}) as a row of units. "
        "If it is data, leave its missing numbers empty."
    )


def _as_text(value: object) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, list | dict | bool):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)


@dataclass
class _TextChunk(Chunk):
    records: Sequence[Record]
    separator: str

    @cached_property
    def _cells(self) -> list[list[str]]:
        width, rows = len(self.table.names), [split(record, self.separator) for record in self.records]
        for number, cells in zip(self.lines, rows, strict=True):
            if len(cells) != width and (len(cells) < width or "".join(cells[width:]).strip()):
                fix = "Add the missing cells" if len(cells) < width else "Quote cells that hold the separator"
                raise InputError(
                    f"{self.table.path}, row {number} has {len(cells)} cell(s), but the table has {width} "
                    f"columns, separated by {self.separator!r}. {fix}, or remove the row."
                )
        return rows

    def text(self, column: int) -> list[str]:
        return [cells[column].strip() for cells in self._cells]

    def numbers(self, columns: Sequence[int]) -> NDArray[np.float64]:
        separator, gaps = self.separator, len(self.table.names) - 1
        lines = [line for line in self.records if isinstance(line, str) and line.count(separator) == gaps]
        if columns and gaps and len(lines) == len(self) and separator != " " and self.table.decimal == ".":
            with suppress(ValueError):  # NumPy's parser is several times faster, where every cell suits it
                return np.loadtxt(lines, delimiter=separator, usecols=columns, comments=None, ndmin=2)
        return super().numbers(columns)


class _TextTable(Table):
    separator = ","

    @abstractmethod
    def _rows(self) -> Iterator[tuple[int, Record]]: ...

    def _chunks(self, start: int, stop: int | None, size: int) -> Iterator[Chunk]:
        lines, rows, characters = [], [], 0
        for number, record in islice(self._rows(), start, stop):
            lines.append(number)
            rows.append(record)
            characters += len(record) if isinstance(record, str) else sum(map(len, record))
            if len(rows) == size or characters > _CHUNK_CHARACTERS:
                yield _TextChunk(self, start, lines, rows, self.separator)
                start, lines, rows, characters = start + len(rows), [], [], 0
        if rows:
            yield _TextChunk(self, start, lines, rows, self.separator)

    def count_rows(self) -> int:
        return sum(1 for _ in self._rows())


class _DelimitedTable(_TextTable):
    def __init__(self, file: TextFile, header: bool | None, expect: Sequence[str], keep_empty: bool) -> None:
        self.path, self._file = file.path, file
        dialect = sniff(file, header, expect)
        self.separator = dialect.separator
        self.has_header = dialect.has_header
        self.decimal = dialect.decimal
        self.names = _named(dialect.names)
        self.index_columns = _index_columns(dialect.names) if self.has_header else 0
        self.notes = [_units_note(self.path, *row) for row in dialect.units]
        self._first_line = dialect.first_line
        self._empty = [""] * len(self.names) if keep_empty else None

    def _records(self) -> Iterator[tuple[int, Record]]:
        rows = records(self._file, self.separator, self.path, self._empty)
        return dropwhile(lambda row: row[0] < self._first_line, rows)

    def _rows(self) -> Iterator[tuple[int, Record]]:
        last = None
        for row in self._records():
            if last:
                yield last
            last = row
        if last and self._is_total(last[0], split(last[1], self.separator)):
            logging.getLogger(__name__).info("Left out row %d of %s, which is a total.", last[0], self.path)
        elif last:
            yield last

    def _is_total(self, number: int, cells: list[str]) -> bool:
        """Whether the last row is called a total, and holds the sum of one of the columns above it."""
        if not cells or cells[0].strip(" :").lower() not in _TOTALS:
            return False
        sums, count = {column: 0.0 for column, cell in enumerate(cells) if is_number(cell)}, 0
        for _, record in takewhile(lambda row: row[0] < number, self._records()):
            row, count = split(record, self.separator), count + 1
            for column in sums:
                with suppress(ValueError, IndexError):
                    sums[column] += 0 if is_missing(row[column]) else parse_number(row[column], self.decimal)
        pairs = ((total, value) for at, total in sums.items() for value in metric_names(cells[at]).values())
        return count > 1 and any(total and math.isclose(total, value, rel_tol=1e-3) for total, value in pairs)


class _JsonTable(_TextTable):
    """A line is an object, an array or one value. Nested values come back as JSON text."""

    def __init__(self, file: TextFile) -> None:
        self.path, self._file, self._keys = file.path, file, dict[str, None]()
        for _, row in self._objects():
            self._keys.update(dict.fromkeys(row))
            if len(self._keys) > MAX_COLUMNS:
                raise InputError(f"{self.path} has over {MAX_COLUMNS:,} different keys. Drop some.")
        if not self._keys:
            raise InputError(f"{self.path} has no rows. Check that it is the right file.")
        self.names, self.index_columns = _named(self._keys), _index_columns(self._keys)
        self.has_header = self.names != _named([""] * len(self.names))

    def _objects(self) -> Iterator[tuple[int, dict[str, Any]]]:
        for number, line in filter(lambda item: item[1].strip(), self._file):
            try:
                value = json.loads(line)
                if "\\ud" in line or "\\uD" in line:
                    json.dumps(value, ensure_ascii=False).encode()  # half a surrogate pair is not text
            except (ValueError, RecursionError) as error:
                raise InputError(
                    f"{self.path}, row {number} is not valid JSON ({getattr(error, 'msg', None) or error}). "
                    "Put one whole JSON value on each line."
                ) from None
            if not isinstance(value, dict):
                cells = value if isinstance(value, list) else [value]
                value = {f"column_{index}": cell for index, cell in enumerate(cells)}
            yield number, value

    def _rows(self) -> Iterator[tuple[int, Record]]:
        return ((number, [_as_text(row.get(key)) for key in self._keys]) for number, row in self._objects())


@contextmanager
def _arrow_errors(path: Path) -> Iterator[None]:
    try:
        import pyarrow

        yield
    except ImportError as error:
        way_out = "Run: pip install 'bitwright[boost]', or save it as CSV."
        raise InputError(f"Reading {path} needs pyarrow. {way_out}") from error
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        way_out = "Check the path, or save it again."
        raise InputError(f"Cannot read {path} as Parquet: {error}. {way_out}") from error


@dataclass
class _ArrowChunk(Chunk):
    batch: Any

    def text(self, column: int) -> list[str]:
        with _arrow_errors(self.table.path):
            cells = self.batch.column(column)
            if str(cells.type).startswith("duration"):
                return list(map(str, self._column_numbers(column)))
            return [_as_text(value).strip() for value in cells.to_pylist()]

    def _column_numbers(self, column: int) -> Sequence[float] | NDArray[np.float64]:
        from pyarrow import types

        cells = self.batch.column(column)
        if types.is_floating(cells.type) or types.is_integer(cells.type) or types.is_boolean(cells.type):
            return np.asarray(cells.cast("float64", safe=False).to_numpy(zero_copy_only=False), np.float64)
        if types.is_duration(cells.type):
            return np.asarray(cells.to_numpy(zero_copy_only=False) / np.timedelta64(1, "s"))
        return super()._column_numbers(column)


class _ParquetTable(Table):
    def __init__(self, path: Path) -> None:
        self.path = path
        with self._open() as file:
            self._keys = [name for name in file.schema_arrow.names if not name.startswith("__index_level_")]
            self._groups = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
        if not self._keys:
            raise InputError(f"{path} has no columns. Check that it is the right file.")
        self.names, self.index_columns = _named(self._keys), _index_columns(self._keys)

    @contextmanager
    def _open(self) -> Iterator[Any]:
        with _arrow_errors(self.path), self.path.open("rb") as stream:
            from pyarrow.parquet import ParquetFile

            yield ParquetFile(stream, buffer_size=1 << 16, pre_buffer=False)

    def _chunks(self, start: int, stop: int | None, size: int) -> Iterator[Chunk]:
        stop, end = self.count_rows() if stop is None else stop, 0
        with self._open() as file:
            for group, count in enumerate(self._groups):
                at, end = end, end + count
                batches = file.iter_batches(size, [group], self._keys, use_threads=False)
                while end > start and at < stop and (batch := next(batches, None)) is not None:
                    if lines := range(max(start, at) + 1, min(stop, at + batch.num_rows) + 1):
                        yield _ArrowChunk(self, lines[0] - 1, lines, batch[max(start - at, 0) : stop - at])
                    at += batch.num_rows

    def count_rows(self) -> int:
        return sum(self._groups)
