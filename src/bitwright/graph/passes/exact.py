"""Shrinks, without changing a value, the large constants that must not be rounded: indices and masks."""

import numpy as np
import onnx_ir as ir

from bitwright.graph.editor import Editor, Value, ints
from bitwright.graph.tensors import INLINE_BYTES
from bitwright.records import Array

_MASK_VALUE = 1e30


def is_mask(array: Array) -> bool:
    return not np.isfinite(array).all() or bool(np.abs(array).max() > _MASK_VALUE)


def bytes_for(largest: int) -> int:
    return max(-(-largest.bit_length() // 8), 1)


def to_bytes(whole: Array) -> Array:
    """[..., bytes], the lowest first. The runtime that transformers.js loads has no 16-bit integers."""
    return (whole[..., None] >> 8 * np.arange(bytes_for(int(whole.max())))).astype(np.uint8)


def from_bytes(editor: Editor, digits: Value, count: int) -> Value:
    """int64."""
    weighted = editor.op("Mul", editor.cast(digits, ir.DataType.INT64), 256 ** np.arange(count))
    return editor.op("ReduceSum", weighted, ints(-1), keepdims=0)


def _narrowed(editor: Editor, array: Array, dtype: ir.DataType) -> Value | None:
    least, most = int(array.min()), int(array.max())
    for kind in (np.uint8, np.int8):
        if np.iinfo(kind).min <= least and most <= np.iinfo(kind).max:
            return editor.cast(editor.stored(array.astype(kind)), dtype)
    if 2 * (count := bytes_for(most - least)) > array.itemsize:
        return None
    above = from_bytes(editor, editor.stored(to_bytes(array - least)), count)
    return editor.cast(editor.op("Add", above, np.int64(least)), dtype)


def _looked_up(editor: Editor, array: Array) -> Value | None:
    table, places = np.unique(array, return_inverse=True)
    if len(table) > 256:
        return None
    codes = editor.stored(places.reshape(array.shape).astype(np.uint8))
    return editor.op("Gather", table, editor.cast(codes, ir.DataType.INT32))


def shrink_exactly(editor: Editor) -> None:
    for value in list(editor.graph.initializers.values()):
        tensor = value.const_value
        if tensor is None or tensor.nbytes < INLINE_BYTES or value.is_graph_output() or not value.uses():
            continue
        smaller = None
        if tensor.dtype in (ir.DataType.INT64, ir.DataType.INT32):
            smaller = _narrowed(editor, editor.array(value), tensor.dtype)
        elif tensor.dtype in (ir.DataType.FLOAT, ir.DataType.DOUBLE) and is_mask(
            array := editor.array(value)
        ):
            smaller = _looked_up(editor, array)
        if smaller is not None:
            value.replace_all_uses_with(smaller)
