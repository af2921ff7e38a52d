"""Scores of written texts against others: the word error rate, and chrF (Popović 2015)."""

import unicodedata
from collections import Counter
from collections.abc import Sequence

import numpy as np

from bitwright.metrics.language.ctc import edit_distance
from bitwright.records import Array

_ORDERS, _BETA = range(1, 7), 2  # the paper's


def plain(text: str) -> str:
    """Without case or punctuation, which a speaker does not say."""
    kept = (" " if unicodedata.category(x)[0] in "PS" else x for x in text.casefold() if x not in "'\u2019")
    return "".join(kept)


def in_capitals(texts: Sequence[str]) -> bool:
    """Whether most of their letters are capitals, as in many transcripts."""
    letters = [character for text in texts for character in text if character.isalpha()]
    return 2 * sum(letter.isupper() for letter in letters) > len(letters)


def word_edits(wanted: str, found: str) -> tuple[int, int]:
    """With the number of words wanted."""
    left, right = (np.array(text.split(), str) for text in (wanted, found))
    return edit_distance(left, right), len(left)


def word_error_rate(wanted: Sequence[str], found: Sequence[str]) -> float:
    """A fraction: the edits for each word wanted, over all texts together."""
    edits, words = np.sum([word_edits(*pair) for pair in zip(wanted, found, strict=True)], axis=0)
    return float(edits / max(words, 1))


def _overlaps(wanted: str, found: str) -> Array:
    """[orders, 3]: the character n-grams in common, wanted and found."""
    texts, rows = ["".join(text.split()) for text in (wanted, found)], []
    for n in _ORDERS:
        left, right = (Counter(text[at : at + n] for at in range(len(text) - n + 1)) for text in texts)
        rows.append(((left & right).total(), left.total(), right.total() * bool(left)))
    return np.array(rows)


def chrf(wanted: Sequence[str], found: Sequence[str]) -> float:
    """From 0 to 100, over all texts together."""
    counts = np.sum([_overlaps(*pair) for pair in zip(wanted, found, strict=True)], axis=0)
    if not (counts := counts[counts[:, 1:].all(axis=1)])[:, 0].any():
        return 0.0
    recall, precision = (counts[:, :1] / counts[:, 1:]).mean(axis=0)
    return float(100 * (1 + _BETA**2) * precision * recall / (_BETA**2 * precision + recall))
