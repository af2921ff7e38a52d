"""Questions on passages, as SQuAD's files and the hub's tables lay them out."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from bitwright.support.errors import InputError
from bitwright.tables.json_values import read_json_values

Question = tuple[tuple[str, str], str | None]
"""A question with its passage, and its answers, a line each. No line means that it has none."""
_WAY_OUT = 'Give SQuAD\'s layout, or rows with a "question" and a "context"; save other rows as .jsonl.'


def _answer_lines(given: object) -> str | None:
    """SQuAD has a list of objects with a `text`, and the hub an object with a list of texts."""
    if isinstance(given, dict):
        given = given.get("text")
    if not isinstance(given, list | str):
        return None
    answers = given if isinstance(given, list) else [given]
    lines = []
    for answer in answers:
        text = answer.get("text", "") if isinstance(answer, dict) else answer
        lines.append(" ".join(str(text).split()))
    return "\n".join(lines)


def answers_in_cell(cell: str) -> str | None:
    """Read the answers in a table's cell, which gives a nested value as JSON.

    Returns:
        The answers, a line each; or None if the cell holds some other structure.
    """
    if not cell.startswith(("{", "[")):
        return _answer_lines(cell)
    with suppress(ValueError, RecursionError):
        return _answer_lines(json.loads(cell))
    return None


def _questions(entry: object, context: object = None) -> Iterator[Question]:
    """The questions in a file's whole content, or in any list or object on the way down to them."""
    if isinstance(entry, list):
        for item in entry:
            yield from _questions(item, context)
    elif isinstance(entry, dict):
        context = entry.get("context", context)
        question = entry.get("question")
        if isinstance(question, str) and isinstance(context, str) and question.strip() and context.strip():
            answers = entry.get("answers", entry.get("answer"))
            yield (question.strip(), context.strip()), _answer_lines(answers)
        for key in ("data", "paragraphs", "qas"):
            yield from _questions(entry.get(key), context)


def read_questions(path: Path, encoding: str | None) -> tuple[list[Question], list[str]]:
    """Read a .json file of questions, in this encoding or else the one that is detected.

    Returns:
        The questions, and notes for the user on how the file was read.

    Raises:
        InputError: If the file is too large, is not JSON, or holds no questions.
    """
    values, notes = read_json_values(path, encoding)
    try:
        questions = list(_questions(values))
    except RecursionError:
        raise InputError(f"{path} is nested too deeply. {_WAY_OUT}") from None
    if not questions:
        raise InputError(f"{path} holds no questions on passages. {_WAY_OUT}")
    return questions, notes
