"""A table of numbers as the inputs of a tabular model."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from bitwright.data.labels import encode_labels, label_column
from bitwright.data.pieces import Piece, Pieces
from bitwright.data.roles import fixed, quoted
from bitwright.data.state import resolve_state
from bitwright.errors import InputError
from bitwright.records.batch import Array
from bitwright.records.reading import Reading
from bitwright.records.signature import Signature, TensorSpec
from bitwright.tables.table import Table, open_table

_ROW_NUMBERS = ("", "column_0", "unnamed: 0", "index", "id")
_MOST_CLASSES = 100


def _sample_shape(spec: TensorSpec) -> list[int]:
    return [fixed(spec, axis) or -1 for axis in range(1, len(spec.shape))] if spec.shape else [-1]


def _holds_classes(table: Table, column: int) -> bool:
    cells = table.text(column, range(1000))
    few = len(set(cells)) <= min(_MOST_CLASSES, len(cells) / 2)
    return few and encode_labels(cells, ()).dtype.kind != "f"


def _features(table: Table, spec: TensorSpec, reading: Reading) -> tuple[list[int], int | None]:
    """The columns that make up a model's one input, and the label's."""
    label, shape = label_column(table, reading), _sample_shape(spec)
    width = None if -1 in shape else math.prod(shape)
    if width == len(table.names) and reading.label_column is None:
        return list(range(width)), None
    columns = [column for column in range(len(table.names)) if column != label]
    if (
        len(columns) != width
        and table.has_header
        and 0 in columns
        and table.names[0].casefold() in _ROW_NUMBERS
    ):
        columns = columns[1:]
    if label is None and len(columns) - 1 == width:
        ends = [column for column in (columns[0], columns[-1]) if _holds_classes(table, column)]
        label = ends[0] if len(ends) == 1 else None
    if width is None or len(columns) - (label in columns) != width:
        kinds = table.kinds()
        columns = [column for column in columns if kinds[column] == "number"]
    columns = [column for column in columns if column != label]
    if len(columns) != (width or len(columns)) or not columns or shape.count(-1) > 1:
        raise InputError(
            f"{table.path} has {len(columns)} columns of numbers, and the model's input {spec.name!r} has "
            f"the shape {list(spec.shape or ())}. Name the label with --label-column, and drop other extras."
        )
    return columns, label


def table_pieces(path: Path, signature: Signature, reading: Reading) -> Pieces:
    """Several inputs take the columns of their names. A single one takes every column but the label."""
    table = open_table(path, expect=[str(reading.label_column)] if reading.label_column else [])
    named = {
        spec.name: [column] for spec in signature.inputs if (column := table.find(spec.name)) is not None
    }
    state = resolve_state(signature, reading.state_pairs, named or [signature.inputs[0].name])
    specs = [spec for spec in signature.inputs if spec.name not in {name for _, name in state}]
    if len(specs) == 1:
        columns, label = _features(table, specs[0], reading)
        named = {specs[0].name: columns}
    elif missing := [spec.name for spec in specs if spec.name not in named]:
        raise InputError(
            f"{path} has no column {missing[0]!r} (it has {quoted(table.names)}). "
            "Name a column after each of the model's inputs."
        )
    else:
        label = label_column(table, reading, [columns[0] for columns in named.values()])

    def read() -> Iterator[Piece]:
        for chunk in table.chunks():
            arrays: dict[str, Array] = {}
            for spec in specs:
                columns = named[spec.name]
                text = spec.dtype.kind in "OUS"
                values = (
                    np.array([chunk.text(each) for each in columns]).T if text else chunk.numbers(columns)
                )
                shape = _sample_shape(spec)
                if -1 not in shape and math.prod(shape) != len(columns):
                    raise InputError(
                        f"One column cannot fill the input {spec.name!r}. Give the data as a .npz."
                    )
                arrays[spec.name] = values.reshape(len(values), *shape)
            if label is not None and "label" not in arrays:
                arrays["label"] = encode_labels(chunk.text(label), reading.class_names)
            yield Piece(str(path), arrays, False)

    return read
