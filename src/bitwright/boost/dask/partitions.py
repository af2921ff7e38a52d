"""Finds where the partitions of `fit`'s arguments lie, and plans what each worker trains on.

A partition of features is used by a worker that holds it. Labels, weights and starting scores may be divided
in any way: if theirs lie elsewhere, Dask brings them to the features. The client sees only the partitions'
lengths and types, and the sizes of a ranker's queries.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple, TypeAlias

import dask
import numpy as np
from distributed import Client, Future, wait
from scipy import sparse

from bitwright.boost.arrays import Array, starts_of
from bitwright.boost.dask.links import accept_links
from bitwright.boost.dask.tasks import Call, run_on_workers, worker_lost
from bitwright.boost.inputs.fit_arguments import GivenSet, query_starts
from bitwright.boost.matrices import is_sparse
from bitwright.boost.places import RowPlace
from bitwright.support.errors import InputError

Collection: TypeAlias = Any
"""A Dask array, frame or series."""
Block: TypeAlias = Any
"""Some of a collection's rows, in memory: an array, a sparse matrix, or a pandas frame or series."""

# The fields of `GivenSet` that have a value for each row, by the names that `fit` gives them.
_ROW_FIELDS = {"X": "X", "y": "y", "weights": "sample_weight", "init_score": "init_score"}


class _Outline(NamedTuple):
    """What the client learns of a partition."""

    rows: int
    empty: Block  # the partition without its rows


class _Selection(NamedTuple):
    """One worker's rows of one collection."""

    empty: Block  # no rows, with the dtypes and categories that the whole collection has
    pieces: list[tuple[int, slice]]  # a partition's place among the task's arguments, and the rows to take

    def take(self, partitions: Sequence[Block]) -> Block:
        blocks = [_slice_rows(partitions[argument], rows) for argument, rows in self.pieces]
        return _concatenate([self.empty, *blocks])


@dataclass(frozen=True)
class SetPlan:
    """How a worker puts together its part of a training or validation set."""

    selections: dict[str, _Selection]  # by the field of `GivenSet`
    group: Array | None  # (query) the sizes of its queries
    place: RowPlace

    def assemble(self, partitions: Sequence[Block]) -> GivenSet:
        """Join the rows, from the partitions that the worker's task is given."""
        joined = {field: selection.take(partitions) for field, selection in self.selections.items()}
        X, y, weights, init_score = map(joined.get, _ROW_FIELDS)
        return GivenSet(X, y, weights, init_score, self.group, self.place)


class Share(NamedTuple):
    """What one worker trains on."""

    plans: list[SetPlan]
    partitions: list[Future]


class _Partitioned:
    """A collection on the cluster, without its empty partitions."""

    def __init__(self, futures: Sequence[Future], outlines: Mapping[Future, _Outline]) -> None:
        self.futures = [future for future in futures if outlines[future].rows]
        self.starts = starts_of([outlines[future].rows for future in self.futures])
        self.rows = int(self.starts[-1])
        self._empty = _concatenate([outlines[future].empty for future in self.futures or futures[:1]])

    def select(self, runs: Iterable[range], arguments: dict[Future, int]) -> _Selection:
        """Find these rows, and give each partition that has some a place among a task's `arguments`."""
        pieces = []
        for run in runs:
            first = int(np.searchsorted(self.starts, run.start, "right")) - 1
            end = int(np.searchsorted(self.starts, run.stop))
            for index in range(first, end):
                start = int(self.starts[index])
                argument = arguments.setdefault(self.futures[index], len(arguments))
                pieces.append((argument, slice(max(run.start - start, 0), run.stop - start)))
        return _Selection(self._empty, pieces)


class _Table(NamedTuple):
    """A training or validation set on the cluster."""

    collections: dict[str, _Partitioned]  # by the field of `GivenSet`
    queries: Array | None  # (query + 1) where each starts, for a ranker


def is_collection(data: object) -> bool:
    """Return whether `data` is a Dask array, frame or series."""
    return bool(dask.is_dask_collection(data)) and hasattr(data, "to_delayed")


def check_whole_rows(data: Collection, name: str) -> None:
    """Refuse an array whose chunks each hold only some of the columns.

    Raises:
        InputError: If it is one.
    """
    if any(blocks > 1 for blocks in getattr(data, "numblocks", ())[1:]):
        raise InputError(f"The chunks of {name} divide its columns. Give {name}.rechunk({{1: -1}}).")


def share_out(client: Client, sets: Sequence[GivenSet], in_queries: bool) -> dict[str, Share]:
    """Compute the sets' partitions unless they are in memory, and give each to a worker that holds it.

    Args:
        client: The cluster's client.
        sets: With Dask collections. Only `group` may also be in memory.
        in_queries: Whether the rows are those of a ranker.

    Returns:
        The share of each worker that holds features, by its address. Those workers now accept links.

    Raises:
        InputError: If an argument is no Dask collection or lacks rows, or a query spans partitions.
        WorkerLostError: If a worker that holds a partition has gone.
    """
    futures = _compute(client, sets)
    all_futures = [future for fields in futures for listed in fields.values() for future in listed]
    holders = _choose_holders(client, all_futures)
    outlines = _fetch_outlines(client, holders)
    tables = []
    for number, (given, fields) in enumerate(zip(sets, futures, strict=True)):
        collections = {field: _Partitioned(listed, outlines) for field, listed in fields.items()}
        _check_lengths(collections, number)
        queries = _whole_queries(given.group, collections["X"]) if in_queries else None
        tables.append(_Table(collections, queries))
    workers = dict.fromkeys(holders[future] for table in tables for future in table.collections["X"].futures)
    return {worker: _share_of(worker, tables, holders) for worker in workers}


