"""Shrinks, without changing a value, the large constants that must not be rounded: indices and masks."""

import numpy as np
import onnx_ir as ir

from bitwright.graph.editor import Editor, Value, ints
from bitwright.graph.serialized import INLINE_BYTES
from bitwright.records import Array

# A larger magnitude stands for infinity, as `finfo.min` does in a mask. Set by hand.
_MASK_VALUE = 1e30
_BYTE_VALUES = 256


def is_mask(array: Array) -> bool:
    """Tell whether a float array of any shape holds values that are not finite, or that stand for such."""
    return not np.isfinite(array).all() or bool(np.abs(array).max() > _MASK_VALUE)


def bytes_for(largest: int) -> int:
    """Return how many bytes the whole numbers from 0 to `largest` need, which is at least one."""
    return max((largest.bit_length() + 7) // 8, 1)


def to_bytes(whole: Array) -> Array:
    """Split whole numbers into bytes. The runtime that transformers.js loads has no 16-bit integers.

    Args:
        whole: [...], none of them negative.

    Returns:
        [..., bytes] in uint8, the lowest byte first.
    """
    shifts = 8 * np.arange(bytes_for(int(whole.max())))
    return (whole[..., None] >> shifts).astype(np.uint8)


def from_bytes(editor: Editor, digits: Value, count: int) -> Value:
    """Add the nodes that undo `to_bytes`: from uint8 [..., count] to int64 [...]."""
    place_values = _BYTE_VALUES ** np.arange(count)
    weighted = editor.op("Mul", editor.cast(digits, ir.DataType.INT64), place_values)
    return editor.op("ReduceSum", weighted, ints(-1), keepdims=0)


def shrink_exactly(editor: Editor) -> None:
    """Store large integer constants in fewer bytes, and large masks as codes for a table of their values."""
    for value in list(editor.graph.initializers.values()):
        tensor = value.const_value
        if tensor is None or tensor.nbytes < INLINE_BYTES or value.is_graph_output() or not value.uses():
            continue
        smaller = None
        if tensor.dtype in (ir.DataType.INT64, ir.DataType.INT32):
            smaller = _narrowed(editor, editor.array(value), tensor.dtype)
        elif tensor.dtype in (ir.DataType.FLOAT, ir.DataType.DOUBLE):
            smaller = _looked_up(editor, editor.array(value))
        if smaller is not None:
            value.replace_all_uses_with(smaller)


def _narrowed(editor: Editor, array: Array, dtype: ir.DataType) -> Value | None:
    """The integers from a narrower store, if that takes half of their bytes or fewer."""
    least = int(array.min())
    most = int(array.max())
    for byte in (np.uint8, np.int8):
        if np.iinfo(byte).min <= least and most <= np.iinfo(byte).max:
            return editor.cast(editor.stored(array.astype(byte)), dtype)

    count = bytes_for(most - least)
    if 2 * count > array.itemsize:
        return None
    above_least = from_bytes(editor, editor.stored(to_bytes(array - least)), count)
    return editor.cast(editor.op("Add", above_least, np.int64(least)), dtype)


def _looked_up(editor: Editor, array: Array) -> Value | None:
    """The floats from one byte each, if they are a mask with so few distinct values."""
    if not is_mask(array):
        return None
    table, places = np.unique(array, return_inverse=True)
    if len(table) > _BYTE_VALUES:
        return None
    codes = editor.stored(places.reshape(array.shape).astype(np.uint8))
    return editor.op("Gather", table, editor.cast(codes, ir.DataType.INT32))
