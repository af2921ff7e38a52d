"""Streams the rows of each table format as chunks."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bitwright.errors import InputError
from bitwright.tables.layout import MAX_COLUMNS, Record, find_layout, records, split
from bitwright.tables.numbers import is_missing, is_number, parse_number, readings
from bitwright.tables.text import detect_encoding, numbered_lines

_CHUNK_CHARACTERS = 1 << 24
_TOTALS = ("total", "totals", "grand total", "sum")


class Source(ABC):
    path: Path
    names: tuple[str, ...]
    has_header = True
    decimal: str | None = "."

    @abstractmethod
    def chunks(self, start: int, stop: int | None, size: int) -> Iterator["Chunk"]: ...

    @abstractmethod
    def count_rows(self) -> int: ...


class Chunk(ABC):
    """A run of rows. `start` is the first one's position among the rows of data, from 0."""

    def __init__(self, source: Source, start: int, lines: Sequence[int]) -> None:
        self._source = source
        self._lines = lines
        self.start = start

    def __len__(self) -> int:
        return len(self._lines)

    def where(self, row: int, column: int) -> str:
        """Name a cell for a message, given its position in this chunk: `a.csv, row 7, column 'age'`."""
        source = self._source
        name = repr(source.names[column][:60]) if source.has_header else f"{column + 1} (counting from 1)"
        return f"{source.path}, row {self._lines[row]}, column {name}"

    @abstractmethod
    def text(self, column: int) -> list[str]:
        """One column as text, without spaces at either end."""

    def numbers(self, columns: Sequence[int]) -> NDArray[np.float64]:
        """These columns as a matrix, with NaN for missing cells."""
        result = np.empty((len(self), len(columns)))
        for index, column in enumerate(columns):
            result[:, index] = self._column_numbers(column)
        return result

    def _column_numbers(self, column: int) -> Sequence[float] | NDArray[np.float64]:
        cells, decimal = self.text(column), self._source.decimal
        joined = "".join(cells)
        if joined.isascii() and "_" not in joined and (decimal == "." or "." not in joined):
            plain = [cell.replace(",", ".") for cell in cells] if decimal == "," else cells
            with suppress(ValueError):
                return [float(cell or "nan") for cell in plain]
        known: dict[str, float] = {}
        for row, cell in enumerate(cells):
            if cell not in known:
                try:
                    known[cell] = parse_number(cell, decimal)
                except ValueError as error:
                    raise InputError(f"{self.where(row, column)}: {cell[:40]!r} {error}.") from None
        return [known[cell] for cell in cells]


class _TextChunk(Chunk):
    def __init__(self, source: "_TextSource", start: int, rows: list[tuple[int, Record]]) -> None:
        super().__init__(source, start, [number for number, _ in rows])
        self._records = [record for _, record in rows]
        self._separator = source.separator

    @cached_property
    def _cells(self) -> list[list[str]]:
        width = len(self._source.names)
        rows = [split(record, self._separator) for record in self._records]
        for number, cells in zip(self._lines, rows, strict=True):
            if len(cells) != width and (len(cells) < width or "".join(cells[width:]).strip()):
                fix = "Add the missing cells" if len(cells) < width else "Quote cells that hold the separator"
                raise InputError(
                    f"{self._source.path}, row {number} has {len(cells)} cell(s), but the table has {width} "
                    f"columns, separated by {self._separator!r}. {fix}, or remove the row."
                )
        return rows

    def text(self, column: int) -> list[str]:
        return [cells[column].strip() for cells in self._cells]

    def numbers(self, columns: Sequence[int]) -> NDArray[np.float64]:
        separator, gaps = self._separator, len(self._source.names) - 1
        lines = [line for line in self._records if isinstance(line, str) and line.count(separator) == gaps]
        if columns and gaps and len(lines) == len(self) and separator != " " and self._source.decimal == ".":
            with suppress(ValueError):  # NumPy's parser is several times faster, where every cell is plain
                return np.loadtxt(lines, delimiter=separator, usecols=columns, comments=None, ndmin=2)
        return super().numbers(columns)


class _TextSource(Source):
    separator = ","

    @abstractmethod
    def _rows(self) -> Iterator[tuple[int, Record]]: ...

    def chunks(self, start: int, stop: int | None, size: int) -> Iterator[Chunk]:
        rows, characters = [], 0
        for row in islice(self._rows(), start, stop):
            rows.append(row)
            characters += len(row[1]) if isinstance(row[1], str) else sum(map(len, row[1]))
            if len(rows) == size or characters > _CHUNK_CHARACTERS:
                yield _TextChunk(self, start, rows)
                start, rows, characters = start + len(rows), [], 0
        if rows:
            yield _TextChunk(self, start, rows)

    def count_rows(self) -> int:
        return sum(1 for _ in self._rows())


def _named(names: Sequence[str]) -> tuple[str, ...]:
    return tuple(" ".join(name.split()) or f"column_{index}" for index, name in enumerate(names))


