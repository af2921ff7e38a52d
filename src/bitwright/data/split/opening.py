"""The steps from the user's data to a `Split`: read, choose, store, batch and assess."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from bitwright.calibration.archive import Observed
from bitwright.data.samples import SampleSet
from bitwright.data.sources import data_name, open_samples
from bitwright.data.split.choice import Parts, choose_units, usable_units
from bitwright.data.split.content import Content
from bitwright.data.split.quality import assess
from bitwright.data.split.seen import Seen, keys_of
from bitwright.data.split.sides import CALIBRATION_SHARE, HELD_OUT_SHARE
from bitwright.data.split.store import UnitStore
from bitwright.data.split.value import Split
from bitwright.records import Batch, DataOptions, Signature
from bitwright.support.errors import InputError
from bitwright.support.events import warn
from bitwright.support.scratch import open_scratch

# The default cap on the samples to calibrate on. By hand: it bounds a job's time.
_MAX_CALIBRATION = 512
# The default cap on the samples to verify on. By hand, likewise.
_MAX_HELD_OUT = 1024


@dataclass(frozen=True, eq=False)
class _Selection:
    """The data, and the units that were chosen of it."""

    name: str
    samples: SampleSet
    given_content: Content
    """With each sample's own key."""
    content: Content
    """With the keys that decided the sides."""
    seen: Seen
    parts: Parts


@contextmanager
def open_data(
    source: object,
    signature: Signature,
    data_options: DataOptions,
    seed: int,
    saved: Sequence[Observed] = (),
    /,
    *,
    max_calibration: int = _MAX_CALIBRATION,
    max_held_out: int = _MAX_HELD_OUT,
) -> Iterator[Split]:
    """Read the user's data and hold out a quarter of it. Only a stream keeps its order.

    Args:
        source: Anything that `open_samples` takes: a path, arrays, or an iterable.
        signature: The inputs to fill.
        data_options: How to read the data.
        seed: Decides the split, together with the data's content.
        saved: Saved calibrations. Nothing that they saw is held out.
        max_calibration: The cap on the samples to calibrate on.
        max_held_out: The cap on the samples to hold out.

    Yields:
        The split. Its batches can be loaded until the block ends.

    Raises:
        InputError: If the data cannot be read, does not fit the model, or is too little to split.
    """
    if seed < 0:
        raise InputError(f"The seed is {seed}. It must not be negative.")
    if not signature.inputs:
        raise InputError("The model has no inputs, so there is nothing to calibrate it on.")
    enough = math.ceil(max(max_held_out / HELD_OUT_SHARE, max_calibration / CALIBRATION_SHARE))
    with open_scratch() as scratch:
        with open_scratch() as iterable_copy:  # needed only until the chosen units are stored
            samples = open_samples(source, signature, data_options, enough, iterable_copy)
            name = data_name(source)
            selection = _select(name, samples, signature, saved, seed, max_calibration, max_held_out)
            store = UnitStore(samples, selection.content, signature, scratch)
            chosen = sorted(selection.parts.calibration + selection.parts.held_out)
            store.read(chosen, data_options.samples_per_run)
        split = _assemble(selection, store, signature, data_options)
        for note in split.notes:
            warn(note)
        yield split


def _select(
    name: str,
    samples: SampleSet,
    signature: Signature,
    saved: Sequence[Observed],
    seed: int,
    max_calibration: int,
    max_held_out: int,
) -> _Selection:
    usable = usable_units(name, samples)
    given_content = Content.of(samples)
    content = given_content.untangled()
    seen = Seen(saved, samples, content, signature)
    parts = choose_units(samples, content, usable, seen, seed, max_calibration, max_held_out)
    if not parts.held_out:
        raise InputError(
            f"{name} has nothing to hold out that the calibration has not seen. Add new samples, or "
            "run `bitwright calibrate` on this data."
        )
    return _Selection(name, samples, given_content, content, seen, parts)


def _assemble(
    selection: _Selection, store: UnitStore, signature: Signature, data_options: DataOptions
) -> Split:
    samples = selection.samples
    parts = selection.parts
    calibration = store.batches(parts.calibration)
    held_out = store.batches(parts.held_out)
    if not calibration or not held_out:
        reason = samples.notes[-1] if samples.notes else ""
        raise InputError(f"Too few samples in {selection.name} are usable to fill two batches. {reason}")

    def keys(batches: Sequence[Batch]) -> tuple[int, ...] | None:
        if samples.keys is None:
            return None
        return keys_of(batches, selection.given_content, signature)

    def sample_keys(batches: Sequence[Batch]) -> list[int]:
        listed: list[int] = []
        for batch in batches:
            listed += selection.given_content.keys[batch.ids].tolist()
        return listed

    unreadable = len(parts.calibration) + len(parts.held_out) - len(store)
    quality = assess(samples, selection.content, selection.seen, parts, unreadable)
    seen_ids = np.flatnonzero(np.repeat(selection.seen.known, samples.sizes))
    return Split(
        calibration=calibration,
        held_out=held_out,
        total=quality.total,
        skipped=quality.skipped,
        fingerprint=samples.fingerprint,
        notes=quality.notes,
        data_options=replace(data_options, state=samples.state).filled(length_limit=samples.length_limit),
        keys=keys,
        seen=frozenset(seen_ids.tolist()),
        ending_with=partial(store.batches_ending_with, parts.calibration),
        sample_keys=sample_keys,
        is_independent=quality.is_independent,
    )
