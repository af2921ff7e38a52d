"""From a table on disk to one rank's rows for the tree learner."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, groupby

import numpy as np

from bitwright.boost.binning import MAX_CATEGORY, draw_rows
from bitwright.boost.categories import check_spellings, codebooks, total_counts, warn
from bitwright.boost.dataset import Dataset
from bitwright.boost.gaps import doubtful_marks, marks_among_numbers, marks_that_are_categories
from bitwright.boost.gradients import stream_key
from bitwright.boost.native import Array
from bitwright.boost.objectives import MAX_CLASSES, check_labels, label_type
from bitwright.boost.trees import Label, Levels, Schema
from bitwright.support.cluster import SOLO, Cluster
from bitwright.support.errors import InputError
from bitwright.support.events import report
from bitwright.tables.dates import are_dates, doubtful_dates, find_order, needs_order
from bitwright.tables.numbers import is_missing, parse_number
from bitwright.tables.table import Chunk, Table

_HOLD_OUT_STREAM = -4  # keys the draws, apart from those of training
_CODE = re.compile(r"[+-]?(0[0-9]+|[0-9]{16,})")  # as a number it would lose its first zeros or last digits


@dataclass(frozen=True)
class Roles:
    """The position of each column that training reads."""

    features: tuple[int, ...]
    label: int
    weight: int | None
    group: int | None


@dataclass(frozen=True, eq=False)
class Shard:
    """A rank's run of a table's rows."""

    rows: range
    bounds: Array | None  # [queries + 1]: where each query starts among them
    first_unit: int  # the global number of its first query, or of its first row if there are no queries


def _query_starts(table: Table, column: int, rows: range) -> Iterator[tuple[int, str]]:
    """The row at which each run of one query starts, in each chunk."""
    for chunk in table.chunks(rows):
        if "" in (queries := chunk.text(column)):
            raise InputError(f"{chunk.where(queries.index(''), column)} is empty. Give every row its query.")
        yield from (next(run) for _, run in groupby(enumerate(queries, chunk.start), lambda row: row[1]))


def own_shard(table: Table, group: int | None, cluster: Cluster) -> Shard:
    """An even share of the rows, with its ends moved so that no query is divided."""
    count = table.count_rows()
    if count != cluster.broadcast(count):
        raise InputError(f"{table.path} differs between the ranks. Give every machine the same file.")
    if count == 0:
        raise InputError(f"{table.path} has a header and no rows. Check that it is the right file.")
    rows = cluster.share(count)
    if group is None:
        return Shard(rows, None, rows.start)
    starts: dict[str, int] = {}
    for row, query in chain.from_iterable(cluster.allgather(list(_query_starts(table, group, rows)))):
        if query in starts and query != next(reversed(starts)):
            where = next(table.chunks(range(row, row + 1))).where(0, group)
            raise InputError(f"{where}: the query {query[:40]!r} began earlier. Sort the rows by query.")
        starts.setdefault(query, row)
    edges = np.array([*starts.values(), count])
    first, stop = np.searchsorted(edges, [rows.start, rows.stop])
    return Shard(range(edges[first], edges[stop]), edges[first : stop + 1] - edges[first], int(first))


def _count_texts(
    table: Table, columns: list[int], rows: range, limit: int, cluster: Cluster
) -> list[Counter[str]]:
    """Each column's rows with each text, on all ranks. A rank stops counting past `limit` different texts."""
    counts = [Counter[str]() for _ in columns]
    for chunk in table.chunks(rows):
        if not (pending := [pair for pair in zip(columns, counts, strict=True) if len(pair[1]) <= limit]):
            break
        for column, own in pending:
            own.update(chunk.text(column))
    return [total_counts(own, cluster) for own in counts]


def _as_numbers(texts: Collection[str], decimal: str | None) -> tuple[Label, ...] | None:
    """Their different values in order, if all are numbers, and none is a code such as 007."""
    with suppress(ValueError):
        if not any(map(_CODE.fullmatch, texts)):
            values = sorted({parse_number(text, decimal) for text in texts if not is_missing(text)})
            return tuple(int(value) if value.is_integer() else value for value in values)
    return None


