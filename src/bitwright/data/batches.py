"""Inputs to time or probe a model on."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from bitwright.data.arrays.layout import batch_axis
from bitwright.data.roles import fixed, is_cache, token_input, zeros
from bitwright.graph.branches import FLAG
from bitwright.records import Array, Batch, Signature, Tensors


def decode_step(signature: Signature, batch: Batch, past: int = 128) -> Tensors | None:
    """One new token of one sequence after `past` cached ones, or None if the model has no growing cache."""
    tokens = token_input(signature)
    caches = [spec for spec in signature.inputs if is_cache(spec.name)]
    if tokens is None or not caches or fixed(tokens, 1) not in (None, 1) or fixed(tokens, 0) not in (None, 1):
        return None
    if any(fixed(spec, -2) or ".encoder." in spec.name for spec in caches):
        return None
    step: dict[str, Array] = {}
    for spec in signature.inputs:
        given = batch.inputs[spec.name]
        if is_cache(spec.name):
            shape = (*given.shape[:-2], past, given.shape[-1])
            by_sample = batch_axis(signature, spec) == 0 and given.ndim > 2
            step[spec.name] = np.zeros((1, *shape[1:]), spec.dtype) if by_sample else zeros(spec, 1, past)
        elif spec.name == "attention_mask":
            step[spec.name] = np.ones((1, past + 1), spec.dtype)
        elif spec.name == "position_ids":
            step[spec.name] = np.full((1, 1), past, spec.dtype)
        elif spec.name == FLAG:
            step[spec.name] = np.ones_like(given)
        elif given.shape == batch.inputs[tokens.name].shape:
            step[spec.name] = given[:1, :1].copy()
        else:
            step[spec.name] = given[:1] if batch_axis(signature, spec) == 0 else given
    return step


def timing_inputs(signature: Signature, batches: Sequence[Batch], batch_size: int) -> Tensors:
    """The first batch with `batch_size` samples, repeated if need be; as it is, if its size is fixed."""
    batch = batches[0]
    axes = {}
    for spec in signature.inputs:
        array, axis = batch.inputs[spec.name], batch_axis(signature, spec) or 0
        if array.ndim and array.shape[axis] == batch.size and fixed(spec, axis) is None:
            axes[spec.name] = axis
    if not axes or fixed(signature.inputs[0], 0) == 1 or all(fixed(out, 0) == 1 for out in signature.outputs):
        return batch.inputs
    rows = np.arange(batch_size) % batch.size
    return {name: x.take(rows, axes[name]) if name in axes else x for name, x in batch.inputs.items()}


def first_tokens(signature: Signature, batch: Batch, count: int) -> Batch:
    """The batch with its texts cut short; as it is, if their length is fixed or they start with padding."""
    tokens = token_input(signature)
    if tokens is None or fixed(tokens, 1) or (batch.mask is not None and not batch.mask[:, 0].all()):
        return batch
    shape = batch.inputs[tokens.name].shape
    inputs = {name: x[:, :count].copy() if x.shape == shape else x for name, x in batch.inputs.items()}
    label = batch.label[:, :count] if batch.label is not None and batch.label.shape == shape else batch.label
    return replace(
        batch, inputs=inputs, label=label, mask=None if batch.mask is None else batch.mask[:, :count]
    )


def without_padding(signature: Signature, batch: Batch) -> Batch:
    """The batch without the last positions, which are padding in all of its texts."""
    if batch.mask is None or batch.mask[:, -1].any() or not batch.mask.any():
        return batch
    return first_tokens(signature, batch, 1 + int(np.flatnonzero(batch.mask.any(axis=0))[-1]))


def some_samples(signature: Signature, batch: Batch, which: slice | Array) -> Batch:
    """Part of the batch; all of it, unless every input has its samples along a free axis 0."""
    for x in signature.inputs:
        if batch.inputs[x.name].shape[:1] != (batch.size,) or batch_axis(signature, x) or fixed(x, 0):
            return batch
    inputs = {name: array[which] for name, array in batch.inputs.items()}

    def part(array: Array | None) -> Array | None:
        return None if array is None else array[which]

    return replace(
        batch,
        inputs=inputs,
        ids=batch.ids[which],
        label=part(batch.label),
        mask=part(batch.mask),
        group=part(batch.group),
        source_mask=part(batch.source_mask),
    )


def is_cached_step(batch: Batch) -> bool:
    """Whether it takes a merged decoder's branch for cached steps."""
    return bool(np.any(batch.inputs.get(FLAG, False)))
