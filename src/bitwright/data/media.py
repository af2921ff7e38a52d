"""What the readers of images and of sound share: which files are used, and whether they show anything."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np

from bitwright.support.errors import InputError
from bitwright.tables.formats import SUFFIXES as TABLE_SUFFIXES

Sample = TypeVar("Sample")
# The most samples that are inspected to learn about a whole collection. By hand: it bounds the time.
_MOST_INSPECTED = 64
# The share of the samples that must not be blank. By hand: blank ones are ordinary, but not nearly all.
_LEAST_VARIED_SHARE = 0.1
_MOST_SUFFIXES_SHOWN = 4
_SIDECAR_SUFFIXES = (
    *TABLE_SUFFIXES,
    *(".txt", ".text", ".md", ".json", ".xml", ".yaml", ".yml", ".db", ".ini", ""),
)
"""Of labels, licences and the like, which lie beside samples."""


def spread_out(samples: Sequence[Sample]) -> list[Sample]:
    """Pick a few dozen of the samples, evenly spaced."""
    count = min(len(samples), _MOST_INSPECTED)
    places = np.linspace(0, len(samples) - 1, count).round().astype(int)
    return [samples[place] for place in places]


def nearly_all_blank(samples: Sequence[Sample], is_blank: Callable[[Sample], bool | None]) -> bool:
    """Tell whether nearly all samples are blank, reading no more of a few dozen than it takes to know.

    Args:
        samples: The whole collection.
        is_blank: Reads one sample. It returns None if the sample cannot be read.
    """
    inspected = spread_out(samples)
    blank = 0
    varied = 0
    for sample in inspected:
        verdict = is_blank(sample)
        if verdict:
            blank += 1
        elif verdict is not None:
            varied += 1
        if varied >= _LEAST_VARIED_SHARE * len(inspected):
            return False
    return varied < _LEAST_VARIED_SHARE * (blank + varied)


def _counts_by_suffix(files: Iterable[Path]) -> str:
    counts = Counter(file.suffix.lower() for file in files)
    return ", ".join(f"{count:,} {suffix}" for suffix, count in counts.most_common(_MOST_SUFFIXES_SHOWN))


def passed_over(files: Sequence[Path], samples: Sequence[Path], what: str) -> list[str]:
    """Write a note on the files of a folder that are neither samples nor their labels.

    Args:
        files: All that the folder holds.
        samples: Those that are read.
        what: What they are read as, such as "images".

    Returns:
        One note, or none if there are no such files.
    """
    used = set(samples)
    others = [file for file in files if file not in used and file.suffix.lower() not in _SIDECAR_SUFFIXES]
    if not others:
        return []
    counts = _counts_by_suffix(others)
    return [f"Passed over {len(others):,} of the files, which are not read as {what}: {counts}."]


def readable(
    samples: Sequence[Sample], missing_library: Callable[[Path], str | None], notes: list[str]
) -> list[Sample]:
    """Keep the samples that the installed libraries can read.

    Args:
        samples: Paths, or objects that are loaded already.
        missing_library: Gives the command that installs what a file needs, if that is absent.
        notes: Receives a note that counts the samples left out.

    Raises:
        InputError: If half of the samples are left out, so that the rest may not stand for them.
    """
    paths = [sample for sample in samples if isinstance(sample, Path)]
    example_by_suffix = {path.suffix.lower(): path for path in paths}
    commands = {suffix: missing_library(path) for suffix, path in example_by_suffix.items()}
    unreadable = {path for path in paths if commands[path.suffix.lower()]}
    if not unreadable:
        return list(samples)

    kept = [sample for sample in samples if not (isinstance(sample, Path) and sample in unreadable)]
    way_out = " and ".join(sorted({command for command in commands.values() if command}))
    message = (
        f"{len(samples) - len(kept):,} of the {len(samples):,} files need a library that is not installed "
        f"({_counts_by_suffix(sorted(unreadable))})"
    )
    if 2 * len(kept) <= len(samples):
        raise InputError(f"{message}. To read them: {way_out}.")
    notes.append(f"{message}, and were skipped. To read them: {way_out}.")
    return kept
