"""The description of one graph to export, and the names of its axes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from bitwright.records import Array
from bitwright.sources.export.torch_types import TorchObject

# The names that Optimum gives to free axes.
BATCH = "batch_size"
LENGTH = "sequence_length"
PAST_LENGTH = "past_sequence_length"
TOTAL_LENGTH = "total_sequence_length"
ENCODER_LENGTH = "encoder_sequence_length"

Axes = dict[int, str]
"""The names of some of a tensor's axes, by their positions."""
TOKEN_AXES: Axes = {0: BATCH, 1: LENGTH}

TorchTensors = dict[str, TorchObject]


@dataclass(frozen=True, eq=False)
class ExportSpec:
    """What to feed a PyTorch model as it is exported, and which of its results to keep."""

    example: dict[str, Array]
    """The inputs that it is traced on."""
    axes: dict[str, Axes]
    """For each input, the axes to leave free if the model allows it."""
    call: Callable[[TorchObject, TorchTensors], TorchTensors]
    """Runs the model on the graph's inputs, and gives the graph's outputs."""
    other_examples: Sequence[dict[str, Array]]
    """Inputs of other shapes, to check the export on."""


def tensors_for(model: TorchObject, arrays: Mapping[str, Array]) -> TorchTensors:
    """Copy arrays into torch tensors on the model's device."""
    import torch

    device = next((weight.device for weight in model.parameters()), "cpu")
    return {name: torch.from_numpy(np.array(array)).to(device) for name, array in arrays.items()}
