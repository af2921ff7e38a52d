"""What a model takes and gives."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass(frozen=True)
class TensorSpec:
    """One input or output. An axis is a length, a name, or None; a shape of None has unknown rank."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | str | None, ...] | None
    last_op: str = field(default="", compare=False)
    """Of an output: the last operator that computed its values, such as Softmax."""


@dataclass(frozen=True)
class Signature:
    """A model's inputs and outputs, in order. Inputs that only stand for weights are left out."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    sequences: tuple[TensorSpec, ...] = ()
    """The outputs that are lists of tensors or of maps. A session gives each as one array."""
    operators: frozenset[str] = field(default=frozenset(), compare=False)
