"""Tables of delimited text, such as CSV and TSV."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import dropwhile
from pathlib import Path

from bitwright.tables.dialect import sniff
from bitwright.tables.numbers import is_missing, is_number, parse_number, possible_numbers
from bitwright.tables.splitting import Record, Row, records, split
from bitwright.tables.table import count_index_columns, tidy_names
from bitwright.tables.text import TextFile
from bitwright.tables.text_table import TextTable

_TOTAL_LABELS = ("total", "totals", "grand total", "sum")
# How near a total must be to its column's sum, as a share, since cells are saved rounded. Set by hand.
_TOTAL_TOLERANCE = 1e-3
# The most units that a note quotes.
_UNITS_SHOWN = 4


def _units_note(path: Path, row: Row) -> str:
    units = [repr(cell.strip()) for cell in row.cells if cell.strip()]
    return (
        f"Left out row {row.line} of {path} ({', '.join(units[:_UNITS_SHOWN])}) as a row of units. "
        "If it is data, leave its missing numbers empty."
    )


class DelimitedTable(TextTable):
    """Delimited text, without its titles, its rows of units and a last row of totals.

    `open_table` describes the arguments.
    """

    def __init__(self, file: TextFile, header: bool | None, expect: Sequence[str], keep_empty: bool) -> None:
        dialect = sniff(file, header, expect)
        self.path = file.path
        self.separator = dialect.separator
        self.has_header = dialect.has_header
        self.decimal = dialect.decimal
        self.names = tidy_names(dialect.names)
        if self.has_header:
            self.index_columns = count_index_columns(dialect.names)
        self.notes = [*file.notes, *(_units_note(self.path, row) for row in dialect.units)]
        self._file = file
        self._first_line = dialect.first_line
        self._empty_row = [""] * len(self.names) if keep_empty else None

    def _rows_with_total(self) -> Iterator[tuple[int, Record]]:
        rows = records(self._file, self.separator, self.path, self._empty_row)
        return dropwhile(lambda row: row[0] < self._first_line, rows)

    def _rows(self) -> Iterator[tuple[int, Record]]:
        # Each row is held back until the next has come, since the last may be a total.
        rows = self._rows_with_total()
        held_back = next(rows, None)
        if held_back is None:
            return
        for row in rows:
            yield held_back
            held_back = row
        line, record = held_back
        if self._is_total(Row(line, split(record, self.separator))):
            logging.getLogger(__name__).info("Left out row %d of %s, which is a total.", line, self.path)
        else:
            yield held_back

    def _is_total(self, last: Row) -> bool:
        """Whether the last row is called a total, and holds the sum of one of the columns above it."""
        if not last.cells or last.cells[0].strip(" :").lower() not in _TOTAL_LABELS:
            return False
        columns = [column for column, cell in enumerate(last.cells) if is_number(cell)]
        sums, rows_above = self._sum_columns(columns, last.line)
        if rows_above < 2:
            return False
        for column, total in sums.items():
            stated = possible_numbers(last.cells[column]).values()
            if total and any(math.isclose(total, value, rel_tol=_TOTAL_TOLERANCE) for value in stated):
                return True
        return False

    def _sum_columns(self, columns: Sequence[int], stop_line: int) -> tuple[dict[int, float], int]:
        """Return the sums of some columns' numbers above a line, and the number of rows there."""
        sums = dict.fromkeys(columns, 0.0)
        rows = 0
        for line, record in self._rows_with_total():
            if line >= stop_line:
                break
            rows += 1
            cells = split(record, self.separator)
            for column in columns:
                if column < len(cells) and not is_missing(cells[column]):
                    with suppress(ValueError):
                        sums[column] += parse_number(cells[column], self.decimal)
        return sums, rows
