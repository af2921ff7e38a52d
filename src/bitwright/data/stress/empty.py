"""Inputs with nothing in them, which a service meets sooner or later."""

import numpy as np

from bitwright.data.stress.batches import takes_any_batch
from bitwright.data.stress.sequences import Layout
from bitwright.records import Batch, Signature, Tensors


def empty_inputs(signature: Signature, layout: Layout | None, batch: Batch) -> dict[str, Tensors]:
    """Make the empty inputs that the model's axes allow.

    Args:
        signature: The model's.
        layout: Where its inputs hold the steps of a sequence, if they do.
        batch: One of the user's, to cut down.

    Returns:
        Up to two sets of inputs, by what the summary calls them.
    """
    cases: dict[str, Tensors] = {}
    if takes_any_batch(signature, batch):
        cases["an empty batch"] = {name: array[:0] for name, array in batch.inputs.items()}
    if layout and not layout.fixed_length:
        step_axes = {**layout.axes, "position_ids": 1}
        inputs = dict(batch.inputs)
        for name in inputs.keys() & step_axes.keys():
            inputs[name] = np.take(inputs[name], np.arange(0), step_axes[name])
        cases["a sequence of length 0"] = inputs
    return cases
