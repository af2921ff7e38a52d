"""Takes batches of texts, sounds or series apart into single sequences, and puts new ones together."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from bitwright.data.arrays.layout import batch_axis
from bitwright.data.roles import complete, find_mask, fixed, is_cache, is_derived, is_segments, token_input
from bitwright.records import Array, Batch, Signature, Tensors, TensorSpec


@dataclass(frozen=True, eq=False)
class Steps:
    """One sample, without its padding."""

    along: Tensors
    """The inputs that have a value for each step, as [steps, ...]."""
    once: Tensors
    """The others that belong to this sample, as [1, ...]."""
    group: int | None
    """The key of its query, if it has one."""

    def __len__(self) -> int:
        return len(next(iter(self.along.values())))

    def take(self, places: slice | Array) -> "Steps":
        """Return the sample with only the steps at these places."""
        return replace(self, along={name: array[places] for name, array in self.along.items()})


def concatenate(parts: Sequence[Steps]) -> Steps:
    """Join sequences end to end. The inputs that a sample has once come from the first."""
    along = {name: np.concatenate([part.along[name] for part in parts]) for name in parts[0].along}
    return replace(parts[0], along=along)


def _free_axes(spec: TensorSpec) -> list[int]:
    return [axis for axis in range(1, len(spec.shape or ())) if fixed(spec, axis) is None]


def _is_remade(name: str) -> bool:
    """Positions and empty caches follow from the tokens."""
    return is_derived(name) and not is_segments(name)


def _token_axes(tokens: TensorSpec, per_sample: Sequence[TensorSpec], batch: Batch) -> dict[str, int]:
    """Axis 1 of the tokens, and of each input that has a value for every token."""
    grid = batch.inputs[tokens.name].shape
    axes = {tokens.name: 1}
    for spec in per_sample:
        if batch.inputs[spec.name].shape[:2] == grid:
            axes[spec.name] = 1
    return axes


def _lone_free_axes(per_sample: Sequence[TensorSpec]) -> dict[str, int]:
    """The free axis of each input that has just one, besides its batch."""
    return {spec.name: _free_axes(spec)[0] for spec in per_sample if len(_free_axes(spec)) == 1}


@dataclass(frozen=True, eq=False)
class Layout:
    """Where a model's inputs hold the steps of a sequence."""

    signature: Signature
    axes: Mapping[str, int]
    """The axis of the steps, for each input that has them. The first input sets the length."""
    counts: frozenset[str]
    """The inputs that hold each sample's number of steps."""
    shared: Tensors
    """The inputs that serve a whole batch."""
    tokens: str | None
    """The input of token ids, if the sequences are texts."""

    @classmethod
    def of(cls, signature: Signature, batch: Batch) -> Self | None:
        """Find the layout from a model's signature and one of the user's batches.

        Returns:
            None unless the samples lie along axis 0, and are sequences with one axis of steps.
        """
        if any(is_cache(spec.name) and batch.inputs[spec.name].size for spec in signature.inputs):
            return None
        specs = [spec for spec in signature.inputs if not _is_remade(spec.name)]
        given = {spec.name: batch.inputs[spec.name] for spec in specs}
        if any(batch_axis(signature, spec) not in (None, 0) for spec in specs):
            return None
        per_sample = [spec for spec in specs if given[spec.name].shape[:1] == (batch.size,)]
        tokens = token_input(signature)
        if tokens is not None and tokens in per_sample and given[tokens.name].ndim == 2:
            token_name = tokens.name
            axes = _token_axes(tokens, per_sample, batch)
        else:
            token_name = None
            axes = _lone_free_axes(per_sample)
        step_counts = {given[name].shape[axis] for name, axis in axes.items()}
        if len(step_counts) != 1:
            return None
        shared = {spec.name: given[spec.name] for spec in specs if spec not in per_sample}
        layout = cls(signature, axes, frozenset(), shared, token_name)
        lengths = layout.real(batch).sum(axis=1)
        counts = frozenset(name for name, array in given.items() if np.array_equal(array, lengths))
        return replace(layout, counts=counts)

    @property
    def _lead(self) -> TensorSpec:
        name = next(iter(self.axes))
        return next(spec for spec in self.signature.inputs if spec.name == name)

    @property
    def fixed_length(self) -> int | None:
        """The number of steps, if the model fixes it."""
        return fixed(self._lead, self.axes[self._lead.name])

    @property
    def fixed_batch(self) -> int | None:
        """The number of samples in a batch, if the model fixes it."""
        return fixed(self._lead, 0)

    def real(self, batch: Batch) -> Array:
        """Return [samples, steps] flags that are False for a batch's padding."""
        lead = self._lead.name
        steps = batch.inputs[lead].shape[self.axes[lead]]
        shape = (batch.size, steps)
        mask = batch.mask_of(shape)
        if mask is not None:
            return mask
        real = np.ones(shape, bool)
        for name in self.counts:
            real &= np.arange(steps) < batch.inputs[name][:, None]
        return real

    def split(self, batch: Batch) -> list[Steps]:
        """Take a batch apart into its samples, leaving out any that is empty."""
        names = [spec.name for spec in self.signature.inputs if not _is_remade(spec.name)]
        once_names = [name for name in names if name not in self.axes and name not in self.shared]
        samples = []
        for row, real in enumerate(self.real(batch)):
            if not real.any():
                continue
            along = {}
            for name, axis in self.axes.items():
                steps_first = np.moveaxis(batch.inputs[name][row], axis - 1, 0)
                along[name] = steps_first[real]
            once = {name: batch.inputs[name][row : row + 1] for name in once_names}
            group = None if batch.group is None else int(batch.group[row])
            samples.append(Steps(along, once, group))
        return samples

    def join(self, samples: Sequence[Steps], ids: Array) -> Batch:
        """Put samples that are all of one length together as a stress batch, with these [samples] ids."""
        given = dict(self.shared)
        for name, axis in self.axes.items():
            given[name] = np.stack([np.moveaxis(sample.along[name], 0, axis - 1) for sample in samples])
        for name in samples[0].once:
            given[name] = np.concatenate([sample.once[name] for sample in samples])
        for name in self.counts:
            given[name] = np.full_like(given[name], len(samples[0]))
        completed = complete(self.signature, given)
        inputs = {name: np.ascontiguousarray(array) for name, array in completed.items()}
        mask = find_mask(inputs)
        inputs.update(self.shared)  # as they were, since `ascontiguousarray` gives a scalar an axis
        groups = None
        if samples[0].group is not None:
            groups = np.array([sample.group for sample in samples], np.uint64)
        return Batch(inputs, ids, mask=mask, group=groups, stress=True)


