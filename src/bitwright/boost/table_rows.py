"""From a table on disk to one rank's rows for the tree learner."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, filterfalse, groupby

import numpy as np

from bitwright.boost.binning import MAX_CATEGORY, draw_rows
from bitwright.boost.dataset import Dataset
from bitwright.boost.frames import Codebook, Levels
from bitwright.boost.gradients import stream_key
from bitwright.boost.native import Array
from bitwright.boost.objectives import MAX_CLASSES, check_labels
from bitwright.boost.trees import Label, Schema
from bitwright.cluster import Cluster
from bitwright.errors import InputError
from bitwright.events import report
from bitwright.tables.numbers import is_missing
from bitwright.tables.table import Chunk, Table

_HOLD_OUT_STREAM = -4  # keys the draws, apart from those of training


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


def _distinct_text(table: Table, columns: list[int], rows: range, cluster: Cluster) -> dict[int, list[str]]:
    distinct: dict[int, set[str]] = {column: set() for column in columns}
    for chunk in table.chunks(rows) if columns else ():
        for column, values in distinct.items():
            if len(values) <= MAX_CATEGORY:
                values.update(chunk.text(column))
    ranks = cluster.allgather(distinct)
    found = {column: sorted(set().union(*(each[column] for each in ranks)) - {""}) for column in columns}
    for column, texts in found.items():
        if len(texts) > MAX_CATEGORY:
            raise InputError(
                f"The column {table.names[column]!r} has over {MAX_CATEGORY:,} different values, "
                "too many for categories. Leave it out with --ignore."
            )
    return found


def find_levels(table: Table, roles: Roles, text: Collection[int], rows: range, cluster: Cluster) -> Levels:
    """The categories of each feature among the columns `text`. Spellings such as NA count as missing."""
    found = _distinct_text(table, [column for column in roles.features if column in text], rows, cluster)
    return tuple((roles.features.index(at), tuple(filterfalse(is_missing, found[at]))) for at in found)


def find_classes(table: Table, label: int, numeric: bool, rows: range, cluster: Cluster) -> tuple[Label, ...]:
    """The label's values in order. Past `MAX_CLASSES`, only some of them."""
    if not numeric:
        return tuple(_distinct_text(table, [label], rows, cluster)[label])
    distinct: Array = np.empty(0)
    for chunk in table.chunks(rows):
        distinct = np.union1d(distinct, chunk.numbers([label]))
        if len(distinct) > MAX_CLASSES + 1:
            break
    values = np.unique(np.concatenate(cluster.allgather(distinct)))
    return tuple(int(value) if value.is_integer() else value for value in values[~np.isnan(values)].tolist())


class FeatureReader:
    """Turns chunks into the [rows, features] that the trees read."""

    def __init__(self, columns: Sequence[int], levels: Levels) -> None:
        self._columns = columns
        self._codes = {feature: Codebook(each) for feature, each in levels}
        self._numeric = [feature for feature in range(len(columns)) if feature not in self._codes]

    def read(self, chunk: Chunk) -> Array:
        matrix = np.empty((len(chunk), len(self._columns)))
        matrix[:, self._numeric] = chunk.numbers([self._columns[feature] for feature in self._numeric])
        for feature, codes in self._codes.items():
            matrix[:, feature] = list(map(codes, chunk.text(self._columns[feature])))
        return matrix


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
    table: Table, roles: Roles, shard: Shard, schema: Schema, objective: str, parts: Sequence[Array]
) -> list[Dataset]:
    """Read the shard once, into one dataset for each of the masks `parts`, of shape [rows]."""
    datasets, reader = [], FeatureReader(roles.features, schema.levels)
    for mask in parts:
        count, bounds = int(mask.sum()), None
        if shard.bounds is not None:
            bounds = np.concatenate([[0], np.diff(shard.bounds)[mask[shard.bounds[:-1]]].cumsum()])
        weights = None if roles.weight is None else np.empty(count, np.float32)
        features, labels = np.empty((count, len(roles.features))), np.empty(count, np.float32)
        datasets.append(Dataset(features, labels, weights, bounds))
    filled = [0] * len(parts)
    for chunk in table.chunks(shard.rows):
        done = chunk.start - shard.rows.start
        report(f"Reading {table.path.name}", done, len(shard.rows))
        features, labels = reader.read(chunk), _labels(chunk, roles.label, objective, schema.classes)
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
