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

    def __len__(self) -> int:
        return len(next(iter(self.along.values())))

    def take(self, places: slice | Array) -> "Steps":
        return replace(self, along={name: array[places] for name, array in self.along.items()})


def concatenate(parts: Sequence[Steps]) -> Steps:
    """One after another. What a sample has once comes from the first."""
    along = {name: np.concatenate([part.along[name] for part in parts]) for name in parts[0].along}
    return replace(parts[0], along=along)


def _free_axes(spec: TensorSpec) -> list[int]:
    return [axis for axis in range(1, len(spec.shape or ())) if fixed(spec, axis) is None]


def _is_remade(name: str) -> bool:
    """Positions and empty caches follow from the tokens."""
    return is_derived(name) and not is_segments(name)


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

    @classmethod
    def of(cls, signature: Signature, batch: Batch) -> Self | None:
        """None unless the samples lie along axis 0, and are sequences with one axis of steps."""
        if any(is_cache(spec.name) and batch.inputs[spec.name].size for spec in signature.inputs):
            return None
        specs = [spec for spec in signature.inputs if not _is_remade(spec.name)]
        given = {spec.name: batch.inputs[spec.name] for spec in specs}
        own = [spec for spec in specs if given[spec.name].shape[:1] == (batch.size,)]
        if any(batch_axis(signature, spec) for spec in specs):
            return None
        tokens = token_input(signature)
        if tokens is not None and tokens in own and given[tokens.name].ndim == 2:
            grid = given[tokens.name].shape
            axes = {tokens.name: 1} | {spec.name: 1 for spec in own if given[spec.name].shape[:2] == grid}
        else:
            tokens = None
            axes = {spec.name: _free_axes(spec)[0] for spec in own if len(_free_axes(spec)) == 1}
        if len({given[name].shape[axis] for name, axis in axes.items()}) != 1:
            return None
        shared = {spec.name: given[spec.name] for spec in specs if spec not in own}
        layout = cls(signature, axes, frozenset(), shared, tokens.name if tokens else None)
        lengths = layout.real(batch).sum(axis=1)
        counts = frozenset(name for name, array in given.items() if np.array_equal(array, lengths))
        return replace(layout, counts=counts)

    @property
    def _lead(self) -> TensorSpec:
        return next(spec for spec in self.signature.inputs if spec.name == next(iter(self.axes)))

    @property
    def fixed_length(self) -> int | None:
        return fixed(self._lead, self.axes[self._lead.name])

    @property
    def fixed_batch(self) -> int | None:
        return fixed(self._lead, 0)

    def real(self, batch: Batch) -> Array:
        """[samples, steps]: False for padding."""
        name = self._lead.name
        shape = batch.size, batch.inputs[name].shape[self.axes[name]]
        mask = batch.mask_of(shape)
        if mask is not None:
            return mask
        real = np.ones(shape, bool)
        for name in self.counts:
            real &= np.arange(shape[1]) < batch.inputs[name][:, None]
        return real

    def split(self, batch: Batch) -> list[Steps]:
        """The batch's samples, but for empty ones."""
        names = [spec.name for spec in self.signature.inputs if not _is_remade(spec.name)]
        others = [name for name in names if name not in self.axes and name not in self.shared]
        samples = []
        for row, real in enumerate(self.real(batch)):
            along = {x: np.moveaxis(batch.inputs[x][row], axis - 1, 0)[real] for x, axis in self.axes.items()}
            once = {name: batch.inputs[name][row : row + 1] for name in others}
            group = None if batch.group is None else int(batch.group[row])
            if real.any():
                samples.append(Steps(along, once, group))
        return samples

    def join(self, samples: Sequence[Steps], ids: Array) -> Batch:
        """A batch of stress samples, which are all of one length."""
        given = dict(self.shared)
        for name, axis in self.axes.items():
            given[name] = np.stack([np.moveaxis(sample.along[name], 0, axis - 1) for sample in samples])
        for name in samples[0].once:
            given[name] = np.concatenate([sample.once[name] for sample in samples])
        for name in self.counts:
            given[name] = np.full_like(given[name], len(samples[0]))
        inputs = {name: np.ascontiguousarray(x) for name, x in complete(self.signature, given).items()}
        groups = None if samples[0].group is None else np.array([x.group for x in samples], np.uint64)
        return Batch(inputs | dict(self.shared), ids, None, find_mask(inputs), groups, stress=True)


@dataclass(frozen=True)
class Frame:
    """The tokens that a tokenizer or a prompt puts around every text. Other sequences have none."""

    opening: int = 0
    closing: int = 0
    tokens: str | None = None

    @classmethod
    def of(cls, samples: Sequence[Steps], tokens: str | None) -> Self:
        if tokens is None:
            return cls()
        shortest = min(map(len, samples))
        starts = np.stack([sample.along[tokens][:shortest] for sample in samples])
        ends = np.stack([sample.along[tokens][::-1][:shortest] for sample in samples])
        opening = min(_shared_run(starts), shortest - 1)
        closing = min(_shared_run(ends), shortest - 1 - opening)
        return cls(opening, closing, tokens)

    def last_text(self, sample: Steps) -> slice:
        """Where a sample's own text lies, or the second of a pair. Pairs are parted by the closing token."""
        start = self.opening
        stop = len(sample) - self.closing
        if self.tokens and self.closing:
            ids = sample.along[self.tokens]
            separators = np.flatnonzero(ids[start : stop - 1] == ids[-1])
            start += int(separators.max(initial=-1)) + 1
        return slice(min(start, max(stop - 1, 0)), max(stop, 1))

    def holds_pair(self, sample: Steps) -> bool:
        return bool(self.last_text(sample).start > self.opening)

    def fitted(self, sample: Steps, length: int) -> Steps:
        """Cut to this length, with its closing tokens kept."""
        places = np.arange(len(sample))
        return sample.take(np.append(places[: length - self.closing], places[len(sample) - self.closing :]))


def _shared_run(rows: Array) -> int:
    """How many of the first columns are the same in all rows."""
    return int(np.logical_and.accumulate((rows == rows[0]).all(axis=0)).sum())
