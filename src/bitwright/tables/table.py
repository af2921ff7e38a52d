"""A table on disk, whatever its format. Messages count rows as an editor counts lines, from 1."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from bitwright.support.errors import InputError
from bitwright.tables.dates import parse_date
from bitwright.tables.dialect import name_key
from bitwright.tables.numbers import MOSTLY, is_missing, is_number, parse_number

_CHUNK_CELLS, _CHUNK_ROWS = 1 << 18, 16384  # by hand: a few MB, against the cost of each NumPy call


class Table(ABC):
    """It holds no open file, and each read starts from the top."""

    path: Path
    names: tuple[str, ...]  # 'column_0', ... if there is no header
    has_header = True
    index_columns = 0  # how many at the left have no name, like the index of a pandas frame
    decimal: str | None = "."
    notes: Sequence[str] = ()  # what the user should be told of how it was read

    @abstractmethod
    def _chunks(self, start: int, stop: int | None, size: int) -> Iterator["Chunk"]: ...

    @abstractmethod
    def count_rows(self) -> int:
        """The number of rows of data. For a text file this takes one pass."""

    def chunks(self, rows: range | None = None) -> Iterator["Chunk"]:
        """The rows of data in order, or only the contiguous run `rows`, counted from 0."""
        start, stop = (0, None) if rows is None else (rows.start, rows.stop)
        return self._chunks(start, stop, max(1, min(_CHUNK_ROWS, _CHUNK_CELLS // len(self.names))))

    @cached_property
    def _places(self) -> dict[str, list[int]]:
        places: dict[str, list[int]] = {}
        for at, name in enumerate(self.names):
            places.setdefault(name_key(name), []).append(at)
        return places

    def find(self, name: str) -> int | None:
        """The position of the column with this name, ignoring case and spacing unless they tell two apart."""
        alike = self._places.get(name_key(name), [])
        matches = [at for at in alike if self.names[at] == name] or alike
        if len(matches) > 1:
            raise InputError(
                f"{self.path} has {len(matches)} columns named {name!r}, at positions {matches}. "
                "Rename one, or give the position."
            )
        return matches[0] if matches else None

    def column(self, key: str | int) -> int:
        """The position of a column, given its name or its position from 0 (-1 is the last), even as text."""
        if isinstance(key, str) and (found := self.find(key)) is not None:
            return found
        text, width = str(key).strip(), len(self.names)
        if text.removeprefix("-").isdecimal() and len(text) < 10 and -width <= int(text) < width:
            return int(text) % width
        shown = ", ".join(repr(name[:40]) for name in self.names[:20]) + (", ..." if width > 20 else "")
        has = f"it has {shown}" if self.has_header else "it has no header"
        raise InputError(
            f"{self.path} has no column {key!r} ({has}). Give a name, or a position from 0 to {width - 1}."
        )

    def text(self, key: str | int, rows: range | None = None) -> list[str]:
        """One column as text, without spaces at either end. A missing cell is the empty string."""
        column = self.column(key)
        return [cell for chunk in self.chunks(rows) for cell in chunk.text(column)]

    def text_columns(self) -> list[int]:
        """The columns that are not mostly numbers, judged from some 200 cells of the first 1,000 rows."""
        numbers, filled = np.zeros((2, len(self.names)), np.int64)
        for chunk in self.chunks(range(1000)):
            for column in np.flatnonzero(filled < 200).tolist():
                cells = [cell for cell in chunk.text(column) if not is_missing(cell)][:200]
                numbers[column] += sum(map(is_number, cells))
                filled[column] += len(cells)
        return [int(column) for column in np.flatnonzero(numbers < MOSTLY * filled)]


@dataclass
class Chunk(ABC):
    """A run of rows. `start` is the first one's position among the rows of data, from 0."""

    table: Table
    start: int
    lines: Sequence[int]

    def __len__(self) -> int:
        return len(self.lines)

    def where(self, row: int, column: int) -> str:
        """Name a cell for a message, given its position in this chunk: `a.csv, row 7, column 'age'`."""
        table = self.table
        name = repr(table.names[column][:60]) if table.has_header else f"{column + 1} (counting from 1)"
        return f"{table.path}, row {self.lines[row]}, column {name}"

    @abstractmethod
    def text(self, column: int) -> list[str]:
        """One column as text, without spaces at either end."""

    def numbers(self, columns: Sequence[int]) -> NDArray[np.float64]:
        """[rows, columns], with NaN for missing cells. A bad cell is named by row and column."""
        result = np.empty((len(self), len(columns)))
        for index, column in enumerate(columns):
            result[:, index] = self._column_numbers(column)
        return result

    def _column_numbers(self, column: int) -> Sequence[float] | NDArray[np.float64]:
        cells, decimal = self.text(column), self.table.decimal
        joined = "".join(cells)
        if joined.isascii() and "_" not in joined and (decimal == "." or "." not in joined):
            pointed = [cell.replace(",", ".") for cell in cells] if decimal == "," else cells
            with suppress(ValueError):
                return [float(cell or "nan") for cell in pointed]
        return self._parsed(cells, column, lambda cell: parse_number(cell, decimal))

    def dates(self, column: int, order: str) -> list[float]:
        """One column as seconds from 1970. `order` is that of day, month and year, if it is known."""
        return self._parsed(self.text(column), column, lambda cell: parse_date(cell, order))

    def _parsed(self, cells: list[str], column: int, parse: Callable[[str], float]) -> list[float]:
        values = {}
        for cell in dict.fromkeys(cells):
            try:
                values[cell] = parse(cell)
            except ValueError as error:
                raise InputError(f"{self.where(cells.index(cell), column)}: {cell[:40]!r} {error}.") from None
        return [values[cell] for cell in cells]
