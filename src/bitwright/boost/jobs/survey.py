"""Finds what a table's columns hold: classes, categories and dates.

Each rank reads its own `rows`, and all get the same answer.
"""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from itertools import chain

from bitwright.boost.binning.bins import MAX_CATEGORY
from bitwright.boost.distributed.collectives import join_sets, sum_counts, warn_once
from bitwright.boost.inputs.categories import check_spellings
from bitwright.boost.jobs.missing_marks import ambiguous_marks, marks_among_numbers, marks_that_are_categories
from bitwright.boost.objectives.labels import MAX_CLASSES
from bitwright.boost.schema import Label, Levels, Schema, literal_features
from bitwright.support.cluster import SOLO, Cluster
from bitwright.support.errors import InputError
from bitwright.tables.dates import ambiguous_dates, are_dates, find_order, needs_order
from bitwright.tables.numbers import is_missing, parse_number
from bitwright.tables.table import Table
from bitwright.tables.units import shared_unit

# An identifier such as 007: as a number it would lose its first zeros, or its last digits.
_IDENTIFIER = re.compile(r"[+-]?(0[0-9]+|[0-9]{16,})")
# The first rows of a table, which decide whether a column holds dates. Set by hand.
_DATE_SAMPLE_ROWS = 1000
# With no more different values, numbers with a unit are learnt as well as categories, as "36 months" and
# "60 months" are. Set by hand.
_FEW_MEASURES = 20


def find_schema(
    table: Table, features: tuple[int, ...], declared: set[int], text: set[int], rows: range, cluster: Cluster
) -> Schema:
    """Describe the features. The schema has no classes.

    Args:
        table: The training table.
        features: The column of each feature.
        declared: The columns that the user declared categorical.
        text: The columns of text. They are categorical too, unless they hold dates.
        rows: This rank's rows.
        cluster: The ranks.

    Raises:
        InputError: If a column has too many categories, or holds numbers with a unit.
    """
    may_be_dates = [column for column in features if column in text and column not in declared]
    date_orders = find_dates(table, may_be_dates, rows, cluster)
    categorical_columns = (text | declared) - set(date_orders)
    categorical = {
        feature: column for feature, column in enumerate(features) if column in categorical_columns
    }
    levels = _find_levels(table, categorical, rows, cluster)
    for feature, categories in levels:
        if features[feature] not in declared:
            _check_not_measures(table.names[features[feature]], categories)
    dates = [
        (feature, date_orders[column]) for feature, column in enumerate(features) if column in date_orders
    ]
    return Schema(
        names=tuple(table.names[column] for column in features),
        categorical=tuple(categorical),
        levels=levels,
        named=table.has_header,
        columns=features,
        table_width=len(table.names),
        literal=literal_features(levels),
        dates=tuple(dates),
    )


def find_classes(table: Table, label: int, numeric: bool, rows: range, cluster: Cluster) -> tuple[Label, ...]:
    """List the label's different values in order. Past `MAX_CLASSES`, only some of them.

    Args:
        table: The training table.
        label: The label's column.
        numeric: Whether that column holds mostly numbers.
        rows: This rank's rows.
        cluster: The ranks.

    Raises:
        InputError: If a numeric label has a cell that is no number.
    """
    (counts,) = _count_texts(table, [label], rows, 2 * MAX_CLASSES, cluster)
    del counts[""]
    if numeric:
        if any(map(_IDENTIFIER.fullmatch, counts)):
            return tuple(sorted(text for text in counts if not is_missing(text)))
        numbers = _as_numbers(counts, table.decimal)
        if numbers is None:
            for chunk in table.chunks():
                chunk.numbers([label])  # raises an error that names the bad cell
        return numbers or ()
    if len(counts) > MAX_CLASSES:
        return tuple(sorted(counts))

    subject = f"The label {table.names[label]!r}"
    check_spellings(subject, counts, cluster)
    marks = set(filter(is_missing, counts))
    gaps = marks & marks_among_numbers(table) if marks else set()
    _warn_of_marks(subject, sorted(marks - gaps), counts, cluster)
    return tuple(sorted(counts.keys() - gaps))


