"""Outputs whose length depends on the values, as after NonZero or Compress, for the error metric to judge.

Two models' lists cannot be compared place by place. Their entries are matched, which gives back the parts of
the dense tensors that either list was picked from.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from bitwright.metrics.base import NotFiniteError, checked
from bitwright.metrics.evidence import Evidence
from bitwright.metrics.signals.alignment import Alignment, Entries, align
from bitwright.metrics.signals.parts import Pair, Part, holds_measures
from bitwright.metrics.signals.spread import Magnitude, Spread
from bitwright.records import Array, Batch, Tensors

Tables = dict[str, Array]
"""For each output of a list, [entries, columns]."""

_COUNTING = ("ReduceSum", "CumSum", "Shape", "Size")
_FEW_BATCHES = 3  # by hand: so few may give lists of one length by chance
_FAINT = 0.5  # of the RMS weight. By hand: with a higher threshold, a list is of findings and not of weights
_ABSENCE = 0.125  # by hand: entries that are further apart than half their spread are not one


def _lengths(name: str, axis: int, evidence: Evidence) -> tuple[int, ...]:
    return tuple(example.shape[axis] for example in evidence.all_of(name))


def list_axis(name: str, evidence: Evidence) -> int | None:
    """The axis of an output whose length depends on the values, if there is one."""
    spec = evidence.spec(name)
    ranks = {example.ndim for example in evidence.all_of(name)}
    if not spec.selected or len(ranks) > 1:
        return None
    rank = ranks.pop()
    given = {tuple(batch.size for batch in evidence.batches)}
    for key in evidence.batches[0].inputs:
        given.update(zip(*(batch.inputs[key].shape for batch in evidence.batches), strict=False))
    own = {axis: _lengths(name, axis, evidence) for axis in range(rank)}
    own = {axis: lengths for axis, lengths in own.items() if lengths not in given}
    for axis, lengths in own.items():
        if len(set(lengths)) > 1 or not any(lengths):
            return axis
    stated = spec.shape if spec.shape and len(spec.shape) == rank else (None,) * rank
    free = [axis for axis in own if not isinstance(stated[axis], int)]
    if free and len(evidence.batches) < _FEW_BATCHES:
        return max(free, key=own.__getitem__)
    return None


class Listing:
    """Outputs that give the same entries: their places, say, and their values."""

    def __init__(self, axes: Mapping[str, int], evidence: Evidence) -> None:
        self._axes = dict(axes)
        self.outputs = tuple(axes)
        examples = [self.tables(outputs) for outputs in evidence.outputs]
        self.seen = {name: np.concatenate([x[name].reshape(-1) for x in examples]) for name in axes}
        self.measures = [name for name in axes if holds_measures(name, evidence) and not self._is_whole(name)]
        self.keys = [name for name in axes if name not in self.measures]
        self.is_sparse = self._holds_weights(examples)
        """It stands for a tensor that is 0 wherever it has no entry."""

    def _is_whole(self, name: str) -> bool:
        """Places are often cast to floats."""
        values = self.seen[name]
        return values.dtype.kind == "f" and values.size > 0 and bool((values == np.rint(values)).all())

    def _holds_weights(self, examples: Sequence[Tables]) -> bool:
        if len(self.measures) != 1 or any(x[self.measures[0]].shape[1] != 1 for x in examples):
            return False
        weights = self.seen[self.measures[0]].astype(np.float64)
        return not weights.size or bool(0 <= weights.min() <= _FAINT * np.sqrt(np.mean(weights**2)))

    def tables(self, outputs: Tensors) -> Tables:
        tables = {}
        for name, axis in self._axes.items():
            array = np.moveaxis(outputs[name], axis, 0)
            tables[name] = array.reshape(len(array), math.prod(array.shape[1:])).copy()
        return tables

    def match(self, wanted: Tables, found: Tables) -> Alignment:
        lengths = {len(table) for table in found.values()}
        if len(lengths) > 1 or any(wanted[name].shape[1] != found[name].shape[1] for name in wanted):
            raise NotFiniteError
        for name in self.measures:
            checked(found[name])
        return align(self._entries(wanted), self._entries(found))

    def _entries(self, tables: Tables) -> Entries:
        count = len(tables[self.outputs[0]])
        keys = np.hstack([np.zeros((count, 0), np.int64), *(tables[name] for name in self.keys)])
        values = np.hstack([np.zeros((count, 0)), *(self._scaled(name, tables) for name in self.measures)])
        absence = values[:, 0] ** 2 if self.is_sparse else np.full(count, _ABSENCE)
        return Entries(keys, values, absence)

    def _scaled(self, name: str, tables: Tables) -> Array:
        table = tables[name].astype(np.float64)
        variance = float(self.seen[name][:10_000].var()) if self.seen[name].size else 0.0
        scale = math.sqrt((variance or 1.0) * max(table.shape[1], 1) * len(self.measures))
        return table / scale


def _owners(places: Array, count: int, batch: Batch) -> Array:
    """A list runs through the samples in order, so equal stretches of it stand in for them."""
    return np.asarray(places * batch.size // max(count, 1))


class _OfListing(Part):
    same_shapes = False

    def __init__(self, name: str, listing: Listing) -> None:
        self.name = name
        self.outputs = listing.outputs
        self._listing = listing

    def digest(self, batch: Batch, outputs: Tensors) -> Tables:
        return self._listing.tables(outputs)

    def _both(self, batch: Batch, wanted: Array, found: Array, matched: Alignment) -> Pair:
        """The entries of either list, with 0 where the other lacks one. Takes [entries, 1]."""
        before = np.concatenate([wanted[matched.before], wanted[matched.lost], 0 * found[matched.gained]])
        after = np.concatenate([found[matched.after], 0 * wanted[matched.lost], found[matched.gained]])
        old = _owners(np.concatenate([matched.before, matched.lost]), len(wanted), batch)
        new = _owners(matched.gained, len(found), batch)
        return Pair(before, after, np.concatenate([old, new]))


class Weights(_OfListing):
    """A sparse tensor: the error of the dense one, over its length."""

    smooth = True

    def __init__(self, listing: Listing) -> None:
        super().__init__(listing.measures[0], listing)
        self.spread = Magnitude.of(listing.seen[self.name])

    def pair(self, batch: Batch, digest: Tables, outputs: Tensors) -> Pair:
        found = self._listing.tables(outputs)
        return self._both(batch, digest[self.name], found[self.name], self._listing.match(digest, found))


class Membership(_OfListing):
    """The share of the entries that only one of the two lists has."""

    smooth = False

    def __init__(self, listing: Listing) -> None:
        super().__init__((listing.keys or listing.outputs)[0], listing)

    def pair(self, batch: Batch, digest: Tables, outputs: Tensors) -> Pair:
        found = self._listing.tables(outputs)
        before = np.ones((len(digest[self.name]), 1))
        after = np.ones((len(found[self.name]), 1))
        return self._both(batch, before, after, self._listing.match(digest, found))


class Shared(_OfListing):
    """The values of the entries that both lists have."""

    smooth = True

    def __init__(self, name: str, listing: Listing, evidence: Evidence) -> None:
        super().__init__(name, listing)
        widths = {listing.tables(outputs)[name].shape[1] for outputs in evidence.outputs}
        self._channels = max(widths.pop(), 1) if len(widths) == 1 else 1
        self.spread = Spread.of(listing.seen[name].reshape(-1, self._channels))

    def pair(self, batch: Batch, digest: Tables, outputs: Tensors) -> Pair:
        found = self._listing.tables(outputs)
        matched = self._listing.match(digest, found)
        wanted = digest[self.name][matched.before]
        theirs = found[self.name][matched.after]
        owner = _owners(matched.before, len(digest[self.name]), batch)
        if wanted.shape[1] == self._channels:
            return Pair(wanted, theirs, owner)
        return Pair(wanted.reshape(-1, 1), theirs.reshape(-1, 1), np.repeat(owner, wanted.shape[1]))


class Counts(Part):
    """How many entries a list has. Nearly every count changes a little, so it is a measure, not a label."""

    smooth = True

    def __init__(self, name: str, evidence: Evidence) -> None:
        self.name = name
        self.outputs = (name,)
        self.spread = Magnitude.of(np.concatenate([x.reshape(-1) for x in evidence.all_of(name)]))

    def digest(self, batch: Batch, outputs: Tensors) -> Array:
        return outputs[self.name].reshape(-1, 1).astype(np.float64)

    def pair(self, batch: Batch, digest: Array, outputs: Tensors) -> Pair:
        return Pair(digest, self.digest(batch, outputs), _owners(np.arange(len(digest)), len(digest), batch))


def listed_parts(names: Sequence[str], evidence: Evidence) -> list[Part]:
    """The parts that judge those of the outputs that are lists, or that count a list's entries."""
    groups: dict[tuple[int, ...], dict[str, int]] = {}
    others = []
    for name in names:
        axis = list_axis(name, evidence)
        if axis is None:
            others.append(name)
        else:
            groups.setdefault(_lengths(name, axis, evidence), {})[name] = axis
    parts: list[Part] = []
    for axes in groups.values():
        listing = Listing(axes, evidence)
        if listing.is_sparse:
            parts.append(Weights(listing))
        else:
            parts += [Membership(listing), *(Shared(name, listing, evidence) for name in listing.measures)]
    counts = [name for name in others if groups and evidence.spec(name).last_op in _COUNTING]
    return parts + [Counts(name, evidence) for name in counts if name not in evidence.floats]
