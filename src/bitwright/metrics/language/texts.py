"""Scores of written texts against others: edit distance, the word error rate, and chrF (Popović 2015)."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from bitwright.metrics.punctuation import without_punctuation
from bitwright.records import Array

_ORDERS = range(1, 7)  # the lengths of chrF's character n-grams, from the paper
_BETA = 2  # how much more recall counts than precision in chrF, from the paper


def edit_distance(left: Array, right: Array) -> int:
    """Count the fewest insertions, deletions and substitutions that turn one 1-D sequence into another."""
    steps = np.arange(len(right) + 1)
    distances = steps  # from the part of `left` that is done, to each prefix of `right`
    for done, symbol in enumerate(left, 1):
        by_deletion = distances[1:] + 1
        by_substitution = distances[:-1] + (right != symbol)
        reached = np.concatenate([[done], np.minimum(by_deletion, by_substitution)])
        distances = np.minimum.accumulate(reached - steps) + steps  # insertions, all at once
    return int(distances[-1])


def as_spoken(text: str) -> str:
    """Remove case and punctuation, which a speaker does not say. An apostrophe does not split its word."""
    return without_punctuation(text.casefold().replace("'", "").replace("\u2019", ""))


def in_capitals(texts: Sequence[str]) -> bool:
    """Tell whether most letters of these texts are capitals, as in many transcripts."""
    letters = [character for character in "".join(texts) if character.isalpha()]
    capitals = [letter for letter in letters if letter.isupper()]
    return 2 * len(capitals) > len(letters)


def word_error_rate(references: Sequence[str], hypotheses: Sequence[str]) -> float:
    """Compute the edits for each word of the references, over all texts together.

    Args:
        references: The texts that count as right.
        hypotheses: The text to score against each.

    Returns:
        A fraction, which is over 1 if there are more edits than words.
    """
    edits = 0
    words = 0
    for reference, hypothesis in zip(references, hypotheses, strict=True):
        right_words = np.array(reference.split(), str)
        edits += edit_distance(right_words, np.array(hypothesis.split(), str))
        words += len(right_words)
    return edits / max(words, 1)


def chrf(references: Sequence[str], hypotheses: Sequence[str]) -> float:
    """Compute the F-score of character n-grams, over all texts together.

    Args:
        references: The texts that count as right.
        hypotheses: The text to score against each.

    Returns:
        A score from 0 to 100.
    """
    pairs = zip(references, hypotheses, strict=True)
    counts = np.sum([_ngram_counts(reference, hypothesis) for reference, hypothesis in pairs], axis=0)
    counts = counts[counts[:, 1:].all(axis=1)]  # only the orders that both sides have
    shared = counts[:, :1]
    if not shared.any():
        return 0.0
    recall, precision = (shared / counts[:, 1:]).mean(axis=0)
    return float(100 * (1 + _BETA**2) * precision * recall / (_BETA**2 * precision + recall))


def _ngram_counts(reference: str, hypothesis: str) -> Array:
    """Count [orders, 3]: the n-grams in both texts, in the reference, and in the hypothesis."""
    rows = []
    for order in _ORDERS:
        right = _ngrams(reference, order)
        written = _ngrams(hypothesis, order)
        written_total = written.total() if right else 0
        rows.append(((right & written).total(), right.total(), written_total))
    return np.array(rows)


def _ngrams(text: str, order: int) -> Counter[str]:
    characters = "".join(text.split())
    return Counter(characters[start : start + order] for start in range(len(characters) - order + 1))
