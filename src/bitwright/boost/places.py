"""Where one rank's rows stand in the whole table. Random draws and hashes are keyed by that number."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np

from bitwright.boost.arrays import Array


@dataclass(frozen=True)
class RowPlace:
    """The global numbers of one rank's rows.

    Attributes:
        runs: Those numbers, in rising order. Under MPI there is one run, and on Dask one for each partition.
        total: The number of rows on all ranks.
    """

    runs: tuple[range, ...]
    total: int

    @cached_property
    def starts(self) -> list[int]:
        """Where each run starts among this rank's own rows, and where the last ends."""
        return list(accumulate(map(len, self.runs), initial=0))

    def pieces(self, rows: slice) -> Iterator[tuple[slice, int]]:
        """Cut a block of this rank's rows where runs meet.

        Yields:
            Each piece's place within the block, and the global number of its first row.
        """
        start = rows.start
        while start < rows.stop:
            run = bisect_right(self.starts, start) - 1
            stop = min(rows.stop, self.starts[run + 1])
            yield slice(start - rows.start, stop - rows.start), self.runs[run][start - self.starts[run]]
            start = stop

    def numbers(self, rows: slice) -> Array:
        """Return (row): the global numbers of a block of this rank's rows."""
        numbers = np.empty(rows.stop - rows.start, np.int64)
        for piece, first in self.pieces(rows):
            numbers[piece] = np.arange(first, first + piece.stop - piece.start)
        return numbers

    def every(self, stride: int) -> Array:
        """Return (row): which of this rank's rows have a global number that is a multiple of `stride`."""
        places = [np.empty(0, np.int64)]
        for run, start in zip(self.runs, self.starts, strict=False):
            places.append(start + np.arange(-run.start % stride, len(run), stride))
        return np.concatenate(places)
