"""Cuts batches down, or fills them up, to time or probe a model on."""

from dataclasses import replace

import numpy as np

from bitwright.data.arrays.layout import batch_axis
from bitwright.data.roles import fixed, token_input
from bitwright.records import Array, Batch, Signature, Tensors


def timing_inputs(signature: Signature, batch: Batch, batch_size: int) -> Tensors:
    """The batch with `batch_size` samples, repeated if need be; as it is, if its size is fixed."""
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
