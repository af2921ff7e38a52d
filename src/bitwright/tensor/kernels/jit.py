"""Numba's decorators with this project's settings, typed, and the scalar rounding rule."""

import logging
from collections.abc import Callable
from typing import SupportsFloat, TypeVar

import numba
import numpy as np

F = TypeVar("F", bound=Callable[..., object])
_log = logging.getLogger(__name__)


def kernel_with(**options: object) -> Callable[[F], F]:
    """Make a decorator that works as `kernel` does, with more of Numba's options.

    Args:
        **options: Passed to `numba.njit`, such as `fastmath` or `parallel`.
    """
    # NumPy's error model drops the check before each division, which would stop loops from vectorizing.
    settings = {"nogil": True, "error_model": "numpy", **options}

    def decorate(function: F) -> F:
        try:
            compiled: F = numba.njit(cache=True, **settings)(function)
        except RuntimeError as error:  # no folder can be written
            _log.info("Each process will compile for itself: %s.", error)
            compiled = numba.njit(**settings)(function)
        return compiled

    return decorate


def kernel(function: F) -> F:
    """Compile a function on its first call. It is cached on disk, and releases the GIL while it runs."""
    return kernel_with()(function)


def inline(function: F) -> F:
    """Compile a function into each kernel that calls it."""
    compiled: F = numba.njit(inline="always", error_model="numpy")(function)
    return compiled


@inline
def round_code(
    x: SupportsFloat, scale: SupportsFloat, qmin: SupportsFloat, qmax: SupportsFloat
) -> np.float32:
    """Quantize one value inside a kernel, by the rule of `rounding.to_codes`.

    Args:
        x: The value.
        scale: The size of one step. The division is done in float32.
        qmin: The lowest code.
        qmax: The highest code.

    Returns:
        The nearest code from `qmin` to `qmax`, with ties to even.
    """
    code: np.float32 = np.rint(np.float32(x) / np.float32(scale))
    return min(max(code, np.float32(qmin)), np.float32(qmax))
