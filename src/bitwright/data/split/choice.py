"""Chooses the units that a job reads: the usable ones, divided into two sides, up to a cap on each."""

from typing import NamedTuple

import numpy as np

from bitwright.data.samples import Flags, Numbers, SampleSet
from bitwright.data.split.content import Content
from bitwright.data.split.seen import Seen
from bitwright.data.split.sides import capped, divide_at_random, divide_in_order
from bitwright.support.errors import InputError

# Fewer samples are refused, since a quarter of them must be held out.
_LEAST_SAMPLES = 4
# Fewer samples get a warning, and no side is capped below this. By hand: a quarter of them says little.
FEW_SAMPLES = 32
# The most bytes of samples on each side. By hand: it bounds the scratch disk.
_MOST_PART_BYTES = 1 << 30
# Samples that a saved calibration saw are cut to half of the cap, once they are over this share. By hand.
_MOST_SEEN_SHARE = 0.75


class Parts(NamedTuple):
    """The numbers of the chosen units, in the order in which they are to be used."""

    calibration: list[int]
    held_out: list[int]


def usable_units(name: str, samples: SampleSet) -> Flags:
    """Flag the [units] whose values are finite.

    Raises:
        InputError: If the data, which messages call `name`, has too few of them to split.
    """
    is_finite = np.ones(len(samples.sizes), bool)
    is_finite[list(samples.not_finite)] = False
    total = int(samples.sizes.sum())
    usable = int(samples.sizes[is_finite].sum())
    if not total:
        raise InputError(f"{name} is empty: it has no samples. Give a few hundred typical inputs.")
    if 2 * usable <= total:
        raise InputError(
            f"{total - usable:,} of the {total:,} samples in {name} have values that are not "
            "finite (NaN, infinite, or too large for the model's type). Check how the data was made."
        )
    if usable < _LEAST_SAMPLES or is_finite.sum() < 2:
        raise InputError(
            f"{name} has too few samples ({usable} in {is_finite.sum()} separate runs): some must be held "
            f"out to verify the result. Give at least {_LEAST_SAMPLES}, and better a few hundred."
        )
    return is_finite


def _with_room_for_unseen(content: Content, calibration: Numbers, seen: Flags, cap: int) -> Numbers:
    """Plans are tried on the samples that no calibration saw, so those that one did must not fill the cap."""
    seen_units = calibration[seen[calibration]]
    if content.sizes[seen_units].sum() <= _MOST_SEEN_SHARE * cap:
        return calibration
    unseen_units = calibration[~seen[calibration]]
    return np.append(capped(content, seen_units, cap // 2), unseen_units)


def choose_units(
    samples: SampleSet,
    content: Content,
    usable: Flags,
    seen: Seen,
    seed: int,
    max_calibration: int,
    max_held_out: int,
) -> Parts:
    """Choose the units to calibrate on and to hold out. Which side a unit is on does not depend on the caps.

    Args:
        samples: The data.
        content: Its keys.
        usable: [units] that may be chosen.
        seen: What saved calibrations saw. The choice is made again until no chosen unit adds to that.
        seed: Decides the division, together with the content.
        max_calibration: The cap on that side's samples.
        max_held_out: The cap on the other's.
    """
    disk_cap = max(_MOST_PART_BYTES // max(samples.sample_bytes, 1), FEW_SAMPLES)
    calibration_cap = min(max_calibration, disk_cap)
    held_out_cap = min(max_held_out, disk_cap)
    unit_numbers = np.flatnonzero(usable)
    usable_content = content.subset(usable)
    while True:
        known = seen.known[usable]
        if samples.state:
            calibration, held_out = divide_in_order(usable_content, known)
        else:
            calibration, held_out = divide_at_random(usable_content, seed, known, seen.suspect[usable])
            calibration = _with_room_for_unseen(usable_content, calibration, known, calibration_cap)
        parts = Parts(
            unit_numbers[capped(usable_content, calibration, calibration_cap)].tolist(),
            unit_numbers[capped(usable_content, held_out, held_out_cap)].tolist(),
        )
        if not seen.recognise(parts.calibration + parts.held_out):
            return parts