def _name_marks(what: str, marks: Sequence[str], counts: Mapping[str, int], cluster: Cluster) -> None:
    for mark in marks:
        warn(
            f"{what} has {mark!r} in {counts[mark]:,} row(s), which is read as a value of its own. "
            "If it means that the value is missing, leave those cells empty.",
            cluster,
        )


def find_levels(table: Table, columns: Mapping[int, int], rows: range, cluster: Cluster) -> Levels:
    """The categories of some features, given with their columns."""
    levels = []
    found = _count_texts(table, list(columns.values()), rows, MAX_CATEGORY, cluster)
    table_marks = marks_among_numbers(table) if any(map(doubtful_marks, found)) else set()
    for (feature, column), every in zip(columns.items(), found, strict=True):
        what = f"The column {table.names[column]!r}"
        if len(every) > MAX_CATEGORY:
            raise InputError(
                f"{what} has over {MAX_CATEGORY:,} different values, too many for categories. "
                "Leave it out with --ignore."
            )
        marks = marks_that_are_categories(every, table_marks)
        _name_marks(what, marks, every, cluster)
        counts = {text: count for text, count in every.items() if text in marks or not is_missing(text)}
        if (numbers := _as_numbers(counts, table.decimal)) is None:
            check_spellings(what, counts, cluster)
        levels.append((feature, numbers or tuple(sorted(counts))))
    return tuple(levels)


def find_classes(table: Table, label: int, numeric: bool, rows: range, cluster: Cluster) -> tuple[Label, ...]:
    """The label's values in order. Past `MAX_CLASSES`, only some of them."""
    (counts,) = _count_texts(table, [label], rows, 2 * MAX_CLASSES, cluster)
    del counts[""]
    if numeric and not any(map(_CODE.fullmatch, counts)):
        if (numbers := _as_numbers(counts, table.decimal)) is None:
            for chunk in table.chunks():
                chunk.numbers([label])  # names the bad cell
        return numbers or ()
    if not numeric and len(counts) <= MAX_CLASSES:
        what = f"The label {table.names[label]!r}"
        check_spellings(what, counts, cluster)
        marks = set(filter(is_missing, counts))
        gaps = marks & marks_among_numbers(table) if marks else set()
        _name_marks(what, sorted(marks - gaps), counts, cluster)
        return tuple(sorted(counts.keys() - gaps))
    return tuple(sorted(text for text in counts if not (numeric and is_missing(text))))


def find_dates(
    table: Table, columns: Collection[int], rows: range | None, cluster: Cluster = SOLO
) -> dict[int, str]:
    """Those of the columns that hold dates, each with the order of their fields if it shows."""
    samples: dict[int, list[str]] = {column: [] for column in columns}
    for chunk in table.chunks(range(1000)) if columns else ():
        for column, cells in samples.items():
            cells += chunk.text(column)
    orders = {column: "" for column, cells in samples.items() if are_dates(cells)}
    for column in orders:
        if any(map(needs_order, samples[column])):
            own = doubtful_dates(cell for chunk in table.chunks(rows) for cell in chunk.text(column))
            orders[column] = find_order(set().union(*cluster.allgather(own)))
    return orders


class FeatureReader:
    """Turns chunks into the [rows, features] that the trees read."""

    def __init__(
        self, table: Table, columns: Sequence[int], schema: Schema, trained_on: bool = False
    ) -> None:
        self._columns, self._books, self._dates = (
            columns,
            codebooks(schema, table.decimal),
            dict(schema.dates),
        )
        if not trained_on:  # another table may have another order
            shown = find_dates(table, [columns[at] for at in self._dates], None)
            self._dates = {at: shown.get(columns[at]) or order for at, order in self._dates.items()}
        self._numeric = sorted(set(range(len(columns))) - {*self._books, *self._dates})

    def read(self, chunk: Chunk) -> Array:
        matrix = np.empty((len(chunk), len(self._columns)))
        matrix[:, self._numeric] = chunk.numbers([self._columns[feature] for feature in self._numeric])
        for feature, book in self._books.items():
            seen: dict[str, int] = {}
            places = [seen.setdefault(cell, len(seen)) for cell in chunk.text(self._columns[feature])]
            matrix[:, feature] = book.encode(seen, np.array(places))
        for feature, order in self._dates.items():
            matrix[:, feature] = chunk.dates(self._columns[feature], order)
        return matrix

    def warn_of_unseen(self, cluster: Cluster = SOLO) -> None:
        for book in self._books.values():
            book.warn_of_unseen(cluster)


