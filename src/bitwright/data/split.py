"""Splits the user's data, by its content and a seed, into a part to calibrate on and a part held out."""

import math
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bitwright.calibration.archive import Observed
from bitwright.data.roles import complete, find_mask, fixed, token_input, vocabulary
from bitwright.data.samples import Keys, SampleSet, Unit, scramble
from bitwright.data.seen import Seen, keys_of
from bitwright.data.sides import Content, Flags, Numbers, capped, divide, repeats
from bitwright.data.sources import data_name, open_samples
from bitwright.records import Batch, DataOptions, Signature, StatePairs
from bitwright.support.errors import InputError
from bitwright.support.events import warn
from bitwright.support.scratch import open_scratch

_LEAST_SAMPLES, _FEW_SAMPLES = 4, 32  # a quarter of 4 can be held out; by hand, a quarter of 32 says little
_PART_BYTES = 1 << 30  # by hand: bounds the scratch disk
# Values in a sample, and the batch size up to there. By hand: speed against the memory of activations.
_BATCH_SIZES = ((64e3, 8), (250e3, 4), (800e3, 2), (math.inf, 1))


@dataclass(frozen=True, eq=False)
class Split:
    calibration: Sequence[Batch]
    held_out: Sequence[Batch]
    total: int  # usable samples in the data, of which the two parts may hold only some
    skipped: int
    fingerprint: str  # a digest of the data, whatever the seed
    notes: tuple[str, ...]
    data_options: DataOptions  # with the state resolved: what the metric should be chosen by
    keys: Callable[[Sequence[Batch]], tuple[int, ...] | None]  # by which these samples are known again
    seen: frozenset[int]  # the ids of those that saved calibrations saw, which lead the calibration part
    ending_with: Callable[[Collection[int]], Sequence[Batch]]  # that part again, with these ids last
    sample_keys: Callable[[Sequence[Batch]], list[int]]  # one for each sample, which its copies share
    is_independent: bool = True  # whether the held-out samples are known to differ from the others
    spare: Sequence[Batch] = ()  # more to check on, which may hold more than their share of close calls

    @property
    def state(self) -> StatePairs:
        return self.data_options.state_pairs

    def calibrating_on(self, change: Callable[[Batch], Batch]) -> "Split":
        """With each calibration batch changed as it is loaded."""
        return replace(
            self,
            calibration=_changed(self.calibration, change),
            ending_with=lambda ids: _changed(self.ending_with(ids), change),
        )

    def calibrating_where(self, wanted: Callable[[Batch], bool]) -> "Split":
        kept = picked(self.calibration, [at for at, batch in enumerate(self.calibration) if wanted(batch)])
        return replace(self, calibration=kept, ending_with=lambda _: kept)

    def with_each(self, change: Callable[[Batch], Batch]) -> "Split":
        """With the held-out ones changed too."""
        return replace(self.calibrating_on(change), held_out=_changed(self.held_out, change))


def _changed(batches: Sequence[Batch], change: Callable[[Batch], Batch]) -> Sequence[Batch]:
    return _LazyBatches([[place] for place in range(len(batches))], lambda at: change(batches[at[0]]))


def picked(batches: Sequence[Batch], places: Sequence[int]) -> Sequence[Batch]:
    """Those at these places, without loading them."""
    return _LazyBatches([[place] for place in places], lambda at: batches[at[0]])


def joined(first: Sequence[Batch], second: Sequence[Batch]) -> Sequence[Batch]:
    """One after the other, without loading them."""

    def load(group: list[int]) -> Batch:
        (place,) = group
        return first[place] if place < len(first) else second[place - len(first)]

    return _LazyBatches([[place] for place in range(len(first) + len(second))], load)


@dataclass(frozen=True, eq=False)
class _LazyBatches(Sequence[Batch]):
    """Batches that are loaded each time they are asked for."""

    groups: list[list[int]]
    load: Callable[[list[int]], Batch]

    def __len__(self) -> int:
        return len(self.groups)

    def __getitem__(self, index: Any) -> Any:
        chosen = self.groups[index]
        return replace(self, groups=chosen) if isinstance(index, slice) else self.load(chosen)


