"""Labels as people write them: numbers, or the names of classes."""

from collections.abc import Iterable, Sequence

import numpy as np

from bitwright.records import Array, DataOptions
from bitwright.support.errors import InputError
from bitwright.tables.numbers import is_missing, metric_names
from bitwright.tables.table import Table

_USUAL_NAMES = ("label", "labels", "target", "class", "y", "score")
_REFERENCES = ("reference", "target", "translation", "summary", "label")


def _key(name: str) -> str:
    return " ".join(name.replace("_", " ").split()).casefold()


def class_numbers(cells: Iterable[str], class_names: Sequence[str]) -> dict[str, int]:
    """For those cells that name a class."""
    known = {_key(word): place for place, name in enumerate(class_names) for word in name.split(",")}
    known |= {_key(name): place for place, name in enumerate(class_names)}
    return {cell: known[_key(cell)] for cell in cells if _key(cell) in known}


def encode_labels(cells: Sequence[str], class_names: Sequence[str]) -> Array:
    """Class numbers if the model names these classes, else numbers if they are, else text.

    Missing is -1, or NaN among fractions and where -1 is itself a label.
    """
    known = class_numbers(set(cells), class_names)
    filled = {cell for cell in cells if cell in known or not is_missing(cell)}
    if filled <= set(known):
        return np.array([known.get(cell, -1) for cell in cells], np.int64)
    values = {cell: next(iter(metric_names(cell).values()), None) for cell in filled}
    if None in values.values():
        return np.array([_key(cell)[:200] for cell in cells])
    numbers = np.array([values.get(cell, np.nan) for cell in cells], np.float64)
    given = numbers[~np.isnan(numbers)]
    mistakable = -1 in given and len(given) < len(numbers)
    if (given == np.rint(given)).all() and (np.abs(given) < 2**53).all() and not mistakable:
        return np.nan_to_num(numbers, nan=-1).astype(np.int64)
    return numbers


def label_column(table: Table, data_options: DataOptions, taken: Sequence[int] = ()) -> int | None:
    """The column that the user named, or the first with a usual name."""
    if data_options.label_column is None:
        found = (
            table.find(name) for name in (_REFERENCES if data_options.generation_config else _USUAL_NAMES)
        )
        return next((column for column in found if column is not None and column not in taken), None)
    column = table.column(data_options.label_column)
    if column in taken:
        raise InputError(f"The column {data_options.label_column!r} cannot be both an input and the label.")
    return column
