"""Splits the user's data, by a seed, into a part to calibrate on and a part held out."""

import math
import warnings
from collections.abc import Hashable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from bitwright.data.kinds import open_pool
from bitwright.data.pool import Pool
from bitwright.data.roles import complete, find_mask, fixed, token_input, vocabulary
from bitwright.data.spool import Slot, Spool
from bitwright.errors import BitwrightWarning, InputError
from bitwright.records.batch import Batch
from bitwright.records.reading import Reading, StatePairs
from bitwright.records.signature import Signature

LEAST_SAMPLES = 4
_FEW_SAMPLES = 32
_PART_BYTES = 1 << 30


@dataclass(frozen=True, eq=False)
class Split:
    calibration: Sequence[Batch]
    held_out: Sequence[Batch]
    total: int
    """Usable samples in the data, of which the two parts may hold only some."""
    skipped: int
    fingerprint: str
    """A digest of the data, whatever the seed."""
    notes: tuple[str, ...]
    reading: Reading
    """The options with the state resolved: what the metric should be chosen by."""

    @property
    def state(self) -> StatePairs:
        return self.reading.state_pairs


@dataclass(frozen=True, eq=False)
class _Parked:
    inputs: dict[str, Slot]
    label: Slot | None
    ids: range
    kind: Hashable | None


@dataclass(frozen=True, eq=False)
class _Batches(Sequence[Batch]):
    """Batches that are read from the spool each time they are asked for."""

    groups: list[list[_Parked]]
    spool: Spool
    pool: Pool
    signature: Signature

    def __len__(self) -> int:
        return len(self.groups)

    @overload
    def __getitem__(self, index: int) -> Batch: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Batch]: ...
    def __getitem__(self, index: int | slice) -> Batch | Sequence[Batch]:
        if isinstance(index, slice):
            return replace(self, groups=self.groups[index])
        group = self.groups[index]
        joined = self.pool.join([self.spool.get_all(unit.inputs) for unit in group])
        inputs = complete(self.signature, joined)
        inputs = {name: x.astype(object) if x.dtype.kind == "U" else x for name, x in inputs.items()}
        labels = [self.spool.get(unit.label) for unit in group if unit.label is not None]
        ids = np.array([place for unit in group for place in unit.ids], np.int64)
        label = np.concatenate(labels) if len(labels) == len(group) else None
        return Batch(inputs, ids, label, find_mask(inputs))


def _batch_size(unit: _Parked, signature: Signature, reading: Reading) -> int:
    if reading.samples_per_run:
        return reading.samples_per_run
    if all(fixed(spec, 0) == 1 for spec in signature.outputs):
        return 1  # the model was traced with one sample, whatever its inputs claim
    values = sum(math.prod(slot.shape) for slot in unit.inputs.values())
    tokens = token_input(signature)
    if tokens and tokens.name in unit.inputs:
        values = max(values, math.prod(unit.inputs[tokens.name].shape) * (vocabulary(signature) or 0) // 16)
    return next(size for most, size in ((64e3, 8), (250e3, 4), (800e3, 2), (math.inf, 1)) if values <= most)


def _grouped(
    units: Sequence[_Parked], exact: int | None, signature: Signature, reading: Reading
) -> list[list[_Parked]]:
    """Join units of one kind, keeping the batches in the order of their first members."""
    groups: list[list[_Parked]] = []
    filling: dict[Hashable, tuple[list[_Parked], int]] = {}
    for unit in units:
        size = 1 if unit.kind is None else exact or _batch_size(unit, signature, reading)
        group, room = filling.get(unit.kind, ([], 0))
        if len(group) >= min(room, size):
            group, room = [], size
            groups.append(group)
        group.append(unit)
        filling[unit.kind] = group, min(room, size)
    return [group for group in groups if exact in (None, len(group))]


def _choose(pool: Pool, seed: int, most: tuple[int, int]) -> list[list[int]]:
    """The units to calibrate on and to hold out. Which side a unit is on does not depend on `most`."""
    order: NDArray[np.int64] = np.delete(np.arange(len(pool.sizes)), np.array(pool.unusable, np.int64))
    samples, skipped = int(pool.sizes[order].sum()), int(pool.sizes[list(pool.unusable)].sum())
    if not samples and not skipped:
        raise InputError(f"{pool.name} is empty: it has no samples. Give a few hundred typical inputs.")
    if skipped >= samples:
        raise InputError(
            f"{skipped:,} of the {samples + skipped:,} samples in {pool.name} have values that are not "
            "finite (NaN, infinite, or too large for the model's type). Check how the data was made."
        )
    if samples < LEAST_SAMPLES or len(order) < 2:
        raise InputError(
            f"{pool.name} has too few samples ({samples} in {len(order)} separate runs): some must be held "
            f"out to verify the result. Give at least {LEAST_SAMPLES}, and better a few hundred."
        )
    if not pool.state:
        order = np.random.default_rng(seed).permutation(order)
    border = int(np.searchsorted(np.cumsum(pool.sizes[order]), 0.75 * samples, side="right"))
    parts = np.split(order, [min(max(border, 1), len(order) - 1)])
    return [
        part[: np.searchsorted(np.cumsum(pool.sizes[part]), cap) + 1].tolist()
        for part, cap in zip(parts, most, strict=True)
    ]


@contextmanager
def open_data(
    source: Any,
    signature: Signature,
    reading: Reading,
    seed: int,
    *,
    max_calibration: int = 512,
    max_held_out: int = 1024,
) -> Iterator[Split]:
    """Hold out a quarter. Both parts are shuffled, unless they are the steps of a stream."""
    if seed < 0:
        raise InputError(f"The seed is {seed}. It must not be negative.")
    if not signature.inputs:
        raise InputError("The model has no inputs, so there is nothing to calibrate it on.")
    enough = max(4 * max_held_out, math.ceil(max_calibration / 0.75))
    with closing(Spool()) as spool:
        with open_pool(source, signature, reading, enough) as pool:
            room = max(_PART_BYTES // max(pool.sample_bytes, 1), _FEW_SAMPLES)
            parts = _choose(pool, seed, (min(max_calibration, room), min(max_held_out, room)))
            wanted, ends = sorted(parts[0] + parts[1]), np.cumsum(pool.sizes)
            parked = {}
            for number, unit in pool.fetch(wanted):
                ids = range(ends[number] - pool.sizes[number], ends[number])
                label = None if unit.label is None else spool.put(unit.label)
                parked[number] = _Parked(spool.put_all(unit.inputs), label, ids, unit.kind)
        groups = [
            _grouped([parked[n] for n in part if n in parked], pool.batch, signature, reading)
            for part in parts
        ]
        if not all(groups):
            raise InputError(
                f"Too few samples in {pool.name} are usable to fill two batches. {' '.join(pool.notes[-1:])}"
            )
        not_finite = int(pool.sizes[list(pool.unusable)].sum())
        skipped = not_finite + len(wanted) - len(parked)
        total, notes = int(ends[-1]) - skipped, list(pool.notes)
        if not_finite:
            notes.append(
                f"Skipped {not_finite:,} of {total + skipped:,} samples for values that are not finite "
                "(NaN or infinite)."
            )
        if total < _FEW_SAMPLES:
            notes.append(
                f"There are only {total} samples, so the drop is uncertain. A few hundred are better."
            )
        for note in notes:
            warnings.warn(note, BitwrightWarning, stacklevel=3)
        calibration, held_out = (_Batches(part, spool, pool, signature) for part in groups)
        resolved = replace(reading, state=pool.state)
        yield Split(calibration, held_out, total, skipped, pool.fingerprint, tuple(notes), resolved)
