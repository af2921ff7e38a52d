"""Inputs with nothing in them, which a service meets sooner or later."""

import numpy as np

from bitwright.data.stress.batches import takes_any_batch
from bitwright.data.stress.sequences import Layout
from bitwright.records import Batch, Signature, Tensors


def empty_inputs(signature: Signature, layout: Layout | None, batch: Batch) -> dict[str, Tensors]:
    """Those that the model's axes allow, by what the summary calls them."""
    found: dict[str, Tensors] = {}
    if takes_any_batch(signature, batch):
        found["an empty batch"] = {name: array[:0] for name, array in batch.inputs.items()}
    if layout and not layout.fixed_length:
        axes = {**layout.axes, "position_ids": 1}
        found["a sequence of length 0"] = {
            name: np.take(array, np.arange(0), axes[name]) if name in axes else array
            for name, array in batch.inputs.items()
        }
    return found
