"""The scale and zero point of each block."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class QParams:
    """One block's mapping: `value = (code - zero_point) * scale`."""

    __module__ = "bitwright"
    scale: float
    zero_point: int = 0


def frozen(array: Any, dtype: Any = None) -> NDArray[Any]:
    """A read-only, contiguous, aligned view, which is a copy only where it must be."""
    view: NDArray[Any] = np.asarray(array, dtype, order="C")
    view = view.view() if view.flags.aligned else view.copy()
    view.flags.writeable = False
    return view


def _narrowest(zero_points: NDArray[Any]) -> NDArray[Any]:
    low, high = zero_points.min(initial=0), zero_points.max(initial=0)
    dtype = next(t for t in ("i1", "i2", "i4") if np.iinfo(t).min <= low <= high <= np.iinfo(t).max)
    return frozen(zero_points, dtype)


class QParamsArray(Sequence[QParams]):
    """A `QParams` for each block, in C order, backed by arrays shaped like the grid of blocks."""

    def __init__(self, scales: NDArray[Any], zero_points: NDArray[Any] | None = None) -> None:
        self._scales = frozen(scales)
        self._zero_points = None if zero_points is None else _narrowest(zero_points)

    @property
    def scales(self) -> NDArray[Any]:
        """In the scheme's scale type."""
        return self._scales

    @property
    def zero_points(self) -> NDArray[Any] | None:
        """In the narrowest integer type that holds them all. None if the scheme is symmetric."""
        return self._zero_points

    @property
    def nbytes(self) -> int:
        return self._scales.nbytes + (0 if self._zero_points is None else self._zero_points.nbytes)

    @cached_property
    def widened(self) -> tuple[NDArray[np.float32], NDArray[np.int32]]:
        """Both arrays, flat and in the types that the kernels read."""
        zero_points = np.empty(0, np.int32) if self._zero_points is None else self._zero_points
        return frozen(self._scales.ravel(), np.float32), frozen(zero_points.ravel(), np.int32)

    def pick(self, select: Any) -> "QParamsArray":
        """Apply one selection, a function of an array, to both arrays."""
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
        zero_point = 0 if self._zero_points is None else int(self._zero_points.ravel()[index])
        return QParams(float(self._scales.ravel()[index]), zero_point)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, QParamsArray):
            return all(map(np.array_equal, self.widened, other.widened))
        if not isinstance(other, Sequence):
            return NotImplemented
        return len(self) == len(other) and list(self) == list(other)

    def __reduce__(self) -> tuple[Any, ...]:
        return QParamsArray, (self._scales, self._zero_points)

    def __repr__(self) -> str:
        shown = ", ".join(map(repr, self[:3]))
        return f"[{shown}, ... {len(self):,} in all]" if len(self) > 3 else f"[{shown}]"
