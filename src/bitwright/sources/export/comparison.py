"""Compares what a graph computes with what the PyTorch model does."""

import numpy as np

from bitwright.backends import RunError, Session
from bitwright.records import Array, Tensors

_TOLERANCE = 0.01  # of an output's norm. By hand: far above rounding, and below a frozen branch
_ABSOLUTE_TOLERANCE = 1e-6  # for an output that is all zeros
_SMALLEST_NORM = 1e-30  # to divide by
_MOST_REASON_CHARACTERS = 200  # of the runtime's message


def find_difference(
    session: Session, inputs: Tensors, expected: Tensors, mask: Array | None = None
) -> str | None:
    """Run a graph, and say how it differs from the model.

    Args:
        session: The graph.
        inputs: What to run it on.
        expected: The model's outputs, in the order of the graph's.
        mask: [samples, positions]. An output that starts with these axes is compared only where it is true.

    Returns:
        A clause for a message, or None if the two agree.
    """
    try:
        outputs = session(inputs).values()
    except RunError as error:
        reason = " ".join(str(error.__cause__).split())
        return f"it fails ({reason[:_MOST_REASON_CHARACTERS]})"
    for (name, reference), actual in zip(expected.items(), outputs, strict=True):
        if actual.shape != reference.shape:
            return f"its {name!r} has the shape {list(actual.shape)}, not {list(reference.shape)}"
        if mask is not None and reference.shape[:2] == mask.shape:
            reference = reference[mask]
            actual = actual[mask]
        excess = excess_error(_finite(actual), _finite(reference))
        if excess is not None:
            return f"its {name!r} is {100 * excess:.3g}% off"
    return None


def excess_error(actual: Array, reference: Array) -> float | None:
    """Return the error as a share of the reference's norm, unless it is small enough for an export."""
    norm = _norm(reference)
    error_norm = _norm(actual - reference)
    if error_norm <= _TOLERANCE * norm + _ABSOLUTE_TOLERANCE:
        return None
    return error_norm / max(norm, _SMALLEST_NORM)


def _finite(array: Array) -> Array:
    floats = array.astype(np.promote_types(array.dtype, np.float32), copy=False)
    return np.asarray(np.nan_to_num(floats, posinf=0, neginf=0))


def _norm(array: Array) -> float:
    """Summed in float64, without a copy of that size."""
    flat = array.ravel()
    return float(np.sqrt(np.einsum("i,i", flat, flat, dtype=np.float64)))