def find_dates(
    table: Table, columns: Collection[int], rows: range | None, cluster: Cluster = SOLO
) -> dict[int, str]:
    """Find which of some columns hold dates.

    Args:
        table: The table.
        columns: The columns to look at.
        rows: This rank's rows, or None for all.
        cluster: The ranks.

    Returns:
        For each column of dates, the order of their fields, or "" if none shows.
    """
    if not columns:
        return {}
    samples: dict[int, list[str]] = {column: [] for column in columns}
    for chunk in table.chunks(range(_DATE_SAMPLE_ROWS)):
        for column, cells in samples.items():
            cells.extend(chunk.text(column))
    orders = {column: "" for column, cells in samples.items() if are_dates(cells)}
    for column in orders:
        if any(map(needs_order, samples[column])):
            all_cells = chain.from_iterable(chunk.text(column) for chunk in table.chunks(rows))
            orders[column] = find_order(join_sets(ambiguous_dates(all_cells), cluster))
    return orders


def _count_texts(
    table: Table, columns: list[int], rows: range, limit: int, cluster: Cluster
) -> list[Counter[str]]:
    """Count each column's rows with each text. A rank stops a column past `limit` different texts."""
    counts = {column: Counter[str]() for column in columns}
    for chunk in table.chunks(rows):
        pending = [column for column in columns if len(counts[column]) <= limit]
        if not pending:
            break
        for column in pending:
            counts[column].update(chunk.text(column))
    return [sum_counts(counts[column], cluster) for column in columns]


def _as_numbers(texts: Collection[str], decimal: str | None) -> tuple[Label, ...] | None:
    """Return the texts' different values in order, if all are numbers and none is an identifier."""
    if any(map(_IDENTIFIER.fullmatch, texts)):
        return None
    try:
        values = {parse_number(text, decimal) for text in texts if not is_missing(text)}
    except ValueError:
        return None
    return tuple(int(value) if value.is_integer() else value for value in sorted(values))


def _warn_of_marks(subject: str, marks: Sequence[str], counts: Mapping[str, int], cluster: Cluster) -> None:
    for mark in marks:
        warn_once(
            f"{subject} has {mark!r} in {counts[mark]:,} row(s), which is read as a value of its own. "
            "If it means that the value is missing, leave those cells empty.",
            cluster,
        )


def _find_levels(table: Table, columns: Mapping[int, int], rows: range, cluster: Cluster) -> Levels:
    """List the categories of some features. `columns` gives each one's column."""
    text_counts = _count_texts(table, list(columns.values()), rows, MAX_CATEGORY, cluster)
    table_marks = marks_among_numbers(table) if any(map(ambiguous_marks, text_counts)) else set()
    levels = []
    for (feature, column), counts in zip(columns.items(), text_counts, strict=True):
        subject = f"The column {table.names[column]!r}"
        if len(counts) > MAX_CATEGORY:
            raise InputError(
                f"{subject} has over {MAX_CATEGORY:,} different values, too many for categories. "
                "Leave it out with --ignore."
            )
        marks = marks_that_are_categories(counts, table_marks)
        _warn_of_marks(subject, marks, counts, cluster)
        categories = {text: count for text, count in counts.items() if text in marks or not is_missing(text)}
        numbers = _as_numbers(categories, table.decimal)
        if numbers is None:
            check_spellings(subject, categories, cluster)
        levels.append((feature, numbers or tuple(sorted(categories))))
    return tuple(levels)


def _check_not_measures(name: str, categories: Sequence[Label]) -> None:
    """Refuse a quantity that would be learnt as categories, because its cells name its unit."""
    if len(categories) <= _FEW_MEASURES:
        return
    unit = shared_unit([str(category) for category in categories])
    if unit:
        raise InputError(
            f"The column {name!r} holds numbers with the unit {unit!r}. Remove the unit from its cells, "
            "or name the column with --categorical if they are categories."
        )