def _batch_size(unit: Unit, signature: Signature, data_options: DataOptions) -> int:
    if data_options.samples_per_run:
        return data_options.samples_per_run
    if all(fixed(spec, 0) == 1 for spec in signature.outputs):
        return 1  # the model was traced with one sample, whatever its inputs claim
    values = sum(array.size for array in unit.inputs.values())
    tokens = token_input(signature)
    if tokens and tokens.name in unit.inputs:
        values = max(values, unit.inputs[tokens.name].size * (vocabulary(signature) or 0) // 16)
    return next(size for most, size in _BATCH_SIZES if values <= most)


def _grouped(part: list[int], buckets: dict[int, tuple[Hashable, int]], exact: int | None) -> list[list[int]]:
    """Batches in the order of their first members, given each unit's bucket and largest batch."""
    groups: list[list[int]] = []
    filling: dict[Hashable, tuple[list[int], int]] = {}
    for number in filter(buckets.__contains__, part):
        bucket, size = buckets[number]
        group, room = filling.get(bucket, ([], 0))
        if len(group) >= min(room, size):
            group, room = [], size
            groups.append(group)
        group.append(number)
        filling[bucket] = group, min(room, size)
    return [group for group in groups if exact in (None, len(group))]


def _usable(name: str, samples: SampleSet) -> Flags:
    """[units]"""
    sizes, finite = samples.sizes, np.ones(len(samples.sizes), bool)
    finite[list(samples.not_finite)] = False
    total, usable = int(sizes.sum()), int(sizes[finite].sum())
    if not total:
        raise InputError(f"{name} is empty: it has no samples. Give a few hundred typical inputs.")
    if 2 * usable <= total:
        raise InputError(
            f"{total - usable:,} of the {total:,} samples in {name} have values that are not "
            "finite (NaN, infinite, or too large for the model's type). Check how the data was made."
        )
    if usable < _LEAST_SAMPLES or finite.sum() < 2:
        raise InputError(
            f"{name} has too few samples ({usable} in {finite.sum()} separate runs): some must be held "
            f"out to verify the result. Give at least {_LEAST_SAMPLES}, and better a few hundred."
        )
    return finite


def _numbered(count: int) -> Keys:
    return scramble(np.arange(count, dtype=np.uint64))


def _content(samples: SampleSet) -> Content:
    keys = _numbered(int(samples.sizes.sum())) if samples.keys is None else samples.keys
    apart = samples.groups is None or samples.state or repeats(samples.groups).max() == 1
    return Content(samples.sizes, keys, None if apart else samples.groups)


def _sides(content: Content, seed: int, seen: Flags, suspect: Flags, stream: bool) -> tuple[Numbers, Numbers]:
    if stream:
        border = int(np.searchsorted(content.sizes.cumsum(), 0.75 * len(content.keys), side="right"))
        first, last = np.split(np.arange(len(seen)), [min(max(border, 1), len(seen) - 1)])
        return first, last[~seen[last]]
    first, last = divide(content, seed, seen, suspect)
    if not len(last) and not seen.all():  # one sample, over and over
        first, last = divide(replace(content, keys=_numbered(len(content.keys))), seed, seen, suspect)
    return first[np.argsort(~seen[first], kind="stable")], last


def _choose(
    samples: SampleSet, content: Content, usable: Flags, seen: Seen, seed: int, caps: tuple[int, int]
) -> list[list[int]]:
    """The units to calibrate on and to hold out. Which side a unit is on does not depend on `caps`."""
    room = max(_PART_BYTES // max(samples.sample_bytes, 1), _FEW_SAMPLES)
    numbers, content, most = np.flatnonzero(usable), content.of(usable), [min(cap, room) for cap in caps]
    while True:
        known = seen.known[usable]
        first, last = _sides(content, seed, known, seen.suspect[usable], bool(samples.state))
        if not samples.state and content.sizes[first[known[first]]].sum() > 0.75 * most[0]:
            # Plans are tried on the others, so those that were seen must not fill the cap.
            first = np.append(capped(content, first[known[first]], most[0] // 2), first[~known[first]])
        parts = [numbers[capped(content, *each)].tolist() for each in zip((first, last), most, strict=True)]
        if not seen.recognise(parts[0] + parts[1]):
            return parts


def _share_samples(first: Content, last: Content) -> bool:
    return bool(np.isin(last.keys, first.keys).any())


def _flaws(
    content: Content, first: Content, last: Content, seen: Seen, total: int, stream: bool
) -> Iterator[str]:
    """What the user should know about how well the held-out part stands for new data."""
    for name in seen.unsure:
        yield (
            f"{name} knows its samples only by their places in other data. If this is that data, edited, "
            "it may have seen held-out samples, so no search goes under 8 bits. Run `bitwright calibrate` "
            "again."
        )
    if 8 * (rest := int(content.sizes[~seen.known].sum())) < total and seen.known.any():
        yield f"The calibration saw all but {rest:,} of the samples, so few are held out. Add new ones."
    if stream:
        return
    if _share_samples(first, last):
        yield (
            "The samples are all alike, so the held-out ones show nothing about others, and no search goes "
            "under 8 bits. Give varied data."
        )
    elif 2 * (distinct := len(np.unique(last.keys))) <= len(last.keys) and last.sizes.max() == 1:
        yield (
            f"The {len(last.keys):,} held-out samples are copies of only {distinct:,}, so the drop is less "
            "certain than it looks. Give more varied data."
        )
    if first.groups is not None and last.groups is not None and np.isin(last.groups, first.groups).any():
        yield "Not every query could be kept on one side of the split. Give more queries."


@contextmanager
def open_data(
    source: Any,
    signature: Signature,
    data_options: DataOptions,
    seed: int,
    saved: Sequence[Observed] = (),
    /,
    *,
    max_calibration: int = 512,
    max_held_out: int = 1024,
) -> Iterator[Split]:
    """Hold out a quarter, with nothing that `saved` calibrations saw. Only a stream keeps its order."""
    if seed < 0:
        raise InputError(f"The seed is {seed}. It must not be negative.")
    if not signature.inputs:
        raise InputError("The model has no inputs, so there is nothing to calibrate it on.")
    name, enough = data_name(source), max(4 * max_held_out, math.ceil(max_calibration / 0.75))
    with open_scratch() as scratch:
        with open_scratch() as copies:
            samples = open_samples(source, signature, data_options, enough, copies)
            usable, given = _usable(name, samples), _content(samples)
            content = given.untangled()
            seen = Seen(saved, samples, content, signature)
            parts = _choose(samples, content, usable, seen, seed, (max_calibration, max_held_out))
            if not parts[1]:
                raise InputError(
                    f"{name} has nothing to hold out that the calibration has not seen. Add new samples, or "
                    "run `bitwright calibrate` on this data."
                )
            wanted, units, buckets = sorted(parts[0] + parts[1]), scratch.cache(), {}
            for number, unit in samples.fetch(wanted):
                size = samples.fixed_batch or _batch_size(unit, signature, data_options)
                units[number], buckets[number] = unit, (unit.bucket, 1 if unit.bucket is None else size)
        groups, notes = [_grouped(part, buckets, samples.fixed_batch) for part in parts], list(samples.notes)
        if not all(groups):
            reason = " ".join(notes[-1:])
            raise InputError(f"Too few samples in {name} are usable to fill two batches. {reason}")
        ends, not_finite = np.cumsum(samples.sizes), int(samples.sizes[list(samples.not_finite)].sum())

        def load(group: list[int]) -> Batch:
            members = [units[number] for number in group]
            inputs = complete(signature, samples.collate([unit.inputs for unit in members]))
            for key, x in inputs.items():  # as ONNX Runtime takes them
                inputs[key] = np.require(x, np.dtype(object) if x.dtype.kind == "U" else x.dtype, ("C", "W"))
            ids = np.concatenate([np.arange(ends[at] - samples.sizes[at], ends[at]) for at in group])
            labels = [unit.label for unit in members if unit.label is not None]
            label = np.concatenate(labels) if len(labels) == len(group) else None
            queries = None if content.groups is None else content.groups[ids]
            return Batch(inputs, ids, label, find_mask(inputs), queries)

        def keys(batches: Sequence[Batch]) -> tuple[int, ...] | None:
            return None if samples.keys is None else keys_of(batches, given, signature)

        def sample_keys(batches: Sequence[Batch]) -> list[int]:
            return [key for batch in batches for key in given.keys[batch.ids].tolist()]

        def ending_with(ids: Collection[int]) -> Sequence[Batch]:
            sides = ([at for at in parts[0] if (ends[at] - 1 in ids) == last] for last in (False, True))
            first, last = (_grouped(side, buckets, samples.fixed_batch) for side in sides)
            return _LazyBatches(first + last if first and last else groups[0], load)

        skipped = not_finite + len(wanted) - len(buckets)
        if not_finite:
            reason = "for values that are not finite (NaN or infinite)"
            notes.append(f"Skipped {not_finite:,} of {ends[-1]:,} samples {reason}.")
        if (total := int(ends[-1]) - skipped) < _FEW_SAMPLES:
            advice = "A few hundred are better."
            notes.append(f"There are only {total} samples, so the drop is uncertain. {advice}")
        first, last = (content.of(np.isin(np.arange(len(content.sizes)), part)) for part in parts)
        notes += _flaws(content, first, last, seen, total, bool(samples.state))
        for note in notes:
            warn(note)
        calibration, held_out = (_LazyBatches(part, load) for part in groups)
        resolved = replace(data_options, state=samples.state).filled(length_limit=samples.length_limit)
        known = frozenset(np.flatnonzero(np.repeat(seen.known, samples.sizes)).tolist())
        yield Split(
            calibration,
            held_out,
            total,
            skipped,
            samples.fingerprint,
            tuple(notes),
            resolved,
            keys,
            known,
            ending_with,
            sample_keys,
            is_independent=not seen.unsure and (bool(samples.state) or not _share_samples(first, last)),
        )