class DelimitedSource(_TextSource):
    def __init__(self, path: Path, header: bool | None, expect: Sequence[str]) -> None:
        self.path = path
        self._encoding = detect_encoding(path)
        layout = find_layout(numbered_lines(path, self._encoding), path, header, expect)
        self.names = _named(layout.names or [""] * layout.width)
        self.has_header = layout.names is not None
        self.separator, self.decimal = layout.separator, layout.decimal
        self._first_line = layout.first_line

    def _records(self) -> Iterator[tuple[int, Record]]:
        rows = records(numbered_lines(self.path, self._encoding), self.separator, self.path)
        return (row for row in rows if row[0] >= self._first_line)

    def _rows(self) -> Iterator[tuple[int, Record]]:
        last = None
        for row in self._records():
            if last:
                yield last
            last = row
        if last and not self._is_total(last[0], split(last[1], self.separator)):
            yield last

    def _is_total(self, number: int, cells: list[str]) -> bool:
        """Whether the last row is called a total, and holds the sum of one of the columns above it."""
        if not cells or cells[0].strip(" :").lower() not in _TOTALS:
            return False
        sums, count = dict.fromkeys((at for at, cell in enumerate(cells) if is_number(cell)), 0.0), 0
        for _, record in takewhile(lambda row: row[0] < number, self._records()):
            row, count = split(record, self.separator), count + 1
            for column in sums:
                with suppress(ValueError, IndexError):
                    sums[column] += 0 if is_missing(row[column]) else parse_number(row[column], self.decimal)
        return count > 1 and any(
            total and math.isclose(total, value, rel_tol=1e-3)
            for column, total in sums.items()
            for value in readings(cells[column]).values()
        )


def _as_text(value: object) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, list | dict | bool):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)


class JsonLinesSource(_TextSource):
    """A line is an object, an array or one value. Nested values come back as JSON text."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._encoding = detect_encoding(path)
        keys: dict[str, None] = {}
        for _, row in self._objects():
            keys.update(dict.fromkeys(row))
            if len(keys) > MAX_COLUMNS:
                raise InputError(f"{path} has over {MAX_COLUMNS:,} different keys. Drop some.")
        if not keys:
            raise InputError(f"{path} has no rows. Check that it is the right file.")
        self._keys = list(keys)
        self.names = _named(self._keys)
        self.has_header = self.names != _named([""] * len(keys))

    def _objects(self) -> Iterator[tuple[int, dict[str, Any]]]:
        for number, line in numbered_lines(self.path, self._encoding):
            if not line.strip():
                continue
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


class _ArrowChunk(Chunk):
    def __init__(self, source: "ParquetSource", start: int, batch: Any) -> None:
        super().__init__(source, start, range(start + 1, start + 1 + batch.num_rows))
        self._batch = batch

    def text(self, column: int) -> list[str]:
        with _arrow_errors(self._source.path):
            return [_as_text(value).strip() for value in self._batch.column(column).to_pylist()]

    def _column_numbers(self, column: int) -> Sequence[float] | NDArray[np.float64]:
        from pyarrow import types

        cells = self._batch.column(column)
        if types.is_floating(cells.type) or types.is_integer(cells.type) or types.is_boolean(cells.type):
            return np.asarray(cells.cast("float64", safe=False).to_numpy(zero_copy_only=False), np.float64)
        return super()._column_numbers(column)


@contextmanager
def _arrow_errors(path: Path) -> Iterator[None]:
    try:
        import pyarrow
    except ImportError as error:
        raise InputError(
            f"Reading {path} needs pyarrow. Run: pip install 'bitwright[boost]', or save it as CSV."
        ) from error
    try:
        yield
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise InputError(
            f"Cannot read {path} as Parquet: {error}. Check the path, or save it again."
        ) from error


class ParquetSource(Source):
    def __init__(self, path: Path) -> None:
        self.path = path
        with self._open() as file:
            self._columns = [
                name for name in file.schema_arrow.names if not name.startswith("__index_level_")
            ]
            self._count = int(file.metadata.num_rows)
        if not self._columns:
            raise InputError(f"{path} has no columns. Check that it is the right file.")
        self.names = _named(self._columns)

    @contextmanager
    def _open(self) -> Iterator[Any]:
        with _arrow_errors(self.path), self.path.open("rb") as stream:
            from pyarrow.parquet import ParquetFile

            yield ParquetFile(stream, buffer_size=1 << 16, pre_buffer=False)

    def chunks(self, start: int, stop: int | None, size: int) -> Iterator[Chunk]:
        stop = self._count if stop is None else stop
        with self._open() as file:
            position = 0
            for group in range(file.num_row_groups):
                end = position + file.metadata.row_group(group).num_rows
                if position < stop and end > start:
                    for batch in file.iter_batches(size, [group], self._columns, use_threads=False):
                        first, last = max(start, position), min(stop, position + batch.num_rows)
                        if first < last:
                            yield _ArrowChunk(self, first, batch.slice(first - position, last - first))
                        position += batch.num_rows
                        if position >= stop:
                            return
                position = end

    def count_rows(self) -> int:
        return self._count
