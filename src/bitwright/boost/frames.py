"""From arrays and pandas frames to a matrix of numbers. Categories become codes, and dates seconds."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import date, time
from typing import Any

import numpy as np

from bitwright.boost.categories import (
    as_label,
    check_spellings,
    codebooks,
    is_code,
    literal_features,
    total_counts,
)
from bitwright.boost.matrices import Matrix, as_csr, is_sparse
from bitwright.boost.native import Array
from bitwright.boost.trees import Label, Schema
from bitwright.support.cluster import SOLO, Cluster
from bitwright.support.errors import InputError
from bitwright.tables.dates import are_dates, doubtful_dates, find_order, parse_date


def is_frame(data: object) -> bool:
    return hasattr(data, "iloc") and hasattr(data, "columns")


def _date_order(column: Any, text_too: bool, cluster: Cluster) -> str | None:
    """For a column of dates, the order of their fields if it shows. None for any other."""
    timed, values = column.dtype.kind in "mM", []
    if not timed and text_too and not hasattr(column.dtype, "categories"):
        values = column.dropna().to_numpy(object)
    sample = [str(each) if isinstance(each, str | date | time) else "x" for each in values[:200]]
    ranks = cluster.allgather((timed, sample))
    if not (
        any(each for each, _ in ranks) or are_dates([cell for _, cells in ranks for cell in cells][:200])
    ):
        return None
    return find_order(set().union(*cluster.allgather(doubtful_dates(map(str, values)))))


def _levels(column: Any, name: str, cluster: Cluster) -> tuple[Label, ...] | None:
    """A category column keeps its order, as in LightGBM, and a text column's values are sorted."""
    counts = {} if column.dtype.kind != "O" else column.value_counts(sort=False).to_dict()
    listed = tuple(map(as_label, column.dtype.categories)) if hasattr(column.dtype, "categories") else None
    counts = total_counts(counts, cluster)
    lists = {each for each in cluster.allgather(listed) if each is not None}
    if not lists and not (counts and all(isinstance(value, str) for value in counts)):
        return None
    check_spellings(f"The column {name!r}", counts, cluster)
    if len(lists) == 1:
        return lists.pop()
    return tuple(sorted(map(as_label, counts), key=lambda level: (isinstance(level, str), level)))


def describe(data: Any, schema: Schema, earlier: Schema | None, cluster: Cluster) -> Schema:
    """Add to `schema` the categories and dates of a frame. Those of an `earlier` model keep their meaning."""
    kinds = [each.kind for each in data.dtypes] if is_frame(data) else []
    others = sorted(set().union(*cluster.allgather({at for at, kind in enumerate(kinds) if kind in "OSUmM"})))
    levels, dates, renamed = {}, {}, False
    known = dict(earlier.levels if earlier else ())
    for at in others:
        column = data.iloc[:, at]
        if (
            order := _date_order(column, at not in schema.categorical and at not in known, cluster)
        ) is not None:
            dates[at] = order
            continue
        try:
            found = _levels(column, schema.names[at], cluster)
        except TypeError as error:
            raise _not_numbers(schema.names[at], error) from error
        if found is not None:
            levels[at] = found
            renamed |= any(as_label(each) != each for each in getattr(column.dtype, "categories", ()))
    renamed = any(cluster.allgather(renamed))
    literal = () if renamed else literal_features(tuple(levels.items()))
    if earlier:
        for at in known.keys() & levels.keys():
            new = (each for each in levels[at] if at not in earlier.literal or is_code(each))
            known[at] = tuple(dict.fromkeys((*known[at], *new)))
        levels, dates, literal, renamed = known, dict(earlier.dates), earlier.literal, earlier.renamed
        schema = replace(
            schema, categorical=schema.categorical + earlier.categorical, float64=earlier.float64
        )
    return replace(
        schema,
        categorical=tuple(sorted({*schema.categorical, *levels})),
        levels=tuple(levels.items()),
        literal=literal,
        dates=tuple(dates.items()),
        renamed=renamed,
    )


def _not_numbers(name: object, error: Exception) -> InputError:
    return InputError(f"The column {name!r} is not numbers ({error}). Convert it, or drop it.")


