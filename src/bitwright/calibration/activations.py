"""What calibration keeps of a model's activations. None of it grows with the data."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from bitwright.calibration.observer import Observer
from bitwright.records.batch import Array
from bitwright.tensor.params import QuantizationParams, QuantizationType

MAX_GRAM_WIDTH = 8192
"""Wider inputs keep only the diagonal of XᵀX, and their layers go without error feedback."""
_SAMPLE_VALUES = 1 << 18
_LOUD = 8
_TOWARDS_EXTREMES, _WIDEST = 0.8, 3


def sample_rows(channels: int) -> int:
    return int(np.clip(_SAMPLE_VALUES // channels, 256, 8192))


def row_weights(rows: Array) -> Array:
    """Turns down the few tokens with massive activations, which would otherwise drown out all the rest."""
    norms = np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype=np.float64))
    limit = _LOUD * np.median(norms[norms > 0]) if norms.any() else 1.0
    return np.asarray(limit / np.maximum(norms, limit), np.float32)


@dataclass(frozen=True, eq=False)
class Channels:
    """One tensor: each channel's extremes, and a uniform sample of its positions."""

    low: Array
    high: Array
    sample: Array
    count: Array
    """Positions seen."""

    @property
    def peak(self) -> Array:
        return np.maximum(-self.low, self.high)

    def divided(self, factors: Array) -> "Channels":
        return replace(self, low=self.low / factors, high=self.high / factors, sample=self.sample / factors)

    def observer(self) -> Observer:
        observer = Observer(exact_values=0)
        observer.update(self.sample)
        return observer

    def params(self) -> QuantizationParams:
        """The uint8 mapping with the least squared error on the sample, widened towards the extremes.

        The sample misses rare peaks, and clipping a peak harms a model far more than its squared error says.
        """
        observer, extremes = (
            self.observer(),
            np.array([min(self.low.min(), 0), max(self.high.max(), 0)], float),
        )
        best = (
            np.array(observer.range("mse", QuantizationType.UINT8))
            if observer.min < observer.max
            else extremes
        )
        best = np.array([min(best[0], 0), max(best[1], 0)])
        reach = _WIDEST * (best[1] - best[0])
        ends = best + np.clip(_TOWARDS_EXTREMES * (extremes - best), -reach, reach)
        low, high = ends * (1 + 2 / int(self.count) ** 0.5)  # few positions understate the range
        return QuantizationParams.from_min_max(low, max(high, 1e-20), QuantizationType.UINT8, False)

    @staticmethod
    def merge(parts: Sequence["Channels"]) -> "Channels":
        total = sum(int(part.count) for part in parts)
        room = sample_rows(len(parts[0].low))
        kept = []
        for part in parts:
            share = min(len(part.sample), -(-room * int(part.count) // total))
            kept.append(part.sample[np.linspace(0, len(part.sample), share, endpoint=False).astype(int)])
        low, high = np.min([p.low for p in parts], axis=0), np.max([p.high for p in parts], axis=0)
        return Channels(low, high, np.concatenate(kept), np.array(total))


@dataclass(frozen=True, eq=False)
class Moments:
    """The rows that a layer multiplies by its weights: the mean of XᵀX, and the mean row of each group."""

    gram: Array
    mean: Array
    count: Array

    @classmethod
    def of(cls, rows: Array, groups: int) -> "Moments":
        """`rows` is [count, groups * width], and is overwritten."""
        mean = rows.mean(axis=0, dtype=np.float64).astype(np.float32).reshape(groups, -1)
        rows *= row_weights(rows)[:, None]
        unit = np.float32(
            max(rows.max(), -rows.min(), 1e-30)
        )  # only proportions matter, and squares overflow
        rows /= unit * np.float32(len(rows) ** 0.5)
        if groups > 1 or rows.shape[1] > MAX_GRAM_WIDTH:
            gram = np.einsum("ij,ij->j", rows, rows).reshape(groups, -1).mean(axis=0)
        else:
            gram = rows.T @ rows
        gram *= np.clip(unit, 1e-15, 1e15) ** 2
        return cls(gram, mean, np.array(len(rows)))

    def divided(self, factors: Array) -> "Moments":
        """`factors` has one row for each group."""
        inverse = 1 / factors
        if self.gram.ndim == 1:
            gram = self.gram * (inverse**2).mean(axis=0)
        else:
            gram = self.gram * inverse * inverse.T
        return Moments(gram, self.mean * inverse, self.count)

    @staticmethod
    def merge(parts: Sequence["Moments"]) -> "Moments":
        total = sum(int(part.count) for part in parts)
        shares = [np.float32(int(part.count) / total) for part in parts]
        gram = sum((part.gram * share for part, share in zip(parts, shares, strict=True)), np.float32(0))
        mean = sum((part.mean * share for part, share in zip(parts, shares, strict=True)), np.float32(0))
        return Moments(np.asarray(gram), np.asarray(mean), np.array(total))


class Shelf:
    """Named sets of arrays, kept in a scratch folder and read back when asked for."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True)
        self._folder = folder
        self._fields: dict[str, list[str]] = {}

    def _path(self, key: str) -> Path:
        return self._folder / hashlib.sha256(key.encode()).hexdigest()[:32]

    def __contains__(self, key: str) -> bool:
        return key in self._fields

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._fields))

    def put(self, key: str, arrays: Mapping[str, Array]) -> None:
        with self._path(key).open("wb") as file:
            for array in arrays.values():
                np.save(file, array.astype(str) if array.dtype == object else array, allow_pickle=False)
        self._fields[key] = list(arrays)

    def get(self, key: str) -> dict[str, Array]:
        with self._path(key).open("rb") as file:
            arrays = {name: np.load(file) for name in self._fields[key]}
        return {name: x.astype(object) if x.dtype.kind == "U" else x for name, x in arrays.items()}


@dataclass(frozen=True, eq=False)
class Statistics:
    """Channels by tensor name, and moments by layer source."""

    tensors: Shelf
    sources: Shelf
    factors: Mapping[str, Array] = field(default_factory=dict)
    """What each tensor's channels have been divided by since they were observed."""

    @classmethod
    def within(cls, folder: Path) -> "Statistics":
        """Empty statistics that keep their arrays in a new folder."""
        return cls(Shelf(folder / "tensors"), Shelf(folder / "sources"))

    def channels(self, names: Sequence[str]) -> Channels:
        parts = [Channels(**self.tensors.get(name)) for name in names]
        parts = [
            p.divided(self.factors[n]) if n in self.factors else p for n, p in zip(names, parts, strict=True)
        ]
        return parts[0] if len(parts) == 1 else Channels.merge(parts)

    def moments(self, source: str, tensor: str) -> Moments:
        found = Moments(**self.sources.get(source))
        if tensor not in self.factors:
            return found
        grouped = self.factors[tensor].reshape(len(found.mean), -1)
        return found.divided(np.tile(grouped, found.mean.shape[1] // grouped.shape[1]))
