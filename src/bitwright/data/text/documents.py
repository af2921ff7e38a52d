"""Texts and their labels, from plain files and tables."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from bitwright.data.labels import label_column
from bitwright.data.roles import quoted
from bitwright.data.text.collection import Collection, is_collection, open_collection
from bitwright.data.text.questions import answers_in_cell, read_questions
from bitwright.data.text.tokenizer import Text
from bitwright.records import DataOptions
from bitwright.support.errors import InputError
from bitwright.support.events import assume
from bitwright.tables.formats import SUFFIXES, open_table
from bitwright.tables.table import Table
from bitwright.tables.text import TextFile

Document = tuple[Text, str | None]  # a text or a pair, and its label
_QUESTIONS = ("question", "context")
_USUAL_NAMES = (
    _QUESTIONS,
    *(("query", "passage"), ("query", "document"), ("query", "text"), ("sentence1", "sentence2")),
    *(("text",), ("sentence",), ("content",), ("document",)),
)
_SAMPLE_ROWS = range(500)  # by hand: enough to tell phrases from categories


def _is_prose(table: Table, column: int) -> bool:
    """Whether a column holds varied phrases, rather than names, codes or categories."""
    cells = [cell for cell in table.text(column, _SAMPLE_ROWS) if cell]
    phrases = sum(len(cell.split()) >= 3 or (len(cell) >= 8 and not cell.isascii()) for cell in cells)
    return 2 * phrases >= len(cells) > 0


def _text_columns(table: Table, data_options: DataOptions) -> list[int]:
    if data_options.text_column:
        return [table.column(name) for name in data_options.text_column]
    for names in _USUAL_NAMES:
        if None not in [table.find(name) for name in names]:
            return [table.column(name) for name in names]
    label = label_column(table, data_options)
    texts = [column for column in table.text_columns() if column != label]
    found = texts if len(texts) == 1 else [column for column in texts[:64] if _is_prose(table, column)]
    if len(found) != 1:
        shown = quoted(table.names[column] if table.has_header else column for column in found or texts)
        raise InputError(
            f"Cannot tell which column of {table.path} holds the text (the columns of text: {shown}). "
            "Name it with --text-column, or give that twice for pairs."
        )
    return found


class _TableRows:
    def __init__(self, path: Path, data_options: DataOptions) -> None:
        named = map(str, [*data_options.text_column, *filter(None, [data_options.label_column])])
        self.table = table = open_table(path, None, list(named), data_options.encoding)
        self.notes, self.columns = table.notes, _text_columns(table, data_options)
        self.label = label_column(table, data_options, self.columns)
        self.has_answers = (
            self.columns == [table.find(name) for name in _QUESTIONS] and not data_options.generation_config
        )
        if self.has_answers and self.label is None:
            self.label = next((x for x in map(table.find, ("answers", "answer")) if x is not None), None)
        else:
            self.has_answers &= (
                data_options.label_column is not None and "answer" in data_options.label_column.lower()
            )
        others = [column for column in range(len(table.names)) if column not in self.columns]
        if self.label is None and len(others) == 1:
            cells = table.text(others[0], _SAMPLE_ROWS)
            self.label = others[0] if 2 <= len(set(cells)) <= len(cells) / 2 else None
        names = [repr(name) if table.has_header else str(at) for at, name in enumerate(table.names)]
        label = "no label" if self.label is None else f"label {names[self.label]}"
        assume("columns", f"text {' with '.join(names[column] for column in self.columns)}; {label}")

    def __iter__(self) -> Iterator[Document]:
        for chunk in self.table.chunks():
            labels = [None] * len(chunk) if self.label is None else chunk.text(self.label)
            for texts, label in zip(zip(*map(chunk.text, self.columns), strict=True), labels, strict=True):
                if self.has_answers and label is not None:
                    label = answers_in_cell(label)
                if all(texts):
                    yield texts if len(texts) > 1 else texts[0], label


@dataclass(frozen=True)
class Corpus:
    """Each read starts from the top."""

    parts: Sequence[TextFile | Iterable[Document]]
    notes: Sequence[str] = ()
    has_answers: bool = False
    """Whether the texts are questions with their passages, and the labels their answers."""
    collection: Collection | None = None
    """If it is one. `parts` then holds its documents."""

    def documents(self) -> Iterator[Document]:
        """One text a line or row."""
        for part in self.parts:
            if isinstance(part, TextFile):
                yield from ((text, None) for _, line in part if (text := line.strip(" \t\n\xa0\x1a")))
            else:
                yield from part

    def running_text(self) -> Iterator[str]:
        """Lines keep their spacing, and rows become paragraphs."""
        for part in self.parts:
            if isinstance(part, TextFile):
                yield from (line for _, line in part)
            else:
                yield from ((text if isinstance(text, str) else "\n".join(text)) + "\n\n" for text, _ in part)


def _collection(paths: Sequence[Path], data_options: DataOptions) -> Corpus:
    if data_options.text_column or data_options.label_column:
        raise InputError(
            "The data is a collection of queries and documents, whose columns go by their usual names. "
            "Leave out --text-column and --label-column, or name one of its files."
        )
    found = open_collection(paths, data_options.encoding)
    return Corpus([[(text, None) for text in found.documents]], found.notes, collection=found)


def open_corpus(paths: Sequence[Path], data_options: DataOptions) -> Corpus:
    """From plain text, tables, files of questions, or the tables of a search collection."""
    if is_collection(paths):
        return _collection(paths, data_options)
    named = data_options.text_column or data_options.label_column
    parts: list[TextFile | Iterable[Document]] = []
    notes: list[str] = []
    has_answers = False
    for path in paths:
        if path.suffix.lower() == ".json":
            if named:
                raise InputError(
                    f"{path} is read as questions on passages, which takes no names of columns. "
                    "Leave them out, or save it as .jsonl."
                )
            questions, own_notes = read_questions(path, data_options.encoding)
            parts.append(questions)
            notes += own_notes
            has_answers = True
        elif named or path.suffix.lower() in SUFFIXES:
            rows = _TableRows(path, data_options)
            parts.append(rows)
            notes += rows.notes
            has_answers |= rows.has_answers
        else:
            file = TextFile(path, data_options.encoding)
            parts.append(file)
            notes += file.notes
    return Corpus(parts, notes, has_answers)
