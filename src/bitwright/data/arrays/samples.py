"""Samples from arrays: one pass to check them all, and one to fetch those that were chosen."""

import hashlib
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import NamedTuple, Protocol

import numpy as np

from bitwright.data.arrays.casts import cast, usable_values
from bitwright.data.arrays.keys import first_text_keys, group_name, query_keys, sample_keys
from bitwright.data.arrays.layout import ArrayLayout, NoAxis, SampleAxis, batch_axis, find_layout
from bitwright.data.arrays.matching import by_input, missing_input
from bitwright.data.arrays.named import NamedArrays, Rows, whole
from bitwright.data.roles import token_input, zeros
from bitwright.data.samples import Flags, Keys, SampleSet, Unit
from bitwright.data.state import recorded_state, resolve_state
from bitwright.records import Array, DataOptions, Signature, StatePairs, Tensors
from bitwright.support.errors import InputError
from bitwright.support.events import assume
from bitwright.support.npz import MAX_READ_BYTES, StoredArray

# More samples are refused, since the keys of all are kept in memory.
MAX_SAMPLES = 100_000_000
# The bytes that are checked at once. By hand: memory against the cost of each read.
_WINDOW_BYTES = 4 << 20

Read = Callable[[], Iterable[NamedArrays]]
"""Gives the files or batches of the data, from the top each time that it is called."""


class _Digest(Protocol):
    def update(self, content: bytes, /) -> None: ...

    def hexdigest(self) -> str: ...


class _Part(NamedTuple):
    """What the first pass found in one file or batch."""

    unit_size: int
    is_finite: Flags  # [units]
    keys: Keys  # [samples]
    groups: Keys  # [samples]


@dataclass
class _Survey:
    """What the first pass has found in all files or batches so far."""

    parts: list[_Part] = field(default_factory=list)
    digests: Mapping[str, _Digest] = field(default_factory=lambda: defaultdict(hashlib.sha256))
    """Of each input's values."""
    strays: dict[int, InputError | None] = field(default_factory=dict)
    """By place, the files or batches that hold none of the inputs, and what each lacks."""
    sample_count: int = 0
    total_bytes: int = 0
    left_over: int = 0
    """The samples that do not fill a fixed batch."""
    grouped_by: str = ""
    """What groups the samples into queries, if anything does."""
    unused_ids: str = ""
    """An array of query ids that could not be used, if there is one."""

    def fingerprint(self, unit_count: int) -> str:
        digests = [(name, digest.hexdigest()) for name, digest in sorted(self.digests.items())]
        return hashlib.sha256(repr([unit_count, *digests]).encode()).hexdigest()


def _joined_keys(parts: Iterable[Keys]) -> Keys:
    return np.concatenate([np.zeros(0, np.uint64), *parts])


def _checked_labels(labels: Rows | None, count: int, where: str) -> Rows | None:
    """The labels as [samples, ...]. A lone sample's may come without that axis."""
    if labels is None or not count or labels.shape[:1] == (count,):
        return labels
    if count == 1:
        return whole(labels)[np.newaxis]
    raise InputError(
        f"The labels in {where} have the shape {list(labels.shape)}, and there are "
        f"{count:,} samples. Give one label for each sample, or none."
    )


