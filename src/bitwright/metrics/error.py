"""Any model: the worst output's relative error, with every channel counting alike."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bitwright.metrics.base import Floats, Metric, bounded, checked, jackknife, real_positions
from bitwright.records.batch import Array, Batch, Tensors
from bitwright.records.score import Score
from bitwright.records.signature import Signature, TensorSpec

_MOST_VALUES = 1 << 17
"""Of one sample's output. More are sampled."""
_MOST_CHANNELS = 4096
_FLOOR = 0.25
"""Of the median channel's RMS."""
_PROBABILITY_FLOOR = 0.05


class _Sums(NamedTuple):
    """For each part of a batch and each channel."""

    error: Floats
    power: Floats
    rows: Floats


class _Output:
    """One output as a table of positions by channels."""

    def __init__(
        self, spec: TensorSpec, free: Collection[object], batches: Sequence[Batch], examples: Sequence[Array]
    ) -> None:
        self.name, self.smooth = spec.name, examples[0].dtype.kind == "f"
        self._axis: int | None = None
        self._shape = examples[0].shape
        self._bounded = np.zeros(1, bool)
        self.weight = np.ones(1)
        if not self.smooth:
            return
        spreads = {}
        positions = examples[0].ndim > 2 and real_positions(batches[0], examples[0].shape) is not None
        for self._axis in (axis for axis in _steady_axes(spec, free, examples) if axis != 1 or not positions):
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
        """The rows that count, and the sample that each belongs to."""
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


def _steady_axes(spec: TensorSpec, free: Collection[object], examples: Sequence[Array]) -> list[int]:
    """The axes that could be channels. Exporters often leave a constant length unstated."""
    shape, rank = examples[0].shape, examples[0].ndim
    declared = spec.shape if spec.shape is not None and len(spec.shape) == rank else (None,) * rank
    return [
        axis
        for axis in range(rank - 1, 0, -1)
        if axis in (1, rank - 1)
        and (
            isinstance(declared[axis], int) or (declared[axis] not in free and shape[axis] <= _MOST_CHANNELS)
        )
        and shape[axis] > 1
        and all(each.ndim == rank and each.shape[axis] == shape[axis] for each in examples)
    ]


class ErrorMetric(Metric):
    name = "error"
    description = "the worst output's relative error, as the RMS over its channels"
    default_budget = 5.0
    power = 1

    def __init__(
        self,
        signature: Signature,
        specs: Sequence[TensorSpec],
        batches: Sequence[Batch],
        examples: Sequence[Tensors],
    ) -> None:
        super().__init__([spec.name for spec in specs])
        free = {size for spec in signature.inputs for size in spec.shape or () if isinstance(size, str)}
        self._parts = [_Output(spec, free, batches, [each[spec.name] for each in examples]) for spec in specs]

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
        seen = []
        for part, wanted in zip(self._parts, digest, strict=True):
            array = outputs[part.name]
            found, owner = part.table(batch, array)
            if part.smooth and batch.mask is None and found.size < array.size:
                checked(array.max())  # the values that were not sampled
            power = (
                np.where(np.isfinite(wanted), wanted, 0).astype(np.float64) ** 2
                if part.smooth
                else np.zeros(found.shape)
            )
            # Wide outputs are summed over the whole batch, to keep the tally small.
            owner = owner if wanted.shape[1] <= _MOST_CHANNELS else np.zeros_like(owner)
            members = (owner == np.unique(owner)[:, None]).astype(np.float64)
            squares = part.squares(wanted, found)
            totals = (
                members @ side.astype(np.float64) * np.ones_like(part.weight) for side in (squares, power)
            )
            seen.append(_Sums(next(totals), next(totals), members.sum(1)))
        return seen

    def score(self, seen: Sequence[list[_Sums]], samples: int) -> Score:
        scores, details = [], {}
        for place, part in enumerate(self._parts):
            sums = _Sums(
                *(np.concatenate(column) for column in zip(*(each[place] for each in seen), strict=True))
            )

            def estimate(kept: NDArray[np.bool_], part: _Output = part, sums: _Sums = sums) -> float:
                return part.error(sums, kept)

            # With no change seen, the share of changed labels may still be 2.3 / n, at 90%.
            slack = 0.0 if part.smooth else 2.3 / max(sums.rows.sum(), 1)
            drop, error, groups = jackknife(estimate, len(sums.rows))
            scores.append(bounded(drop, error, groups, samples, {}, slack if drop == 0 else 0.0))
            details[f"{'error' if part.smooth else 'changed'}:{part.name}"] = scores[-1].drop
        worst = max(scores, key=lambda score: score.drop)
        return Score(worst.drop, max(score.upper for score in scores), samples, worst.standard_error, details)