def _share_of(worker: str, tables: Sequence[_Table], holders: Mapping[Future, str]) -> Share:
    arguments: dict[Future, int] = {}
    plans = []
    for collections, queries in tables:
        place = _place_on(worker, collections["X"], holders)
        selections = {field: each.select(place.runs, arguments) for field, each in collections.items()}
        group = None if queries is None else _query_sizes(queries, place)
        plans.append(SetPlan(selections, group, place))
    return Share(plans, list(arguments))


def _name(field: str, set_number: int) -> str:
    if set_number == 0:
        return _ROW_FIELDS[field]
    return f"{_ROW_FIELDS[field]} of validation set {set_number - 1}"


def _compute(client: Client, sets: Sequence[GivenSet]) -> list[dict[str, list[Future]]]:
    """Return the partitions of each field that each set has. One request computes all, so they share work."""
    lazy: list[dict[str, list[object]]] = []
    for number, given in enumerate(sets):
        lazy.append({})
        for field in _ROW_FIELDS:
            data = getattr(given, field)
            if data is None and field not in ("X", "y"):
                continue
            if not is_collection(data):
                raise InputError(
                    f"{_name(field, number)} is of type {type(data).__name__}. Give a Dask array, frame or "
                    "series, or train with the estimators of bitwright.boost."
                )
            check_whole_rows(data, _name(field, number))
            lazy[-1][field] = list(np.ravel(data.to_delayed()))
    futures = iter(client.compute([part for fields in lazy for parts in fields.values() for part in parts]))
    return [{field: [next(futures) for _ in parts] for field, parts in fields.items()} for fields in lazy]


def _choose_holders(client: Client, futures: Sequence[Future]) -> dict[Future, str]:
    """Wait for the partitions, and name the least loaded of the workers that hold each."""
    try:
        wait(futures)
    except CancelledError as error:
        raise worker_lost("some partitions are gone, and Dask cannot compute them again") from error
    for future in futures:
        if future.status == "error":
            future.result()  # which raises the error
    copies = client.who_has(futures)
    loads: Counter[str] = Counter()
    holders = {}
    for future in dict.fromkeys(futures):
        if not copies[future.key]:
            raise worker_lost(f"no worker holds the partition {future.key} any more")
        holders[future] = min(copies[future.key], key=lambda worker: (loads[worker], worker))
        loads[holders[future]] += 1
    return holders


def _fetch_outlines(client: Client, holders: Mapping[Future, str]) -> dict[Future, _Outline]:
    held = defaultdict(list)
    for future, worker in holders.items():
        held[worker].append(future)
    results = run_on_workers(client, {worker: Call(_survey, futures) for worker, futures in held.items()})
    outlines: dict[Future, _Outline] = {}
    for futures, worker_outlines in zip(held.values(), results, strict=True):
        outlines.update(zip(futures, worker_outlines, strict=True))
    return outlines


def _survey(*partitions: Block) -> list[_Outline]:
    """Outline a worker's partitions. As the last task before the ranks start, it also prepares for them."""
    accept_links()
    return [_Outline(block.shape[0], _slice_rows(block, slice(0)).copy()) for block in partitions]


def _check_lengths(collections: Mapping[str, _Partitioned], set_number: int) -> None:
    rows = collections["X"].rows
    if rows == 0:
        raise InputError(f"{_name('X', set_number)} has no rows. Give more data.")
    for field, collection in collections.items():
        if collection.rows != rows:
            raise InputError(
                f"{_name(field, set_number)} has {collection.rows:,} rows, and its X has {rows:,}. "
                "Give one for each."
            )


def _whole_queries(group: Any, features: _Partitioned) -> Array:
    """Return (query + 1) where the queries start, once it is sure that each lies in one partition."""
    starts = query_starts(group.compute() if is_collection(group) else group, features.rows)
    cuts = np.setdiff1d(features.starts, starts)
    if cuts.size:
        query = np.searchsorted(starts, cuts[0]) - 1
        raise InputError(
            f"Query {query:,} has rows {starts[query]:,} to {starts[query + 1] - 1:,}, but a partition of X "
            f"starts at row {cuts[0]:,}. Give group, and divide X only between queries."
        )
    return starts


def _place_on(worker: str, features: _Partitioned, holders: Mapping[Future, str]) -> RowPlace:
    bounds = zip(features.futures, pairwise(features.starts.tolist()), strict=True)
    runs = tuple(range(start, stop) for future, (start, stop) in bounds if holders[future] == worker)
    return RowPlace(runs, features.rows)


def _query_sizes(starts: Array, place: RowPlace) -> Array:
    """Return (query) the sizes of the queries in a worker's rows, from the `starts` (query + 1) of all."""
    sizes = [np.empty(0, np.int64)]
    for run in place.runs:
        first, last = np.searchsorted(starts, [run.start, run.stop])
        sizes.append(np.diff(starts[first : last + 1]))
    return np.concatenate(sizes)


def _slice_rows(block: Block, rows: slice) -> Block:
    if hasattr(block, "iloc"):
        return block.iloc[rows]
    return block.tocsr()[rows] if is_sparse(block) else block[rows]


def _concatenate(blocks: Sequence[Block]) -> Block:
    """Join blocks as Dask's `compute` does. Categories come in the order in which the blocks list them."""
    if hasattr(blocks[0], "iloc"):
        from dask.dataframe.dispatch import concat  # which needs pandas, as arrays do not

        return concat(list(blocks), uniform=True, ignore_index=True)
    if is_sparse(blocks[0]):
        return sparse.vstack(blocks, format="csr")
    filled = [block for block in blocks if len(block)]
    if len(filled) == 1 and filled[0].dtype == blocks[0].dtype:
        return filled[0]  # which spares a copy
    return np.concatenate(blocks)