@dataclass(frozen=True)
class Frame:
    """The tokens that a tokenizer or a prompt puts around every text. Other sequences have none."""

    opening: int = 0
    """How many come before the text."""
    closing: int = 0
    """How many come after it."""
    tokens: str | None = None
    """The input of token ids."""

    @classmethod
    def of(cls, samples: Sequence[Steps], tokens: str | None) -> Self:
        """Find the tokens that all these samples begin and end with, in the input named `tokens`."""
        if tokens is None:
            return cls()
        shortest = min(map(len, samples))
        starts = np.stack([sample.along[tokens][:shortest] for sample in samples])
        ends = np.stack([sample.along[tokens][::-1][:shortest] for sample in samples])
        opening = min(_shared_columns(starts), shortest - 1)
        closing = min(_shared_columns(ends), shortest - 1 - opening)
        return cls(opening, closing, tokens)

    def last_text(self, sample: Steps) -> slice:
        """Locate a sample's own text, or the second of a pair. Pairs are parted by the closing token."""
        start = self.opening
        stop = len(sample) - self.closing
        if self.tokens and self.closing:
            ids = sample.along[self.tokens]
            separators = np.flatnonzero(ids[start : stop - 1] == ids[-1])
            start += int(separators.max(initial=-1)) + 1
        stop = max(stop, 1)
        return slice(min(start, stop - 1), stop)  # never empty

    def holds_pair(self, sample: Steps) -> bool:
        """Tell whether a sample is a pair of texts."""
        return bool(self.last_text(sample).start > self.opening)

    def fitted(self, sample: Steps, length: int) -> Steps:
        """Cut a sample to this length, and keep its closing tokens."""
        places = np.arange(len(sample))
        beginning = places[: length - self.closing]
        closing = places[len(sample) - self.closing :]
        return sample.take(np.append(beginning, closing))


def _shared_columns(rows: Array) -> int:
    """How many of the first columns are the same in all rows."""
    is_shared = (rows == rows[0]).all(axis=0)
    return int(np.logical_and.accumulate(is_shared).sum())
