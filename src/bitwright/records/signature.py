"""What a model takes and gives."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np


@dataclass(frozen=True)
class TensorSpec:
    """One input or output. Two specs are equal if their names, types and shapes are.

    Attributes:
        name: Its name in the graph.
        dtype: The type of its elements.
        shape: Each axis as a length, a name or None. A shape of None has unknown rank.
        last_op: Of an output: the last operator that computed its values, such as Softmax.
        rounded: Of an output: whether it is a float that the model then rounded, such as a pixel's byte.
        selected: Of an output: whether it comes from entries picked by their values, so that another model
            may give more or fewer.
        ranked: Of an output: whether it comes from rows that a TopK put in order.
        skips_from: Of an output: the inputs that reach it by a skip connection, around all the weights.
        takes_nan: Of an input: whether the graph looks for NaN in it, which then marks a missing value and
            not a broken sample.
        takes_infinity: Of an input: the same for infinity.
    """

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | str | None, ...] | None
    last_op: str = field(default="", compare=False)
    rounded: bool = field(default=False, compare=False)
    selected: bool = field(default=False, compare=False)
    ranked: bool = field(default=False, compare=False)
    skips_from: frozenset[str] = field(default=frozenset(), compare=False)
    takes_nan: bool = field(default=False, compare=False)
    takes_infinity: bool = field(default=False, compare=False)


@dataclass(frozen=True)
class Signature:
    """A model's inputs and outputs, in order.

    Attributes:
        inputs: Those that must be fed. Inputs that only stand for weights are left out.
        outputs: What the model gives.
        sequences: The outputs that are lists of tensors or of maps. A session gives each as one array.
        operators: The types of the graph's operators.
        optional: The inputs that have a default value, and so are not among `inputs`.
    """

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    sequences: tuple[TensorSpec, ...] = ()
    operators: frozenset[str] = field(default=frozenset(), compare=False)
    optional: tuple[TensorSpec, ...] = ()

    def taking(self, names: Collection[str]) -> "Signature":
        """Return the signature in which the optional inputs among `names` are inputs like any other."""
        given = tuple(spec for spec in self.optional if spec.name in names)
        if not given:
            return self
        still_optional = tuple(spec for spec in self.optional if spec.name not in names)
        return replace(self, inputs=(*self.inputs, *given), optional=still_optional)
