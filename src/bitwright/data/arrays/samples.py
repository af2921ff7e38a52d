"""Samples from arrays: one pass to check them all, and one to fetch those that were chosen."""

import hashlib
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bitwright.data.arrays.casts import cast, finite
from bitwright.data.arrays.keys import first_segments, group_name, named_groups, sample_keys
from bitwright.data.arrays.layout import ArrayLayout, NoAxis, batch_axis, by_input, find_layout, missing_input
from bitwright.data.arrays.named import NamedArrays, Rows, whole
from bitwright.data.roles import token_input, zeros
from bitwright.data.samples import Keys, SampleSet, Unit
from bitwright.data.state import recorded_state, resolve_state
from bitwright.records import Array, DataOptions, Signature, StatePairs, Tensors
from bitwright.support.errors import InputError
from bitwright.support.events import assume
from bitwright.support.npz import MAX_READ_BYTES, StoredArray

MAX_SAMPLES = 100_000_000
_WINDOW_BYTES = 4 << 20  # checked at once. By hand: memory against the cost of each read
_NO_KEYS = np.zeros(0, np.uint64)


class ArrayReader:
    def __init__(self, signature: Signature, data_options: DataOptions) -> None:
        self._signature, self._asked = signature, data_options.state_pairs
        self._specs = {spec.name: spec for spec in (*signature.inputs, *signature.optional)}
        self._state: StatePairs | None = None
        self._axes: dict[str, int | NoAxis] = {}
        self._grouped_by = self._unused_ids = ""

    def _layout(self, named: NamedArrays) -> tuple[ArrayLayout, Rows | None]:
        if self._state is None:  # the first arrays settle which defaults the data overrides
            self._signature = self._signature.taking(named.arrays)
        arrays, label = by_input(named.arrays, self._signature)
        for rows in (*arrays.values(), label):
            if isinstance(rows, StoredArray) and rows.dtype.hasobject:
                rows.whole()  # refuses, which comes before any complaint about its shape
        if self._state is None:
            self._state = resolve_state(self._signature, self._asked, arrays)
        carried = [name for _, name in self._state]
        if error := missing_input(self._signature, named, carried):
            raise error
        if set(arrays) <= set(carried):
            raise InputError(f"{named.where} holds nothing but state. Add the model's other inputs.")
        layout = find_layout(arrays, self._signature, named.where, named.is_batch, carried)
        if layout.unit_bytes > MAX_READ_BYTES:
            raise InputError(f"One sample in {named.where} is over the limit of {MAX_READ_BYTES:,} bytes.")
        if label is not None and layout.count == 1 and label.shape[:1] != (1,):
            label = whole(label)[np.newaxis]
        if label is not None and layout.count and label.shape[:1] != (layout.count,):
            raise InputError(
                f"The labels in {named.where} have the shape {list(label.shape)}, and there are "
                f"{layout.count:,} samples. Give one label for each sample, or none."
            )
        return layout, label

    def count(self, named: NamedArrays) -> int:
        return self._layout(named)[0].count

    def _check(
        self, layout: ArrayLayout, where: str, digests: Mapping[str, Any]
    ) -> Iterator[tuple[NDArray[np.bool_], dict[str, Array]]]:
        """For each window: which [units] are finite, and the [samples, ...]. Adds these to the digests."""
        window = max(_WINDOW_BYTES // max(layout.unit_bytes, 1), 1)
        parts, sound = {}, np.ones(layout.units, bool)
        for first in range(0, layout.units, window):
            last = min(first + window, layout.units)
            for name, axis in layout.axes.items():
                if (once := axis in (NoAxis.SHARED, NoAxis.SINGLE)) and first:
                    continue
                raw = layout.read(name, first, last)
                parts[name] = array = cast(raw, self._specs[name], where)
                digests[name].update(array.tobytes())
                if (flags := finite(raw, array, self._specs[name])) is not None:
                    flags = np.moveaxis(flags, axis, 0) if isinstance(axis, int) else flags
                    each = flags.reshape(1 if once else last - first, -1).all(axis=1)
                    sound[first : None if once else last] &= each
            yield sound[first:last], layout.by_sample(parts, (last - first) * layout.step)

    def _survey(
        self, named: NamedArrays, layout: ArrayLayout, digests: Mapping[str, Any]
    ) -> tuple[NDArray[np.bool_], Keys, Keys]:
        """Which [units] are finite, and the keys and groups of the [samples]."""
        good, keyed, paired = [np.ones(0, bool)], [_NO_KEYS], [_NO_KEYS]
        tokens = token_input(self._signature)
        for sound, arrays in self._check(layout, named.where, digests):
            good.append(sound)
            keyed.append(sample_keys(arrays))
            paired.append(first_segments(arrays, tokens.name if tokens else "", keyed[-1]))
        keys, groups = np.concatenate(keyed), np.concatenate(paired)
        if (keys != groups).any():
            self._grouped_by = "the first text of each pair"
        if (name := group_name(named, self._specs)) and len(keys):
            if (given := named_groups(named, name, layout.count, keys)) is None:
                self._unused_ids = f"{name!r} in {named.where}"
            else:
                groups, self._grouped_by = given, f"{name!r} in the data"
        return np.concatenate(good), keys, groups

    def _unit(self, layout: ArrayLayout, label: Rows | None, number: int, where: str) -> Unit:
        inputs = {name: cast(layout.unit(name, number), self._specs[name], where) for name in layout.arrays}
        lead, array = next(iter(inputs.items()))
        for name in [name for _, name in self._state or () if name not in inputs]:
            streams = array.shape[batch_axis(self._signature, self._specs[lead]) or 0] if array.ndim else 1
            inputs[name] = zeros(self._specs[name], streams)
        labels = None if label is None else label[number * layout.step : (number + 1) * layout.step]
        if not layout.joinable:
            return Unit(inputs, labels)
        self._axes.update(layout.axes)
        shapes = tuple((name, array.shape) for name, array in inputs.items())
        return Unit(inputs, labels, (shapes, None if labels is None else labels.shape))

    def _collate(self, units: Sequence[Tensors]) -> Tensors:
        batch: dict[str, Array] = dict(units[0])
        for name in batch if len(units) > 1 else ():
            if (axis := self._axes[name]) is not NoAxis.SHARED:
                batch[name] = np.concatenate([x[name] for x in units], axis if isinstance(axis, int) else 0)
        return batch

    def samples(self, name: str, read: Callable[[], Iterable[NamedArrays]]) -> SampleSet:
        """Each call of `read` starts from the top."""
        digests: Mapping[str, Any] = defaultdict(hashlib.sha256)
        surveys, steps, notes, strays, left_over, samples, size = [], [], [], {}, 0, 0, 0
        for place, named in enumerate(read()):
            if named.is_batch and not by_input(named.arrays, self._signature)[0]:
                strays[place] = missing_input(self._signature, named, ())
                continue
            layout, _ = self._layout(named)
            if (samples := samples + layout.count) > MAX_SAMPLES:
                raise InputError(f"{name} has over {MAX_SAMPLES:,} samples. Give a part of them.")
            surveys.append(self._survey(named, layout, digests))
            steps.append(layout.step)
            size += layout.unit_bytes * layout.units
            left_over += layout.count - layout.units * layout.step
        good = [survey[0] for survey in surveys]
        if error := next(iter(strays.values()), None):
            if not good:
                raise error
            notes.append(f"Passed over {len(strays):,} of the files or batches. {error}")
        if left_over:
            notes.append(f"Left out {left_over:,} samples that do not fill the model's fixed batch.")
        if self._unused_ids:
            notes.append(
                f"{self._unused_ids} is not a number or a string for each sample, so it does not group the "
                "samples into queries."
            )
        if not self._state and (pairs := recorded_state(self._signature)):
            flags = " ".join(f"--state {output}={state}" for output, state in pairs)
            notes.append(
                "The data supplies the model's state, so errors build up only in the stress samples. "
                f"If the samples are the steps of a stream, add {flags}."
            )
        starts = [0, *accumulate(map(len, good))]

        def fetch(numbers: Sequence[int]) -> Iterator[tuple[int, Unit]]:
            used = (named for place, named in enumerate(read()) if place not in strays)
            for named, start, stop in zip(used, starts, starts[1:], strict=False):
                if chosen := numbers[bisect_left(numbers, start) : bisect_left(numbers, stop)]:
                    layout, label = self._layout(named)
                    for number in chosen:
                        yield number, self._unit(layout, label, number - start, named.where)

        sizes = np.repeat(np.array(steps, np.int64), np.diff(starts))
        not_finite = np.flatnonzero(~np.concatenate([np.ones(0, bool), *good])).tolist()
        summary = repr([len(sizes), *((key, digest.hexdigest()) for key, digest in sorted(digests.items()))])
        fingerprint = hashlib.sha256(summary.encode()).hexdigest()
        state, each = self._state or (), size // max(samples, 1)
        keys = np.concatenate([_NO_KEYS, *(survey[1] for survey in surveys)])
        groups = np.concatenate([_NO_KEYS, *(survey[2] for survey in surveys)])
        found = SampleSet(
            sizes, fingerprint, fetch, self._collate, notes, None, each, not_finite, state, keys
        )
        if not self._grouped_by or len(np.unique(groups)) == len(groups):
            return found
        assume("queries", f"samples are grouped by {self._grouped_by}")
        return replace(found, groups=groups)
