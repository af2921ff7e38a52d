"""The texts in a table: which columns hold them, and which holds their labels."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from bitwright.data.labels import first_column, label_column
from bitwright.data.roles import quoted
from bitwright.data.text.questions import answers_in_cell
from bitwright.data.text.tokenizer import Text
from bitwright.records import DataOptions
from bitwright.support.errors import InputError
from bitwright.support.events import assume
from bitwright.tables.formats import open_table
from bitwright.tables.table import Table

_QUESTION_COLUMNS = ("question", "context")
_ANSWER_COLUMNS = ("answers", "answer")
_USUAL_TEXT_COLUMNS = (
    _QUESTION_COLUMNS,
    ("query", "passage"),
    ("query", "document"),
    ("query", "text"),
    ("sentence1", "sentence2"),
    ("text",),
    ("sentence",),
    ("content",),
    ("document",),
)
# The first rows, which columns are guessed from. By hand: enough to tell phrases from categories.
_INSPECTED_ROWS = 500
# The most columns of text that are searched for prose. By hand: each takes a pass over those rows.
_INSPECTED_COLUMNS = 64
# A cell of this many words is a phrase. By hand.
_LEAST_PHRASE_WORDS = 3
# So is one of this many characters, not all ASCII, since some scripts have no spaces. By hand.
_LEAST_PHRASE_CHARACTERS = 8


def _is_phrase(cell: str) -> bool:
    if len(cell.split()) >= _LEAST_PHRASE_WORDS:
        return True
    return len(cell) >= _LEAST_PHRASE_CHARACTERS and not cell.isascii()


def _is_prose(table: Table, column: int) -> bool:
    """Whether at least half of a column's cells are phrases, rather than names, codes or categories."""
    cells = [cell for cell in table.text(column, range(_INSPECTED_ROWS)) if cell]
    phrases = [cell for cell in cells if _is_phrase(cell)]
    return bool(cells) and 2 * len(phrases) >= len(cells)


def _text_columns(table: Table, data_options: DataOptions) -> list[int]:
    """The columns that the user named; or those with usual names; or the only one of prose."""
    if data_options.text_column:
        return [table.column(name) for name in data_options.text_column]
    for names in _USUAL_TEXT_COLUMNS:
        if None not in [table.find(name) for name in names]:
            return [table.column(name) for name in names]
    label = label_column(table, data_options)
    candidates = [column for column in table.text_columns() if column != label]
    if len(candidates) == 1:
        return candidates
    prose = [column for column in candidates[:_INSPECTED_COLUMNS] if _is_prose(table, column)]
    if len(prose) == 1:
        return prose
    shown = quoted(_column_name(table, column) for column in prose or candidates)
    raise InputError(
        f"Cannot tell which column of {table.path} holds the text (the columns of text: {shown}). "
        "Name it with --text-column, or give that twice for pairs."
    )


def _column_name(table: Table, column: int) -> str | int:
    return table.names[column] if table.has_header else column


def _unnamed_label(table: Table, text_columns: Sequence[int]) -> int | None:
    """The only other column, if it has few enough values to be classes."""
    others = [column for column in range(len(table.names)) if column not in text_columns]
    if len(others) != 1:
        return None
    cells = table.text(others[0], range(_INSPECTED_ROWS))
    return others[0] if 2 <= len(set(cells)) <= len(cells) / 2 else None


class TableTexts:
    """The rows of a table as texts with labels. Each iteration starts from the top.

    Attributes:
        has_answers: Whether the texts are questions with their passages, and the labels their answers.
        notes: What the user should know of how the table was read.
    """

    def __init__(self, path: Path, data_options: DataOptions) -> None:
        """Open the table, and choose its columns.

        Raises:
            InputError: If it cannot be read, or its column of text cannot be told.
        """
        expected_names = list(data_options.text_column)
        if data_options.label_column:
            expected_names.append(str(data_options.label_column))
        table = open_table(path, None, expected_names, data_options.encoding)
        self.notes = table.notes
        self._table = table
        self._columns = _text_columns(table, data_options)
        self._label = label_column(table, data_options, self._columns)

        has_questions = self._columns == [table.find(name) for name in _QUESTION_COLUMNS]
        self.has_answers = False
        if has_questions and not data_options.generation_config:
            if self._label is None:
                self._label = first_column(table, _ANSWER_COLUMNS)
                self.has_answers = True
            else:
                self.has_answers = "answer" in str(data_options.label_column or "").lower()
        if self._label is None:
            self._label = _unnamed_label(table, self._columns)
        assume("columns", self._describe())

    def _describe(self) -> str:
        texts = " with ".join(repr(_column_name(self._table, column)) for column in self._columns)
        if self._label is None:
            return f"text {texts}; no label"
        return f"text {texts}; label {_column_name(self._table, self._label)!r}"

    def __iter__(self) -> Iterator[tuple[Text, str | None]]:
        for chunk in self._table.chunks():
            labels: Sequence[str | None] = [None] * len(chunk)
            if self._label is not None:
                labels = chunk.text(self._label)
            rows = zip(*map(chunk.text, self._columns), strict=True)
            for texts, label in zip(rows, labels, strict=True):
                if not all(texts):
                    continue
                if self.has_answers and label is not None:
                    label = answers_in_cell(label)
                text = texts if len(texts) > 1 else texts[0]
                yield text, label
