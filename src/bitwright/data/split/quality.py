"""How well the held-out part stands for new data, and what the user should be told of that."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from bitwright.data.samples import SampleSet
from bitwright.data.split.choice import FEW_SAMPLES, Parts
from bitwright.data.split.content import Content
from bitwright.data.split.seen import Seen

# The user is warned if less than this share of the samples is new to the saved calibrations. By hand.
_LEAST_UNSEEN_SHARE = 1 / 8


@dataclass(frozen=True)
class Quality:
    """The fields of a `Split` that describe its data."""

    total: int
    skipped: int
    is_independent: bool
    notes: tuple[str, ...]


def _notes_on_amount(not_finite: int, given: int, total: int) -> Iterator[str]:
    if not_finite:
        yield f"Skipped {not_finite:,} of {given:,} samples for values that are not finite (NaN or infinite)."
    if total < FEW_SAMPLES:
        yield f"There are only {total} samples, so the drop is uncertain. A few hundred are better."


def _notes_on_seen(content: Content, seen: Seen, total: int) -> Iterator[str]:
    for name in seen.unsure:
        yield (
            f"{name} knows its samples only by their places in other data. If this is that data, edited, "
            "it may have seen held-out samples, so no search goes under 8 bits. Run `bitwright calibrate` "
            "again."
        )
    unseen = int(content.sizes[~seen.known].sum())
    if unseen < _LEAST_UNSEEN_SHARE * total and seen.known.any():
        yield f"The calibration saw all but {unseen:,} of the samples, so few are held out. Add new ones."


def _notes_on_variety(calibration: Content, held_out: Content) -> Iterator[str]:
    distinct = len(np.unique(held_out.keys))
    if calibration.shares_samples(held_out):
        yield (
            "The samples are all alike, so the held-out ones show nothing about others, and no search goes "
            "under 8 bits. Give varied data."
        )
    elif 2 * distinct <= len(held_out.keys) and held_out.sizes.max() == 1:
        yield (
            f"The {len(held_out.keys):,} held-out samples are copies of only {distinct:,}, so the drop is "
            "less certain than it looks. Give more varied data."
        )
    if calibration.shares_queries(held_out):
        yield "Not every query could be kept on one side of the split. Give more queries."


def assess(samples: SampleSet, content: Content, seen: Seen, parts: Parts, unreadable: int) -> Quality:
    """Count the usable samples, and gather the reader's notes and those on the split.

    Args:
        samples: The data, after the chosen units were fetched.
        content: Its keys.
        seen: What saved calibrations saw.
        parts: The chosen units.
        unreadable: How many of those could not be read.
    """
    given = int(samples.sizes.sum())
    not_finite = int(samples.sizes[list(samples.not_finite)].sum())
    skipped = not_finite + unreadable
    total = given - skipped
    notes = list(samples.notes)
    notes += _notes_on_amount(not_finite, given, total)
    notes += _notes_on_seen(content, seen, total)
    is_independent = not seen.unsure
    if not samples.state:  # the steps of a stream may well recur
        unit_numbers = np.arange(len(content.sizes))
        calibration = content.subset(np.isin(unit_numbers, parts.calibration))
        held_out = content.subset(np.isin(unit_numbers, parts.held_out))
        notes += _notes_on_variety(calibration, held_out)
        is_independent = is_independent and not calibration.shares_samples(held_out)
    return Quality(total, skipped, is_independent, tuple(notes))
