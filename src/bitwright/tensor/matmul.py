"""`numpy.matmul`'s rules for shapes, over products on stored codes."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bitwright.support.errors import InputError
from bitwright.tensor import layout
from bitwright.tensor.checks import not_finite
from bitwright.tensor.formats import AccPrecision
from bitwright.tensor.products import Floats, multiply
from bitwright.tensor.stored import Stored


def matmul(
    weights: Stored, swapped: bool, x: NDArray[Any], on_left: bool, integer: bool, precision: AccPrecision
) -> Floats:
    """`w @ x`, or `x @ w` unless `on_left`. `w` is `weights`, with its last two axes `swapped` or not."""
    shape = (*weights.shape[:-2], *weights.shape[:-3:-1]) if swapped else weights.shape
    left, right = (shape, x.shape) if on_left else (x.shape, shape)
    if not left or not right or left[-1] != right[-2:][0]:
        raise InputError(f"Cannot multiply shapes {left} and {right}: their inner lengths must agree.")
    given = x
    if x.dtype != np.float32:
        with np.errstate(over="ignore"):
            x = x.astype(np.float32)
    # As columns, the other operand is always on the right: x @ w is (w.T @ x.T).T.
    columns = x[:, None] if x.ndim == 1 else x if on_left else x.swapaxes(-1, -2)
    transposed = len(shape) > 1 and swapped == on_left
    try:
        out = _batched(weights, transposed, columns, integer, precision)
    except InputError:
        if integer and not np.isfinite(x).all():
            raise not_finite(given, "The activations") from None
        raise
    if x.ndim == 1:
        return out[..., 0, 0] if len(shape) == 1 else out[..., 0]
    return out[..., 0, :] if len(shape) == 1 else out if on_left else out.swapaxes(-1, -2)


def _batched(weights: Stored, transposed: bool, x: Floats, integer: bool, precision: AccPrecision) -> Floats:
    """Matrices (..., output, depth), as they are once `transposed`, times `x` (..., depth, count)."""
    *stack, rows, columns = weights.shape if len(weights.shape) > 1 else (1, *weights.shape)
    outputs, (depth, count) = columns if transposed else rows, x.shape[-2:]
    if x.ndim == 2 and x.size and math.prod(weights.shape) and not (stack and transposed):
        return multiply(weights, transposed, x, integer, precision).reshape(*stack, outputs, count)
    try:
        batch = np.broadcast_shapes(tuple(stack), x.shape[:-2])
    except ValueError:
        raise InputError(f"Cannot multiply stacks of shapes {tuple(stack)} and {x.shape[:-2]}.") from None
    if not x.size or not math.prod(weights.shape):
        return np.zeros((*batch, outputs, count), np.float32)
    if not stack:
        flat = multiply(weights, transposed, x.swapaxes(-1, -2).reshape(-1, depth).T, integer, precision)
        return flat.T.reshape(*batch, count, outputs).swapaxes(-1, -2)
    out, x = np.empty((*batch, outputs, count), np.float32), np.broadcast_to(x, (*batch, depth, count))
    for at in np.ndindex(batch):
        own = tuple(i % length for i, length in zip(at[len(at) - len(stack) :], stack, strict=True))
        out[at] = multiply(layout.select(weights, own), transposed, x[at], integer, precision)
    return out