def _seconds(column: Any, order: str) -> Array:
    if column.dtype.kind in "mM":
        values = column.to_numpy(f"{column.dtype.kind}8[us]")
        return np.where(np.isnat(values), np.nan, values.astype(np.int64) / 1e6)
    places, values = column.factorize()
    texts = [str(each).strip() for each in values]
    order, seconds = find_order(texts) or order, []
    for text in texts:
        try:
            seconds.append(parse_date(text, order))
        except ValueError as error:
            raise InputError(f"The column {column.name!r}: {text[:40]!r} {error}.") from None
    return np.asarray(np.array([*seconds, np.nan])[places])


def encode_frame(data: Any, schema: Schema, cluster: Cluster = SOLO) -> Any:
    """(row, feature), or the frame itself if it holds plain numbers."""
    if not schema.levels and all(isinstance(each, np.dtype) and each.kind in "biuf" for each in data.dtypes):
        return data
    books, dates, matrix = codebooks(schema), dict(schema.dates), np.empty(data.shape, order="F")
    for at, (name, column) in enumerate(data.items()):
        if at in books:
            matrix[:, at] = books[at].encode(*column.factorize()[::-1])
        elif at in dates and column.dtype.kind not in "iuf":
            matrix[:, at] = _seconds(column, dates[at])
        else:
            try:
                if column.dtype.kind in "mMc":
                    raise TypeError(f"its type is {column.dtype}")
                matrix[:, at] = column.to_numpy(np.float64, na_value=np.nan)
            except (TypeError, ValueError) as error:
                raise _not_numbers(name, error) from error
    for book in books.values():
        book.warn_of_unseen(cluster)
    return matrix


def _without_fractions(matrix: Any, features: list[int]) -> Any:
    """A CSR matrix in which these features' fractions are missing, as they are in a dense one."""
    if not features:
        return matrix
    unseen = np.isin(matrix.indices, features) & (matrix.data > np.floor(matrix.data))
    if unseen.any():
        matrix = matrix.copy()
        matrix.data[unseen] = np.nan
    return matrix


def encode_array(matrix: Matrix, schema: Schema, cluster: Cluster = SOLO) -> Matrix:
    """In an array, a category that is a number stands as itself, and any other as its code."""
    books = {at: book for at, book in codebooks(schema).items() if book.numeric}
    if is_sparse(matrix):
        if coded := books.keys() - set(schema.literal):
            raise InputError(
                f"The categories of {schema.names[min(coded)]!r} cannot be sparse. Give a frame."
            )
        return _without_fractions(as_csr(matrix), list(books))
    matrix = matrix.astype(np.float64) if books else matrix
    for at, book in books.items():
        matrix[:, at] = book.encode(*np.unique(matrix[:, at], return_inverse=True))
        book.warn_of_unseen(cluster)
    return matrix


def positions(keys: Sequence[int | str], names: tuple[str, ...]) -> tuple[int, ...]:
    found, places = set(), {name: at for at, name in enumerate(names)}
    for key in [keys] if isinstance(keys, str) else keys:
        if isinstance(key, str) and key in places:
            found.add(places[key])
        elif isinstance(key, int | np.integer) and not isinstance(key, bool) and 0 <= key < len(names):
            found.add(int(key))
        else:
            raise InputError(f"categorical_feature holds {key!r}. Give features' names, or positions from 0.")
    return tuple(found)


def as_matrix(data: Any, schema: Schema) -> Matrix:
    """(row, feature) to predict for. A frame's columns are matched by name, if training had names."""
    if (framed := is_frame(data)) and schema.named and tuple(data.columns) != schema.names:
        if missing := [name for name in schema.names if name not in data.columns]:
            raise InputError(
                f"The frame has no column {missing[0]!r}, which the model was trained on. Add it."
            )
        data = data[list(schema.names)]
    matrix = encode_frame(data, schema) if framed and data.shape[1] == len(schema.names) else data
    try:
        matrix = matrix if is_sparse(matrix) else np.asarray(matrix)
        matrix = matrix if matrix.dtype.kind in "biufcmM" else matrix.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"The rows are not a table of numbers: {error}. Give an array or a frame."
        ) from error
    if matrix.ndim != 2 or matrix.shape[1] != len(schema.names) or matrix.dtype.kind not in "biuf":
        raise InputError(
            f"The rows are {matrix.dtype} of shape {matrix.shape}. "
            f"Give real numbers of shape (rows, {len(schema.names)})."
        )
    return matrix if framed else encode_array(matrix, schema)
