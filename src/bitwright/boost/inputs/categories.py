"""From categories, as people spell them, to the codes that the trees read."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import TypeVar

import numpy as np

from bitwright.boost.arrays import Array
from bitwright.boost.distributed.collectives import sum_counts, warn_once
from bitwright.boost.schema import Label, Schema, are_numbers, as_label
from bitwright.support.cluster import SOLO, Cluster
from bitwright.tables.numbers import is_missing, parse_number

Category = TypeVar("Category")

_WHOLE_NUMBER = re.compile(r"(-?[0-9]+)[.,]0")
# With no more categories than this, a column is not suspected of being something else. Set by hand.
_MANY_CATEGORIES = 100
# Nor is it if the categories have at least this many rows on average. Set by hand.
_FEW_ROWS_PER_CATEGORY = 2


def check_spellings(subject: str, counts: Mapping[Category, int], cluster: Cluster) -> None:
    """Warn of texts that are likely mistakes: those that differ only in case, or that hardly repeat.

    Args:
        subject: What to call the column in a warning.
        counts: The rows with each value, on all ranks.
        cluster: The ranks, of which only the root warns.
    """
    texts: dict[str, int] = {text: rows for text, rows in counts.items() if rows and isinstance(text, str)}
    _warn_of_letter_case(subject, texts, cluster)
    rows = sum(texts.values())
    if len(texts) > max(_MANY_CATEGORIES, rows / _FEW_ROWS_PER_CATEGORY):
        warn_once(
            f"{subject} has {len(texts):,} different texts in {rows:,} rows, such as {min(texts)[:40]!r}, "
            "so little can be learnt from them as categories. Write them as numbers, or leave them out.",
            cluster,
        )


def _warn_of_letter_case(subject: str, counts: Mapping[str, int], cluster: Cluster) -> None:
    spellings: dict[str, list[str]] = {}  # of each text, with the commonest first
    for text in sorted(counts, key=lambda text: (-counts[text], text)):
        spellings.setdefault(text.casefold(), []).append(text)
    mixed = [group for group in spellings.values() if len(group) > 1]
    if not mixed:
        return
    rows = 0
    for group in mixed:
        rows += sum(counts[text] for text in group[1:])
    usual, other = mixed[0][:2]
    warn_once(
        f"{subject} has {rows:,} row(s) that differ from others only in letter case, such as "
        f"{other[:40]!r} and {usual[:40]!r}. They are kept apart. If they are one, spell them alike.",
        cluster,
    )


def _normal_spelling(value: Label) -> str:
    """Return the text by which categories match. A table may spell one as 3 or 3.0, and as true or TRUE."""
    text = str(value)
    whole_number = _WHOLE_NUMBER.fullmatch(text)
    if whole_number:
        return whole_number[1]
    if text.lower() in ("true", "false"):
        return text.lower()
    return text


def _codes_in_float32(codes: Mapping[Label, int]) -> dict[Label, int]:
    """Key the codes of categories such as 0.1 by what float32 holds for them, unless two then collide."""
    fractions = [level for level in codes if isinstance(level, float) and level % 1 > 0]
    rounded: dict[Label, int] = {float(np.float32(level)): codes[level] for level in fractions}
    return rounded if len(rounded) == len(fractions) else {}


class Codebook:
    """One feature's codes. A category that training did not see becomes NaN, and is counted.

    Args:
        name: The feature's name.
        levels: Its categories.
        literal: Whether each category is its own code. Otherwise its code is its place in `levels`.
        decimal: The decimal mark of numbers that come as text, or None if it is not known.

    Attributes:
        numeric: Whether the categories are all numbers.
    """

    def __init__(self, name: str, levels: Sequence[Label], literal: bool, decimal: str | None = ".") -> None:
        self._name = name
        self._decimal = decimal
        self.numeric = are_numbers(levels)
        codes = {level: int(level) if literal else place for place, level in enumerate(levels)}
        self._by_value = _codes_in_float32(codes) | codes
        self._by_spelling = {_normal_spelling(level): code for level, code in codes.items()}
        self._unseen: Counter[Label] = Counter()

    def encode(self, values: Iterable[object], places: Array) -> Array:
        """Look up the codes of a column.

        Args:
            values: Its distinct values.
            places: (row) each row's place among them, or -1 if it is missing.

        Returns:
            (row) float64 codes, with NaN for what is missing or unseen.
        """
        row_counts = np.bincount(places[places >= 0]).tolist()
        codes = []
        for value, rows in zip(map(as_label, values), row_counts, strict=False):
            code = self._find(value)
            if code is None and not is_missing(str(value)):
                self._unseen[value] += rows
            codes.append(np.nan if code is None else code)
        codes.append(np.nan)  # which a place of -1 reads
        return np.asarray(np.array(codes)[places])

    def warn_of_unseen(self, cluster: Cluster = SOLO) -> None:
        """Warn if any rank has encoded a category that training did not see."""
        unseen = sum_counts(self._unseen, cluster)
        if not unseen:
            return
        commonest, _ = unseen.most_common(1)[0]
        message = (
            f"The column {self._name!r} has {unseen.total():,} row(s) with a category that training "
            f"did not see, such as {commonest!r:.40}. They count as missing."
        )
        known = {text.casefold() for text in self._by_spelling}
        in_other_case = sum(rows for value, rows in unseen.items() if str(value).casefold() in known)
        if in_other_case:
            message += f" {in_other_case:,} of them differ from a known one only in letter case."
        warn_once(message, cluster)

    def _find(self, value: Label) -> int | None:
        if value in self._by_value:
            return self._by_value[value]
        code = self._by_spelling.get(_normal_spelling(value))
        if code is None and self.numeric and isinstance(value, str):
            with suppress(ValueError):
                return self._by_value.get(parse_number(value, self._decimal))
        return code


def codebooks(schema: Schema, decimal: str | None = ".") -> dict[int, Codebook]:
    """Make a codebook for each feature whose categories the schema lists, by the feature's position."""
    literal = set(schema.literal)
    return {
        feature: Codebook(schema.names[feature], levels, feature in literal, decimal)
        for feature, levels in schema.levels
    }
