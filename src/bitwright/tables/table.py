"""The table reader: CSV, TSV, JSON lines and Parquet, as people save them.

    table = open_table("reviews.csv", expect=["text"])
    table.names                             # ('Text', 'stars'); 'column_0', ... if there is no header
    texts = table.text("text")              # list[str]; by name in any letter case, or by position from 0
    stars = table.numbers(["stars"])        # float64, one row for each row of data; NaN where missing
    for chunk in table.chunks():            # or stream, in bounded memory
        chunk.text(0), chunk.numbers([1])   # a chunk takes positions, from table.column()

For plain text, `open_text(path)` gives the decoded stream. Every fault is an `InputError`. Messages count
rows as an editor counts lines, from 1.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from bitwright.errors import InputError
from bitwright.files import PathLike
from bitwright.tables.formats import Chunk, DelimitedSource, JsonLinesSource, ParquetSource, Source
from bitwright.tables.layout import name_key
from bitwright.tables.numbers import is_missing, is_number
from bitwright.tables.text import detect_encoding, open_text

__all__ = ["SUFFIXES", "Chunk", "Table", "detect_encoding", "is_table", "open_table", "open_text"]

_JSON_LINES, _PARQUET = (".jsonl", ".ndjson"), (".parquet", ".pq")
SUFFIXES = (".csv", ".tsv", ".tab", *_JSON_LINES, *_PARQUET)
_CHUNK_CELLS, _CHUNK_ROWS, _SAMPLE_ROWS = 1 << 18, 16384, 1000


class Table:
    """A table on disk. It holds no open file, and each read starts from the top."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self.path = source.path
        self.names = source.names
        self.has_header = source.has_header

    def find(self, name: str) -> int | None:
        """The position of the column with this name, ignoring case and spacing unless they tell two apart."""
        matches = [index for index, each in enumerate(self.names) if each == name] or [
            index for index, each in enumerate(self.names) if name_key(each) == name_key(name)
        ]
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

    def chunks(self, rows: range | None = None) -> Iterator[Chunk]:
        """The rows of data in order, or only the contiguous run `rows`, counted from 0."""
        size = max(1, min(_CHUNK_ROWS, _CHUNK_CELLS // len(self.names)))
        start, stop = (0, None) if rows is None else (rows.start, rows.stop)
        return self._source.chunks(start, stop, size)

    def count_rows(self) -> int:
        """The number of rows of data. For a text file this takes one pass."""
        return self._source.count_rows()

    def text(self, key: str | int, rows: range | None = None) -> list[str]:
        """One column as text, without spaces at either end. A missing cell is the empty string."""
        column = self.column(key)
        return [cell for chunk in self.chunks(rows) for cell in chunk.text(column)]

    def numbers(self, keys: Sequence[str | int], rows: range | None = None) -> NDArray[np.float64]:
        """These columns as a matrix, with NaN for missing cells. A bad cell is named by row and column."""
        columns = [self.column(key) for key in keys]
        parts = [chunk.numbers(columns) for chunk in self.chunks(rows)]
        return np.concatenate(parts) if parts else np.empty((0, len(columns)))

    def kinds(self) -> tuple[Literal["number", "text"], ...]:
        """What each column holds, judged from the first 1,000 rows.

        A column that is mostly numbers counts as numbers, so that a typing error in it is reported.
        """
        numbers, filled = np.zeros((2, len(self.names)), np.int64)
        for chunk in self.chunks(range(_SAMPLE_ROWS)):
            for column in range(len(self.names)):
                if filled[column] < 200:
                    cells = [cell for cell in chunk.text(column) if not is_missing(cell)][:200]
                    numbers[column] += sum(map(is_number, cells))
                    filled[column] += len(cells)
        return tuple("number" if mostly else "text" for mostly in numbers >= 0.7 * filled)


def is_table(path: PathLike) -> bool:
    """Whether the file's suffix, in any letter case, is that of a table."""
    return Path(path).suffix.lower() in SUFFIXES


def open_table(path: PathLike, header: bool | None = None, expect: Sequence[str] = ()) -> Table:
    """Find a table's format and layout. Any suffix but Parquet's and JSON lines' means delimited text.

    `header` says whether delimited text has a row of names; by default that is judged from the cells.
    Pass as `expect` the column names that the user gave: a row near the top that holds them is the header.
    """
    path = Path(path)
    if path.suffix.lower() in _PARQUET:
        return Table(ParquetSource(path))
    if path.suffix.lower() in _JSON_LINES:
        return Table(JsonLinesSource(path))
    return Table(DelimitedSource(path, header, expect))
