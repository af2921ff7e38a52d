"""Parquet tables. They need pyarrow, which is imported only when one is opened."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from bitwright.support.errors import InputError
from bitwright.tables.table import Chunk, Table, cell_text, count_index_columns, tidy_names

if TYPE_CHECKING:
    from pyarrow import RecordBatch
    from pyarrow.parquet import ParquetFile

_PANDAS_INDEX_PREFIX = "__index_level_"
# What is read of a column at a time, so that a large row group is never in memory whole. Set by hand.
_BUFFER_BYTES = 1 << 16


@contextmanager
def _arrow_errors(path: Path) -> Iterator[None]:
    """Turn the lack of pyarrow, and whatever a missing or damaged file raises, into an `InputError`."""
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
    batch: "RecordBatch"

    def text(self, column: int) -> list[str]:
        with _arrow_errors(self.table.path):
            cells = self.batch.column(column)
            if str(cells.type).startswith("duration"):
                return [str(seconds) for seconds in self._column_numbers(column)]
            return [cell_text(value).strip() for value in cells.to_pylist()]

    def _column_numbers(self, column: int) -> Sequence[float] | NDArray[np.float64]:
        from pyarrow import types

        cells = self.batch.column(column)
        if types.is_floating(cells.type) or types.is_integer(cells.type) or types.is_boolean(cells.type):
            floats = cells.cast("float64", safe=False)
            return np.asarray(floats.to_numpy(zero_copy_only=False), np.float64)
        if types.is_duration(cells.type):
            durations = cells.to_numpy(zero_copy_only=False)
            return np.asarray(durations / np.timedelta64(1, "s"))
        return super()._column_numbers(column)


class ParquetTable(Table):
    """A Parquet file, without the columns in which pandas keeps an unnamed index. Durations are seconds."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._open() as file:
            self._keys = [key for key in file.schema_arrow.names if not key.startswith(_PANDAS_INDEX_PREFIX)]
            groups = range(file.num_row_groups)
            self._group_rows: list[int] = [file.metadata.row_group(group).num_rows for group in groups]
        if not self._keys:
            raise InputError(f"{path} has no columns. Check that it is the right file.")
        self.names = tidy_names(self._keys)
        self.index_columns = count_index_columns(self._keys)

    @contextmanager
    def _open(self) -> Iterator["ParquetFile"]:
        with _arrow_errors(self.path), self.path.open("rb") as stream:
            from pyarrow.parquet import ParquetFile

            yield ParquetFile(stream, buffer_size=_BUFFER_BYTES, pre_buffer=False)

    def _chunks(self, start: int, stop: int | None, size: int) -> Iterator[Chunk]:
        if stop is None:
            stop = self.count_rows()
        group_stop = 0
        with self._open() as file:
            for group, rows in enumerate(self._group_rows):
                batch_start = group_stop
                group_stop += rows
                if group_stop <= start or batch_start >= stop:
                    continue
                for batch in file.iter_batches(size, [group], self._keys, use_threads=False):
                    batch_stop = batch_start + batch.num_rows
                    chunk_start = max(start, batch_start)
                    chunk_stop = min(stop, batch_stop)
                    if chunk_start < chunk_stop:
                        wanted = batch[chunk_start - batch_start : chunk_stop - batch_start]
                        yield _ArrowChunk(self, chunk_start, range(chunk_start + 1, chunk_stop + 1), wanted)
                    if batch_stop >= stop:
                        break
                    batch_start = batch_stop

    def count_rows(self) -> int:
        return sum(self._group_rows)
