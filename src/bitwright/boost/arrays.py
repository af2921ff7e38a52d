"""The learner's array type, and the blocks in which it goes through long arrays.

Comments and docstrings write a shape by what each axis counts: (row, feature) has one value for each row and
feature, and (query + 1) has one more element than there are queries.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Integer = int | np.integer

# The rows that one NumPy expression or kernel call handles, so that its temporaries stay small. Set by hand.
BLOCK_ROWS = 1 << 16


def blocks(count: int, size: int = BLOCK_ROWS) -> list[slice]:
    """Divide `count` items into consecutive slices of `size`. The last may be shorter."""
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def ceil_divide(dividend: int, divisor: int) -> int:
    """Divide two whole numbers, and round up."""
    return -(-dividend // divisor)


def starts_of(sizes: Array | list[int]) -> Array:
    """Return (run + 1): where each run starts, and where the last ends, from the runs' `sizes` (run)."""
    return np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])


def for_kernels(array: Array, dtype: type[np.generic]) -> Array:
    """Return the array in the one form that kernels are compiled for: contiguous, aligned and writable."""
    return np.require(array, dtype, ["C", "W", "A", "E"])
