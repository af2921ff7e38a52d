"""Inputs of other sizes than an export's example, which show whether it froze a branch."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from bitwright.records import Array
from bitwright.sources.export.specs import BATCH, PAST, ExportSpec

# These bound the memory of one trial, and were chosen by hand.
_MOST_VALUES = 1 << 26  # in one layer's attention, or in all the inputs and outputs
_MOST_INPUT_VALUES = 1 << 22  # where the axis is not one of tokens
_ALWAYS_TRIED = 512  # tokens
MOST_TOKENS = 10_000
_FIRST_WORD = 3  # lower ids are most often padding and the marks of a text's ends

Axis = tuple[str, int]
"""An input's name, and one of its axes."""
Ranges = Mapping[Axis, tuple[int, float]]
"""For each axis that is free in a graph, the least and the greatest size that the exporter traced it for."""


@dataclass(frozen=True)
class Trial:
    """One axis at another size."""

    axis: Axis
    size: int
    tokens: int | None = None
    """The length of the whole text, if the axis is one of tokens."""


def _axis_name(spec: ExportSpec, axis: Axis) -> str:
    name, position = axis
    return spec.axes[name][position]


def _size(spec: ExportSpec, axis: Axis) -> int:
    name, position = axis
    return int(spec.example[name].shape[position])


def _tied(spec: ExportSpec, ranges: Ranges, axis: Axis) -> list[Axis]:
    """The free axes that change with this one: the batch's, or the others of its size."""
    batch = [other for other in ranges if _axis_name(spec, other) == BATCH]
    if axis in batch:
        return batch
    return [other for other in ranges if other not in batch and _size(spec, other) == _size(spec, axis)]


def _cached_tokens(spec: ExportSpec, inputs: Mapping[str, Array]) -> int:
    for name, array in inputs.items():
        for position, axis_name in spec.axes[name].items():
            if axis_name == PAST:
                return int(array.shape[position])
    return 0


def _resized(name: str, array: Array, position: int, size: int, rng: np.random.Generator) -> Array:
    """Cut, or with new entries after the first, so that it starts and ends as before."""
    present = array.shape[position]
    if size <= present:
        return array.take(range(size), position)
    added = array.take(rng.integers(present, size=size - present), position)
    # Attention over a few repeated values gives much the same whichever positions it reads.
    if name == "input_ids" and position == 1:
        added = rng.integers(min(_FIRST_WORD, array.max()), array.max() + 1, added.shape)
    elif array.dtype.kind == "f":
        finite = np.nan_to_num(array.astype(np.float64), posinf=0, neginf=0)
        added = rng.uniform(finite.min(), finite.max(), added.shape)
    first, rest = np.split(array, [1], position)
    return np.concatenate([first, added.astype(array.dtype), rest], position)


def inputs_for(spec: ExportSpec, ranges: Ranges, trial: Trial) -> dict[str, Array]:
    """The example at the trial's size, with one sample unless the batch is what is tried."""
    sizes = {axis: 1 for axis in ranges if _axis_name(spec, axis) == BATCH}
    sizes |= dict.fromkeys(_tied(spec, ranges, trial.axis), trial.size)
    rng = np.random.default_rng(0)
    inputs = dict(spec.example)
    for (name, position), size in sizes.items():
        inputs[name] = _resized(name, inputs[name], position, size, rng)
    past = _cached_tokens(spec, inputs)
    if past and "position_ids" in inputs:  # a decoder's mask and positions count its cache too
        samples, length = inputs["input_ids"].shape
        inputs["attention_mask"] = np.ones((samples, past + length), np.int64)
        inputs["position_ids"] = np.tile(np.arange(past, past + length), (samples, 1))
    return inputs


def _other_tokens(spec: ExportSpec, axis: Axis) -> int | None:
    """How many tokens of the text are not on this axis. None if it is no axis of tokens."""
    if axis == ("input_ids", 1):
        return _cached_tokens(spec, spec.example)
    if _axis_name(spec, axis) == PAST:
        return int(spec.example["input_ids"].shape[1])
    return 0 if _axis_name(spec, axis) == "encoder_sequence_length" else None


def affordable_length(spec: ExportSpec, outputs: Mapping[str, Array], heads: int) -> int:
    """The most tokens that a trial has, unless a branch is known to lie further on.

    Args:
        spec: The export.
        outputs: What the model gives for the example.
        heads: The attention heads in one layer.
    """
    if "input_ids" not in spec.example:
        return _ALWAYS_TRIED
    values = sum(array.size for array in (*spec.example.values(), *outputs.values()))
    values_per_token = math.ceil(values / spec.example["input_ids"].size)
    length = min(math.isqrt(_MOST_VALUES // heads), _MOST_VALUES // values_per_token)
    return max(length, _ALWAYS_TRIED)


def _past(greatest: float) -> int:
    """Far enough past the end of a traced range that a branch there changes more than a token or two."""
    return int(greatest) + max(int(greatest) // 8, 2)


def _lengths(traced: float, limit: int, affordable: int, promised: int | None) -> set[int]:
    """The lengths of text to try, where the exporter traced for `traced` tokens at most."""
    longest = min(limit, affordable)
    lengths = {length for length in (16, 64, 256, 1024) if 2 * length <= longest}
    lengths.add(longest)
    if promised is not None and (promised <= affordable or traced < promised):
        lengths.add(promised)
    if traced < limit:
        lengths.add(min(_past(traced), limit))
    return lengths


def trials(
    spec: ExportSpec, ranges: Ranges, limit: int, affordable: int, promised: int | None
) -> list[Trial]:
    """Texts of several lengths up to the model's limit, and sizes just outside what the exporter traced.

    Args:
        spec: The export.
        ranges: Those of its graph.
        limit: The most tokens that the model takes.
        affordable: From `affordable_length`.
        promised: The most tokens that the user has said a text will have.

    Returns:
        The trials, the shortest texts first.
    """
    found: dict[tuple[Axis, int], Trial] = {}  # tied axes share a trial
    input_values = sum(array.size for array in spec.example.values())
    for axis, (least, greatest) in ranges.items():
        own = []
        if least > 2:  # the exporter never traces for fewer than two
            own.append(Trial(axis, least - 1))
        tied = _tied(spec, ranges, axis)
        counts = [_other_tokens(spec, other) for other in tied]
        others = next((count for count in counts if count is not None), None)
        if others is not None:
            lengths = _lengths(greatest + others, limit, affordable, promised)
            own.extend(Trial(axis, length - others, length) for length in lengths if length > others)
        elif input_values * greatest / _size(spec, axis) <= _MOST_INPUT_VALUES:
            own.append(Trial(axis, _past(greatest)))
        found |= {(tied[0], trial.size): trial for trial in own}
    return sorted(found.values(), key=lambda trial: (trial.tokens or 0, trial.size))
