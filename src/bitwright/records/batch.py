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
    """[samples]: each one's place in the user's data."""
    label: Array | None = None
    """[samples, ...]: the right answers, if the data has them."""
    mask: NDArray[np.bool_] | None = None
    """[samples, positions]: False where a sequence is padding."""
    group: NDArray[np.uint64] | None = None
    """[samples]: equal for those that belong together, such as one query's pairs. None if all are apart."""
    source_mask: NDArray[np.bool_] | None = None
    """[samples, source positions]: that of an encoder's input, where `mask` is its decoder's."""
    stress: bool = False
    """Whether it was derived from the user's samples. Its `ids` then lie past theirs."""
    weight: float = 1.0
    """How many of the user's batches it is as large as."""

    @property
    def masks(self) -> list[NDArray[np.bool_]]:
        """Those of `mask` and `source_mask` that it has."""
        return [mask for mask in (self.mask, self.source_mask) if mask is not None]

    def mask_of(self, shape: tuple[int, ...]) -> NDArray[np.bool_] | None:
        """Find the mask of a tensor whose shape is [samples, positions, ...], if there is one."""
        return next((mask for mask in self.masks if mask.shape == shape[:2]), None)

    @property
    def size(self) -> int:
        """The number of samples."""
        return len(self.ids)
