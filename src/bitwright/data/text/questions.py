"""Questions on passages, as SQuAD's files and the hub's tables lay them out."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from bitwright.support.errors import InputError
from bitwright.tables.text import TextFile

MAX_FILE_BYTES = 256 << 20  # a JSON file is read whole
Question = tuple[tuple[str, str], str | None]
"""A question with its passage, and its answers, a line each. No line means that it has none."""
_LAYOUT = 'Give SQuAD\'s layout, or rows with a "question" and a "context"; save other rows as .jsonl.'


def _answers(given: Any) -> str | None:
    """SQuAD has a list of objects with a `text`, and the hub an object with a list of them."""
    if isinstance(given, dict):
        given = given.get("text")
    if not isinstance(given, list | str):
        return None
    listed = given if isinstance(given, list) else [given]
    texts = [each.get("text", "") if isinstance(each, dict) else each for each in listed]
    return "\n".join(" ".join(str(text).split()) for text in texts)


def answers_in_cell(cell: str) -> str | None:
    """From a table, which gives a nested value as JSON. None if the cell holds some other structure."""
    if not cell.startswith(("{", "[")):
        return _answers(cell)
    with suppress(ValueError, RecursionError):
        return _answers(json.loads(cell))
    return None


def _questions(entry: Any, context: Any = None) -> Iterator[Question]:
    """From a file's whole content, or any of the lists and objects on the way down to a question."""
    if isinstance(entry, list):
        for each in entry:
            yield from _questions(each, context)
    elif isinstance(entry, dict):
        context = entry.get("context", context)
        question = entry.get("question")
        if isinstance(question, str) and isinstance(context, str) and question.strip() and context.strip():
            yield (question.strip(), context.strip()), _answers(entry.get("answers", entry.get("answer")))
        for key in ("data", "paragraphs", "qas"):
            yield from _questions(entry.get(key), context)


def read_questions(path: Path, encoding: str | None) -> tuple[list[Question], list[str]]:
    """The questions in a .json file, and notes on how it was read."""
    file = TextFile(path, encoding)
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(
            f"{path} is over the limit of {MAX_FILE_BYTES >> 20} MiB for a .json. Give a part of it."
        )
    text = "".join(line for _, line in file).strip()
    decoder = json.JSONDecoder()
    questions: list[Question] = []
    place = 0
    try:
        while place < len(text):  # `datasets` writes one object a line, whatever the file is called
            entry, place = decoder.raw_decode(text, place)
            questions += _questions(entry)
            while text[place : place + 1].isspace():
                place += 1
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}). Mend it, or fetch it again.") from None
    if not questions:
        raise InputError(f"{path} holds no questions on passages. {_LAYOUT}")
    return questions, file.notes
