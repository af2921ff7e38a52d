"""Which of a table's rows each rank reads, and which of those it holds out for validation."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from bitwright.boost.arrays import Array
from bitwright.boost.distributed.collectives import join_lists
from bitwright.boost.random_streams import HOLD_OUT_STREAM, draw_rows, stream_key
from bitwright.support.cluster import Cluster
from bitwright.support.errors import InputError
from bitwright.tables.table import Table


@dataclass(frozen=True, eq=False)
class TableShard:
    """One rank's run of a table's rows.

    Attributes:
        rows: Their numbers in the table.
        query_starts: (query + 1) where each query starts among them, or None if there are no queries.
        first_unit: The global number of its first query, or of its first row if there are no queries.
    """

    rows: range
    query_starts: Array | None
    first_unit: int


def _query_runs(table: Table, column: int, rows: range) -> Iterator[tuple[int, str]]:
    """Yield the first row and the query of each run of rows that share one."""
    previous = None
    for chunk in table.chunks(rows):
        queries = chunk.text(column)
        if "" in queries:
            raise InputError(f"{chunk.where(queries.index(''), column)} is empty. Give every row its query.")
        for row, query in enumerate(queries, start=chunk.start):
            if query != previous:
                yield row, query
                previous = query


def _first_rows_of_queries(table: Table, column: int, rows: range, cluster: Cluster) -> list[int]:
    """Find where each query of the whole table starts. Each rank reads its own `rows`."""
    first_rows: dict[str, int] = {}
    previous = None
    for row, query in join_lists(_query_runs(table, column, rows), cluster):
        if query in first_rows and query != previous:
            where = next(table.chunks(range(row, row + 1))).where(0, column)
            raise InputError(f"{where}: the query {query[:40]!r} began earlier. Sort the rows by query.")
        first_rows.setdefault(query, row)
        previous = query
    return list(first_rows.values())


def shard_table(table: Table, group: int | None, cluster: Cluster) -> TableShard:
    """Give this rank an even share of the rows, with its ends moved so that no query is divided.

    Args:
        table: The table, which every rank has open.
        group: The column of query ids, or None.
        cluster: The ranks.

    Raises:
        InputError: If the table has no rows, differs between ranks, or is not sorted by query.
    """
    count = table.count_rows()
    if count != cluster.broadcast(count):
        raise InputError(f"{table.path} differs between the ranks. Give every machine the same file.")
    if count == 0:
        raise InputError(f"{table.path} has a header and no rows. Check that it is the right file.")
    rows = cluster.share(count)
    if group is None:
        return TableShard(rows, None, rows.start)
    starts = np.array([*_first_rows_of_queries(table, group, rows, cluster), count])
    first_query, end_query = np.searchsorted(starts, [rows.start, rows.stop])
    rows = range(starts[first_query], starts[end_query])
    return TableShard(rows, starts[first_query : end_query + 1] - rows.start, int(first_query))


def hold_out(shard: TableShard, share: float, seed: int) -> Array:
    """Return (row) whether each is held out. Rows, or whole queries, are drawn by global number."""
    key = stream_key(seed, HOLD_OUT_STREAM)
    units = len(shard.rows) if shard.query_starts is None else len(shard.query_starts) - 1
    chosen = np.empty(units, np.bool_)
    draw_rows(key, shard.first_unit, share, chosen)
    if shard.query_starts is None:
        return chosen
    return np.repeat(chosen, np.diff(shard.query_starts))
