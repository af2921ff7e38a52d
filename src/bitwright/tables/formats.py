"""Opens a table as people save it: delimited text, JSON lines or Parquet."""

from collections.abc import Sequence
from pathlib import Path

from bitwright.tables.delimited import DelimitedTable
from bitwright.tables.json_lines import JsonLinesTable
from bitwright.tables.parquet import ParquetTable
from bitwright.tables.table import Table
from bitwright.tables.text import TextFile

_JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
_PARQUET_SUFFIXES = (".parquet", ".pq")
SUFFIXES = (".csv", ".tsv", ".tab", *_JSON_LINES_SUFFIXES, *_PARQUET_SUFFIXES)
"""The suffixes that mark a file as a table."""


def open_table(
    path: Path,
    header: bool | None = None,
    expect: Sequence[str] = (),
    encoding: str | None = None,
    keep_empty: bool = False,
) -> Table:
    """Find a table's format and layout. Its rows are read later, as they are asked for.

    Args:
        path: The file. Every suffix but those of Parquet and JSON lines means delimited text.
        header: Whether delimited text has a row of names. By default that is inferred from the cells.
        expect: The column names that the user gave. A row near the top that holds them is the header.
        encoding: That of a text file. By default it is detected.
        keep_empty: Whether a line of separators alone is a row. A blank line never is.

    Raises:
        InputError: The file cannot be read, or holds no table.
    """
    suffix = path.suffix.lower()
    if suffix in _PARQUET_SUFFIXES:
        return ParquetTable(path)
    file = TextFile(path, encoding)
    if suffix in _JSON_LINES_SUFFIXES:
        return JsonLinesTable(file)
    return DelimitedTable(file, header, expect, keep_empty)
