"""Inputs of other sizes than an export's example, which show whether it froze a branch."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from bitwright.records import Array
from bitwright.sources.export.examples import FIRST_WORD, position_ids
from bitwright.sources.export.spec import BATCH, ENCODER_LENGTH, PAST_LENGTH, ExportSpec

# These bound the memory of one trial, and were chosen by hand.
_MOST_VALUES = 1 << 26  # in one layer's attention, or in all the inputs and outputs
_MOST_INPUT_VALUES = 1 << 22  # where the axis is not one of tokens
_ALWAYS_AFFORDABLE = 512  # tokens
MOST_TOKENS = 10_000

_SHORTER_LENGTHS = (16, 64, 256, 1024)  # each is tried if it is at most half of the longest. By hand
# A trial past the end of a traced range goes an eighth further, and at least two. By hand: a branch there
# must change more than a token or two.
_OVERSHOOT_DIVISOR = 8
_LEAST_OVERSHOOT = 2
_LEAST_TRACED = 2  # the exporter never traces a free axis for a smaller size

Axis = tuple[str, int]
"""An input's name, and the position of one of its axes."""
Ranges = Mapping[Axis, tuple[int, float]]
"""For each axis that is free in a graph, the least and the greatest size that the exporter traced it for."""


@dataclass(frozen=True)
class Trial:
    """One axis at another size."""

    axis: Axis
    size: int
    tokens: int | None = None
    """The length of the whole text, if the axis is one of tokens."""


def affordable_length(spec: ExportSpec, outputs: Mapping[str, Array], heads: int) -> int:
    """Return the most tokens that a trial has, unless a branch is known to lie further on.

    Args:
        spec: The export.
        outputs: What the model gives for the example.
        heads: The attention heads in one layer.
    """
    if "input_ids" not in spec.example:
        return _ALWAYS_AFFORDABLE
    values = sum(array.size for array in (*spec.example.values(), *outputs.values()))
    values_per_token = math.ceil(values / spec.example["input_ids"].size)
    by_attention = math.isqrt(_MOST_VALUES // heads)
    by_tensors = _MOST_VALUES // values_per_token
    return max(min(by_attention, by_tensors), _ALWAYS_AFFORDABLE)


def plan_trials(
    spec: ExportSpec, ranges: Ranges, limit: int, affordable: int, promised: int | None
) -> list[Trial]:
    """Choose texts of several lengths up to the model's limit, and sizes just outside what was traced.

    Args:
        spec: The export.
        ranges: Those of its graph.
        limit: The most tokens that the model takes.
        affordable: From `affordable_length`.
        promised: The most tokens that the user has said a text will have.

    Returns:
        The trials, the shortest texts first.
    """
    distinct: dict[tuple[Axis, int], Trial] = {}  # tied axes share a trial
    input_values = sum(array.size for array in spec.example.values())
    for axis, (least, greatest) in ranges.items():
        trials = []
        if least > _LEAST_TRACED:
            trials.append(Trial(axis, least - 1))
        tied = _tied_axes(spec, ranges, axis)
        other_tokens = _tokens_on_other_axes(spec, tied)
        if other_tokens is not None:
            for length in _text_lengths(greatest + other_tokens, limit, affordable, promised):
                if length > other_tokens:
                    trials.append(Trial(axis, length - other_tokens, length))
        elif input_values * greatest / _example_size(spec, axis) <= _MOST_INPUT_VALUES:
            trials.append(Trial(axis, _just_past(greatest)))
        for trial in trials:
            distinct[tied[0], trial.size] = trial
    return sorted(distinct.values(), key=lambda trial: (trial.tokens or 0, trial.size))


def inputs_for(spec: ExportSpec, ranges: Ranges, trial: Trial) -> dict[str, Array]:
    """Bring the example to the trial's size, with one sample unless the batch is what is tried."""
    sizes = dict.fromkeys(_batch_axes(spec, ranges), 1)
    sizes |= dict.fromkeys(_tied_axes(spec, ranges, trial.axis), trial.size)
    rng = np.random.default_rng(0)
    inputs = dict(spec.example)
    for (name, position), size in sizes.items():
        inputs[name] = _resized(name, inputs[name], position, size, rng)
    past = _cached_tokens(spec, inputs)
    if past and "position_ids" in inputs:  # a decoder's mask and positions count its cache too
        samples, length = inputs["input_ids"].shape
        inputs["attention_mask"] = np.ones((samples, past + length), np.int64)
        inputs["position_ids"] = position_ids(samples, length, past)
    return inputs


def _axis_name(spec: ExportSpec, axis: Axis) -> str:
    name, position = axis
    return spec.axes[name][position]


def _example_size(spec: ExportSpec, axis: Axis) -> int:
    name, position = axis
    return int(spec.example[name].shape[position])


def _batch_axes(spec: ExportSpec, ranges: Ranges) -> list[Axis]:
    return [axis for axis in ranges if _axis_name(spec, axis) == BATCH]


def _tied_axes(spec: ExportSpec, ranges: Ranges, axis: Axis) -> list[Axis]:
    """The free axes that change with this one: the batch's, or the others of its size."""
    batch_axes = _batch_axes(spec, ranges)
    if axis in batch_axes:
        return batch_axes
    size = _example_size(spec, axis)
    return [other for other in ranges if other not in batch_axes and _example_size(spec, other) == size]


def _cached_tokens(spec: ExportSpec, inputs: Mapping[str, Array]) -> int:
    for name, array in inputs.items():
        for position, axis_name in spec.axes[name].items():
            if axis_name == PAST_LENGTH:
                return int(array.shape[position])
    return 0


def _tokens_on_other_axes(spec: ExportSpec, tied: Sequence[Axis]) -> int | None:
    """How many tokens of the example's text do not lie along these axes. None if they are not of tokens."""
    for axis in tied:
        if axis == ("input_ids", 1):
            return _cached_tokens(spec, spec.example)
        if _axis_name(spec, axis) == PAST_LENGTH:
            return int(spec.example["input_ids"].shape[1])
        if _axis_name(spec, axis) == ENCODER_LENGTH:
            return 0
    return None


def _just_past(greatest: float) -> int:
    end = int(greatest)
    return end + max(end // _OVERSHOOT_DIVISOR, _LEAST_OVERSHOOT)


def _text_lengths(traced: float, limit: int, affordable: int, promised: int | None) -> set[int]:
    """The lengths of text to try, where the exporter traced for `traced` tokens at most."""
    longest = min(limit, affordable)
    lengths = {length for length in _SHORTER_LENGTHS if 2 * length <= longest}
    lengths.add(longest)
    if promised is not None and (promised <= affordable or traced < promised):
        lengths.add(promised)
    if traced < limit:
        lengths.add(min(_just_past(traced), limit))
    return lengths


def _resized(name: str, array: Array, position: int, size: int, rng: np.random.Generator) -> Array:
    """Cut the axis at `position`; or add entries after its first, so that it starts and ends as before."""
    old_size = array.shape[position]
    if size <= old_size:
        return array.take(range(size), position)
    added = array.take(rng.integers(old_size, size=size - old_size), position)
    # Attention over a few repeated values gives much the same whichever positions it reads.
    if name == "input_ids" and position == 1:
        added = rng.integers(min(FIRST_WORD, array.max()), array.max() + 1, added.shape)
    elif array.dtype.kind == "f":
        finite = np.nan_to_num(array.astype(np.float64), posinf=0, neginf=0)
        added = rng.uniform(finite.min(), finite.max(), added.shape)
    first, rest = np.split(array, [1], position)
    return np.concatenate([first, added.astype(array.dtype), rest], position)
