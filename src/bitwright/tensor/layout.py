"""Moves codes and scales together, so that `op(q).dequantize() == op(q.dequantize())` exactly.

The operation is applied to each element's block number as well as to its code. The new blocks are the largest
regular ones in which that number does not change. Block numbers are held as one broadcast array an axis, so a
slice, flip or transpose handles a line of them and never the whole tensor's.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bitwright.tensor.formats import QuantStore
from bitwright.tensor.qparams import QParamsArray, frozen
from bitwright.tensor.scheme import QuantScheme, Shape
from bitwright.tensor.stored import Stored

Move = Callable[[NDArray[Any]], Any]


def _along(line: NDArray[Any], axis: int, shape: Shape) -> NDArray[Any]:
    return np.broadcast_to(line.reshape(-1, *[1] * (len(shape) - axis - 1)), shape)


def _collapsed(array: Any) -> NDArray[Any]:
    """Cut each axis that only repeats down to one element."""
    array = np.asarray(array)
    return np.asarray(array[tuple(slice(None if stride else 1) for stride in array.strides)])


def _block_numbers(tensor: Stored) -> list[NDArray[Any]]:
    """Arrays of the tensor's shape that add up to each element's place in the flat grid."""
    shape, grid = tensor.shape, tensor.qparams.scales.shape
    dtype = np.min_scalar_type(len(tensor.qparams))
    return [
        _along((np.arange(shape[axis]) // size * math.prod(grid[axis + 1 :])).astype(dtype), axis, shape)
        for axis, size in enumerate(tensor.scheme.block_shape(shape))
        if grid[axis] > 1
    ]


def _largest_block(parts: Sequence[NDArray[Any]], shape: Shape) -> Shape:
    block = []
    for axis, length in enumerate(shape):
        size = 0
        for part in parts:
            lines = np.moveaxis(part, axis, 0)
            changes = (lines[1:] != lines[:-1]).any(axis=tuple(range(1, len(shape))))
            size = math.gcd(size, int(np.gcd.reduce(np.flatnonzero(changes) + 1)))
        block.append(size or max(length, 1))
    return tuple(block)


def _rebuilt(
    codes: NDArray[np.uint8], parts: Sequence[NDArray[Any]], scheme: QuantScheme, old: QParamsArray
) -> Stored:
    shape = codes.shape
    if not codes.size:
        scheme = scheme.with_block(scheme.block_shape(shape) if scheme.block else None)
        grid = scheme.grid_shape(shape)
        return Stored.from_bytes(codes, scheme, old.pick(lambda array: np.ones(grid, array.dtype)))
    block = _largest_block(parts, shape)
    # Keep the scheme's own blocks wherever they still fit, so that a slice of a tensor is like the tensor.
    own = scheme.block_shape(shape)
    fitting = tuple(a if b % a == 0 or b == n else b for a, b, n in zip(own, block, shape, strict=True))
    if own != fitting or len(scheme.block or ()) > len(shape):
        scheme = scheme.with_block(block)
    else:
        block = own
    corners = tuple(slice(None, None, size) for size in block)
    numbers = np.zeros(scheme.grid_shape(shape), np.intp)
    for part in parts:
        numbers += part[corners].astype(np.intp)
    return Stored.from_bytes(codes, scheme, old.pick(lambda array: array.ravel()[numbers]))


def rearrange(tensor: Stored, move: Move) -> Stored:
    """Apply a function that only moves, repeats or drops the elements of an array."""
    parts = [_collapsed(move(part)) for part in _block_numbers(tensor)]
    return _rebuilt(np.asarray(move(tensor.to_bytes())), parts, tensor.scheme, tensor.qparams)


def permute(tensor: Stored, order: Sequence[int]) -> Stored:
    """Reorder the axes. Blocks turn with them, and keep their size."""
    scheme = tensor.scheme
    if scheme.block is not None:
        padded = ((1,) * len(order) + scheme.block)[len(scheme.block) :]
        scheme = scheme.with_block(tuple(padded[axis] for axis in order))
    qparams = tensor.qparams.pick(lambda array: array.transpose(order))
    return Stored.from_bytes(tensor.to_bytes().transpose(order), scheme, qparams)


def select(tensor: Stored, key: Any) -> Stored:
    """Index as NumPy does, in time and memory that follow the result."""
    shape, scheme = tensor.shape, tensor.scheme
    if len(shape) > 1 and (rows := _whole_rows(tensor, key)) is not None:
        return rows
    packed = scheme.store is QuantStore.U32 and shape
    wanted = np.size(np.broadcast_to(np.uint8(0), shape)[key]) if packed else 0
    if not 0 < 8 * wanted < math.prod(shape):  # chosen by hand: from an eighth on, unpack them all
        return rearrange(tensor, lambda array: array[key])
    *rows_at, columns = (_along(np.arange(n), axis, shape)[key] for axis, n in enumerate(shape))
    byte, bit = np.divmod(columns * scheme.value.bits, 8)
    held = tensor.codes.view(np.uint8)[(*rows_at, byte)]
    codes = tensor.extended(np.asarray(held >> bit & 2**scheme.value.bits - 1, np.uint8))
    return _rebuilt(codes, [_collapsed(part[key]) for part in _block_numbers(tensor)], scheme, tensor.qparams)


def _whole_rows(tensor: Stored, key: Any) -> Stored | None:
    """An embedding lookup, where each row has scales of its own: nothing is unpacked."""
    shape, scheme = tensor.shape, tensor.scheme
    if isinstance(key, tuple):
        everything = [part is ... or (isinstance(part, slice) and part == slice(None)) for part in key[1:]]
        if len(key) not in (1, 2) or not all(everything) or isinstance(key[0], tuple):
            return None
        key = key[0]
    if not isinstance(key, slice) and np.asarray(key).dtype.kind not in "iu":
        return None
    if scheme.block is None or scheme.block_shape(shape)[0] > 1:
        return None
    codes = frozen(tensor.codes[key])
    new_shape = (*codes.shape[:-1], shape[-1])
    if len(scheme.block) == len(shape):
        scheme = scheme.with_block((1,) * (len(new_shape) - len(shape) + 1) + scheme.block[1:])
    return Stored(codes, scheme, tensor.qparams.pick(lambda array: array[key]), new_shape)


def can_join(tensors: Sequence[Stored]) -> bool:
    return len({(t.scheme.value, t.scheme.scale, t.scheme.mode) for t in tensors}) == 1


def join(tensors: Sequence[Stored], combine: Callable[[list[NDArray[Any]]], Any]) -> Stored:
    """Concatenate or stack tensors that `can_join`. The result is stored as the first is."""
    starts = np.cumsum([0, *(len(tensor.qparams) for tensor in tensors)])
    dtype = np.min_scalar_type(starts[-1])
    numbers = [
        np.asarray(sum(_block_numbers(tensor), np.full(tensor.shape, start, dtype)))
        for tensor, start in zip(tensors, starts, strict=False)
    ]
    scales = np.concatenate([tensor.qparams.scales.ravel() for tensor in tensors])
    zero_points = np.concatenate([tensor.qparams.widened[1] for tensor in tensors])
    pooled = QParamsArray(scales, None if tensors[0].qparams.zero_points is None else zero_points)
    return _rebuilt(combine([t.to_bytes() for t in tensors]), [combine(numbers)], tensors[0].scheme, pooled)
