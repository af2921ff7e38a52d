"""Outputs whose length depends on the values, as after NonZero or Compress, as parts for the error metric.

Two models' lists cannot be compared place by place. Their entries are matched, which gives back the parts of
the dense tensors that either list was picked from.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from bitwright.metrics.arrays import NotFiniteError, require_finite
from bitwright.metrics.evidence import Evidence
from bitwright.metrics.signals.alignment import Alignment, Entries, align
from bitwright.metrics.signals.parts import Pair, Part, holds_measures
from bitwright.metrics.signals.spread import Magnitude, Spread
from bitwright.records import Array, Batch, Tensors

Tables = dict[str, Array]
"""For each output of a list, [entries, columns]."""

_COUNTING_OPERATORS = ("ReduceSum", "CumSum", "Shape", "Size")
_FEW_BATCHES = 3  # by hand: fewer may give lists of one length by chance
_FAINT = 0.5  # of the RMS weight. By hand: with a higher threshold, a list is of findings and not of weights
_ABSENCE = 0.125  # by hand: entries that are further apart than half their spread are not one
_MOST_VALUES = 10_000  # from which an output's variance is taken. By hand: it bounds the time


def _lengths(name: str, axis: int, evidence: Evidence) -> tuple[int, ...]:
    """List the length of an output's axis in each batch."""
    return tuple(example.shape[axis] for example in evidence.all_of(name))


def _input_lengths(evidence: Evidence) -> set[tuple[int, ...]]:
    """Collect the same for every axis of every input, and for the batch's size."""
    lengths = {tuple(batch.size for batch in evidence.batches)}
    for name in evidence.batches[0].inputs:
        shapes = [batch.inputs[name].shape for batch in evidence.batches]
        lengths.update(zip(*shapes, strict=False))
    return lengths


def list_axis(name: str, evidence: Evidence) -> int | None:
    """Find the axis of an output whose length depends on the values, if there is one."""
    spec = evidence.spec(name)
    ranks = {example.ndim for example in evidence.all_of(name)}
    if not spec.selected or len(ranks) > 1:
        return None
    (rank,) = ranks
    input_lengths = _input_lengths(evidence)
    unexplained = {}
    for axis in range(rank):
        lengths = _lengths(name, axis, evidence)
        if lengths in input_lengths:
            continue
        if len(set(lengths)) > 1 or not any(lengths):
            return axis
        unexplained[axis] = lengths
    if len(evidence.batches) >= _FEW_BATCHES:
        return None

    free_axes = list(unexplained)
    if spec.shape and len(spec.shape) == rank:
        free_axes = [axis for axis in free_axes if not isinstance(spec.shape[axis], int)]
    return max(free_axes, key=lambda axis: unexplained[axis], default=None)


class Listing:
    """Outputs that give the same entries: their places, say, and their values.

    Args:
        axes: For each of the outputs, the axis along which the entries lie.
        evidence: A few runs of the float model.

    Attributes:
        seen: Each output's values in the evidence, [values].
        measures: The outputs whose values may change a little.
        keys: The others, which tell the entries apart.
        is_sparse: Whether it stands for a tensor that is 0 wherever it has no entry.
    """

    def __init__(self, axes: Mapping[str, int], evidence: Evidence) -> None:
        self._axes = dict(axes)
        self.outputs = tuple(axes)
        examples = [self.tables(outputs) for outputs in evidence.outputs]
        self.seen = {}
        for name in axes:
            self.seen[name] = np.concatenate([tables[name].reshape(-1) for tables in examples])
        self.measures = [name for name in axes if holds_measures(name, evidence) and not self._is_whole(name)]
        self.keys = [name for name in axes if name not in self.measures]
        self.is_sparse = self._holds_weights(examples)

    def _is_whole(self, name: str) -> bool:
        """Tell whether a float output holds only whole numbers, since places are often cast to floats."""
        values = self.seen[name]
        return values.dtype.kind == "f" and values.size > 0 and bool((values == np.rint(values)).all())

    def _holds_weights(self, examples: Sequence[Tables]) -> bool:
        """Tell whether each entry has one positive value, and the smallest of those are near 0."""
        if len(self.measures) != 1:
            return False
        (name,) = self.measures
        if any(tables[name].shape[1] != 1 for tables in examples):
            return False
        weights = self.seen[name].astype(np.float64)
        return not weights.size or bool(0 <= weights.min() <= _FAINT * np.sqrt(np.mean(weights**2)))

    def tables(self, outputs: Tensors) -> Tables:
        """Copy the list out of one batch's outputs."""
        tables = {}
        for name, axis in self._axes.items():
            array = np.moveaxis(outputs[name], axis, 0)
            tables[name] = array.reshape(len(array), math.prod(array.shape[1:])).copy()
        return tables

    def match(self, baseline: Tables, candidate: Tables) -> Alignment:
        """Pair the two models' entries.

        Raises:
            NotFiniteError: If the candidate's tables do not fit together, or their values are not finite.
        """
        lengths = {len(table) for table in candidate.values()}
        if len(lengths) > 1 or any(baseline[name].shape[1] != candidate[name].shape[1] for name in baseline):
            raise NotFiniteError
        for name in self.measures:
            require_finite(candidate[name])
        return align(self._entries(baseline), self._entries(candidate))

    def _entries(self, tables: Tables) -> Entries:
        count = len(tables[self.outputs[0]])
        key_columns = [tables[name] for name in self.keys]
        value_columns = [self._scaled(name, tables) for name in self.measures]
        keys = np.hstack([np.zeros((count, 0), np.int64), *key_columns])
        values = np.hstack([np.zeros((count, 0)), *value_columns])
        absence = values[:, 0] ** 2 if self.is_sparse else np.full(count, _ABSENCE)
        return Entries(keys, values, absence)

    def _scaled(self, name: str, tables: Tables) -> Array:
        table = tables[name].astype(np.float64)
        variance = 1.0
        if self.seen[name].size:
            variance = float(self.seen[name][:_MOST_VALUES].var()) or 1.0
        return table / math.sqrt(variance * max(table.shape[1], 1) * len(self.measures))


