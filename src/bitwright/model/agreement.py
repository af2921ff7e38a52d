"""Whether an edited float model still computes the same."""

import math

import numpy as np

from bitwright.records import Array, Tensors

# The relative error that reordering float32 arithmetic may cause. Set by hand, far over its own rounding.
_TOLERANCE = 2e-3
# The same for a model in half precision.
_HALF_TOLERANCE = 3e-2
_TINY = 1e-30  # keeps an output of zeros from dividing by zero


def disagreement(expected: Tensors, found: Tensors, half: bool) -> str | None:
    """Compare the float outputs of two models.

    Args:
        expected: The outputs of the model as it was, each of any shape.
        found: Those of the edited model.
        half: Whether the first is in half precision.

    Returns:
        How the worst output changed, or None if that is no more than reordering float arithmetic may cause.
    """
    tolerance = _HALF_TOLERANCE if half else _TOLERANCE
    worst = (0.0, "")
    for name, before in expected.items():
        if before.dtype.kind not in "fV" or not before.size:  # bfloat16 is of the kind V
            continue
        after = found[name]
        if _differs_by_a_few_entries(before, after, tolerance):
            continue
        if before.shape != after.shape:
            return f"The output {name!r} changed its shape"
        worst = max(worst, (_relative_error(before, after), name))

    error, name = worst
    if error <= tolerance:
        return None
    return f"The output {name!r} changed by {error:.1%}"


def _norm(array: Array) -> float:
    return float(np.linalg.norm(array.astype(np.float64, copy=False)))


def _differs_by_a_few_entries(before: Array, after: Array, tolerance: float) -> bool:
    """Whether these are one list of the values over a threshold, but for a few that stood right at it."""
    if before.ndim != after.ndim or np.count_nonzero(np.subtract(before.shape, after.shape)) != 1:
        return False
    if abs(after.size - before.size) > tolerance * before.size:
        return False
    return abs(_norm(after) - _norm(before)) <= tolerance * _norm(before)


def _relative_error(before: Array, after: Array) -> float:
    """Over the entries that were finite. It is infinite if any of them no longer is."""
    was_finite = np.isfinite(before)
    old = before[was_finite].astype(np.float64)
    new = after[was_finite].astype(np.float64)
    error = _norm(new - old) / max(_norm(old), _TINY)
    return error if math.isfinite(error) else math.inf
