"""Where two models part ways: the signal-to-noise ratio of each tensor that both compute."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from bitwright.records import Batch, Tensors
from bitwright.stages.compare.likeness import EXACT_DB, Sketch, fitted_snr, snr
from bitwright.stages.compare.matching import match
from bitwright.stages.compare.probes import Step
from bitwright.stages.compare.sketching import ProbedBatches, Side

DIFFERENT_DB = 80.0
"""Under this, a difference is more than the order of float32 arithmetic."""
CLEAN_DB = 40.0
"""About what one rounding to 8 bits leaves."""
_LEAST_JUMP_DB = 2.0  # a smaller fall is no jump. Set by hand, over what sampling alone gives
_JUMPS = 5  # so many of the largest are named
_LEAST_SIZE = 2  # values for each sample: anything smaller is a scale or a statistic
# Operators that only move values about, or round them for the next.
_MOVES = (
    "Cast",
    "Dropout",
    "DynamicQuantizeLinear",
    "Expand",
    "Flatten",
    "Identity",
    "Pad",
    "QuantizeLinear",
    "Reshape",
    "Slice",
    "Split",
    "Squeeze",
    "Tile",
    "Transpose",
    "Unsqueeze",
)


@dataclass(frozen=True)
class Tensor:
    """One that both models compute. A ratio is None if B's values are not finite."""

    name: str
    node: str
    op: str
    match: str
    """Its name in B. The other names are A's."""
    snr_db: float | None
    """After a factor and an offset were fitted to each channel."""
    raw_snr_db: float | None
    fall_db: float = 0.0
    """How far it lies under the worst of the tensors that it is computed from."""


@dataclass(frozen=True, eq=False)
class Trace:
    """What probing two models found."""

    tensors: Sequence[Tensor]
    """In the order of A."""
    sought: int
    """How many of A's tensors were looked for in B."""
    unfused_outputs: Sequence[Tensors]
    """B's for each batch, as its file spells them out."""


def trace(a: Side, b: Side, data: ProbedBatches) -> Trace:
    """Run both models unfused, pair their tensors, and measure how far each pair differs."""
    landmarks = _landmarks(a, data.batches[0].size)
    shapes = {a.shapes[name] for name in landmarks}
    of_a, _ = a.sketch(landmarks, data)
    of_b, unfused_outputs = b.sketch([name for name, shape in b.shapes.items() if shape in shapes], data)
    tensors = _measure_pairs(a.prober.steps, of_a, of_b)
    return Trace(_with_falls(tensors, a.prober.steps), len(landmarks), unfused_outputs)


def _landmarks(side: Side, samples: int) -> list[str]:
    """The tensors that are computed rather than moved about, and the outputs."""
    names = []
    for step in side.prober.steps:
        for name in step.outputs:
            shape = side.shapes.get(name)
            if not shape:
                continue
            size = math.prod(shape)
            is_output = name in side.prober.outputs and size > 0
            is_computed = step.op not in _MOVES and size >= _LEAST_SIZE * samples
            if is_output or is_computed:
                names.append(name)
    return names


def _measure_pairs(
    steps: Sequence[Step], of_a: Mapping[str, Sketch], of_b: Mapping[str, Sketch]
) -> dict[str, Tensor]:
    matches = match(of_a, of_b)
    tensors = {}
    for step in steps:
        for name in step.outputs:
            if name not in matches:
                continue
            in_a = of_a[name]
            in_b = of_b[matches[name]]
            raw = snr(in_a.flat(), in_b.flat())
            tensors[name] = Tensor(name, step.name, step.op, matches[name], fitted_snr(in_a, in_b), raw)
    return tensors


def _with_falls(tensors: Mapping[str, Tensor], steps: Sequence[Step]) -> list[Tensor]:
    """Carry the worst ratio so far along the graph's edges, and see how far each tensor lowers it."""
    worst_before: dict[str, float] = {}
    worst_after: dict[str, float] = {}
    for step in steps:
        inherited = min((worst_after.get(name, EXACT_DB) for name in step.reads), default=EXACT_DB)
        for name in step.outputs:
            worst_before[name] = inherited
            worst_after[name] = inherited
            if name in tensors:
                worst_after[name] = min(inherited, max(tensors[name].snr_db or 0, 0))

    def falls_below(ceiling: float) -> list[float]:
        return [max(min(worst_before[name], ceiling) - worst_after[name], 0) for name in tensors]

    falls = falls_below(CLEAN_DB)
    if max(falls, default=0) < _LEAST_JUMP_DB:  # a slight difference comes from somewhere too
        falls = falls_below(DIFFERENT_DB)
    return [replace(tensor, fall_db=fall) for tensor, fall in zip(tensors.values(), falls, strict=True)]


def first_difference(tensors: Sequence[Tensor]) -> Tensor | None:
    """Find the first tensor that differs. One that was only rescaled counts only if nothing else differs."""
    changed = (tensor for tensor in tensors if (tensor.snr_db or 0) < DIFFERENT_DB)
    rescaled = (tensor for tensor in tensors if (tensor.raw_snr_db or 0) < DIFFERENT_DB)
    return next(changed, None) or next(rescaled, None)


def largest_jumps(tensors: Sequence[Tensor]) -> list[Tensor]:
    """List the few tensors that fall farthest, the largest fall first."""
    jumps = [tensor for tensor in tensors if tensor.fall_db >= _LEAST_JUMP_DB]
    return sorted(jumps, key=lambda tensor: -tensor.fall_db)[:_JUMPS]


def output_snr(
    name: str, batches: Sequence[Batch], of_a: Sequence[Tensors], of_b: Sequence[Tensors]
) -> float | None:
    """Measure one output's ratio, over the positions that are not padding.

    Args:
        name: The output's.
        batches: What the models ran on. Those for which the two outputs differ in shape are left out.
        of_a: A's outputs for each batch.
        of_b: B's.

    Returns:
        The ratio in dB, or None if no batch is left or B's values are not finite.
    """
    a_values = []
    b_values = []
    for batch, a_outputs, b_outputs in zip(batches, of_a, of_b, strict=True):
        a = a_outputs[name]
        b = b_outputs[name]
        if a.shape != b.shape:
            continue
        if batch.mask is not None and batch.mask.shape == a.shape[:2]:
            a = a[batch.mask]
            b = b[batch.mask]
        a_values.append(a.ravel())
        b_values.append(b.ravel())
    if not a_values:
        return None
    return snr(np.concatenate(a_values), np.concatenate(b_values))
