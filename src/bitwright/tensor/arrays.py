"""Small helpers for arrays and their sizes."""

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

Shape = tuple[int, ...]
Floats = NDArray[np.float32]
FLOAT32_MAX = float(np.finfo(np.float32).max)


def ceil_div(count: int, size: int) -> int:
    """Return how many parts of this size it takes to hold `count`."""
    return -(-count // size)


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple


def frozen(array: ArrayLike, dtype: DTypeLike | None = None) -> np.ndarray:
    """Return a read-only, contiguous, aligned view of an array, which is a copy only where it must be."""
    contiguous = np.asarray(array, dtype, order="C")
    view = contiguous.view() if contiguous.flags.aligned else contiguous.copy()
    view.flags.writeable = False
    return view
