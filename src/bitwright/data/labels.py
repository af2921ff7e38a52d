"""Labels as people write them: numbers, or the names of classes."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from bitwright.records import Array, DataOptions
from bitwright.support.errors import InputError
from bitwright.tables.numbers import is_missing, possible_numbers
from bitwright.tables.table import Table

_LABEL_COLUMNS = ("label", "labels", "target", "class", "y", "score")
_REFERENCE_COLUMNS = ("reference", "target", "translation", "summary", "label")
_MISSING = -1
_MOST_LABEL_CHARACTERS = 200  # in an array of strings, every label takes the room of the longest
_LARGEST_EXACT_INTEGER = 2**53  # of a float64


def _normalized(name: str) -> str:
    return " ".join(name.replace("_", " ").split()).casefold()


def class_numbers(cells: Iterable[str], class_names: Sequence[str]) -> dict[str, int]:
    """Return the number of the class that each cell names, leaving out the cells that name none.

    A class may list synonyms, as in ImageNet's "tabby, tabby cat". A whole name wins over a synonym.
    """
    numbers = {}
    for number, name in enumerate(class_names):
        for synonym in name.split(","):
            numbers[_normalized(synonym)] = number
    for number, name in enumerate(class_names):
        numbers[_normalized(name)] = number
    return {cell: numbers[_normalized(cell)] for cell in cells if _normalized(cell) in numbers}


def _as_number(cell: str) -> float | None:
    """The cell's value under the first decimal mark with which it is a number."""
    return next(iter(possible_numbers(cell).values()), None)


def encode_labels(cells: Sequence[str], class_names: Sequence[str]) -> Array:
    """Turn labels that were read as text into an array.

    Args:
        cells: One label for each sample.
        class_names: The model's names for its classes, if it has any.

    Returns:
        [samples]: class numbers if the model names these classes, else numbers if they are, else text.
        A missing label is -1, or NaN among fractions and where -1 is itself a label.
    """
    classes = class_numbers(set(cells), class_names)
    present = {cell for cell in cells if cell in classes or not is_missing(cell)}
    if present <= set(classes):
        return np.array([classes.get(cell, _MISSING) for cell in cells], np.int64)

    values = {cell: _as_number(cell) for cell in present}
    if None in values.values():
        return np.array([_normalized(cell)[:_MOST_LABEL_CHARACTERS] for cell in cells])

    numbers = np.array([values.get(cell, math.nan) for cell in cells], np.float64)
    given = numbers[~np.isnan(numbers)]
    are_integers = (given == np.rint(given)).all() and (np.abs(given) < _LARGEST_EXACT_INTEGER).all()
    missing_is_ambiguous = _MISSING in given and len(given) < len(numbers)
    if are_integers and not missing_is_ambiguous:
        return np.nan_to_num(numbers, nan=_MISSING).astype(np.int64)
    return numbers


def first_column(table: Table, names: Iterable[str], taken: Sequence[int] = ()) -> int | None:
    """Find the column of the first of these names that the table has, passing over the `taken` columns."""
    for name in names:
        column = table.find(name)
        if column is not None and column not in taken:
            return column
    return None


def label_column(table: Table, data_options: DataOptions, taken: Sequence[int] = ()) -> int | None:
    """Find the column of labels: the one that the user named, or else the first with a usual name.

    Raises:
        InputError: If the named column is absent, or is among those `taken` as the model's inputs.
    """
    if data_options.label_column is None:
        usual_names = _REFERENCE_COLUMNS if data_options.generation_config else _LABEL_COLUMNS
        return first_column(table, usual_names, taken)
    column = table.column(data_options.label_column)
    if column in taken:
        raise InputError(f"The column {data_options.label_column!r} cannot be both an input and the label.")
    return column
