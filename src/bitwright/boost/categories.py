"""From categories, as people spell them, to the codes that the trees read."""

import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from bitwright.boost.native import Array
from bitwright.boost.trees import MAX_LITERAL, Label, Levels, Schema
from bitwright.support.cluster import SOLO, Cluster
from bitwright.support.errors import BitwrightWarning
from bitwright.tables.numbers import is_missing, parse_number

_WHOLE_NUMBER = re.compile(r"(-?[0-9]+)[.,]0")
_MANY = 100  # by hand: with fewer categories, a column is not suspected of being something else


def as_label(value: Any) -> Label:
    """A category or class as JSON can hold it."""
    value = value.item() if isinstance(value, np.generic) else value
    return value if type(value) in (str, int, float, bool) else str(value)


def are_numbers(levels: Iterable[Label]) -> bool:
    return not any(isinstance(level, str) for level in levels)


def is_code(level: Label) -> bool:
    return not isinstance(level, str | bool) and 0 <= level <= MAX_LITERAL and level % 1 == 0


def literal_features(levels: Levels) -> tuple[int, ...]:
    return tuple(feature for feature, own in levels if own and all(map(is_code, own)))


def _key(value: Label) -> str:
    """How categories are matched. A table may spell the same one as 3 or 3.0, and as true or TRUE."""
    text = str(value)
    if whole := _WHOLE_NUMBER.fullmatch(text):
        return whole[1]
    return text.lower() if text.lower() in ("true", "false") else text


def warn(message: str, cluster: Cluster = SOLO) -> None:
    if cluster.is_root:
        warnings.warn(message, BitwrightWarning, stacklevel=3)


def total_counts(counts: Mapping[Any, int], cluster: Cluster) -> Counter[Any]:
    total: Counter[Any] = Counter()
    for each in cluster.allgather(counts):
        total.update(each)
    return total


def check_spellings(what: str, counts: Mapping[Any, int], cluster: Cluster) -> None:
    """Warn of values that are likely mistakes. `counts` has each one's rows, on all ranks."""
    alike, counts = (
        defaultdict(list),
        {text: rows for text, rows in counts.items() if rows and isinstance(text, str)},
    )
    for text in sorted(counts, key=lambda text: (-counts[text], text)):
        alike[text.casefold()].append(text)
    if pairs := [(text, usual) for usual, *others in alike.values() for text in others]:
        rows, (text, usual) = sum(counts[text] for text, _ in pairs), pairs[0]
        warn(
            f"{what} has {rows:,} row(s) that differ from others only in letter case, such as "
            f"{text[:40]!r} and {usual[:40]!r}. They are kept apart. If they are one, spell them alike.",
            cluster,
        )
    if len(counts) > max(_MANY, (rows := sum(counts.values())) / 2):
        warn(
            f"{what} has {len(counts):,} different texts in {rows:,} rows, such as {min(counts)[:40]!r}, "
            "so little can be learnt from them as categories. Write them as numbers, or leave them out.",
            cluster,
        )


def _in_float32(codes: Mapping[Label, int]) -> dict[Label, int]:
    """The codes of categories such as 0.1, by the numbers that a float32 array holds for them."""
    fractions = [level for level in codes if isinstance(level, float) and level % 1 > 0]
    rounded: dict[Label, int] = {float(np.float32(level)): codes[level] for level in fractions}
    return rounded if len(rounded) == len(fractions) else {}


class Codebook:
    """One feature's codes. A category that training did not see becomes NaN, and is counted."""

    def __init__(self, name: str, levels: Sequence[Label], literal: bool, decimal: str | None = ".") -> None:
        self._name, self._decimal, self.numeric = name, decimal, are_numbers(levels)
        self._exact = {level: int(level) if literal else code for code, level in enumerate(levels)}
        self._alike = {_key(level): code for level, code in self._exact.items()}
        self._unseen: Counter[Label] = Counter()
        self._exact = _in_float32(self._exact) | self._exact

    def _code(self, value: Label, rows: int) -> float:
        code = self._exact.get(value)
        code = self._alike.get(_key(value)) if code is None else code
        if code is None and self.numeric and isinstance(value, str):
            with suppress(ValueError):
                code = self._exact.get(parse_number(value, self._decimal))
        if code is None and not is_missing(str(value)):
            self._unseen[value] += rows
        return np.nan if code is None else code

    def encode(self, values: Iterable[Any], places: Array) -> Array:
        """(row), from the distinct `values` and each row's place among them, or -1 if it is missing."""
        rows = np.bincount(places[places >= 0]).tolist()
        return np.asarray(np.array([*map(self._code, map(as_label, values), rows), np.nan])[places])

    def warn_of_unseen(self, cluster: Cluster = SOLO) -> None:
        if unseen := total_counts(self._unseen, cluster):
            known = {text.casefold() for text in self._alike}
            cased = sum(rows for value, rows in unseen.items() if str(value).casefold() in known)
            warn(
                f"The column {self._name!r} has {unseen.total():,} row(s) with a category that training "
                f"did not see, such as {unseen.most_common(1)[0][0]!r:.40}. They count as missing."
                + f" {cased:,} of them differ from a known one only in letter case."
                * bool(cased),
                cluster,
            )


def codebooks(schema: Schema, decimal: str | None = ".") -> dict[int, Codebook]:
    literal = set(schema.literal)
    return {at: Codebook(schema.names[at], levels, at in literal, decimal) for at, levels in schema.levels}
