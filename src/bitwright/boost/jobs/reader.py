"""From a table on disk to the arrays that the learner reads."""

from collections.abc import Sequence

import numpy as np

from bitwright.boost.arrays import Array, starts_of
from bitwright.boost.dataset import Dataset
from bitwright.boost.inputs.categories import codebooks
from bitwright.boost.jobs.columns import Roles
from bitwright.boost.jobs.shards import TableShard
from bitwright.boost.jobs.survey import find_dates
from bitwright.boost.objectives.labels import check_labels, label_type
from bitwright.boost.schema import Label, Schema
from bitwright.support.cluster import SOLO, Cluster
from bitwright.support.errors import InputError
from bitwright.support.events import report
from bitwright.tables.numbers import is_missing
from bitwright.tables.table import Chunk, Table

# The largest weight. Set by hand, to leave float32 room for sums.
_LARGEST_WEIGHT = 1e30


class FeatureReader:
    """Turns a table's chunks into numbers. Categories become codes, and dates seconds.

    Args:
        table: The table.
        columns: The column of each feature.
        schema: How the model reads the features.
        trained_on: Whether the schema was found from this table. Another may write dates in another order.
    """

    def __init__(
        self, table: Table, columns: Sequence[int], schema: Schema, trained_on: bool = False
    ) -> None:
        self._columns = columns
        self._books = codebooks(schema, table.decimal)
        self._date_orders = dict(schema.dates)
        if not trained_on:
            shown = find_dates(table, [columns[feature] for feature in self._date_orders], None)
            for feature, trained_order in schema.dates:
                self._date_orders[feature] = shown.get(columns[feature]) or trained_order
        self._numeric = sorted(set(range(len(columns))) - {*self._books, *self._date_orders})

    def read(self, chunk: Chunk) -> Array:
        """Return (row, feature) float64 values.

        Raises:
            InputError: If a cell is not the number or the date that it should be.
        """
        matrix = np.empty((len(chunk), len(self._columns)))
        matrix[:, self._numeric] = chunk.numbers([self._columns[feature] for feature in self._numeric])
        for feature, book in self._books.items():
            distinct: dict[str, int] = {}
            places = [distinct.setdefault(cell, len(distinct)) for cell in chunk.text(self._columns[feature])]
            matrix[:, feature] = book.encode(distinct, np.array(places))
        for feature, order in self._date_orders.items():
            matrix[:, feature] = chunk.dates(self._columns[feature], order)
        return matrix

    def warn_of_unseen(self, cluster: Cluster = SOLO) -> None:
        """Warn of each feature for which any rank has read a category that training did not see."""
        for book in self._books.values():
            book.warn_of_unseen(cluster)


def _read_quantities(chunk: Chunk, column: int, objective: str) -> Array:
    numbers = chunk.numbers([column])[:, 0]
    check_labels(numbers, objective, lambda row: chunk.where(row, column))
    return numbers


def _read_classes(chunk: Chunk, column: int, classes: tuple[Label, ...]) -> Array:
    """Return (row) each label's place among the `classes`."""
    cells = chunk.text(column) if isinstance(classes[0], str) else chunk.numbers([column])[:, 0].tolist()
    code_of = {value: code for code, value in enumerate(classes)}
    codes = np.array([code_of.get(cell, -1) for cell in cells])
    if codes.min() < 0:
        row = int(codes.argmin())
        cell = chunk.text(column)[row]
        fault = "is missing" if is_missing(cell) else f"{cell[:40]!r} is not among the training classes"
        raise InputError(f"{chunk.where(row, column)}: the label {fault}. Correct it, or remove the row.")
    return codes


def _read_weights(chunk: Chunk, column: int) -> Array:
    weights = chunk.numbers([column])[:, 0]
    is_allowed = (weights >= 0) & (weights < _LARGEST_WEIGHT)
    if not is_allowed.all():
        raise InputError(f"{chunk.where(int(is_allowed.argmin()), column)}: a weight must be from 0 to 1e30.")
    return weights


def _allocate(mask: Array, shard: TableShard, roles: Roles, objective: str) -> Dataset:
    """Make a dataset with room for the rows of `mask` (row), which takes whole queries."""
    count = int(mask.sum())
    query_starts = None
    if shard.query_starts is not None:
        takes_query = mask[shard.query_starts[:-1]]
        query_starts = starts_of(np.diff(shard.query_starts)[takes_query])
    return Dataset(
        features=np.empty((count, len(roles.features))),
        labels=np.empty(count, label_type(objective)),
        weights=None if roles.weight is None else np.empty(count, np.float32),
        query_starts=query_starts,
    )


def read_datasets(
    table: Table,
    reader: FeatureReader,
    roles: Roles,
    shard: TableShard,
    classes: tuple[Label, ...],
    objective: str,
    masks: Sequence[Array],
) -> list[Dataset]:
    """Read this rank's rows once, and deal them out to datasets.

    Args:
        table: The table.
        reader: Reads its features.
        roles: Its columns.
        shard: This rank's rows.
        classes: A classifier's classes. Empty for any other objective.
        objective: The objective's name.
        masks: For each dataset, (row of the shard) whether it takes the row. Each row goes to exactly one.

    Raises:
        InputError: If a cell does not suit its column, or the file changes meanwhile.
    """
    datasets = [_allocate(mask, shard, roles, objective) for mask in masks]
    filled = [0] * len(masks)
    task = f"Reading {table.path.name}"
    for chunk in table.chunks(shard.rows):
        done = chunk.start - shard.rows.start
        report(task, done, len(shard.rows))
        features = reader.read(chunk)
        if classes:
            labels = _read_classes(chunk, roles.label, classes)
        else:
            labels = _read_quantities(chunk, roles.label, objective)
        weights = None if roles.weight is None else _read_weights(chunk, roles.weight)
        for index, data in enumerate(datasets):
            taken = masks[index][done : done + len(chunk)]
            rows = slice(filled[index], filled[index] + int(taken.sum()))
            data.features[rows] = features[taken]
            data.labels[rows] = labels[taken]
            if data.weights is not None and weights is not None:
                data.weights[rows] = weights[taken]
            filled[index] = rows.stop
    if sum(filled) != len(shard.rows):
        raise InputError(f"{table.path} changed while it was being read. Run the command again.")
    report(task, len(shard.rows), len(shard.rows))
    return datasets
