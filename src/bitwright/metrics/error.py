"""Any model: the worst output's relative error, with every channel counting alike."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bitwright.metrics.base import UNSEEN, Floats, Metric, bounded, checked, jackknife, real_positions
from bitwright.metrics.evidence import Evidence
from bitwright.records import Array, Batch, Score, Tensors, TensorSpec

_MOST_VALUES, _MOST_CHANNELS = 1 << 17, 4096  # of one sample's output. By hand: they bound the tally
# By hand, so that a dead channel cannot rule: a share of the median channel's RMS, and a probability.
_FLOOR, _PROBABILITY_FLOOR = 0.25, 0.05


class _Sums(NamedTuple):
    error: Floats  # [parts of batches, channels]
    power: Floats
    rows: Floats  # [parts of batches]


class _Output:
    """One output as a table of positions by channels."""

    def __init__(self, spec: TensorSpec, evidence: Evidence) -> None:
        batches, examples = evidence.batches, evidence.all_of(spec.name)
        self.name, self.smooth = spec.name, examples[0].dtype.kind == "f"
        self._axis: int | None = None
        self._shape = examples[0].shape
        self._bounded = np.zeros(1, bool)
        self.weight = np.ones(1)
        if not self.smooth:
            return
        spreads = {}
        positions = examples[0].ndim > 2 and real_positions(batches[0], examples[0].shape) is not None
        for self._axis in (axis for axis in _steady_axes(spec, evidence) if axis != 1 or not positions):
            power = self._power(batches, examples)[0]
            spreads[self._axis] = np.log(power[power > 0]).std() if power.any() else 0.0
        # The channels lie along the axis where the scales differ most.
        self._axis = max(spreads, key=lambda axis: spreads[axis], default=None)
        power, self._bounded = self._power(batches, examples)
        self.weight = 1 / self.floored(power)

    def _power(self, batches: Sequence[Batch], examples: Sequence[Array]) -> tuple[Floats, NDArray[np.bool_]]:
        table = np.concatenate([self.table(*pair)[0] for pair in zip(batches, examples, strict=True)])
        table = np.where(np.isfinite(table), table, 0).astype(np.float64)
        return (table**2).sum(0) / max(len(table), 1), np.asarray(((table > 0) & (table <= 1)).all(0))

    def floored(self, power: Floats) -> Floats:
        """Mean squares, raised for tiny channels. Probabilities are not tiny for lying beside pixels."""
        floor = _FLOOR**2 * np.median(power[power > 0]) if power.any() else 1e-12
        return np.maximum(power, np.where(self._bounded, min(floor, _PROBABILITY_FLOOR**2), floor))

    def table(self, batch: Batch, array: Array) -> tuple[Array, Array]:
        """The [rows, channels] that count, and the sample that each row belongs to."""
        by_sample = array.shape[:1] == (batch.size,)
        axis = self._axis
        # If the length turns out to vary after all, this batch counts as one channel.
        if axis is None or array.shape[axis : axis + 1] != self._shape[axis : axis + 1]:
            array = array[..., None]
        else:
            array = np.moveaxis(array, axis, -1)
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

    def squares(self, wanted: Array, found: Array) -> Array:
        if not self.smooth:
            return np.asarray(wanted != found, np.float64)
        squares = np.square(np.subtract(found, wanted, dtype=np.float64))
        if np.isfinite(squares.sum()):
            return np.asarray(squares)
        same = (found == wanted) | (np.isnan(wanted) & np.isnan(found))  # such as logits masked by -inf
        return checked(np.where(same, 0, squares))

    def error(self, sums: _Sums, kept: NDArray[np.bool_]) -> float:
        rows = max(sums.rows[kept].sum(), 1)
        error = sums.error[kept].sum(0) / rows
        if not self.smooth:
            return float(error[0])
        return float(np.sqrt(np.mean(error / self.floored(sums.power[kept].sum(0) / rows))))


def _steady_axes(spec: TensorSpec, evidence: Evidence) -> Iterator[int]:
    """The axes that could be channels. Exporters often leave a constant length unstated."""
    shape, *others = (array.shape for array in evidence.all_of(spec.name))
    free = {size for x in evidence.signature.inputs for size in x.shape or () if isinstance(size, str)}
    for axis in dict.fromkeys((len(shape) - 1, 1)) if len(shape) > 1 else ():
        size, stated = shape[axis], spec.shape[axis] if spec.shape and len(spec.shape) == len(shape) else None
        steady = size > 1 and all(len(other) == len(shape) and other[axis] == size for other in others)
        if steady and (isinstance(stated, int) or (stated not in free and size <= _MOST_CHANNELS)):
            yield axis


class ErrorMetric(Metric):
    name = "error"
    description = "the worst output's relative error, as the RMS over its channels"
    default_budget = 5.0
    power = 1

    def __init__(self, evidence: Evidence, specs: Sequence[TensorSpec] = ()) -> None:
        self._parts = [_Output(spec, evidence) for spec in specs or evidence.tensors]
        self.outputs = tuple(part.name for part in self._parts)

    def digest(self, batch: Batch, outputs: Tensors) -> list[Array]:
        return [part.table(batch, outputs[part.name])[0].copy() for part in self._parts]

    def distance(self, batch: Batch, digest: list[Array], outputs: Tensors) -> float:
        smooth, total = any(part.smooth for part in self._parts), 0.0
        for part, wanted in zip(self._parts, digest, strict=True):
            if wanted.size and part.smooth == smooth:
                squares = part.squares(wanted, part.table(batch, outputs[part.name])[0])
                total += float((squares.mean(0) * part.weight).mean())
        return total

    def observe(self, batch: Batch, digest: list[Array], outputs: Tensors) -> list[_Sums]:
        observed = []
        for part, wanted in zip(self._parts, digest, strict=True):
            array = outputs[part.name]
            found, owner = part.table(batch, array)
            if part.smooth and batch.mask is None and found.size < array.size:
                checked(array.max())  # the values that were not sampled
            finite = np.where(np.isfinite(wanted), wanted, 0) if part.smooth else np.zeros(found.shape)
            # Wide outputs are summed over the whole batch, to keep the tally small.
            owner = owner if wanted.shape[1] <= _MOST_CHANNELS else np.zeros_like(owner)
            members = (owner == np.unique(owner)[:, None]).astype(np.float64)
            sides = part.squares(wanted, found), finite.astype(np.float64) ** 2
            error, power = (members @ side * np.ones_like(part.weight) for side in sides)
            observed.append(_Sums(error, power, members.sum(1)))
        return observed

    def score(self, observed: Sequence[list[_Sums]], samples: int) -> Score:
        scores, details = [], {}
        for part, batches in zip(self._parts, zip(*observed, strict=True), strict=True):
            sums = _Sums(*map(np.concatenate, zip(*batches, strict=True)))
            drop, error, groups = jackknife(partial(part.error, sums), len(sums.rows))
            slack = 0.0 if part.smooth or drop else UNSEEN / max(sums.rows.sum(), 1)
            scores.append(bounded(drop, error, groups, samples, {}, slack))
            details[f"{'error' if part.smooth else 'changed'}:{part.name}"] = scores[-1].drop
        worst = max(scores, key=lambda score: score.drop)
        return Score(worst.drop, max(score.upper for score in scores), samples, worst.standard_error, details)
