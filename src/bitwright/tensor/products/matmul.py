"""`numpy.matmul`'s rules for shapes, over products on stored codes."""

import math

import numpy as np

from bitwright.support.errors import InputError
from bitwright.tensor import layout
from bitwright.tensor.arrays import Floats, Shape
from bitwright.tensor.checks import not_finite
from bitwright.tensor.formats import AccPrecision
from bitwright.tensor.products.matrix import multiply
from bitwright.tensor.stored import Stored


def matmul(
    weights: Stored,
    other: np.ndarray,
    *,
    swapped: bool,
    weights_first: bool,
    int8_activations: bool,
    precision: AccPrecision,
) -> Floats:
    """Multiply a quantized tensor and an array, as `numpy.matmul` does.

    Args:
        weights: The quantized operand.
        other: The other operand, of any real type.
        swapped: Whether the last two axes of `weights` count as swapped.
        weights_first: True for `weights @ other`, and False for `other @ weights`.
        int8_activations: Whether `other` is first quantized to int8, in groups of 32 along the summed axis.
        precision: The type of the running totals.

    Raises:
        InputError: The shapes do not agree, or activations that must be quantized are not finite.
    """
    shape = weights.shape
    if swapped:
        shape = (*shape[:-2], shape[-1], shape[-2])
    if weights_first:
        _check_inner_lengths(shape, other.shape)
    else:
        _check_inner_lengths(other.shape, shape)
    floats = other
    if other.dtype != np.float32:
        with np.errstate(over="ignore"):
            floats = other.astype(np.float32)

    # As columns, the other operand is always on the right: x @ w is (w.T @ x.T).T.
    if floats.ndim == 1:
        columns = floats[:, None]
    elif weights_first:
        columns = floats
    else:
        columns = floats.swapaxes(-1, -2)
    transposed = len(shape) > 1 and swapped == weights_first
    try:
        product = _multiply_stacks(weights, transposed, columns, int8_activations, precision)
    except InputError:
        if int8_activations and not np.isfinite(floats).all():
            raise not_finite(other, "The activations") from None
        raise

    # Drop the axes that vectors were given, and undo the transposition.
    if len(shape) == 1:
        return product[..., 0, 0] if other.ndim == 1 else product[..., 0, :]
    if other.ndim == 1:
        return product[..., 0]
    return product if weights_first else product.swapaxes(-1, -2)


def _check_inner_lengths(left: Shape, right: Shape) -> None:
    if left and right:
        right_depth = right[0] if len(right) == 1 else right[-2]
        if left[-1] == right_depth:
            return
    raise InputError(f"Cannot multiply shapes {left} and {right}: their inner lengths must agree.")


def _multiply_stacks(
    weights: Stored, transposed: bool, inputs: Floats, int8_activations: bool, precision: AccPrecision
) -> Floats:
    """Multiply matrices that are (..., output, depth) once `transposed` by `inputs` (..., depth, count)."""
    matrix_shape = weights.shape if len(weights.shape) > 1 else (1, *weights.shape)
    stack = matrix_shape[:-2]
    outputs = matrix_shape[-1] if transposed else matrix_shape[-2]
    depth, count = inputs.shape[-2:]
    is_empty = inputs.size == 0 or math.prod(weights.shape) == 0
    # Unless they are transposed, stacked matrices are one tall matrix.
    if inputs.ndim == 2 and not is_empty and not (stack and transposed):
        product = multiply(weights, transposed, inputs, int8_activations, precision)
        return product.reshape(*stack, outputs, count)

    try:
        batch = np.broadcast_shapes(stack, inputs.shape[:-2])
    except ValueError:
        raise InputError(f"Cannot multiply stacks of shapes {stack} and {inputs.shape[:-2]}.") from None
    if is_empty:
        return np.zeros((*batch, outputs, count), np.float32)
    if not stack:  # the stacked inputs are one wide matrix
        all_columns = inputs.swapaxes(-1, -2).reshape(-1, depth).T
        product = multiply(weights, transposed, all_columns, int8_activations, precision)
        return product.T.reshape(*batch, count, outputs).swapaxes(-1, -2)

    out = np.empty((*batch, outputs, count), np.float32)
    inputs = np.broadcast_to(inputs, (*batch, depth, count))
    for index in np.ndindex(batch):
        positions = zip(index[-len(stack) :], stack, strict=True)
        matrix_index = tuple(position % length for position, length in positions)  # a length of 1 broadcasts
        matrix = layout.select(weights, matrix_index)
        out[index] = multiply(matrix, transposed, inputs[index], int8_activations, precision)
    return out