def _owners(indices: Array, count: int, batch: Batch) -> Array:
    """A list runs through the samples in order, so equal stretches of it stand in for them."""
    return np.asarray(indices * batch.size // max(count, 1))


def _union(batch: Batch, baseline: Array, candidate: Array, matched: Alignment) -> Pair:
    """Pair the entries of either list, both [entries, 1], with 0 where the other lacks one."""
    lost = baseline[matched.lost]
    gained = candidate[matched.gained]
    float_owners = _owners(np.concatenate([matched.before, matched.lost]), len(baseline), batch)
    gained_owners = _owners(matched.gained, len(candidate), batch)
    return Pair(
        baseline=np.concatenate([baseline[matched.before], lost, 0 * gained]),
        candidate=np.concatenate([candidate[matched.after], 0 * lost, gained]),
        owner=np.concatenate([float_owners, gained_owners]),
    )


class _ListPart(Part[Tables]):
    same_shapes = False

    def __init__(self, name: str, listing: Listing) -> None:
        self.name = name
        self.outputs = listing.outputs
        self._listing = listing

    def digest(self, batch: Batch, outputs: Tensors) -> Tables:
        return self._listing.tables(outputs)


class SparseWeights(_ListPart):
    """A sparse tensor: the error of the dense one, over its norm."""

    smooth = True

    def __init__(self, listing: Listing) -> None:
        super().__init__(listing.measures[0], listing)
        self.spread = Magnitude.of(listing.seen[self.name])

    def pair(self, batch: Batch, digest: Tables, outputs: Tensors) -> Pair:
        tables = self._listing.tables(outputs)
        return _union(batch, digest[self.name], tables[self.name], self._listing.match(digest, tables))


class Membership(_ListPart):
    """The share of the entries that only one of the two lists has."""

    smooth = False

    def __init__(self, listing: Listing) -> None:
        super().__init__((listing.keys or listing.outputs)[0], listing)

    def pair(self, batch: Batch, digest: Tables, outputs: Tensors) -> Pair:
        tables = self._listing.tables(outputs)
        in_baseline = np.ones((len(digest[self.name]), 1))
        in_candidate = np.ones((len(tables[self.name]), 1))
        return _union(batch, in_baseline, in_candidate, self._listing.match(digest, tables))


class SharedValues(_ListPart):
    """The values of the entries that both lists have."""

    smooth = True

    def __init__(self, name: str, listing: Listing, evidence: Evidence) -> None:
        super().__init__(name, listing)
        widths = {listing.tables(outputs)[name].shape[1] for outputs in evidence.outputs}
        self._channels = max(*widths, 1) if len(widths) == 1 else 1
        self.spread = Spread.of(listing.seen[name].reshape(-1, self._channels))

    def pair(self, batch: Batch, digest: Tables, outputs: Tensors) -> Pair:
        tables = self._listing.tables(outputs)
        matched = self._listing.match(digest, tables)
        baseline = digest[self.name][matched.before]
        candidate = tables[self.name][matched.after]
        owner = _owners(matched.before, len(digest[self.name]), batch)
        width = baseline.shape[1]
        if width == self._channels:
            return Pair(baseline, candidate, owner)
        return Pair(baseline.reshape(-1, 1), candidate.reshape(-1, 1), np.repeat(owner, width))


class Counts(Part[Array]):
    """How many entries a list has. Nearly every count changes a little, so it is a measure, not a label."""

    smooth = True

    def __init__(self, name: str, evidence: Evidence) -> None:
        self.name = name
        self.outputs = (name,)
        self.spread = Magnitude.of(evidence.values_of(name))

    def digest(self, batch: Batch, outputs: Tensors) -> Array:
        return outputs[self.name].reshape(-1, 1).astype(np.float64)

    def pair(self, batch: Batch, digest: Array, outputs: Tensors) -> Pair:
        owner = _owners(np.arange(len(digest)), len(digest), batch)
        return Pair(digest, self.digest(batch, outputs), owner)


def listed_parts(names: Sequence[str], evidence: Evidence) -> list[Part]:
    """Make the parts for those of the named outputs that are lists, or that count a list's entries."""
    axes_by_lengths: dict[tuple[int, ...], dict[str, int]] = {}  # outputs of equal lengths are one list
    others = []
    for name in names:
        axis = list_axis(name, evidence)
        if axis is None:
            others.append(name)
        else:
            axes_by_lengths.setdefault(_lengths(name, axis, evidence), {})[name] = axis
    if not axes_by_lengths:
        return []

    parts: list[Part] = []
    for axes in axes_by_lengths.values():
        listing = Listing(axes, evidence)
        if listing.is_sparse:
            parts.append(SparseWeights(listing))
        else:
            parts.append(Membership(listing))
            parts += [SharedValues(name, listing, evidence) for name in listing.measures]
    for name in others:
        if evidence.spec(name).last_op in _COUNTING_OPERATORS and name not in evidence.floats:
            parts.append(Counts(name, evidence))
    return parts
