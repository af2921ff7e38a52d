"""Takes small samples of the tensors that one model computes for a few batches."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from bitwright.backends.base import Shape
from bitwright.model.running import Results, run_in_order
from bitwright.records import Array, Batch, Run, StatePairs, Tensors
from bitwright.stages.compare.likeness import Sketch
from bitwright.stages.compare.probes import Prober, strides_for

# The values that are kept of each tensor: in all, but no fewer from one batch. Set by hand.
_VALUES = 32768
_LEAST_VALUES = 1024


@dataclass(frozen=True, eq=False)
class ProbedBatches:
    """The few batches that both models are probed on."""

    batches: Sequence[Batch]
    state: StatePairs

    def run(self, run: Run) -> Results:
        """Yield each batch with its outputs. One runs at a time, since an unfused model takes much memory."""
        return run_in_order(run, self.batches, self.state)


@dataclass(frozen=True, eq=False)
class Side:
    """One of the two models, ready to be probed."""

    prober: Prober
    shapes: Mapping[str, Shape]
    """Those of its tensors, for the first batch."""
    adapt: Callable[[Run], Run]
    """Makes a run of the model take the data's types."""

    def sketch(self, names: Sequence[str], data: ProbedBatches) -> tuple[dict[str, Sketch], list[Tensors]]:
        """Run the model unfused, and return a sketch of each named tensor, and each batch's outputs."""
        most_values = max(_VALUES // len(data.batches), _LEAST_VALUES)
        shapes = {self.shapes[name] for name in names}
        strides_by_shape = {shape: strides_for(shape, most_values) for shape in shapes}
        strides = {name: strides_by_shape[self.shapes[name]] for name in names}
        first_mask = data.batches[0].mask
        position_axes = {name: _position_axes(self.shapes[name], first_mask) for name in names}

        sampler = self.prober.sampler(strides)
        parts: dict[str, list[Array]] = {name: [] for name in names}
        outputs: list[Tensors] = []
        for batch, result in data.run(self.adapt(sampler)):
            for name, sample in sampler.samples(result).items():
                parts[name].append(
                    _with_nan_at_padding(sample, batch.mask, position_axes[name], strides[name])
                )
            outputs.append({name: result[name] for name in self.prober.outputs if name in result})
        return {name: Sketch(self.shapes[name], parts[name]) for name in names}, outputs


def _position_axes(shape: Shape, mask: Array | None) -> tuple[int, ...]:
    """The axes that run along a sequence: the second, or the last two of attention scores."""
    if mask is None:
        return ()
    if len(shape) == 4:
        samples, _, queries, keys = shape
        if (samples, queries) == mask.shape and keys == queries:
            return 2, 3
    return (1,) if shape[:2] == mask.shape else ()


def _with_nan_at_padding(sample: Array, mask: Array | None, axes: Sequence[int], strides: Shape) -> Array:
    """A float32 copy of a strided sample. `mask`, [samples, positions], is the batch's, without strides."""
    with np.errstate(over="ignore"):
        sample = sample.astype(np.float32)
    if mask is None:
        return sample
    for axis in axes:
        by_position = np.moveaxis(sample, axis, 1)
        is_real = mask[:: strides[0], :: strides[axis]]
        if is_real.shape == by_position.shape[:2]:
            by_position[~is_real] = np.nan
    return sample
