"""Texts and their labels, from plain files and tables."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from bitwright.data.labels import label_column
from bitwright.data.roles import quoted
from bitwright.data.tokenizer import Text
from bitwright.errors import InputError
from bitwright.records.reading import Reading
from bitwright.tables.table import Table, is_table, open_table
from bitwright.tables.text import numbered_lines

Documents = Callable[[], Iterable[tuple[Text, str | None]]]
"""Each call reads the texts, with their labels, from the start."""

_TEXT_NAMES = ("text", "sentence", "content", "document")
_PAIR_NAMES = (("query", "passage"), ("query", "document"), ("query", "text"), ("sentence1", "sentence2"))
_SAMPLE_ROWS = range(500)


def _prose(table: Table, column: int) -> bool:
    """Whether a column holds varied phrases, rather than names, codes or categories."""
    cells = [cell for cell in table.text(column, _SAMPLE_ROWS) if cell]
    long = np.mean(
        [len(cell.split()) >= 3 or (len(cell) >= 8 and not cell.isascii()) for cell in cells or [""]]
    )
    return bool(long >= 0.5)


def _text_columns(table: Table, reading: Reading) -> list[int]:
    if reading.text_column:
        return [table.column(name) for name in reading.text_column]
    for names in (*_PAIR_NAMES, *((name,) for name in _TEXT_NAMES)):
        named = [column for name in names if (column := table.find(name)) is not None]
        if len(named) == len(names):
            return named
    label = label_column(table, reading)
    texts = [column for column, kind in enumerate(table.kinds()) if kind == "text" and column != label]
    found = texts if len(texts) == 1 else [column for column in texts[:64] if _prose(table, column)]
    if len(found) != 1:
        shown = quoted(table.names[column] if table.has_header else column for column in found or texts)
        raise InputError(
            f"Cannot tell which column of {table.path} holds the text (the columns of text: {shown}). "
            "Name it with --text-column, or give that twice for pairs."
        )
    return found


def _rows(path: Path, reading: Reading) -> Iterator[tuple[Text, str | None]]:
    named = [*reading.text_column, *filter(None, [reading.label_column])]
    table = open_table(path, expect=list(map(str, named)))
    columns = _text_columns(table, reading)
    label = label_column(table, reading, columns)
    others = [column for column in range(len(table.names)) if column not in columns]
    if label is None and len(others) == 1:
        cells = table.text(others[0], _SAMPLE_ROWS)
        label = others[0] if 2 <= len(set(cells)) <= len(cells) / 2 else None
    for chunk in table.chunks():
        sides = [chunk.text(column) for column in columns]
        labels = [None] * len(sides[0]) if label is None else chunk.text(label)
        for *texts, cell in zip(*sides, labels, strict=True):
            if all(texts):
                yield (str(texts[0]) if len(texts) == 1 else (str(texts[0]), str(texts[1]))), cell


def file_documents(paths: Sequence[Path], reading: Reading, running: bool) -> Documents:
    """One text a line or row. Running text keeps its spacing, and a table's rows become paragraphs."""

    def read() -> Iterator[tuple[Text, str | None]]:
        for path in paths:
            if is_table(path) or reading.text_column or reading.label_column:
                rows = _rows(path, reading)
                yield from as_paragraphs(rows) if running else rows
            elif running:
                yield from ((line, None) for _, line in numbered_lines(path))
            else:
                yield from (
                    (text, None) for _, line in numbered_lines(path) if (text := line.strip(" \t\n\xa0\x1a"))
                )

    return read


def as_paragraphs(rows: Iterable[tuple[Text, str | None]]) -> Iterator[tuple[Text, str | None]]:
    return (((text if isinstance(text, str) else "\n".join(text)) + "\n\n", None) for text, _ in rows)
