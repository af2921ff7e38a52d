"""The scale and zero point of each block."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import overload

import numpy as np
from numpy.typing import NDArray

from bitwright.tensor.arrays import Floats, frozen

ZERO_POINT_TYPES = (np.int8, np.int16, np.int32)
"""The types that zero points are stored in, the narrowest first."""
_SHOWN_IN_REPR = 3


@dataclass(frozen=True)
class QParams:
    """One block's mapping: `value = (code - zero_point) * scale`.

    Attributes:
        scale: The value of one step of the codes.
        zero_point: The code that stands for 0. It is 0 in a symmetric scheme.
    """

    __module__ = "bitwright"
    scale: float
    zero_point: int = 0


def _in_narrowest_type(zero_points: np.ndarray) -> np.ndarray:
    low = zero_points.min(initial=0)
    high = zero_points.max(initial=0)
    fitting = (
        dtype for dtype in ZERO_POINT_TYPES if np.iinfo(dtype).min <= low <= high <= np.iinfo(dtype).max
    )
    return frozen(zero_points, next(fitting))


class QParamsArray(Sequence[QParams]):
    """A `QParams` for each block of a tensor, in C order, backed by read-only arrays.

    Args:
        scales: One for each block, shaped like the grid of blocks.
        zero_points: 32-bit integers of the same shape, or None for a symmetric scheme.
    """

    def __init__(self, scales: np.ndarray, zero_points: np.ndarray | None = None) -> None:
        self._scales = frozen(scales)
        self._zero_points = None if zero_points is None else _in_narrowest_type(zero_points)

    @property
    def scales(self) -> np.ndarray:
        """The scales, shaped like the grid of blocks, in the scheme's scale type."""
        return self._scales

    @property
    def zero_points(self) -> np.ndarray | None:
        """The zero points, in the narrowest integer type that holds them. None if the scheme is symmetric."""
        return self._zero_points

    @property
    def nbytes(self) -> int:
        """The bytes that the scales and zero points take together."""
        if self._zero_points is None:
            return self._scales.nbytes
        return self._scales.nbytes + self._zero_points.nbytes

    @cached_property
    def widened(self) -> tuple[Floats, NDArray[np.int32]]:
        """The scales and the zero points, if any, flat and in the types that the kernels read."""
        zero_points = np.empty(0, np.int32) if self._zero_points is None else self._zero_points
        return frozen(self._scales.ravel(), np.float32), frozen(zero_points.ravel(), np.int32)

    def pick(self, select: Callable[[np.ndarray], np.ndarray]) -> "QParamsArray":
        """Apply the same selection to the array of scales and to that of zero points."""
        zero_points = None if self._zero_points is None else select(self._zero_points)
        return QParamsArray(select(self._scales), zero_points)

    def __len__(self) -> int:
        return self._scales.size

    @overload
    def __getitem__(self, index: int) -> QParams: ...
    @overload
    def __getitem__(self, index: slice) -> "QParamsArray": ...
    def __getitem__(self, index: int | slice) -> "QParams | QParamsArray":
        if isinstance(index, slice):
            return self.pick(lambda array: array.ravel()[index])
        scale = float(self._scales.ravel()[index])
        if self._zero_points is None:
            return QParams(scale)
        return QParams(scale, int(self._zero_points.ravel()[index]))

    def __eq__(self, other: object) -> bool:
        if isinstance(other, QParamsArray):
            return all(map(np.array_equal, self.widened, other.widened))
        if not isinstance(other, Sequence):
            return NotImplemented
        return len(self) == len(other) and list(self) == list(other)

    def __reduce__(self) -> tuple[type["QParamsArray"], tuple[np.ndarray, np.ndarray | None]]:
        return QParamsArray, (self._scales, self._zero_points)

    def __repr__(self) -> str:
        shown = ", ".join(map(repr, self[:_SHOWN_IN_REPR]))
        if len(self) > _SHOWN_IN_REPR:
            return f"[{shown}, ... {len(self):,} in all]"
        return f"[{shown}]"
