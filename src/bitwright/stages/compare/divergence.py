"""Where two models part ways: the signal-to-noise ratio of each tensor that both compute."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from bitwright.graph import protos
from bitwright.model.running import run_in_order
from bitwright.records import Array, Batch, Run, StatePairs, Tensors
from bitwright.stages.compare.likeness import EXACT_DB, Sketch, fitted_snr, match, snr
from bitwright.stages.compare.probes import Prober, Shape, steps

DIFFERENT_DB = 80.0
"""Under this, a difference is more than the order of float32 arithmetic."""
_CLEAN_DB = 40.0  # about what one rounding to 8 bits leaves
_LEAST_JUMP_DB = 2.0  # set by hand, over what sampling alone gives
_JUMPS = 5
_VALUES, _LEAST_VALUES = 32768, 1024  # of each tensor: in all, and from one batch
_LEAST_SIZE = 2  # values for each sample: anything smaller is a scale or a statistic
_MOVES = (
    *("Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten", "Identity", "Cast", "Expand", "Slice"),
    *("Split", "Pad", "Tile", "Dropout", "QuantizeLinear", "DynamicQuantizeLinear"),
)


@dataclass(frozen=True)
class Tensor:
    name: str
    node: str
    op: str
    match: str
    """Its name in the second model."""
    snr_db: float | None
    raw_snr_db: float | None
    fall_db: float
    """How far it lies under the worst of the tensors that it is computed from."""


@dataclass(frozen=True, eq=False)
class Side:
    """One model, with the shapes of its tensors for the first batch."""

    prober: Prober
    shapes: Mapping[str, Shape]
    adapt: Callable[[Run], Run]
    """Makes a run of the model take the data's types."""

    def sketch(
        self, names: Sequence[str], batches: Sequence[Batch], state: StatePairs
    ) -> tuple[dict[str, Sketch], list[Tensors]]:
        """Samples of the named tensors, and the model's outputs."""
        most = max(_VALUES // len(batches), _LEAST_VALUES)
        by_shape = {shape: steps(shape, most) for shape in {self.shapes[name] for name in names}}
        strides = {name: by_shape[self.shapes[name]] for name in names}
        parts: dict[str, list[Array]] = {name: [] for name in names}
        first, outputs = batches[0].mask, list[Tensors]()
        for batch, result in run_in_order(self.adapt(self.prober.sampler(strides)), batches, state):
            for name, sample in self.prober.samples(result, names).items():
                axes = () if first is None else _position_axes(self.shapes[name], first.shape)
                parts[name].append(_unpadded(sample, batch.mask, axes, strides[name]))
            outputs.append(
                {out.name: result[out.name] for out in self.prober.model.graph.output if out.name in result}
            )
        return {name: Sketch(self.shapes[name], parts[name]) for name in names}, outputs


def _position_axes(shape: Shape, mask: Shape) -> Shape:
    """The axes that run along a sequence: the second, or the last two of attention scores."""
    if len(shape) == 4 and (shape[0], *shape[2:]) == (*mask, mask[-1]):
        return 2, 3
    return (1,) if shape[:2] == mask else ()


def _unpadded(sample: Array, mask: Array | None, axes: Shape, strides: Shape) -> Array:
    with np.errstate(over="ignore"):
        sample = sample.astype(np.float32)
    for axis in axes:
        view = np.moveaxis(sample, axis, 1)
        if mask is not None and (real := mask[:: strides[0], :: strides[axis]]).shape == view.shape[:2]:
            view[~real] = np.nan
    return sample


def _landmarks(side: Side, samples: int) -> list[str]:
    """Tensors that are computed rather than moved about, and the outputs."""
    outputs = {value.name for value in side.prober.model.graph.output}
    return [
        name
        for node in side.prober.nodes
        for name in node.output
        if (shape := side.shapes.get(name))
        and math.prod(shape) >= (1 if name in outputs else _LEAST_SIZE * samples)
        and (name in outputs or node.op_type not in _MOVES)
    ]


def trace(
    a: Side, b: Side, batches: Sequence[Batch], state: StatePairs
) -> tuple[list[Tensor], int, list[Tensors]]:
    """The shared tensors in the order of `a`, how many were sought, and the unfused outputs of `b`."""
    wanted = _landmarks(a, batches[0].size)
    shapes = {a.shapes[name] for name in wanted}
    ours, _ = a.sketch(wanted, batches, state)
    theirs, outputs = b.sketch([name for name, shape in b.shapes.items() if shape in shapes], batches, state)
    pairs = match(ours, theirs)
    worst: dict[str, float] = {}
    found, levels = [], []
    for node in a.prober.nodes:
        before = min((worst.get(name, EXACT_DB) for name in protos.reads(node)), default=EXACT_DB)
        for name in filter(None, node.output):
            worst[name] = before
            if name in pairs:
                one, other = ours[name], theirs[pairs[name]]
                fitted, raw = fitted_snr(one, other), snr(one.flat(), other.flat())
                worst[name] = min(before, max(fitted or 0, 0))
                found.append((name, node.name, node.op_type, pairs[name], fitted, raw))
                levels.append((before, worst[name]))
    for clean in (_CLEAN_DB, DIFFERENT_DB):  # a slight difference comes from somewhere too
        falls = [max(min(before, clean) - after, 0) for before, after in levels]
        if max(falls, default=0) >= _LEAST_JUMP_DB:
            break
    return [Tensor(*row, fall) for row, fall in zip(found, falls, strict=True)], len(wanted), outputs


def first_difference(tensors: Sequence[Tensor]) -> Tensor | None:
    """A tensor that was only rescaled does not count, unless nothing else differs."""
    changed = (tensor for tensor in tensors if (tensor.snr_db or 0) < DIFFERENT_DB)
    rescaled = (tensor for tensor in tensors if (tensor.raw_snr_db or 0) < DIFFERENT_DB)
    return next(changed, None) or next(rescaled, None)


def largest_jumps(tensors: Sequence[Tensor]) -> list[Tensor]:
    jumps = [tensor for tensor in tensors if tensor.fall_db >= _LEAST_JUMP_DB]
    return sorted(jumps, key=lambda tensor: -tensor.fall_db)[:_JUMPS]


def output_snr(
    name: str, batches: Sequence[Batch], expected: Sequence[Tensors], found: Sequence[Tensors]
) -> float | None:
    """Over the real positions of the batches in which the two outputs have one shape."""
    pairs = []
    for batch, one, other in zip(batches, expected, found, strict=True):
        a, b = one[name], other[name]
        if a.shape == b.shape:
            real = batch.mask if batch.mask is not None and batch.mask.shape == a.shape[:2] else ...
            pairs.append((a[real].ravel(), b[real].ravel()))
    return snr(*map(np.concatenate, zip(*pairs, strict=True))) if pairs else None
