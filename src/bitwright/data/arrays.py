"""A pool of samples from arrays: one pass to check them all, and one to fetch those that were chosen."""

import hashlib
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from bitwright.data.casts import cast, finite
from bitwright.data.layout import Cut, Held, Rows, batch_axis, by_input, plan_cut, require, whole
from bitwright.data.pieces import Piece, Pieces
from bitwright.data.pool import Pool, Unit
from bitwright.data.state import recorded_state, resolve_state, zero_state
from bitwright.errors import InputError
from bitwright.npz import MAX_READ_BYTES, StoredArray
from bitwright.records.batch import Array, Tensors
from bitwright.records.reading import Reading, StatePairs
from bitwright.records.signature import Signature

MAX_SAMPLES = 100_000_000
_WINDOW_BYTES = 4 << 20


class ArrayReader:
    def __init__(self, signature: Signature, reading: Reading) -> None:
        self._signature, self._asked = signature, reading.state_pairs
        self._specs = {spec.name: spec for spec in signature.inputs}
        self._state: StatePairs | None = None
        self._axes: dict[str, int | Held] = {}

    def _cut(self, piece: Piece) -> tuple[Cut, Rows | None]:
        arrays, label = by_input(piece.arrays, self._signature)
        for rows in (*arrays.values(), label):
            if isinstance(rows, StoredArray) and rows.dtype.hasobject:
                rows.whole()  # refuses, which comes before any complaint about its shape
        if self._state is None:
            self._state = resolve_state(self._signature, self._asked, arrays)
        carried = [name for _, name in self._state]
        require(self._signature, arrays, carried, piece.where, piece.arrays)
        if set(arrays) <= set(carried):
            raise InputError(f"{piece.where} holds nothing but state. Add the model's other inputs.")
        cut = plan_cut(arrays, self._signature, piece.where, ready=piece.ready, carried=carried)
        if cut.unit_bytes > MAX_READ_BYTES:
            raise InputError(f"One sample in {piece.where} is over the limit of {MAX_READ_BYTES:,} bytes.")
        if label is not None and cut.count == 1 and label.shape[:1] != (1,):
            label = whole(label)[np.newaxis]
        if label is not None and cut.count and label.shape[:1] != (cut.count,):
            raise InputError(
                f"The labels in {piece.where} have the shape {list(label.shape)}, and there are "
                f"{cut.count:,} samples. Give one label for each sample, or none."
            )
        return cut, label

    def count(self, piece: Piece) -> int:
        return self._cut(piece)[0].count

    def _check(self, cut: Cut, where: str, digests: dict[str, "hashlib._Hash"]) -> NDArray[np.bool_]:
        """Which units are finite."""
        good = np.ones(cut.units, bool)
        window = max(_WINDOW_BYTES // max(cut.unit_bytes, 1), 1)
        for name, held in cut.held.items():
            once = held in (Held.SHARED, Held.BARE)
            for first in range(0, min(cut.units, 1) if once else cut.units, window):
                last = cut.units if once else min(first + window, cut.units)
                raw = cut.read(name, first, last)
                array = cast(raw, self._specs[name], where)
                digests.setdefault(name, hashlib.sha256()).update(array.tobytes())
                if (flags := finite(raw, array, name)) is not None:
                    flags = np.moveaxis(flags, held, 0) if isinstance(held, int) else flags
                    good[first:last] &= flags.reshape(1 if once else last - first, -1).all(axis=1)
        return good

    def _unit(self, cut: Cut, label: Rows | None, number: int, where: str) -> Unit:
        inputs = {name: cast(cut.unit(name, number), self._specs[name], where) for name in cut.arrays}
        lead, array = next(iter(inputs.items()))
        for _, name in self._state or ():
            if name not in inputs:
                streams = (
                    array.shape[batch_axis(self._signature, self._specs[lead]) or 0] if array.ndim else 1
                )
                inputs[name] = zero_state(self._specs[name], streams)
        labels = None if label is None else label[number * cut.step : (number + 1) * cut.step]
        if not cut.joinable:
            return Unit(inputs, labels)
        self._axes.update(cut.held)
        shapes = tuple((name, array.shape) for name, array in inputs.items())
        return Unit(inputs, labels, (shapes, None if labels is None else labels.shape))

    def _join(self, units: Sequence[Tensors]) -> Tensors:
        if len(units) == 1:
            return units[0]
        joined: dict[str, Array] = dict(units[0])
        for name in joined:
            if (held := self._axes[name]) is not Held.SHARED:
                axis = held if isinstance(held, int) else 0
                joined[name] = np.concatenate([unit[name] for unit in units], axis)
        return joined

    def pool(self, name: str, pieces: Pieces) -> Pool:
        digests: dict[str, hashlib._Hash] = {}
        good, steps, notes, left_over, samples = [], [], [], 0, 0
        weight = 0
        strays: list[InputError] = []
        passed: set[int] = set()
        for place, piece in enumerate(pieces()):
            if piece.ready and not by_input(piece.arrays, self._signature)[0]:
                try:
                    require(self._signature, (), (), piece.where, piece.arrays)
                except InputError as error:
                    strays = strays or [error]
                passed.add(place)
                continue
            cut, _ = self._cut(piece)
            if (samples := samples + cut.count) > MAX_SAMPLES:
                raise InputError(f"{name} has over {MAX_SAMPLES:,} samples. Give a part of them.")
            good.append(self._check(cut, piece.where, digests))
            steps.append(cut.step)
            weight += cut.unit_bytes * cut.units
            left_over += cut.count - cut.units * cut.step
        if strays and not good:
            raise strays[0]
        if strays:
            notes.append(f"Passed over {len(passed):,} of the files or batches. {strays[0]}")
        if left_over:
            notes.append(f"Left out {left_over:,} samples that do not fill the model's fixed batch.")
        if not self._state and (pairs := recorded_state(self._signature)):
            flags = " ".join(f"--state {output}={state}" for output, state in pairs)
            notes.append(
                "The data supplies the model's state, so errors cannot build up from step to step. "
                f"If the samples are the steps of a stream, add {flags}."
            )
        starts = [0, *accumulate(map(len, good))]

        def fetch(numbers: Sequence[int]) -> Iterator[tuple[int, Unit]]:
            used = (piece for place, piece in enumerate(pieces()) if place not in passed)
            for piece, start, stop in zip(used, starts, starts[1:], strict=False):
                if chosen := numbers[bisect_left(numbers, start) : bisect_left(numbers, stop)]:
                    cut, label = self._cut(piece)
                    for number in chosen:
                        yield number, self._unit(cut, label, number - start, piece.where)

        sizes = np.repeat(np.array(steps, np.int64), np.diff(starts))
        unusable = np.flatnonzero(~np.concatenate([np.ones(0, bool), *good])).tolist()
        summary = repr([len(sizes), *((key, digest.hexdigest()) for key, digest in sorted(digests.items()))])
        fingerprint = hashlib.sha256(summary.encode()).hexdigest()
        state, each = self._state or (), weight // max(samples, 1)
        return Pool(name, sizes, fingerprint, fetch, self._join, unusable, state, notes, each)
