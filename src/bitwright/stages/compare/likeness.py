"""How alike two models' tensors are, and which tensor of one stands for which of the other."""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from bitwright.records import Array

EXACT_DB = 100.0
"""The highest ratio that is reported. Float32 rounding alone comes near it."""
_MASK = 1e30
# Set by hand: the values that a channel's fit needs, and the correlations that tell two tensors are one.
_LEAST_PER_CHANNEL = 8
_RELATED, _SAME = 0.5, 0.9
_TIE = 1e-4
_NAME_CREDIT_DB = 3.0


@dataclass(frozen=True, eq=False)
class Sketch:
    """A sample of one tensor from each of a few batches, with NaN at padded positions."""

    shape: tuple[int, ...]
    parts: Sequence[Array]

    @property
    def kind(self) -> Hashable:
        return self.shape, tuple(part.shape for part in self.parts)

    def columns(self, axis: int | None) -> Array | None:
        """Values by channel, all in one for None. None if the axis changes length, so is not of channels."""
        if axis is None:
            return np.concatenate([part.ravel() for part in self.parts])[:, None].astype(np.float64)
        if len(lengths := {part.shape[axis] for part in self.parts}) > 1:
            return None
        rows = [np.moveaxis(part, axis, -1).reshape(-1, *lengths) for part in self.parts]
        return np.concatenate(rows).astype(np.float64)

    def flat(self) -> Array:
        return np.concatenate([part.ravel() for part in self.parts]).astype(np.float64)


def _decibels(signal: float, noise: float) -> float:
    if noise <= signal * 10 ** (-EXACT_DB / 10):
        return EXACT_DB
    return max(10 * math.log10(signal / noise), -EXACT_DB) if signal else -EXACT_DB


def snr(a: Array, b: Array) -> float | None:
    """The power of `a` over that of the difference, in dB. None if `b` is not finite where `a` is."""
    a, b = a.astype(np.float64), b.astype(np.float64)
    real = np.abs(a) < _MASK
    a, b = a[real], b[real]
    return _decibels(float(a @ a), float((a - b) @ (a - b))) if (np.abs(b) < _MASK).all() else None


def _residual(a: Array, b: Array) -> float:
    """The squared error that is left when each column of `b` gets its best factor and offset."""
    real = np.abs(a) < _MASK
    counts = real.sum(axis=0)
    if counts.sum() < _LEAST_PER_CHANNEL * np.count_nonzero(counts):
        return math.inf
    a, b = (np.where(real, x - np.where(real, x, 0).sum(axis=0) / np.maximum(counts, 1), 0) for x in (a, b))
    factor = (a * b).sum(axis=0) / np.maximum((b * b).sum(axis=0), 1e-300)
    # Two fitted numbers soak up two values' worth of noise.
    return float((((a - factor * b) ** 2).sum(axis=0) * counts / np.maximum(counts - 2, 1)).sum())


def fitted_snr(a: Sketch, b: Sketch) -> float | None:
    """As `snr`, but blind to a factor and an offset for each channel, be it axis 1 or the last."""
    flat = a.flat()
    if (best := snr(flat, b.flat())) is None:
        return None
    signal, rank = float((flat[np.abs(flat) < _MASK] ** 2).sum()), len(a.shape)
    for axis in {None, 1, rank - 1} if rank > 1 else {None}:
        ours, theirs = a.columns(axis), b.columns(axis)
        if ours is not None and theirs is not None and math.isfinite(noise := _residual(ours, theirs)):
            best = max(best, _decibels(signal, noise))
    return best


def _unit(sketch: Sketch) -> Array:
    values = sketch.flat()
    real = np.abs(values) < _MASK
    values = np.where(real, values - values[real].sum() / max(real.sum(), 1), 0)
    return np.asarray(values / max(float(np.linalg.norm(values)), 1e-300), np.float32)


def match(ours: Mapping[str, Sketch], theirs: Mapping[str, Sketch]) -> dict[str, str]:
    """For each of our tensors, the one of theirs that holds the same thing, if any does.

    Names are not enough: tools rename tensors, reuse numbers as names, and give a Relu's name to its input.
    """
    groups: dict[Hashable, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for side, sketches in enumerate((ours, theirs)):
        for name, sketch in sketches.items():
            groups[sketch.kind][side].append(name)
    found = {}
    for left, right in filter(all, groups.values()):
        alike = np.stack([_unit(ours[n]) for n in left]) @ np.stack([_unit(theirs[n]) for n in right]).T
        places, best_for_theirs = {name: i for i, name in enumerate(right)}, alike.max(axis=0)
        for name, row in zip(left, alike, strict=True):
            offers: dict[str, float] = {}
            if (place := places.get(name)) is not None:
                is_another = row[place] < _RELATED and best_for_theirs[place] > _SAME
                offers |= {} if is_another else {name: _NAME_CREDIT_DB}
            nearest = int(row.argmax())
            if row[nearest] >= max(_RELATED, best_for_theirs[nearest] - _TIE):
                offers.setdefault(right[nearest], 0.0)
            if len(offers) > 1:
                offers = {n: x + (fitted_snr(ours[name], theirs[n]) or 0) for n, x in offers.items()}
            if offers:
                found[name] = max(offers, key=offers.__getitem__)
    return found
