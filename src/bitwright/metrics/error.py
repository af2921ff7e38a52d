"""Any model: the worst output's error relative to its spread, with every channel counting alike."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from bitwright.metrics.base import UNSEEN, Floats, Metric, bounded, checked, jackknife, ratio, real_positions
from bitwright.metrics.evidence import Evidence
from bitwright.metrics.spread import Spread, Sums
from bitwright.records import Array, Batch, Score, Tensors

_MOST_VALUES, _MOST_CHANNELS = 1 << 17, 4096  # of one sample's output. By hand: they bound the tally


class Pair(NamedTuple):
    wanted: Array  # [rows, channels]
    found: Array
    owner: Array  # [rows]: the sample of the batch that each belongs to


class Part(ABC):
    """An output, or some of its columns, as a table of rows by channels."""

    name: str
    outputs: tuple[str, ...]  # those that it is read from
    smooth: bool  # it holds measures, and not labels
    spread: Spread
    same_shapes = True

    @abstractmethod
    def digest(self, batch: Batch, outputs: Tensors) -> Any: ...

    @abstractmethod
    def pair(self, batch: Batch, digest: Any, outputs: Tensors) -> Pair: ...

    def check(self, batch: Batch, outputs: Tensors) -> None:  # noqa: B027 (most parts sample nothing)
        """Look for faults in the values that `pair` leaves out."""

    @cached_property
    def weight(self) -> Floats:
        return 1 / self.spread.floored(self.spread.variance)

    def squares(self, wanted: Array, found: Array) -> Array:
        if not self.smooth:
            return np.asarray(wanted != found, np.float64)
        squares = np.square(np.subtract(found, wanted, dtype=np.float64))
        if np.isfinite(squares.sum()):
            return np.asarray(squares)
        same = (found == wanted) | (np.isnan(wanted) & np.isnan(found))  # such as logits masked by -inf
        return checked(np.where(same, 0, squares))


def spelled(output: str, columns: Array) -> str:
    """The name of some columns, as `y[4:7]`."""
    runs = np.split(columns, np.flatnonzero(np.diff(columns) > 1) + 1)
    return f"{output}[{','.join(f'{run[0]}:{run[-1] + 1}' for run in runs)}]"


class Output(Part):
    """Its rows are compared place by place. `columns` picks some channels, which lie along `axis`."""

    def __init__(self, name: str, evidence: Evidence, columns: Array | None = None, axis: int = -1) -> None:
        batches, examples = evidence.batches, evidence.all_of(name)
        self.name, self.outputs = name if columns is None else spelled(name, columns), (name,)
        self.smooth, self._shape, self._columns = examples[0].dtype.kind == "f", examples[0].shape, columns
        self._axis: int | None = None
        if not self.smooth:
            return
        positions = examples[0].ndim > 2 and real_positions(batches[0], examples[0].shape) is not None
        steady = (each for each in _steady_axes(name, evidence) if each != 1 or not positions)
        axes: list[int | None] = [*steady] if columns is None else [axis % len(self._shape)]
        spreads = {}
        for self._axis in axes or [None]:
            tables = [self._table(*pair)[0] for pair in zip(batches, examples, strict=True)]
            spreads[self._axis] = Spread.of(np.concatenate(tables))
        # Channels differ in offset or in scale, so they lie along the axis that leaves the least spread.
        self._axis = min(spreads, key=lambda at: np.log(spreads[at].floored(spreads[at].variance)).mean())
        self.spread = spreads[self._axis]

    def _table(self, batch: Batch, array: Array) -> tuple[Array, Array]:
        by_sample = array.shape[:1] == (batch.size,)
        axis = self._axis
        # If the length turns out to vary after all, this batch counts as one channel.
        if axis is None or array.shape[axis : axis + 1] != self._shape[axis : axis + 1]:
            array = array[..., None]
        else:
            array = np.moveaxis(array, axis, -1)
            array = array if self._columns is None else array[..., self._columns]
        grid, width = array.shape[:-1], array.shape[-1]
        count, mask = math.prod(grid), real_positions(batch, grid)
        rows = np.arange(count)
        if mask is not None and count:
            rows = rows[np.repeat(mask.reshape(-1), count // mask.size)]
        most = max(_MOST_VALUES // max(width, 1), 1) * batch.size
        if len(rows) > most:
            rows = rows[np.sort(np.random.default_rng(batch.ids).integers(0, len(rows), most))]
        table = array.reshape(count, width) if len(rows) == count else array[np.unravel_index(rows, grid)]
        return table, rows * (batch.size if by_sample else 1) // max(count, 1)

    def digest(self, batch: Batch, outputs: Tensors) -> Array:
        return self._table(batch, outputs[self.outputs[0]])[0].copy()

    def pair(self, batch: Batch, digest: Array, outputs: Tensors) -> Pair:
        return Pair(digest, *self._table(batch, outputs[self.outputs[0]]))

    def check(self, batch: Batch, outputs: Tensors) -> None:
        array = outputs[self.outputs[0]]
        if self.smooth and batch.mask is None and array.size > _MOST_VALUES * batch.size:
            checked(array.max())


def _steady_axes(name: str, evidence: Evidence) -> Iterator[int]:
    """The axes that could be channels. Exporters often leave a constant length unstated."""
    spec, (shape, *others) = evidence.spec(name), (array.shape for array in evidence.all_of(name))
    free = {size for x in evidence.signature.inputs for size in x.shape or () if isinstance(size, str)}
    for axis in dict.fromkeys((len(shape) - 1, 1)) if len(shape) > 1 else ():
        size, stated = shape[axis], spec.shape[axis] if spec.shape and len(spec.shape) == len(shape) else None
        steady = size > 1 and all(len(other) == len(shape) and other[axis] == size for other in others)
        if steady and (isinstance(stated, int) or (stated not in free and size <= _MOST_CHANNELS)):
            yield axis


class ErrorMetric(Metric):
    name = "error"
    description = "the worst output's error over its spread, as the RMS over its channels"
    default_budget = 5.0
    power = 1

    def __init__(self, evidence: Evidence, parts: Sequence[Part] = ()) -> None:
        self._parts = parts or [Output(spec.name, evidence) for spec in evidence.tensors]
        self.outputs = tuple(dict.fromkeys(name for part in self._parts for name in part.outputs))
        self.smooth = any(part.smooth for part in self._parts)
        self.any_shape = {name for part in self._parts if not part.same_shapes for name in part.outputs}

    @property
    def subjects(self) -> tuple[str, ...]:
        return tuple(part.name for part in self._parts)

    def digest(self, batch: Batch, outputs: Tensors) -> list[Any]:
        return [part.digest(batch, outputs) for part in self._parts]

    def distance(self, batch: Batch, digest: list[Any], outputs: Tensors) -> float:
        total = 0.0
        for part, own in zip(self._parts, digest, strict=True):
            if part.smooth == self.smooth and (pair := part.pair(batch, own, outputs)).wanted.size:
                squares = part.squares(pair.wanted, pair.found).mean(0)
                total += float((squares * part.weight if part.smooth else squares).mean())
        return total

    def observe(self, batch: Batch, digest: list[Any], outputs: Tensors) -> list[tuple[Array, ...]]:
        observed: list[tuple[Array, ...]] = []
        for part, own in zip(self._parts, digest, strict=True):
            part.check(batch, outputs)
            wanted, found, owner = part.pair(batch, own, outputs)
            squares = part.squares(wanted, found)
            if part.smooth:  # wide outputs are summed over the whole batch, to keep the tally small
                observed.append(
                    part.spread.sums(wanted, squares, owner * (wanted.shape[1] <= _MOST_CHANNELS))
                )
            else:
                observed.append((np.bincount(owner, squares.mean(1)), np.bincount(owner)))
        return observed

    def score(self, observed: Sequence[list[tuple[Array, ...]]], samples: int) -> Score:
        scores, details = [], {}
        for part, batches in zip(self._parts, zip(*observed, strict=True), strict=True):
            sums = [np.concatenate(side) for side in zip(*batches, strict=True)]
            if part.smooth:
                found, slack = jackknife(partial(part.spread.error, Sums(*sums)), len(sums[0])), 0.0
            else:
                found, slack = ratio(*sums), 0.0 if sums[0].any() else UNSEEN / max(sums[1].sum(), 1)
            scores.append(bounded(*found, samples, {}, slack))
            details[f"{'error' if part.smooth else 'changed'}:{part.name}"] = scores[-1].drop
        worst = max(scores, key=lambda score: score.drop)
        return Score(worst.drop, max(score.upper for score in scores), samples, worst.standard_error, details)
