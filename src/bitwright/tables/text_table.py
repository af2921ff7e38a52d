"""What delimited text and JSON lines share: rows that are read in order, and whose cells are text."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from bitwright.support.errors import InputError
from bitwright.tables.splitting import Record, split
from bitwright.tables.table import Chunk, Table

# A chunk ends once it has so many characters, which bounds the memory of rows of long texts. Set by hand.
_CHUNK_CHARACTERS = 1 << 24


@dataclass
class _TextChunk(Chunk):
    records: Sequence[Record]
    separator: str

    @cached_property
    def _cells(self) -> list[list[str]]:
        width = len(self.table.names)
        rows = [split(record, self.separator) for record in self.records]
        for line, cells in zip(self.lines, rows, strict=True):
            if len(cells) == width:
                continue
            if len(cells) < width:
                raise self._wrong_width(line, cells, "Add the missing cells")
            if "".join(cells[width:]).strip():
                raise self._wrong_width(line, cells, "Quote cells that hold the separator")
        return rows

    def _wrong_width(self, line: int, cells: list[str], way_out: str) -> InputError:
        return InputError(
            f"{self.table.path}, row {line} has {len(cells)} cell(s), but the table has "
            f"{len(self.table.names)} columns, separated by {self.separator!r}. {way_out}, or remove the row."
        )

    def text(self, column: int) -> list[str]:
        return [cells[column].strip() for cells in self._cells]

    def _plain_lines(self) -> list[str] | None:
        """Return the rows' lines, if they all have the table's width, no quotes and a dialect for NumPy."""
        separator = self.separator
        separators = len(self.table.names) - 1
        if not separators or separator == " " or self.table.decimal != ".":
            return None
        lines = [
            line for line in self.records if isinstance(line, str) and line.count(separator) == separators
        ]
        return lines if len(lines) == len(self) else None

    def numbers(self, columns: Sequence[int]) -> NDArray[np.float64]:
        lines = self._plain_lines()
        if columns and lines is not None:
            with suppress(ValueError):  # NumPy's parser is several times faster, where every cell suits it
                return np.loadtxt(lines, delimiter=self.separator, usecols=columns, comments=None, ndmin=2)
        return super().numbers(columns)


class TextTable(Table):
    """A table in a text file. A subclass gives the rows, and this class makes chunks of them."""

    separator = ","

    @abstractmethod
    def _rows(self) -> Iterator[tuple[int, Record]]:
        """Yield each row of data, after the number of the line on which it starts."""

    def _chunks(self, start: int, stop: int | None, size: int) -> Iterator[Chunk]:
        lines: list[int] = []
        rows: list[Record] = []
        characters = 0
        for line, record in islice(self._rows(), start, stop):
            lines.append(line)
            rows.append(record)
            characters += len(record) if isinstance(record, str) else sum(map(len, record))
            if len(rows) == size or characters > _CHUNK_CHARACTERS:
                yield _TextChunk(self, start, lines, rows, self.separator)
                start += len(rows)
                lines = []
                rows = []
                characters = 0
        if rows:
            yield _TextChunk(self, start, lines, rows, self.separator)

    def count_rows(self) -> int:
        return sum(1 for _ in self._rows())
