"""Numba's decorators with this project's settings, typed, and the scalar rounding rule."""

import logging
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np

F = TypeVar("F", bound=Callable[..., Any])


def kernel_with(**options: Any) -> Callable[[F], F]:
    """`kernel` with more of Numba's options, such as `fastmath` or `parallel`."""
    # NumPy's error model drops the check before each division, which would stop loops from vectorizing.
    settings = {"nogil": True, "error_model": "numpy", **options}

    def decorate(function: F) -> F:
        try:
            return cast(F, numba.njit(cache=True, **settings)(function))
        except RuntimeError as error:  # no folder can be written
            logging.getLogger(__name__).info("Each process will compile for itself: %s.", error)
            return cast(F, numba.njit(**settings)(function))

    return decorate


def kernel(function: F) -> F:
    """Compile on first call, cache on disk, and release the GIL."""
    return kernel_with()(function)


def inline(function: F) -> F:
    """A helper that is compiled into the kernels that call it."""
    return cast(F, numba.njit(inline="always", error_model="numpy")(function))


@inline
def round_code(x: Any, scale: Any, qmin: Any, qmax: Any) -> np.float32:
    """Divide in float32, round to nearest with ties to even, saturate: `rounding.to_codes` for one value."""
    code: np.float32 = np.rint(np.float32(x) / np.float32(scale))
    return min(max(code, np.float32(qmin)), np.float32(qmax))
