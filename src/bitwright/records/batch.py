"""Samples, ready to run."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Tensors = Mapping[str, Array]
Run = Callable[[Tensors], Tensors]
"""A loaded model: from its inputs to its outputs, both by name."""


@dataclass(frozen=True, eq=False)
class Batch:
    """One run's worth of inputs, in the model's own types."""

    inputs: Tensors
    ids: NDArray[np.int64]
    """Each sample's place in the user's data."""
    label: Array | None = None
    mask: NDArray[np.bool_] | None = None
    """Samples by positions, False where a sequence is padding."""
    group: NDArray[np.uint64] | None = None
    """[samples]: equal for those that belong together, such as one query's pairs. None if all are apart."""
    source_mask: NDArray[np.bool_] | None = None
    """That of an encoder's input, where `mask` is its decoder's. Their lengths differ."""
    stress: bool = False
    """Whether it was derived from the user's samples. Its `ids` then lie past theirs."""
    weight: float = 1.0
    """How many of the user's batches it is as large as."""

    @property
    def masks(self) -> list[NDArray[np.bool_]]:
        return [mask for mask in (self.mask, self.source_mask) if mask is not None]

    def mask_of(self, shape: tuple[int, ...]) -> NDArray[np.bool_] | None:
        """The mask of a tensor with a value for each position, if there is one."""
        return next((mask for mask in self.masks if mask.shape == shape[:2]), None)

    @property
    def size(self) -> int:
        return len(self.ids)
