"""An output, or some of its columns, as the table that the error metric compares."""

import math
from abc import ABC, abstractmethod
from functools import cached_property
from typing import Generic, NamedTuple

import numpy as np

from bitwright.metrics.arrays import Floats, position_mask, real_places, require_finite, subsample
from bitwright.metrics.base import Digest
from bitwright.metrics.evidence import Evidence
from bitwright.metrics.signals.spread import Spread
from bitwright.records import Array, Batch, Tensors

_MOST_VALUES = 1 << 17  # of one sample's output, that are compared. By hand: it bounds the tally
MOST_CHANNELS = 4096  # that are summed for each sample apart. By hand: it bounds the tally
_LEAST_LEVELS = 16  # by hand: a float that is rounded to fewer levels is a label, such as a grade
_BACKGROUND_SHARE = 0.75  # of a map's labels, that makes one the background. By hand
_LEAST_FOREGROUND = 32  # other labels, without which those cannot be scored steadily. By hand


class Pair(NamedTuple):
    """The two models' tables, row for row."""

    baseline: Array  # [rows, channels]
    candidate: Array
    owner: Array  # [rows]: the sample of the batch that each belongs to


class Part(ABC, Generic[Digest]):
    """An output, or some of its columns, as a table of rows by channels."""

    name: str  # for people to read
    outputs: tuple[str, ...]  # those that it is read from
    smooth: bool  # it holds measures, and not labels
    spread: Spread  # only a part of measures has one
    same_shapes = True  # the candidate's outputs must have the float model's shapes

    @abstractmethod
    def digest(self, batch: Batch, outputs: Tensors) -> Digest:
        """Reduce the float model's outputs for a batch to what `pair` needs."""

    @abstractmethod
    def pair(self, batch: Batch, digest: Digest, outputs: Tensors) -> Pair:
        """Line a candidate's outputs up with the float model's."""

    def check(self, batch: Batch, outputs: Tensors) -> None:
        """Raise NotFiniteError for a fault in the values that `pair` leaves out."""

    @cached_property
    def weight(self) -> Floats:
        """The weight of each channel's squared error in the loss, [channels]."""
        return 1 / self.spread.floored(self.spread.variance)

    def squares(self, baseline: Array, candidate: Array) -> Array:
        """Square the errors between two tables, [rows, channels]. A label that changes has an error of 1."""
        if not self.smooth:
            return np.asarray(baseline != candidate, np.float64)
        squares = np.square(np.subtract(candidate, baseline, dtype=np.float64))
        if np.isfinite(squares.sum()):
            return np.asarray(squares)
        # What is not finite in both models alike is no fault, such as a logit that is masked by -inf.
        are_equal = (candidate == baseline) | (np.isnan(baseline) & np.isnan(candidate))
        return require_finite(np.where(are_equal, 0, squares))


def name_of_columns(output: str, columns: Array) -> str:
    """Name some ascending [columns] of an output, as in `y[0:1,4:7]`."""
    runs = np.split(columns, np.flatnonzero(np.diff(columns) > 1) + 1)
    ranges = [f"{run[0]}:{run[-1] + 1}" for run in runs]
    return f"{output}[{','.join(ranges)}]"


def holds_measures(name: str, evidence: Evidence) -> bool:
    """Tell whether an output is of floats, or of floats rounded to many levels, as a picture's bytes are."""
    examples = evidence.all_of(name)
    if examples[0].dtype.kind == "f":
        return True
    if not evidence.spec(name).rounded or examples[0].dtype.kind not in "iu":
        return False
    levels = np.unique(np.concatenate([np.unique(example) for example in examples]))
    return len(levels) > 2 and int(levels[-1]) - int(levels[0]) >= _LEAST_LEVELS


def _background(name: str, evidence: Evidence) -> int | None:
    """Find the label that fills most of a map or a sequence, if there is one."""
    example = evidence.outputs[0][name]
    if example.dtype.kind not in "biu" or example.size <= evidence.batches[0].size:
        return None
    labels, counts = np.unique(evidence.values_of(name), return_counts=True)
    foreground = counts.sum() - counts.max()
    if counts.max() < _BACKGROUND_SHARE * counts.sum() or foreground < _LEAST_FOREGROUND:
        return None
    return int(labels[counts.argmax()])


