"""Tables of numbers as the samples of a tabular model."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from bitwright.data.arrays.columns import (
    FREE,
    ColumnRoles,
    describe_roles,
    find_roles,
    group_column,
    reordered_roles,
    sample_shape,
)
from bitwright.data.arrays.named import GROUP_NAMES, NamedArrays
from bitwright.data.arrays.samples import ArrayReader
from bitwright.data.labels import encode_labels
from bitwright.data.samples import SampleSet
from bitwright.records import Array, DataOptions, Signature, TensorSpec
from bitwright.support.errors import InputError
from bitwright.support.events import assume
from bitwright.tables.formats import open_table
from bitwright.tables.table import Chunk, Table


def _input_values(chunk: Chunk, spec: TensorSpec, columns: Sequence[int]) -> Array:
    """[rows, *the shape of one sample]"""
    if spec.dtype.kind in "OUS":
        values = np.array([chunk.text(column) for column in columns]).T
    else:
        values = chunk.numbers(columns)
    shape = sample_shape(spec)
    if FREE not in shape and math.prod(shape) != len(columns):
        raise InputError(f"One column cannot fill the input {spec.name!r}. Give the data as a .npz.")
    return values.reshape(len(values), *shape)


def _read_table(table: Table, roles: ColumnRoles, data_options: DataOptions) -> Iterator[NamedArrays]:
    group = group_column(table, data_options)
    if group in roles.features:
        group = None
    for chunk in table.chunks():
        arrays = {spec.name: _input_values(chunk, spec, columns) for spec, columns in roles.inputs.items()}
        if roles.label is not None and "label" not in arrays:
            arrays["label"] = encode_labels(chunk.text(roles.label), data_options.class_names)
        if group is not None:
            group_name = next(name for name in GROUP_NAMES if table.find(name) == group)
            arrays[group_name] = np.array(chunk.text(group))
        yield NamedArrays(str(table.path), arrays, is_batch=False)


def table_samples(
    name: str, paths: Sequence[Path], signature: Signature, data_options: DataOptions
) -> SampleSet:
    """Survey one or more tables, which messages call `name`. Each row is one sample.

    Raises:
        InputError: If a table cannot be read, or its columns do not fill the model's inputs.
    """
    expected_names = [str(data_options.label_column)] if data_options.label_column else []
    tables = [open_table(path, None, expected_names, data_options.encoding) for path in paths]
    first_roles = find_roles(tables[0], signature, data_options)
    all_roles = [first_roles]
    for table in tables[1:]:
        roles = reordered_roles(table, tables[0], first_roles)
        all_roles.append(roles or find_roles(table, signature, data_options))
    assume("columns", describe_roles(tables[0], first_roles))

    def read() -> Iterator[NamedArrays]:
        for table, roles in zip(tables, all_roles, strict=True):
            yield from _read_table(table, roles, data_options)

    samples = ArrayReader(signature, data_options).samples(name, read)
    for table in tables:
        samples.notes.extend(table.notes)
    return samples
