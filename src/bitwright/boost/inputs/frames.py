"""Finds which columns of a pandas frame hold categories, and which hold dates."""

from dataclasses import replace
from datetime import date, time
from typing import TYPE_CHECKING, TypeGuard

import numpy as np

from bitwright.boost.distributed.collectives import any_rank, join_lists, join_sets, sum_counts
from bitwright.boost.inputs.categories import check_spellings
from bitwright.boost.places import RowPlace
from bitwright.boost.schema import Label, Schema, as_label, is_code, literal_features
from bitwright.support.cluster import Cluster
from bitwright.support.errors import InputError
from bitwright.tables.dates import ambiguous_dates, are_dates, find_order

if TYPE_CHECKING:
    import pandas as pd

# NumPy's letters for kinds of dtype.
TIME_KINDS = "mM"  # durations and dates
_TEXT_KINDS = "OSU"  # objects, which include pandas' categories, and strings

# The first values of a column, which decide whether it holds dates. Set by hand.
_DATE_SAMPLE = 200


def is_frame(data: object) -> TypeGuard["pd.DataFrame"]:
    """Return whether `data` is a pandas frame, without importing pandas."""
    return hasattr(data, "iloc") and hasattr(data, "columns")


def not_numbers_error(name: object, cause: Exception) -> InputError:
    """Make the error for a column that is neither numbers, categories nor dates."""
    return InputError(f"The column {name!r} is not numbers ({cause}). Convert it, or drop it.")


def describe(
    data: object, place: RowPlace, schema: Schema, earlier: Schema | None, cluster: Cluster
) -> Schema:
    """Add the categories and dates of the training rows to a schema.

    Args:
        data: (row, feature) this rank's rows. Only a frame has anything to add.
        place: Where they stand among those of all ranks.
        schema: With the features' names, and those that the user declared categorical.
        earlier: The schema of the model that training goes on from, whose codes keep their meaning; or None.
        cluster: The ranks, which all get the same result.

    Raises:
        InputError: If a column's objects are neither categories nor dates, or only some ranks have a frame.
    """
    other_than_numbers = []
    if is_frame(data):
        kinds = [dtype.kind for dtype in data.dtypes]
        other_than_numbers = [
            feature for feature, kind in enumerate(kinds) if kind in _TEXT_KINDS + TIME_KINDS
        ]
    known_categorical = set(schema.categorical)
    if earlier:
        known_categorical.update(dict(earlier.levels))

    levels: dict[int, tuple[Label, ...]] = {}
    dates: dict[int, str] = {}
    renamed = False
    for feature in sorted(join_sets(other_than_numbers, cluster)):
        if not is_frame(data):
            raise InputError(
                f"Rank {cluster.rank} has no frame, and another has one with categories or dates. "
                "Give every rank a frame."
            )
        column = data.iloc[:, feature]
        order = _date_order(column, place, feature not in known_categorical, cluster)
        if order is not None:
            dates[feature] = order
            continue
        try:
            categories = _categories(column, schema.names[feature], cluster)
        except TypeError as error:
            raise not_numbers_error(schema.names[feature], error) from error
        if categories is not None:
            levels[feature] = categories
            renamed |= any(as_label(value) != value for value in getattr(column.dtype, "categories", ()))
    renamed = any_rank(renamed, cluster)

    if earlier:
        return _continue_schema(schema, earlier, levels)
    return replace(
        schema,
        categorical=tuple(sorted({*schema.categorical, *levels})),
        levels=tuple(levels.items()),
        literal=() if renamed else literal_features(tuple(levels.items())),
        dates=tuple(dates.items()),
        renamed=renamed,
    )


def _continue_schema(schema: Schema, earlier: Schema, new_levels: dict[int, tuple[Label, ...]]) -> Schema:
    """Read the columns as the earlier model did. Categories that it lacks get the next codes."""
    levels = dict(earlier.levels)
    for feature in levels.keys() & new_levels.keys():
        added = new_levels[feature]
        if feature in earlier.literal:
            added = tuple(filter(is_code, added))
        levels[feature] = tuple(dict.fromkeys((*levels[feature], *added)))
    return replace(
        schema,
        categorical=tuple(sorted({*schema.categorical, *earlier.categorical, *levels})),
        levels=tuple(levels.items()),
        literal=earlier.literal,
        dates=earlier.dates,
        float64=earlier.float64,
        renamed=earlier.renamed,
    )


def _date_order(column: "pd.Series", place: RowPlace, may_be_text: bool, cluster: Cluster) -> str | None:
    """For a column of dates, return the order of their fields, or "" if none shows. For any other, None."""
    has_time_dtype = column.dtype.kind in TIME_KINDS
    values = []
    local_sample = []
    if may_be_text and not has_time_dtype and not hasattr(column.dtype, "categories"):
        values = column.dropna().to_numpy(object)
        for row, value in zip(np.flatnonzero(column.notna())[:_DATE_SAMPLE], values, strict=False):
            text = str(value) if isinstance(value, str | date | time) else "x"  # no other object is a date
            (number,) = place.numbers(slice(row, row + 1))
            local_sample.append((int(number), text))
    sample = [text for _, text in sorted(join_lists(local_sample, cluster))[:_DATE_SAMPLE]]
    if not any_rank(has_time_dtype, cluster) and not are_dates(sample):
        return None
    return find_order(join_sets(ambiguous_dates(map(str, values)), cluster))


def _categories(column: "pd.Series", name: str, cluster: Cluster) -> tuple[Label, ...] | None:
    """Return the categories of a category or text column, or None for any other.

    A category column keeps its order, as in LightGBM, if the ranks agree on it. Otherwise they are sorted.
    """
    local_counts = column.value_counts(sort=False).to_dict() if column.dtype.kind == "O" else {}
    local_orders = []
    if hasattr(column.dtype, "categories"):
        local_orders.append(tuple(map(as_label, column.dtype.categories)))
    local_texts = {as_label(value): rows for value, rows in local_counts.items() if isinstance(value, str)}
    texts = sum_counts(local_texts, cluster)
    others = join_sets((as_label(value) for value in local_counts if not isinstance(value, str)), cluster)
    orders = join_sets(local_orders, cluster)
    is_text = bool(texts) and not others
    if not orders and not is_text:
        return None
    check_spellings(f"The column {name!r}", texts, cluster)
    if len(orders) == 1:
        return orders.pop()
    return tuple(sorted({*texts, *others}, key=lambda level: (isinstance(level, str), level)))
