"""A table of numbers as the inputs of a tabular model."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from bitwright.data.arrays.named import GROUP_NAMES, NamedArrays
from bitwright.data.arrays.samples import ArrayReader
from bitwright.data.labels import encode_labels, label_column
from bitwright.data.roles import fixed, quoted
from bitwright.data.samples import SampleSet
from bitwright.data.state import resolve_state
from bitwright.records import Array, DataOptions, Signature, TensorSpec
from bitwright.support.errors import InputError
from bitwright.support.events import assume
from bitwright.tables.formats import open_table
from bitwright.tables.table import Chunk, Table

Columns = dict[TensorSpec, list[int]]
_ROW_NUMBERS = ("", "column_0", "unnamed: 0", "index", "id")
_MOST_CLASSES = 100  # by hand: a column with more values is not guessed to be the label


def _sample_shape(spec: TensorSpec) -> list[int]:
    return [fixed(spec, axis) or -1 for axis in range(1, len(spec.shape))] if spec.shape else [-1]


def _holds_classes(table: Table, column: int) -> bool:
    cells = table.text(column, range(1000))
    few = len(set(cells)) <= min(_MOST_CLASSES, len(cells) / 2)
    return few and encode_labels(cells, ()).dtype.kind != "f"


def _features(
    table: Table, spec: TensorSpec, data_options: DataOptions, group: int | None
) -> tuple[list[int], int | None]:
    """The columns that make up a model's one input, and the label's. Neither is the column `group`."""
    label, shape = label_column(table, data_options), _sample_shape(spec)
    width = None if -1 in shape else math.prod(shape)
    if width == len(table.names) and data_options.label_column is None:
        return list(range(width)), None
    columns = [column for column in range(len(table.names)) if column not in (label, group)]
    numbered = table.has_header and label != 0 and table.names[0].casefold() in _ROW_NUMBERS
    if numbered and len(columns) != width:
        columns = columns[1:]
    if label is None and len(columns) - 1 == width:
        ends = [column for column in (columns[0], columns[-1]) if _holds_classes(table, column)]
        label = ends[0] if len(ends) == 1 else None
    if width is None or len(columns) - (label in columns) != width:
        columns = sorted(set(columns) - set(table.text_columns()))
    columns = [column for column in columns if column != label]
    if len(columns) != (width or len(columns)) or not columns or shape.count(-1) > 1:
        raise InputError(
            f"{table.path} has {len(columns)} columns of numbers, and the model's input {spec.name!r} has "
            f"the shape {list(spec.shape or ())}. Name the label with --label-column, and drop other extras."
        )
    return columns, label


def _group_column(table: Table, data_options: DataOptions) -> int | None:
    found = (table.find(name) for name in GROUP_NAMES if table.has_header)
    return next((at for at in found if at is not None and at != label_column(table, data_options)), None)


def _one_input(table: Table, spec: TensorSpec, data_options: DataOptions) -> tuple[list[int], int | None]:
    """Query ids are a feature only if the input needs them. A column called `group` may well be one."""
    group = _group_column(table, data_options)
    first, second = (None, group) if group is not None and group == table.find("group") else (group, None)
    with suppress(InputError):
        columns, label = _features(table, spec, data_options, first)
        return columns, None if label == group else label
    return _features(table, spec, data_options, second)


def _columns(table: Table, signature: Signature, data_options: DataOptions) -> tuple[Columns, int | None]:
    """Several inputs take the columns of their names. A single one takes every column but the label."""
    named = {spec.name: at for spec in signature.inputs if (at := table.find(spec.name)) is not None}
    state = resolve_state(signature, data_options.state_pairs, named or [signature.inputs[0].name])
    specs = [spec for spec in signature.inputs if spec.name not in {name for _, name in state}]
    if len(specs) == 1:
        columns, label = _one_input(table, specs[0], data_options)
        return {specs[0]: columns}, label
    if missing := [spec.name for spec in specs if spec.name not in named]:
        raise InputError(
            f"{table.path} has no column {missing[0]!r} (it has {quoted(table.names)}). "
            "Name a column after each of the model's inputs."
        )
    return {spec: [named[spec.name]] for spec in specs}, label_column(
        table, data_options, list(named.values())
    )


def _columns_by_name(
    table: Table, first: Table, inputs: Columns, label: int | None
) -> tuple[Columns, int | None] | None:
    """The first table's roles, for a table that has the same names in another order. None for any other."""
    names = [name.casefold() for name in table.names]
    first_names = [name.casefold() for name in first.names]
    if len(set(names)) < len(names) or sorted(names) != sorted(first_names):
        return None
    places = {name: column for column, name in enumerate(names)}
    moved = [places[name] for name in first_names]
    moved_inputs = {spec: [moved[column] for column in columns] for spec, columns in inputs.items()}
    return moved_inputs, None if label is None else moved[label]


def _input(chunk: Chunk, spec: TensorSpec, columns: list[int]) -> Array:
    """[rows, *the shape of one sample]"""
    text = spec.dtype.kind in "OUS"
    values = np.array([chunk.text(column) for column in columns]).T if text else chunk.numbers(columns)
    if -1 not in (shape := _sample_shape(spec)) and math.prod(shape) != len(columns):
        raise InputError(f"One column cannot fill the input {spec.name!r}. Give the data as a .npz.")
    return values.reshape(len(values), *shape)


def _describe(table: Table, inputs: Columns, label: int | None) -> str:
    def listed(columns: Sequence[int]) -> str:
        names = [repr(table.names[at][:40]) if table.has_header else str(at) for at in columns]
        if len(names) <= 4:
            return ", ".join(names)
        return f"{names[0]}, {names[1]}, ..., {names[-1]} ({len(names):,} columns)"

    taken = sorted(column for columns in inputs.values() for column in columns)
    rest = sorted(set(range(len(table.names))) - {*taken, label})
    parts = [f"features {listed(taken)}", "no label" if label is None else f"label {listed([label])}"]
    return "; ".join(parts + [f"not fed to the model: {listed(rest)}"] * bool(rest))


def table_samples(
    name: str, paths: Sequence[Path], signature: Signature, data_options: DataOptions
) -> SampleSet:
    expect = [str(data_options.label_column)] if data_options.label_column else []
    tables = [open_table(path, None, expect, data_options.encoding) for path in paths]
    roles = [_columns(tables[0], signature, data_options)]
    for table in tables[1:]:
        roles.append(
            _columns_by_name(table, tables[0], *roles[0]) or _columns(table, signature, data_options)
        )
    assume("columns", _describe(tables[0], *roles[0]))

    def read() -> Iterator[NamedArrays]:
        for table, (inputs, label) in zip(tables, roles, strict=True):
            group = _group_column(table, data_options)
            fed = any(group in columns for columns in inputs.values())
            for chunk in table.chunks():
                arrays = {spec.name: _input(chunk, spec, columns) for spec, columns in inputs.items()}
                if label is not None and "label" not in arrays:
                    arrays["label"] = encode_labels(chunk.text(label), data_options.class_names)
                if group is not None and not fed:
                    name = next(name for name in GROUP_NAMES if table.find(name) == group)
                    arrays[name] = np.array(chunk.text(group))
                yield NamedArrays(str(table.path), arrays, is_batch=False)

    samples = ArrayReader(signature, data_options).samples(name, read)
    samples.notes.extend(note for table in tables for note in table.notes)
    return samples
