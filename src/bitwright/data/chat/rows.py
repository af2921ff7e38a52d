"""Finds chats in tables, in .json files and in Python's lists."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from bitwright.data.chat.layouts import (
    Chat,
    LayoutError,
    Row,
    Tools,
    chat_of,
    has_prompts,
    has_turns,
    tools_of,
    with_plain_keys,
)
from bitwright.support.errors import InputError
from bitwright.tables.formats import SUFFIXES as TABLE_SUFFIXES
from bitwright.tables.formats import open_table
from bitwright.tables.json_values import read_json_values
from bitwright.tables.table import Table

_WAY_OUT = 'A chat is a list of messages, each with a "role" (system, user, assistant or tool) and "content".'

_Rows = Callable[[], Iterator[tuple[str, Row]]]
"""Starts from the top, and yields each row after what messages call it."""


class ChatRow(NamedTuple):
    place: str
    """What messages call the row."""
    chat: Chat
    tools: Tools


@dataclass(frozen=True)
class Chats:
    """Rows that hold chats. Each iteration starts from the top."""

    parts: Sequence[_Rows]
    has_turns: bool
    """Whether any are lists of messages, and not only prompts and replies, which might be plain text."""
    notes: Sequence[str] = ()

    def __iter__(self) -> Iterator[ChatRow]:
        """Yield each row that is not empty.

        Raises:
            InputError: If a row is malformed.
        """
        for rows in self.parts:
            for place, row in rows():
                try:
                    chat = chat_of(row)
                    tools = tools_of(row)
                except LayoutError as error:
                    raise InputError(f"{place} {error}. {_WAY_OUT}") from None
                if chat:
                    yield ChatRow(place, chat, tools)


def _as_row(item: object) -> Row | None:
    if isinstance(item, Mapping):
        return with_plain_keys(item)
    if isinstance(item, list | tuple) and item and isinstance(item[0], Mapping):
        return {"messages": item}
    return None


def _listed_rows(name: str, items: Sequence[object]) -> Iterator[tuple[str, Row]]:
    for number, item in enumerate(items, 1):
        place = f"{name}, item {number}"
        row = _as_row(item)
        if row is None and item:
            raise InputError(f"{place} is not a chat, as the first item is. {_WAY_OUT}")
        yield place, row or {}


def chats_in_list(name: str, items: Sequence[object], notes: Sequence[str] = ()) -> Chats | None:
    """Take the items, which messages call `name`, as chats. Returns None if the first is not one."""
    first = _as_row(items[0]) if items else None
    if first is None or not (has_turns(first) or has_prompts(first)):
        return None
    return Chats([partial(_listed_rows, name, items)], has_turns(first), notes)


def _table_rows(table: Table) -> Iterator[tuple[str, Row]]:
    keys = [name.lower() for name in table.names]
    for chunk in table.chunks():
        columns = [chunk.text(column) for column in range(len(keys))]
        for line, *cells in zip(chunk.lines, *columns, strict=True):
            yield f"{table.path}, row {line}", dict(zip(keys, cells, strict=True))


def _chats_in_file(path: Path, encoding: str | None) -> Chats | None:
    suffix = path.suffix.lower()
    if suffix == ".json":
        values, notes = read_json_values(path, encoding)
        if len(values) == 1 and isinstance(values[0], list):
            values = values[0]
        return chats_in_list(str(path), values, notes)
    if suffix not in TABLE_SUFFIXES:
        return None
    table = open_table(path, encoding=encoding)
    keys = [name.lower() for name in table.names]
    if not (has_turns(keys) or has_prompts(keys)):
        return None
    return Chats([partial(_table_rows, table)], has_turns(keys), table.notes)


def chats_in_files(paths: Sequence[Path], encoding: str | None) -> Chats | None:
    """Open files as chats, in this encoding or else the one that is detected.

    Returns:
        Their chats, or None if the first file holds something else.

    Raises:
        InputError: If a file cannot be read, or only some of them hold chats.
    """
    parts: list[_Rows] = []
    notes: list[str] = []
    any_turns = False
    for path in paths:
        chats = _chats_in_file(path, encoding)
        if chats is None and parts:
            raise InputError(f"{path} holds no chats, as {paths[0]} does. Name one file, or move that one.")
        if chats is None:
            return None
        parts += chats.parts
        notes += chats.notes
        any_turns = any_turns or chats.has_turns
    return Chats(parts, any_turns, notes) if parts else None