class Output(Part[Array]):
    """An output whose rows are compared place by place.

    Args:
        name: The output's name.
        evidence: A few runs of the float model.
        columns: The indices of the channels to compare, or None for the whole output.
        axis: The axis along which those `columns` lie. A whole output's channels are found from its values.
        is_ranked: Whether its second axis holds rows in the order of a score, and so no channels.
    """

    def __init__(
        self,
        name: str,
        evidence: Evidence,
        columns: Array | None = None,
        axis: int = -1,
        is_ranked: bool = False,
    ) -> None:
        self.name = name if columns is None else name_of_columns(name, columns)
        self.outputs = (name,)
        self.smooth = holds_measures(name, evidence)
        self._shape = evidence.outputs[0][name].shape
        self._columns = columns
        self._axis: int | None = None
        self._background: int | None = None
        if not self.smooth:
            self._background = _background(name, evidence)
            return

        options = _channel_axes(name, evidence) if columns is None else [axis % len(self._shape)]
        if is_ranked:
            options = [option for option in options if option != 1]
        spreads = {option: self._spread_along(option, evidence) for option in options or [None]}
        # Channels differ in offset or in scale, so they lie along the axis that leaves the least spread.
        self._axis = min(spreads, key=lambda option: _mean_log_variance(spreads[option]))
        self.spread = spreads[self._axis]

    def _spread_along(self, axis: int | None, evidence: Evidence) -> Spread:
        tables = []
        for batch, outputs in evidence.results():
            table, _ = self._table(batch, outputs, axis)
            tables.append(table)
        return Spread.of(np.concatenate(tables))

    def _channels_last(self, array: Array, axis: int | None) -> Array:
        # If the length turns out to vary after all, this batch counts as one channel.
        if axis is None or array.shape[axis : axis + 1] != self._shape[axis : axis + 1]:
            return array[..., None]
        array = np.moveaxis(array, axis, -1)
        return array if self._columns is None else array[..., self._columns]

    def _table(self, batch: Batch, outputs: Tensors, axis: int | None) -> tuple[Array, Array]:
        """Sample the rows that are not padding, as [rows, channels], with the sample of each, [rows]."""
        output = outputs[self.outputs[0]]
        array = self._channels_last(output, axis)
        grid = array.shape[:-1]
        channels = array.shape[-1]
        count = math.prod(grid)
        most = max(_MOST_VALUES // max(channels, 1), 1) * batch.size
        rows = subsample(real_places(batch, grid), most, batch)

        table = array.reshape(count, channels) if len(rows) == count else array[np.unravel_index(rows, grid)]
        samples = batch.size if output.shape[:1] == (batch.size,) else 1
        return table, rows * samples // max(count, 1)

    def digest(self, batch: Batch, outputs: Tensors) -> Array:
        table, _ = self._table(batch, outputs, self._axis)
        return table.copy()

    def pair(self, batch: Batch, digest: Array, outputs: Tensors) -> Pair:
        candidate, owner = self._table(batch, outputs, self._axis)
        if self._background is None:
            return Pair(digest, candidate, owner)
        foreground = ((digest != self._background) | (candidate != self._background)).any(axis=1)
        return Pair(digest[foreground], candidate[foreground], owner[foreground])

    def check(self, batch: Batch, outputs: Tensors) -> None:
        array = outputs[self.outputs[0]]
        if self.smooth and batch.mask is None and array.size > _MOST_VALUES * batch.size:
            require_finite(array.max())


def _mean_log_variance(spread: Spread) -> float:
    return float(np.log(spread.floored(spread.variance)).mean())


def _channel_axes(name: str, evidence: Evidence) -> list[int | None]:
    """List which of an output's last and second axes could be channels, the last first."""
    shape = evidence.outputs[0][name].shape
    if len(shape) < 2:
        return []
    axes = [len(shape) - 1]
    if len(shape) > 2 and position_mask(evidence.batches[0], shape) is None:  # or else it holds positions
        axes.append(1)
    return [axis for axis in axes if _has_steady_length(name, axis, evidence)]


def _has_steady_length(name: str, axis: int, evidence: Evidence) -> bool:
    shapes = [array.shape for array in evidence.all_of(name)]
    rank = len(shapes[0])
    length = shapes[0][axis]
    if length <= 1 or any(len(shape) != rank or shape[axis] != length for shape in shapes):
        return False
    declared = evidence.spec(name).shape
    stated = declared[axis] if declared and len(declared) == rank else None
    if isinstance(stated, int):
        return True
    # Exporters often leave a constant length unstated, but one that is named after an input's axis varies.
    follows_input = stated is not None and any(
        stated in (spec.shape or ()) for spec in evidence.signature.inputs
    )
    return not follows_input and length <= MOST_CHANNELS
