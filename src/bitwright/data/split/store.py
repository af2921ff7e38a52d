"""Keeps the chosen units on disk, and puts them together as batches."""

import math
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np

from bitwright.data.roles import complete, find_mask, fixed, token_input, vocabulary
from bitwright.data.samples import SampleSet, Unit
from bitwright.data.split.content import Content
from bitwright.data.split.lazy import LazyBatches
from bitwright.records import Array, Batch, Signature
from bitwright.support.scratch import DiskCache, Scratch

# The most values in a sample, and the batch size up to there. By hand: speed against activations' memory.
_BATCH_SIZES = ((64e3, 8), (250e3, 4), (800e3, 2), (math.inf, 1))
# This many of a language model's logits count as one value of input, since they are its largest tensor.
_LOGITS_PER_VALUE = 16


def _batch_size(unit: Unit, signature: Signature) -> int:
    """How many units like this one to run at once, where neither the model nor the user says."""
    if all(fixed(spec, 0) == 1 for spec in signature.outputs):
        return 1  # the model was traced with one sample, whatever its inputs claim
    values = sum(array.size for array in unit.inputs.values())
    tokens = token_input(signature)
    if tokens and tokens.name in unit.inputs:
        logits = unit.inputs[tokens.name].size * (vocabulary(signature) or 0)
        values = max(values, logits // _LOGITS_PER_VALUE)
    return next(size for most_values, size in _BATCH_SIZES if values <= most_values)


def _as_runtime_input(array: Array) -> Array:
    """ONNX Runtime takes contiguous, writable arrays, with strings as objects."""
    dtype = np.dtype(object) if array.dtype.kind == "U" else array.dtype
    return np.require(array, dtype, ("C", "W"))


@dataclass
class _Group:
    """The units of one batch."""

    capacity: int
    units: list[int] = field(default_factory=list)


class UnitStore:
    """Units that were read once from the user's data, and are read back from scratch for each batch."""

    def __init__(self, samples: SampleSet, content: Content, signature: Signature, scratch: Scratch) -> None:
        self._samples = samples
        self._content = content
        self._signature = signature
        self._units: DiskCache[int, Unit] = scratch.cache()
        self._buckets: dict[int, Hashable] = {}
        self._largest_batch: dict[int, int] = {}

    def __len__(self) -> int:
        return len(self._units)

    def read(self, numbers: Sequence[int], samples_per_run: int | None) -> None:
        """Copy the units with these ascending numbers to disk, leaving out any that cannot be read."""
        for number, unit in self._samples.fetch(numbers):
            self._units[number] = unit
            self._buckets[number] = unit.bucket
            if unit.bucket is None:
                self._largest_batch[number] = 1
            else:
                stated_size = self._samples.fixed_batch or samples_per_run
                self._largest_batch[number] = stated_size or _batch_size(unit, self._signature)

    def batches(self, part: Sequence[int]) -> Sequence[Batch]:
        """Batch the units with these numbers. Batches come in the order of their first units."""
        return LazyBatches(self._grouped(part), self._load)

    def batches_ending_with(self, part: Sequence[int], ids: Collection[int]) -> Sequence[Batch]:
        """Batch the units, with those whose last sample has one of these ids in the last batches."""
        last_ids = self._content.starts + self._content.sizes - 1
        early = self._grouped([number for number in part if last_ids[number] not in ids])
        late = self._grouped([number for number in part if last_ids[number] in ids])
        if early and late:
            return LazyBatches(early + late, self._load)
        return self.batches(part)

    def _grouped(self, part: Sequence[int]) -> list[list[int]]:
        groups: list[_Group] = []
        open_groups: dict[Hashable, _Group] = {}
        for number in part:
            if number not in self._units:
                continue
            bucket = self._buckets[number]
            largest_batch = self._largest_batch[number]
            group = open_groups.get(bucket)
            if group is None or len(group.units) >= min(group.capacity, largest_batch):
                group = _Group(largest_batch)
                groups.append(group)
                open_groups[bucket] = group
            group.units.append(number)
            group.capacity = min(group.capacity, largest_batch)
        return [group.units for group in groups if self._samples.fixed_batch in (None, len(group.units))]

    def _sample_ids(self, number: int) -> Array:
        start = self._content.starts[number]
        return np.arange(start, start + self._content.sizes[number])

    def _load(self, numbers: list[int]) -> Batch:
        units = [self._units[number] for number in numbers]
        inputs = complete(self._signature, self._samples.collate([unit.inputs for unit in units]))
        for name, array in inputs.items():
            inputs[name] = _as_runtime_input(array)
        ids = np.concatenate([self._sample_ids(number) for number in numbers])
        labels = [unit.label for unit in units if unit.label is not None]
        label = np.concatenate(labels) if len(labels) == len(units) else None
        groups = None if self._content.groups is None else self._content.groups[ids]
        return Batch(inputs, ids, label, find_mask(inputs), groups)
