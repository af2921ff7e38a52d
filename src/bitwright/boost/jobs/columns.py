"""Opens a table, and finds the columns that a job reads."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from bitwright.boost.distributed.collectives import warn_once
from bitwright.boost.schema import Schema
from bitwright.support.cluster import world
from bitwright.support.errors import InputError
from bitwright.tables.formats import open_table
from bitwright.tables.table import Table


@dataclass(frozen=True)
class Roles:
    """The position of each column that training reads."""

    features: tuple[int, ...]
    label: int
    weight: int | None
    group: int | None


def open_and_warn(
    path: Path, header: bool | None, expect: Sequence[str], encoding: str | None, keep_empty: bool = False
) -> Table:
    """Call `open_table`, and warn of what the user should know about how the table was read."""
    table = open_table(path, header, expect, encoding, keep_empty)
    for note in table.notes:
        warn_once(note, world())
    return table


def feature_columns(table: Table, schema: Schema, kept: Sequence[int] = ()) -> tuple[int, ...]:
    """Find a model's features in a table: by name if both have names, and otherwise by position.

    Args:
        table: A table to validate on, or to predict for.
        schema: The model's.
        kept: The columns that are copied to the output, which need not be features.

    Returns:
        The column of each feature.

    Raises:
        InputError: If a feature is not there, or the number of columns fits no layout.
    """
    if table.has_header and schema.named:
        absent = [name for name in schema.names if table.find(name) is None]
        if absent:
            raise InputError(f"{table.path} has no column {absent[0]!r}, which the model needs. Add it.")
        return tuple(map(table.column, schema.names))

    width = len(table.names)
    if width == schema.table_width:
        return schema.columns
    index = set(range(table.index_columns))
    for left_out in (index.union(kept), index, set()):
        if width - len(left_out) == len(schema.names):
            return tuple(column for column in range(width) if column not in left_out)
    other_layout = f", or all {schema.table_width} of the training table" if schema.table_width else ""
    raise InputError(
        f"{table.path} has {width} columns, which cannot be matched to the model's by name. "
        f"Give its {len(schema.names)} features in order{other_layout}."
    )


def roles_in_other_table(other: Table, training: Table, roles: Roles, schema: Schema) -> Roles:
    """Find the columns of a validation table that match the `roles` of the training table's.

    Raises:
        InputError: If one is not there.
    """
    by_name = training.has_header and other.has_header

    def match(column: int) -> int:
        return other.column(training.names[column] if by_name else column)

    label = match(roles.label)
    weight = None if roles.weight is None else match(roles.weight)
    group = None if roles.group is None else match(roles.group)
    return Roles(feature_columns(other, schema), label, weight, group)
