"""Decides which columns of a table fill each input of a tabular model, and which holds the labels."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from bitwright.data.arrays.named import GROUP_NAMES
from bitwright.data.labels import encode_labels, label_column
from bitwright.data.roles import fixed, quoted
from bitwright.data.state import resolve_state
from bitwright.records import DataOptions, Signature, TensorSpec
from bitwright.support.errors import InputError
from bitwright.tables.table import Table

FREE = -1
"""The length of a free axis, as `reshape` takes it."""
_ROW_NUMBER_NAMES = ("", "column_0", "unnamed: 0", "index", "id")
# A column with more values than this is not guessed to be the label. By hand.
_MOST_CLASSES = 100
# The first rows, which that guess is made from. By hand.
_INSPECTED_ROWS = 1000
_MOST_NAMES_SHOWN = 4
_MOST_NAME_CHARACTERS = 40


@dataclass(frozen=True)
class ColumnRoles:
    """What the columns of one table are used for."""

    inputs: Mapping[TensorSpec, Sequence[int]]
    label: int | None

    @property
    def features(self) -> list[int]:
        """All the columns that the model is fed, in the table's order."""
        columns: list[int] = []
        for input_columns in self.inputs.values():
            columns += input_columns
        return sorted(columns)


def sample_shape(spec: TensorSpec) -> list[int]:
    """Return the shape of an input without its batch axis. A free axis is `FREE`."""
    if not spec.shape:
        return [FREE]
    return [fixed(spec, axis) or FREE for axis in range(1, len(spec.shape))]


def group_column(table: Table, data_options: DataOptions) -> int | None:
    """Find the column of query ids by its name."""
    if not table.has_header:
        return None
    for name in GROUP_NAMES:
        column = table.find(name)
        if column is not None and column != label_column(table, data_options):
            return column
    return None


def _holds_classes(table: Table, column: int) -> bool:
    cells = table.text(column, range(_INSPECTED_ROWS))
    has_few_values = len(set(cells)) <= min(_MOST_CLASSES, len(cells) / 2)
    return has_few_values and encode_labels(cells, ()).dtype.kind != "f"


def _label_at_an_end(table: Table, columns: Sequence[int]) -> int | None:
    """The first or the last of these columns, if just one of the two looks like classes."""
    ends = [column for column in (columns[0], columns[-1]) if _holds_classes(table, column)]
    return ends[0] if len(ends) == 1 else None


def _features_and_label(
    table: Table, spec: TensorSpec, data_options: DataOptions, excluded: int | None
) -> ColumnRoles:
    """Fill a model's one input, dropping row numbers, a label and text until the width is right."""
    label = label_column(table, data_options)
    shape = sample_shape(spec)
    width = None if FREE in shape else math.prod(shape)
    if width == len(table.names) and data_options.label_column is None:
        return ColumnRoles({spec: list(range(width))}, None)

    columns = [column for column in range(len(table.names)) if column not in (label, excluded)]
    has_row_numbers = table.has_header and label != 0 and table.names[0].casefold() in _ROW_NUMBER_NAMES
    if has_row_numbers and len(columns) != width:
        columns = columns[1:]
    if label is None and len(columns) - 1 == width:
        label = _label_at_an_end(table, columns)
        columns = [column for column in columns if column != label]
    if len(columns) != width:
        columns = sorted(set(columns) - set(table.text_columns()))
    if not columns or width not in (None, len(columns)) or shape.count(FREE) > 1:
        raise InputError(
            f"{table.path} has {len(columns)} columns of numbers, and the model's input {spec.name!r} has "
            f"the shape {list(spec.shape or ())}. Name the label with --label-column, and drop other extras."
        )
    return ColumnRoles({spec: columns}, label)


def _roles_for_one_input(table: Table, spec: TensorSpec, data_options: DataOptions) -> ColumnRoles:
    """Query ids are a feature only if the input needs them. A column called `group` may well be one."""
    group = group_column(table, data_options)
    exclusions = [group, None]
    if group is not None and group == table.find("group"):
        exclusions.reverse()
    try:
        roles = _features_and_label(table, spec, data_options, exclusions[0])
    except InputError:
        return _features_and_label(table, spec, data_options, exclusions[1])
    if roles.label == group:
        return ColumnRoles(roles.inputs, None)
    return roles


def find_roles(table: Table, signature: Signature, data_options: DataOptions) -> ColumnRoles:
    """Give several inputs the columns of their names, and a single input every column but the label.

    Raises:
        InputError: If the columns do not fill the inputs.
    """
    named_columns = {}
    for spec in signature.inputs:
        column = table.find(spec.name)
        if column is not None:
            named_columns[spec.name] = column
    given_names = list(named_columns) or [signature.inputs[0].name]
    carried = {name for _, name in resolve_state(signature, data_options.state_pairs, given_names)}
    specs = [spec for spec in signature.inputs if spec.name not in carried]
    if len(specs) == 1:
        return _roles_for_one_input(table, specs[0], data_options)
    for spec in specs:
        if spec.name not in named_columns:
            raise InputError(
                f"{table.path} has no column {spec.name!r} (it has {quoted(table.names)}). "
                "Name a column after each of the model's inputs."
            )
    label = label_column(table, data_options, list(named_columns.values()))
    return ColumnRoles({spec: [named_columns[spec.name]] for spec in specs}, label)


def reordered_roles(table: Table, first: Table, roles: ColumnRoles) -> ColumnRoles | None:
    """Carry the `first` table's roles over to one that has the same names in any order; else return None."""
    names = [name.casefold() for name in table.names]
    first_names = [name.casefold() for name in first.names]
    if len(set(names)) < len(names) or sorted(names) != sorted(first_names):
        return None
    places = {name: column for column, name in enumerate(names)}
    moved = [places[name] for name in first_names]
    inputs = {spec: [moved[column] for column in columns] for spec, columns in roles.inputs.items()}
    label = None if roles.label is None else moved[roles.label]
    return ColumnRoles(inputs, label)


def _list_columns(table: Table, columns: Sequence[int]) -> str:
    if table.has_header:
        names = [repr(table.names[column][:_MOST_NAME_CHARACTERS]) for column in columns]
    else:
        names = [str(column) for column in columns]
    if len(names) <= _MOST_NAMES_SHOWN:
        return ", ".join(names)
    return f"{names[0]}, {names[1]}, ..., {names[-1]} ({len(names):,} columns)"


def describe_roles(table: Table, roles: ColumnRoles) -> str:
    """Say how the columns are used, for the job's list of assumptions."""
    phrases = [f"features {_list_columns(table, roles.features)}"]
    if roles.label is None:
        phrases.append("no label")
    else:
        phrases.append(f"label {_list_columns(table, [roles.label])}")
    unused = sorted(set(range(len(table.names))) - {*roles.features, roles.label})
    if unused:
        phrases.append(f"not fed to the model: {_list_columns(table, unused)}")
    return "; ".join(phrases)
