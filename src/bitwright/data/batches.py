"""Cuts batches down, or fills them up, to time or probe a model on."""

from dataclasses import replace

import numpy as np

from bitwright.data.arrays.layout import batch_axis
from bitwright.data.roles import fixed, is_named_mask, token_input
from bitwright.records import Array, Batch, Signature, Tensors


def timing_inputs(signature: Signature, batch: Batch, batch_size: int) -> Tensors:
    """Make the inputs of one call on `batch_size` samples, repeating the batch's if it has too few.

    Returns:
        The new inputs; or the batch's own, if the model fixes the number of samples.
    """
    axes = _free_sample_axes(signature, batch)
    if not axes or _is_fixed_to_one_sample(signature):
        return batch.inputs
    samples = np.arange(batch_size) % batch.size
    inputs = dict(batch.inputs)
    for name, axis in axes.items():
        inputs[name] = inputs[name].take(samples, axis)
    return inputs


def _free_sample_axes(signature: Signature, batch: Batch) -> dict[str, int]:
    """By input, the axis that its samples lie along, where that may have any length."""
    axes = {}
    for spec in signature.inputs:
        array = batch.inputs[spec.name]
        axis = batch_axis(signature, spec) or 0
        if array.ndim and array.shape[axis] == batch.size and fixed(spec, axis) is None:
            axes[spec.name] = axis
    return axes


def _is_fixed_to_one_sample(signature: Signature) -> bool:
    return fixed(signature.inputs[0], 0) == 1 or all(fixed(output, 0) == 1 for output in signature.outputs)


def first_tokens(signature: Signature, batch: Batch, count: int) -> Batch:
    """Cut a batch's texts to their first `count` tokens.

    Returns:
        The shorter batch; or the same, if the model takes no tokens or fixes their number, or if a text
        starts with padding.
    """
    tokens = token_input(signature)
    if tokens is None or fixed(tokens, 1):
        return batch
    if batch.mask is not None and not batch.mask[:, 0].all():
        return batch

    shape = batch.inputs[tokens.name].shape
    inputs = dict(batch.inputs)
    for name, array in batch.inputs.items():
        if array.shape == shape:
            inputs[name] = array[:, :count].copy()
    label = batch.label
    if label is not None and label.shape == shape:
        label = label[:, :count]
    mask = None if batch.mask is None else batch.mask[:, :count]
    return replace(batch, inputs=inputs, label=label, mask=mask)


def without_padding(signature: Signature, batch: Batch) -> Batch:
    """Cut off the last positions of a batch that are padding in all its texts, if `first_tokens` can."""
    if batch.mask is None or batch.mask[:, -1].any() or not batch.mask.any():
        return batch
    real_positions = np.flatnonzero(batch.mask.any(axis=0))
    return first_tokens(signature, batch, int(real_positions[-1]) + 1)


def half_padded(batch: Batch) -> Batch | None:
    """Mark the second half of each sequence as padding, if an input of ones and zeros masks them."""
    if batch.mask is None:
        return None
    mask = batch.mask & (batch.mask.cumsum(axis=1) <= (batch.mask.sum(axis=1, keepdims=True) + 1) // 2)
    masks = {
        name: mask.astype(array.dtype)
        for name, array in batch.inputs.items()
        if is_named_mask(name) and np.array_equal(array, batch.mask)
    }
    return replace(batch, inputs={**batch.inputs, **masks}, mask=mask) if masks else None


def some_samples(signature: Signature, batch: Batch, which: slice | Array) -> Batch:
    """Take part of a batch.

    Args:
        signature: The model's.
        batch: The batch.
        which: An index of the samples: a slice, or their places.

    Returns:
        Those samples; or the whole batch, unless every input has its samples along a free axis 0.
    """
    for spec in signature.inputs:
        has_a_row_each = batch.inputs[spec.name].shape[:1] == (batch.size,)
        names_another_axis = batch_axis(signature, spec) not in (None, 0)
        if not has_a_row_each or names_another_axis or fixed(spec, 0):
            return batch

    def part(array: Array | None) -> Array | None:
        return None if array is None else array[which]

    return replace(
        batch,
        inputs={name: array[which] for name, array in batch.inputs.items()},
        ids=batch.ids[which],
        label=part(batch.label),
        mask=part(batch.mask),
        group=part(batch.group),
        source_mask=part(batch.source_mask),
    )
