"""What a model takes and gives."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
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
    rounded: bool = field(default=False, compare=False)
    """Of an output: it is a float that the model computed and then rounded, such as a pixel's byte."""
    selected: bool = field(default=False, compare=False)
    """Of an output: it comes from entries picked by their values, so another model may give more or fewer."""
    skips_from: frozenset[str] = field(default=frozenset(), compare=False)
    """Of an output: the inputs whose values reach it by a skip connection, around all the weights."""
    takes_nan: bool = field(default=False, compare=False)
    """Of an input: the graph looks for NaN in it, so that marks a missing value and not a broken sample."""
    takes_infinity: bool = field(default=False, compare=False)


@dataclass(frozen=True)
class Signature:
    """A model's inputs and outputs, in order. Inputs that only stand for weights are left out."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    sequences: tuple[TensorSpec, ...] = ()
    """The outputs that are lists of tensors or of maps. A session gives each as one array."""
    operators: frozenset[str] = field(default=frozenset(), compare=False)
    optional: tuple[TensorSpec, ...] = ()
    """The inputs that have a default value, and so are not among `inputs`."""

    def taking(self, names: Collection[str]) -> "Signature":
        """With those of the optional inputs that are named as inputs like any other."""
        given = tuple(spec for spec in self.optional if spec.name in names)
        others = tuple(spec for spec in self.optional if spec.name not in names)
        return replace(self, inputs=(*self.inputs, *given), optional=others) if given else self
