"""A table on disk, whatever its format. Messages count rows as an editor counts lines, from 1."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from bitwright.support.errors import InputError
from bitwright.tables.dates import parse_date
from bitwright.tables.header import name_key
from bitwright.tables.numbers import MOSTLY, is_missing, is_number, parse_number

# The most cells in a chunk. Set by hand: a few MB, against the cost of each NumPy call.
_CHUNK_CELLS = 1 << 18
# The most rows in a chunk, set by hand likewise.
_CHUNK_ROWS = 16384
# The rows that `Table.text_columns` looks at. Set by hand.
_ROWS_CHECKED = 1000
# The filled cells that are enough for it to decide on a column. Set by hand.
_CELLS_CHECKED = 200
# The most characters of a column's position. Longer digits are out of range, and are not converted.
_LONGEST_POSITION = 9
# The most names that a message lists.
_NAMES_SHOWN = 20

_UNNAMED = re.compile(r"\s*(Unnamed: [0-9.]+)?\s*")  # as pandas writes its index, and reads it back


def default_name(index: int) -> str:
    """Return the name of a column that has none."""
    return f"column_{index}"


def tidy_names(names: Iterable[str]) -> tuple[str, ...]:
    """Return the names with their spacing evened out, and a default one for each that is blank."""
    return tuple(" ".join(name.split()) or default_name(index) for index, name in enumerate(names))


def count_index_columns(names: Iterable[str]) -> int:
    """Count the columns at the left that have no name."""
    return len(list(takewhile(_UNNAMED.fullmatch, names)))


def cell_text(value: object) -> str:
    """Write a value from a typed format as a cell. Null is empty, and nested values are JSON."""
    if value is None:
        return ""
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, list | dict | bool):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)


class Table(ABC):
    """A table that is read a chunk of rows at a time. It holds no open file, and each read starts anew.

    Attributes:
        path: The file.
        names: The columns' names: `column_0` and so on, if there is no header.
        has_header: Whether the file names its columns.
        index_columns: How many columns at the left have no name, like the index of a pandas frame.
        decimal: The decimal mark, or None if the file does not settle it.
        notes: What the user should be told of how it was read.
    """

    path: Path
    names: tuple[str, ...]
    has_header = True
    index_columns = 0
    decimal: str | None = "."
    notes: Sequence[str] = ()

    @abstractmethod
    def _chunks(self, start: int, stop: int | None, size: int) -> Iterator["Chunk"]:
        """Yield the rows from `start` to `stop`, or to the end, in chunks of at most `size` rows."""

    @abstractmethod
    def count_rows(self) -> int:
        """Count the rows of data. For a text file this takes one pass."""

    def chunks(self, rows: range | None = None) -> Iterator["Chunk"]:
        """Yield the rows of data in order: all of them, or the contiguous run `rows`, counted from 0."""
        size = max(1, min(_CHUNK_ROWS, _CHUNK_CELLS // len(self.names)))
        if rows is None:
            return self._chunks(0, None, size)
        return self._chunks(rows.start, rows.stop, size)

    @cached_property
    def _positions_by_key(self) -> dict[str, list[int]]:
        positions: dict[str, list[int]] = {}
        for position, name in enumerate(self.names):
            positions.setdefault(name_key(name), []).append(position)
        return positions

    def find(self, name: str) -> int | None:
        """Find a column by name, ignoring case and spacing unless they tell two columns apart.

        Returns:
            Its position from 0, or None if there is no such column.

        Raises:
            InputError: Several columns have that name.
        """
        similar = self._positions_by_key.get(name_key(name), [])
        exact = [position for position in similar if self.names[position] == name]
        matches = exact or similar
        if len(matches) > 1:
            raise InputError(
                f"{self.path} has {len(matches)} columns named {name!r}, at positions {matches}. "
                "Rename one, or give the position."
            )
        return matches[0] if matches else None

    def column(self, key: str | int) -> int:
        """Return a column's position from 0.

        Args:
            key: Its name, or else its position, which may be given as text. -1 is the last.

        Raises:
            InputError: There is no such column, or there are several.
        """
        if isinstance(key, str):
            position = self.find(key)
            if position is not None:
                return position
        width = len(self.names)
        text = str(key).strip()
        is_position = text.removeprefix("-").isdecimal() and len(text) <= _LONGEST_POSITION
        if is_position and -width <= int(text) < width:
            return int(text) % width
        raise InputError(
            f"{self.path} has no column {key!r} ({self._describe_names()}). "
            f"Give a name, or a position from 0 to {width - 1}."
        )

    def _describe_names(self) -> str:
        if not self.has_header:
            return "it has no header"
        shown = [repr(name[:40]) for name in self.names[:_NAMES_SHOWN]]
        if len(self.names) > _NAMES_SHOWN:
            shown.append("...")
        return f"it has {', '.join(shown)}"

    def text(self, key: str | int, rows: range | None = None) -> list[str]:
        """Read one column as text, without spaces at either end. A missing cell is the empty string.

        Args:
            key: The column, as `column` takes it.
            rows: A contiguous run of rows, or None for all.
        """
        column = self.column(key)
        cells = []
        for chunk in self.chunks(rows):
            cells += chunk.text(column)
        return cells

    def text_columns(self) -> list[int]:
        """Return the positions of the columns whose first filled cells are not `MOSTLY` numbers."""
        numbers = np.zeros(len(self.names), np.int64)
        filled = np.zeros(len(self.names), np.int64)
        for chunk in self.chunks(range(_ROWS_CHECKED)):
            for column in np.flatnonzero(filled < _CELLS_CHECKED).tolist():
                cells = [cell for cell in chunk.text(column) if not is_missing(cell)][:_CELLS_CHECKED]
                numbers[column] += sum(map(is_number, cells))
                filled[column] += len(cells)
        return [int(column) for column in np.flatnonzero(numbers < MOSTLY * filled)]


@dataclass
class Chunk(ABC):
    """A run of a table's rows. Its columns are given by position.

    Attributes:
        table: The table.
        start: The first row's position among the rows of data, from 0.
        lines: Each row's number in messages.
    """

    table: Table
    start: int
    lines: Sequence[int]

    def __len__(self) -> int:
        return len(self.lines)

    def where(self, row: int, column: int) -> str:
        """Name a cell for a message, given its position in this chunk: `a.csv, row 7, column 'age'`."""
        name = f"{column + 1} (counting from 1)"
        if self.table.has_header:
            name = repr(self.table.names[column][:60])
        return f"{self.table.path}, row {self.lines[row]}, column {name}"

    @abstractmethod
    def text(self, column: int) -> list[str]:
        """Read one column as text, without spaces at either end."""

    def numbers(self, columns: Sequence[int]) -> NDArray[np.float64]:
        """Read some columns as numbers.

        Returns:
            [rows, columns], with NaN for missing cells.

        Raises:
            InputError: A cell is not a number. The message names its row and column.
        """
        values = np.empty((len(self), len(columns)))
        for index, column in enumerate(columns):
            values[:, index] = self._column_numbers(column)
        return values

    def _column_numbers(self, column: int) -> Sequence[float] | NDArray[np.float64]:
        cells = self.text(column)
        decimal = self.table.decimal
        # `float` is far faster, but it also takes other scripts' digits, 1_000, and a point under any mark.
        joined = "".join(cells)
        if joined.isascii() and "_" not in joined and (decimal == "." or "." not in joined):
            with_points = cells
            if decimal == ",":
                with_points = [cell.replace(",", ".") for cell in cells]
            with suppress(ValueError):
                return [float(cell or "nan") for cell in with_points]
        return self._parse_cells(cells, column, lambda cell: parse_number(cell, decimal))

    def dates(self, column: int, order: str) -> list[float]:
        """Read one column as seconds from 1970, with NaN for missing cells.

        Args:
            column: Its position.
            order: That of day, month and year, or the empty string if it is unknown.

        Raises:
            InputError: A cell is not a date, or is ambiguous. The message names its row and column.
        """
        return self._parse_cells(self.text(column), column, lambda cell: parse_date(cell, order))

    def _parse_cells(self, cells: list[str], column: int, parse: Callable[[str], float]) -> list[float]:
        """Parse each different cell once."""
        values = {}
        for cell in dict.fromkeys(cells):
            try:
                values[cell] = parse(cell)
            except ValueError as error:
                place = self.where(cells.index(cell), column)
                raise InputError(f"{place}: {cell[:40]!r} {error}.") from None
        return [values[cell] for cell in cells]
