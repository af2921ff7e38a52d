"""What the readers of images and of sound share: which files are used, and whether they show anything."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np

from bitwright.support.errors import InputError
from bitwright.tables.formats import SUFFIXES as TABLES

T = TypeVar("T")
_LOOKED_AT = 64  # samples. By hand: it bounds the time
_LEAST_VARIED = 0.1  # the share of the samples. By hand: blank ones are ordinary, but not nearly all
_NOTES = (*TABLES, ".txt", ".text", ".md", ".json", ".xml", ".yaml", ".yml", ".db", ".ini", "")
"""Labels, licences and the like, which lie beside samples."""


def spread_out(samples: Sequence[T]) -> list[T]:
    """A few dozen, evenly spaced."""
    places = np.linspace(0, len(samples) - 1, min(len(samples), _LOOKED_AT)).round().astype(int)
    return [samples[place] for place in places]


def nearly_all_blank(samples: Sequence[T], is_blank: Callable[[T], bool | None]) -> bool:
    """Judged on a few dozen, of which most are never read. `is_blank` gives None for an unreadable one."""
    chosen = spread_out(samples)
    blank = 0
    varied = 0
    for sample in chosen:
        verdict = is_blank(sample)
        blank += verdict is True
        varied += verdict is False
        if varied >= _LEAST_VARIED * len(chosen):
            return False
    return varied < _LEAST_VARIED * (blank + varied)


def _by_suffix(files: Iterable[Path]) -> str:
    counts = Counter(file.suffix.lower() for file in files)
    return ", ".join(f"{count:,} {suffix}" for suffix, count in counts.most_common(4))


def passed_over(files: Sequence[Path], samples: Sequence[Path], what: str) -> list[str]:
    """A note on those of a folder's files that are neither samples nor their labels; or none."""
    used = set(samples)
    others = [file for file in files if file not in used and file.suffix.lower() not in _NOTES]
    if not others:
        return []
    return [f"Passed over {len(others):,} of the files, which are not read as {what}: {_by_suffix(others)}."]


def readable(
    samples: Sequence[T], missing_library: Callable[[Path], str | None], notes: list[str]
) -> list[T]:
    """The samples that the installed libraries read. The others are counted in `notes`.

    Raises:
        InputError: If those others are half of the samples, so that the rest may not stand for them.
    """
    paths = [sample for sample in samples if isinstance(sample, Path)]
    one_of_each = {path.suffix.lower(): path for path in paths}
    commands = {suffix: missing_library(path) for suffix, path in one_of_each.items()}
    unread = {path for path in paths if commands[path.suffix.lower()]}
    if not unread:
        return list(samples)
    kept = [sample for sample in samples if not (isinstance(sample, Path) and sample in unread)]
    way_out = " and ".join(sorted(set(filter(None, commands.values()))))
    message = (
        f"{len(samples) - len(kept):,} of the {len(samples):,} files need a library that is not installed "
        f"({_by_suffix(sorted(unread))})"
    )
    if 2 * len(kept) <= len(samples):
        raise InputError(f"{message}. To read them: {way_out}.")
    notes.append(f"{message}, and were skipped. To read them: {way_out}.")
    return kept
