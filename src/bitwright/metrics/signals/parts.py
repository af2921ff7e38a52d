"""An output, or some of its columns, as the table that the error metric compares."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from bitwright.metrics.base import Floats, checked, real_positions
from bitwright.metrics.evidence import Evidence
from bitwright.metrics.signals.spread import Spread
from bitwright.records import Array, Batch, Tensors

# Of one sample's output. By hand: they bound the tally.
_MOST_VALUES = 1 << 17
MOST_CHANNELS = 4096
_LEAST_LEVELS = 16  # by hand: a float that is rounded to fewer levels is a label, such as a grade
# By hand: the share of a map's labels that makes one the background, and the others that judge it steadily.
_BACKGROUND_SHARE = 0.75
_LEAST_FOREGROUND = 32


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


def holds_measures(name: str, evidence: Evidence) -> bool:
    """Whether an output is of floats, or of floats rounded to many levels, as a picture's bytes are."""
    examples = evidence.all_of(name)
    if examples[0].dtype.kind == "f":
        return True
    if not evidence.spec(name).rounded or examples[0].dtype.kind not in "iu":
        return False
    levels = np.unique(np.concatenate([np.unique(example) for example in examples]))
    return len(levels) > 2 and int(levels[-1]) - int(levels[0]) >= _LEAST_LEVELS


def _background(name: str, evidence: Evidence) -> int | None:
    """The label that fills most of a map or a sequence, if there is one."""
    examples = evidence.all_of(name)
    if examples[0].dtype.kind not in "biu" or examples[0].size <= evidence.batches[0].size:
        return None
    labels, counts = np.unique(np.concatenate([x.reshape(-1) for x in examples]), return_counts=True)
    foreground = counts.sum() - counts.max()
    if counts.max() < _BACKGROUND_SHARE * counts.sum() or foreground < _LEAST_FOREGROUND:
        return None
    return int(labels[counts.argmax()])


class Output(Part):
    """Its rows are compared place by place. `columns` picks some channels, which lie along `axis`."""

    def __init__(self, name: str, evidence: Evidence, columns: Array | None = None, axis: int = -1) -> None:
        batches, examples = evidence.batches, evidence.all_of(name)
        self.name, self.outputs = name if columns is None else spelled(name, columns), (name,)
        self.smooth = holds_measures(name, evidence)
        self._shape = examples[0].shape
        self._columns = columns
        self._axis: int | None = None
        self._background = None if self.smooth else _background(name, evidence)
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
            rows = rows[np.sort(np.random.default_rng(np.abs(batch.ids)).integers(0, len(rows), most))]
        table = array.reshape(count, width) if len(rows) == count else array[np.unravel_index(rows, grid)]
        return table, rows * (batch.size if by_sample else 1) // max(count, 1)

    def digest(self, batch: Batch, outputs: Tensors) -> Array:
        return self._table(batch, outputs[self.outputs[0]])[0].copy()

    def pair(self, batch: Batch, digest: Array, outputs: Tensors) -> Pair:
        found, owner = self._table(batch, outputs[self.outputs[0]])
        if self._background is None:
            return Pair(digest, found, owner)
        foreground = ((digest != self._background) | (found != self._background)).any(axis=1)
        return Pair(digest[foreground], found[foreground], owner[foreground])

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
        if steady and (isinstance(stated, int) or (stated not in free and size <= MOST_CHANNELS)):
            yield axis
