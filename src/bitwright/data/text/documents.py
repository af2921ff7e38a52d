"""Texts and their labels, from plain files, tables, files of questions and search collections."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from bitwright.data.text.collection import Collection, is_collection, open_collection
from bitwright.data.text.questions import read_questions
from bitwright.data.text.table_texts import TableTexts
from bitwright.data.text.tokenizer import Text
from bitwright.records import DataOptions
from bitwright.support.errors import InputError
from bitwright.tables.formats import SUFFIXES as TABLE_SUFFIXES
from bitwright.tables.text import TextFile

Document = tuple[Text, str | None]
"""A text or a pair, and its label."""
_LINE_PADDING = " \t\n\xa0\x1a"  # with the no-break space, and the mark with which DOS ends a file


@dataclass(frozen=True)
class Corpus:
    """Texts that can be read again and again, each time from the top."""

    parts: Sequence[TextFile | Iterable[Document]]
    notes: Sequence[str] = ()
    """What the user should know of how the files were read."""
    has_answers: bool = False
    """Whether the texts are questions with their passages, and the labels their answers."""
    collection: Collection | None = None
    """The search collection, if the corpus is one. `parts` then holds its documents."""

    def documents(self) -> Iterator[Document]:
        """Yield one text for each line or row that is not empty."""
        for part in self.parts:
            if not isinstance(part, TextFile):
                yield from part
                continue
            for _, line in part:
                text = line.strip(_LINE_PADDING)
                if text:
                    yield text, None

    def running_text(self) -> Iterator[str]:
        """Yield the corpus as pieces of one text. Lines keep their spacing, and rows become paragraphs."""
        for part in self.parts:
            if isinstance(part, TextFile):
                yield from (line for _, line in part)
                continue
            for text, _ in part:
                paragraph = text if isinstance(text, str) else "\n".join(text)
                yield paragraph + "\n\n"


def _names_columns(data_options: DataOptions) -> bool:
    return bool(data_options.text_column or data_options.label_column)


def _collection_corpus(paths: Sequence[Path], data_options: DataOptions) -> Corpus:
    if _names_columns(data_options):
        raise InputError(
            "The data is a collection of queries and documents, whose columns go by their usual names. "
            "Leave out --text-column and --label-column, or name one of its files."
        )
    collection = open_collection(paths, data_options.encoding)
    documents = [(text, None) for text in collection.documents]
    return Corpus([documents], collection.notes, collection=collection)


def _file_corpus(path: Path, data_options: DataOptions) -> Corpus:
    suffix = path.suffix.lower()
    if suffix == ".json":
        if _names_columns(data_options):
            raise InputError(
                f"{path} is read as questions on passages, which takes no names of columns. "
                "Leave them out, or save it as .jsonl."
            )
        questions, notes = read_questions(path, data_options.encoding)
        return Corpus([questions], notes, has_answers=True)
    if suffix in TABLE_SUFFIXES or _names_columns(data_options):
        rows = TableTexts(path, data_options)
        return Corpus([rows], rows.notes, rows.has_answers)
    file = TextFile(path, data_options.encoding)
    return Corpus([file], file.notes)


def open_corpus(paths: Sequence[Path], data_options: DataOptions) -> Corpus:
    """Open files of text as one corpus.

    Args:
        paths: Plain text, tables or files of questions; or the tables of a search collection.
        data_options: The encoding, and the names of any columns.

    Raises:
        InputError: If a file cannot be read, or its column of text cannot be told.
    """
    if is_collection(paths):
        return _collection_corpus(paths, data_options)
    parts: list[TextFile | Iterable[Document]] = []
    notes: list[str] = []
    has_answers = False
    for path in paths:
        corpus = _file_corpus(path, data_options)
        parts += corpus.parts
        notes += corpus.notes
        has_answers = has_answers or corpus.has_answers
    return Corpus(parts, notes, has_answers)