def _labels(chunk: Chunk, column: int, objective: str, classes: tuple[Label, ...]) -> Array:
    if not classes:
        numbers = chunk.numbers([column])[:, 0]
        check_labels(numbers, objective, lambda row: chunk.where(row, column))
        return numbers
    cells = chunk.text(column) if isinstance(classes[0], str) else chunk.numbers([column])[:, 0].tolist()
    known = {value: code for code, value in enumerate(classes)}
    codes = np.array([known.get(cell, -1) for cell in cells])
    if codes[row := int(codes.argmin())] < 0:
        cell = chunk.text(column)[row]
        fault = "is missing" if is_missing(cell) else f"{cell[:40]!r} is not among the training classes"
        raise InputError(f"{chunk.where(row, column)}: the label {fault}. Correct it, or remove the row.")
    return codes


def _weights(chunk: Chunk, column: int) -> Array:
    weights = chunk.numbers([column])[:, 0]
    if not (fine := (weights >= 0) & (weights < 1e30)).all():
        raise InputError(f"{chunk.where(int(fine.argmin()), column)}: a weight must be from 0 to 1e30.")
    return weights


def held_out(shard: Shard, share: float, seed: int) -> Array:
    """[rows]: which of the shard's are kept for validation: whole queries, chosen by global number."""
    chosen = np.empty(len(shard.rows) if shard.bounds is None else len(shard.bounds) - 1, np.bool_)
    draw_rows(stream_key(seed, _HOLD_OUT_STREAM), shard.first_unit, share, chosen)
    return chosen if shard.bounds is None else np.repeat(chosen, np.diff(shard.bounds))


def read_datasets(
    table: Table,
    reader: FeatureReader,
    roles: Roles,
    shard: Shard,
    classes: tuple[Label, ...],
    objective: str,
    parts: Sequence[Array],
) -> list[Dataset]:
    """Read the shard once, into one dataset for each of the masks `parts`, of shape [rows]."""
    datasets = []
    for mask in parts:
        count, bounds = int(mask.sum()), None
        if shard.bounds is not None:
            bounds = np.concatenate([[0], np.diff(shard.bounds)[mask[shard.bounds[:-1]]].cumsum()])
        weights = None if roles.weight is None else np.empty(count, np.float32)
        features, labels = np.empty((count, len(roles.features))), np.empty(count, label_type(objective))
        datasets.append(Dataset(features, labels, weights, bounds))
    filled = [0] * len(parts)
    for chunk in table.chunks(shard.rows):
        done = chunk.start - shard.rows.start
        report(f"Reading {table.path.name}", done, len(shard.rows))
        features, labels = reader.read(chunk), _labels(chunk, roles.label, objective, classes)
        weights = None if roles.weight is None else _weights(chunk, roles.weight)
        for index, (mask, data) in enumerate(zip(parts, datasets, strict=True)):
            own = mask[done : done + len(chunk)]
            rows = slice(filled[index], filled[index] + int(own.sum()))
            data.features[rows], data.labels[rows], filled[index] = features[own], labels[own], rows.stop
            if data.weights is not None and weights is not None:
                data.weights[rows] = weights[own]
    if sum(filled) != len(shard.rows):
        raise InputError(f"{table.path} changed while it was being read. Run the command again.")
    report(f"Reading {table.path.name}", len(shard.rows), len(shard.rows))
    return datasets