class ArrayReader:
    """Reads one set of data. Its first arrays settle the state, and which optional inputs the data gives."""

    def __init__(self, signature: Signature, data_options: DataOptions) -> None:
        self._signature = signature
        self._asked_state = data_options.state_pairs
        self._specs = {spec.name: spec for spec in (*signature.inputs, *signature.optional)}
        self._state: StatePairs | None = None
        self._batch_axes: dict[str, SampleAxis] = {}

    def count(self, named: NamedArrays) -> int:
        """Count the samples in one file or batch.

        Raises:
            InputError: If its arrays do not fit the model.
        """
        layout, _ = self._layout(named)
        return layout.count

    def samples(self, name: str, read: Read) -> SampleSet:
        """Check all the data once, and return its samples.

        Args:
            name: What messages call the data.
            read: Gives its files or batches. It is called again to fetch the chosen units.

        Raises:
            InputError: If the arrays do not fit the model, or there are too many samples.
        """
        survey = self._survey(name, read)
        notes = list(self._notes(survey))
        unit_counts = [len(part.is_finite) for part in survey.parts]
        unit_sizes = np.array([part.unit_size for part in survey.parts], np.int64)
        sizes = np.repeat(unit_sizes, np.array(unit_counts, np.int64))
        is_finite = np.concatenate([np.ones(0, bool), *(part.is_finite for part in survey.parts)])
        groups = _joined_keys(part.groups for part in survey.parts)
        has_queries = bool(survey.grouped_by) and len(np.unique(groups)) < len(groups)
        if has_queries:
            assume("queries", f"samples are grouped by {survey.grouped_by}")
        return SampleSet(
            sizes=sizes,
            fingerprint=survey.fingerprint(len(sizes)),
            fetch=partial(self._fetch, read, set(survey.strays), [0, *accumulate(unit_counts)]),
            collate=self._collate,
            notes=notes,
            sample_bytes=survey.total_bytes // max(survey.sample_count, 1),
            not_finite=np.flatnonzero(~is_finite).tolist(),
            state=self._state or (),
            keys=_joined_keys(part.keys for part in survey.parts),
            groups=groups if has_queries else None,
        )

    def _layout(self, named: NamedArrays) -> tuple[ArrayLayout, Rows | None]:
        """How one file or batch falls into units, and its labels."""
        if self._state is None:
            self._signature = self._signature.taking(named.arrays)
        arrays, labels = by_input(named.arrays, self._signature)
        for rows in (*arrays.values(), labels):
            if isinstance(rows, StoredArray) and rows.dtype.hasobject:
                rows.whole()  # refuses, which comes before any complaint about its shape
        if self._state is None:
            self._state = resolve_state(self._signature, self._asked_state, arrays)
        carried = [name for _, name in self._state]
        error = missing_input(self._signature, named, carried)
        if error:
            raise error
        if set(arrays) <= set(carried):
            raise InputError(f"{named.where} holds nothing but state. Add the model's other inputs.")
        layout = find_layout(arrays, self._signature, named.where, named.is_batch, carried)
        if layout.unit_bytes > MAX_READ_BYTES:
            raise InputError(f"One sample in {named.where} is over the limit of {MAX_READ_BYTES:,} bytes.")
        return layout, _checked_labels(labels, layout.count, named.where)

    def _survey(self, name: str, read: Read) -> _Survey:
        survey = _Survey()
        for place, named in enumerate(read()):
            inputs, _ = by_input(named.arrays, self._signature)
            if named.is_batch and not inputs:
                survey.strays[place] = missing_input(self._signature, named, ())
                continue
            layout, _ = self._layout(named)
            survey.sample_count += layout.count
            if survey.sample_count > MAX_SAMPLES:
                raise InputError(f"{name} has over {MAX_SAMPLES:,} samples. Give a part of them.")
            survey.parts.append(self._survey_part(named, layout, survey))
            survey.total_bytes += layout.unit_bytes * layout.units
            survey.left_over += layout.count - layout.units * layout.unit_size
        stray_error = next(iter(survey.strays.values()), None)
        if stray_error and not survey.parts:
            raise stray_error
        return survey

    def _survey_part(self, named: NamedArrays, layout: ArrayLayout, survey: _Survey) -> _Part:
        token_spec = token_input(self._signature)
        token_name = token_spec.name if token_spec else None
        is_finite = np.ones(layout.units, bool)
        keys_by_window = []
        groups_by_window = []
        for arrays in self._windows(layout, named.where, survey.digests, is_finite):
            window_keys = sample_keys(arrays)
            keys_by_window.append(window_keys)
            groups_by_window.append(first_text_keys(arrays, token_name, window_keys))
        keys = _joined_keys(keys_by_window)
        groups = _joined_keys(groups_by_window)
        if (keys != groups).any():
            survey.grouped_by = "the first text of each pair"

        name = group_name(named, self._specs)
        if name and len(keys):
            given_groups = query_keys(named.arrays[name], layout.count, keys)
            if given_groups is None:
                survey.unused_ids = f"{name!r} in {named.where}"
            else:
                groups = given_groups
                survey.grouped_by = f"{name!r} in the data"
        return _Part(layout.unit_size, is_finite, keys, groups)

    def _windows(
        self, layout: ArrayLayout, where: str, digests: Mapping[str, _Digest], is_finite: Flags
    ) -> Iterator[dict[str, Array]]:
        """Yield the inputs as [samples, ...] in the model's types, a few megabytes at a time.

        On the way, add them to the `digests`, and clear the flags in `is_finite` of the [units] that are not.
        """
        units_per_window = max(_WINDOW_BYTES // max(layout.unit_bytes, 1), 1)
        arrays = {}
        for start in range(0, layout.units, units_per_window):
            stop = min(start + units_per_window, layout.units)
            for name, axis in layout.axes.items():
                serves_all_units = axis in (NoAxis.SHARED, NoAxis.SINGLE)
                if serves_all_units and start > 0:
                    continue
                given = layout.read(name, start, stop)
                arrays[name] = cast(given, self._specs[name], where)
                digests[name].update(arrays[name].tobytes())
                usable = usable_values(given, arrays[name], self._specs[name])
                if usable is None:
                    continue
                if serves_all_units:
                    is_finite &= usable.all()
                    continue
                if isinstance(axis, int):
                    usable = np.moveaxis(usable, axis, 0)
                is_finite[start:stop] &= usable.reshape(stop - start, -1).all(axis=1)
            yield layout.by_sample(arrays, (stop - start) * layout.unit_size)

    def _notes(self, survey: _Survey) -> Iterator[str]:
        stray_error = next(iter(survey.strays.values()), None)
        if stray_error:
            yield f"Passed over {len(survey.strays):,} of the files or batches. {stray_error}"
        if survey.left_over:
            yield f"Left out {survey.left_over:,} samples that do not fill the model's fixed batch."
        if survey.unused_ids:
            yield (
                f"{survey.unused_ids} is not a number or a string for each sample, so it does not group the "
                "samples into queries."
            )
        recorded = recorded_state(self._signature)
        if recorded and not self._state:
            flags = " ".join(f"--state {output}={name}" for output, name in recorded)
            yield (
                "The data supplies the model's state, so errors build up only in the stress samples. "
                f"If the samples are the steps of a stream, add {flags}."
            )

    def _fetch(
        self, read: Read, strays: set[int], starts: Sequence[int], numbers: Sequence[int]
    ) -> Iterator[tuple[int, Unit]]:
        """`starts` has the number of each part's first unit, and then the number of units in all."""
        parts = (named for place, named in enumerate(read()) if place not in strays)
        for named, start, stop in zip(parts, starts, starts[1:], strict=False):
            chosen = numbers[bisect_left(numbers, start) : bisect_left(numbers, stop)]
            if not chosen:
                continue
            layout, labels = self._layout(named)
            for number in chosen:
                yield number, self._unit(layout, labels, number - start, named.where)

    def _first_state(self, inputs: Tensors) -> dict[str, Array]:
        """Zeros for the state that a step lacks, for as many streams as its first input holds."""
        lacking = [name for _, name in self._state or () if name not in inputs]
        if not lacking:
            return {}
        first_name, first_input = next(iter(inputs.items()))
        axis = batch_axis(self._signature, self._specs[first_name]) or 0
        streams = first_input.shape[axis] if first_input.ndim else 1
        return {name: zeros(self._specs[name], streams) for name in lacking}

    def _unit(self, layout: ArrayLayout, labels: Rows | None, number: int, where: str) -> Unit:
        inputs = {name: cast(layout.unit(name, number), self._specs[name], where) for name in layout.arrays}
        inputs |= self._first_state(inputs)
        label = None
        if labels is not None:
            label = labels[number * layout.unit_size : (number + 1) * layout.unit_size]
        if not layout.joinable:
            return Unit(inputs, label)
        self._batch_axes.update(layout.axes)
        shapes = tuple((name, array.shape) for name, array in inputs.items())
        label_shape = None if label is None else label.shape
        return Unit(inputs, label, bucket=(shapes, label_shape))

    def _collate(self, units: Sequence[Tensors]) -> Tensors:
        batch = dict(units[0])
        if len(units) == 1:
            return batch
        for name in batch:
            axis = self._batch_axes[name]
            if axis is NoAxis.SHARED:
                continue
            joined_axis = axis if isinstance(axis, int) else 0
            batch[name] = np.concatenate([unit[name] for unit in units], joined_axis)
        return batch
