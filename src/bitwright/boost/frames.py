"""From arrays and pandas frames to a matrix of numbers. Category and text columns become codes."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from bitwright.boost.native import Array
from bitwright.boost.trees import Label, Schema
from bitwright.cluster import Cluster
from bitwright.errors import InputError

Levels = tuple[tuple[int, tuple[Label, ...]], ...]
_WHOLE_NUMBER = re.compile(r"(-?[0-9]+)[.,]0")


def is_frame(data: object) -> bool:
    return hasattr(data, "iloc") and hasattr(data, "columns")


def as_label(value: Any) -> Label:
    """A category or class as JSON can hold it."""
    value = value.item() if isinstance(value, np.generic) else value
    return value if type(value) in (str, int, float, bool) else str(value)


def _level_key(value: Label) -> str:
    """How categories are matched. A table may spell the same one as 3 or 3.0, and as true or TRUE."""
    text = str(value)
    if whole := _WHOLE_NUMBER.fullmatch(text):
        return whole[1]
    return text.lower() if text.lower() in ("true", "false") else text


class Codebook:
    """From a category to its code, or to NaN if training did not see it."""

    def __init__(self, levels: Sequence[Label]) -> None:
        self._exact = {level: code for code, level in enumerate(levels)}
        self._alike = {_level_key(level): code for code, level in enumerate(levels)}

    def __call__(self, value: Label) -> float:
        code = self._exact.get(value)
        return self._alike.get(_level_key(value), np.nan) if code is None else code


def _text_levels(column: Any) -> set[str] | None:
    if column.dtype.kind not in "OSU" or hasattr(column.dtype, "categories"):
        return None
    values = column.dropna().to_numpy(object)
    return set(values) if all(isinstance(value, str) for value in values) else None


def find_levels(frame: Any, cluster: Cluster) -> Levels:
    """A category column keeps its order, as in LightGBM, and a text column's values are sorted."""
    found: dict[int, tuple[Label, ...] | set[str]] = {}
    for position, dtype in enumerate(frame.dtypes if is_frame(frame) else ()):
        if hasattr(dtype, "categories"):
            found[position] = tuple(map(as_label, dtype.categories))
        elif texts := _text_levels(frame.iloc[:, position]):
            found[position] = texts
    ranks, levels = cluster.allgather(found), []
    for position in sorted(set().union(*ranks)):
        first, *others = (each[position] for each in ranks if position in each)
        if isinstance(first, set) or any(other != first for other in others):
            first = tuple(
                sorted(set(first).union(*others), key=lambda level: (isinstance(level, str), level))
            )
        levels.append((position, first))
    return tuple(levels)


def encode(data: Any, levels: Levels) -> Any:
    """A frame as a matrix, with NaN for a category that training did not see. Anything else is unchanged."""
    if not is_frame(data) or (
        not levels and all(isinstance(each, np.dtype) and each.kind in "biuf" for each in data.dtypes)
    ):
        return data
    known, matrix = dict(levels), np.empty(data.shape, order="F")
    for position, name in enumerate(data.columns):
        column = data.iloc[:, position]
        if position in known:
            codes, values = column.factorize()
            lookup = Codebook(known[position])
            matrix[:, position] = np.array([*(lookup(as_label(each)) for each in values), np.nan])[codes]
            continue
        try:
            if column.dtype.kind in "mMc":
                raise TypeError(f"its type is {column.dtype}")
            matrix[:, position] = column.to_numpy(np.float64, na_value=np.nan)
        except (TypeError, ValueError) as error:
            raise InputError(
                f"The column {name!r} is not numbers ({error}). Convert it, or drop it."
            ) from error
    return matrix


def positions(keys: Sequence[int | str], names: tuple[str, ...]) -> set[int]:
    found = set()
    for key in [keys] if isinstance(keys, str) else keys:
        if isinstance(key, str) and key in names:
            found.add(names.index(key))
        elif isinstance(key, int | np.integer) and not isinstance(key, bool) and 0 <= key < len(names):
            found.add(int(key))
        else:
            raise InputError(f"categorical_feature holds {key!r}. Give features' names, or positions from 0.")
    return found


def as_matrix(data: Any, schema: Schema) -> Array:
    """(row, feature) to predict for. A frame's columns are matched by name, if training had names."""
    if is_frame(data) and schema.named and tuple(data.columns) != schema.names:
        if missing := [name for name in schema.names if name not in data.columns]:
            raise InputError(
                f"The frame has no column {missing[0]!r}, which the model was trained on. Add it."
            )
        data = data[list(schema.names)]
    encoded = encode(data, schema.levels)
    try:
        matrix = np.asarray(encoded)
        matrix = matrix if matrix.dtype.kind in "biufc" else matrix.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"The rows are not a dense table of numbers: {error}. Give an array or a frame."
        ) from error
    if matrix.ndim != 2 or matrix.shape[1] != len(schema.names) or matrix.dtype.kind == "c":
        raise InputError(
            f"The rows are {matrix.dtype} of shape {matrix.shape}. "
            f"Give real numbers of shape (rows, {len(schema.names)})."
        )
    return matrix
