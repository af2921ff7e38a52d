"""Moves codes and scales together, so that `op(q).dequantize() == op(q.dequantize())` exactly.

The operation is applied to each element's block number as well as to its code. The new blocks are the largest
regular ones in which that number does not change. Block numbers are held as a sum of terms, one broadcast
array for each axis, so a slice, flip or transpose handles a line of them and never the whole tensor's.
"""

import math
from collections.abc import Callable, Sequence
from types import EllipsisType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bitwright.tensor.arrays import Shape, frozen
from bitwright.tensor.formats import QuantStore
from bitwright.tensor.qparams import QParamsArray
from bitwright.tensor.scheme import QuantScheme
from bitwright.tensor.stored import Stored

Move = Callable[[np.ndarray], ArrayLike]
"""A function that only moves, repeats or drops the elements of an array."""
_AxisIndex = ArrayLike | slice | EllipsisType | None
Index = _AxisIndex | tuple[_AxisIndex, ...]
"""Whatever NumPy takes between square brackets."""

# Indexing unpacks all the codes once it picks one in this many, and else only those it picks. Chosen by hand.
_UNPACK_ALL_RATIO = 8


def rearrange(tensor: Stored, move: Move) -> Stored:
    """Apply a move to a tensor's codes, and carry the scales along."""
    terms = [_collapsed(move(term)) for term in _block_number_terms(tensor)]
    return _rebuilt(np.asarray(move(tensor.to_bytes())), terms, tensor.scheme, tensor.qparams)


def permute(tensor: Stored, order: Sequence[int]) -> Stored:
    """Reorder the axes. Blocks turn with them, and keep their size."""
    scheme = tensor.scheme
    if scheme.block is not None:
        padded = (1,) * len(order) + scheme.block
        block_by_axis = padded[len(scheme.block) :]
        scheme = scheme.with_block(tuple(block_by_axis[axis] for axis in order))
    qparams = tensor.qparams.pick(lambda array: array.transpose(order))
    return Stored.from_bytes(tensor.to_bytes().transpose(order), scheme, qparams)


def select(tensor: Stored, key: Index) -> Stored:
    """Index as NumPy does, in time and memory that follow the result."""
    rows = _select_whole_rows(tensor, key)
    if rows is not None:
        return rows
    if tensor.scheme.store is QuantStore.U32 and tensor.shape:
        placeholder = np.broadcast_to(np.uint8(0), tensor.shape)
        picked = np.size(_indexed(placeholder, key))
        if 0 < _UNPACK_ALL_RATIO * picked < math.prod(tensor.shape):
            return _select_packed(tensor, key)
    return rearrange(tensor, lambda array: _indexed(array, key))


def can_join(tensors: Sequence[Stored]) -> bool:
    """Say whether tensors agree in value type, scale type and mode."""
    formats = {(tensor.scheme.value, tensor.scheme.scale, tensor.scheme.mode) for tensor in tensors}
    return len(formats) == 1


def join(tensors: Sequence[Stored], combine: Callable[[list[np.ndarray]], np.ndarray]) -> Stored:
    """Concatenate or stack tensors that `can_join`. The result is stored as the first is.

    Args:
        tensors: The parts.
        combine: Joins one array for each part, as `numpy.concatenate` does.
    """
    number_type = np.min_scalar_type(sum(len(tensor.qparams) for tensor in tensors))
    block_numbers = []
    blocks_before = 0
    for tensor in tensors:
        numbers = sum(_block_number_terms(tensor), np.full(tensor.shape, blocks_before, number_type))
        block_numbers.append(np.asarray(numbers))
        blocks_before += len(tensor.qparams)
    scales = np.concatenate([tensor.qparams.scales.ravel() for tensor in tensors])
    zero_points = None
    if tensors[0].qparams.zero_points is not None:
        zero_points = np.concatenate([tensor.qparams.widened[1] for tensor in tensors])
    codes = combine([tensor.to_bytes() for tensor in tensors])
    return _rebuilt(codes, [combine(block_numbers)], tensors[0].scheme, QParamsArray(scales, zero_points))


def _indexed(array: np.ndarray, key: Any) -> np.ndarray:
    """Return `array[key]`. NumPy's stubs take fewer kinds of `Index` than NumPy does."""
    picked: np.ndarray = array[key]
    return picked


def _along(line: np.ndarray, axis: int, shape: Shape) -> np.ndarray:
    """Lay a line along one axis, and repeat it over the others without copying."""
    later_axes = [1] * (len(shape) - axis - 1)
    return np.broadcast_to(line.reshape(-1, *later_axes), shape)


def _collapsed(term: ArrayLike) -> np.ndarray:
    """Cut each axis that only repeats down to one element."""
    array = np.asarray(term)
    key = tuple(slice(None) if stride else slice(1) for stride in array.strides)
    return np.asarray(array[key])


def _block_number_terms(tensor: Stored) -> list[np.ndarray]:
    """Return arrays of the tensor's shape that add up to each element's place in the flat grid."""
    grid = tensor.qparams.scales.shape
    number_type = np.min_scalar_type(len(tensor.qparams))
    terms = []
    for axis, size in enumerate(tensor.scheme.block_shape(tensor.shape)):
        if grid[axis] > 1:
            grid_stride = math.prod(grid[axis + 1 :])
            line = np.arange(tensor.shape[axis]) // size * grid_stride
            terms.append(_along(line.astype(number_type), axis, tensor.shape))
    return terms


def _largest_block(terms: Sequence[np.ndarray], shape: Shape) -> Shape:
    """Find the largest regular block in which no term changes."""
    other_axes = tuple(range(1, len(shape)))
    block = []
    for axis, length in enumerate(shape):
        size = 0
        for term in terms:
            slabs = np.moveaxis(term, axis, 0)
            changes = (slabs[1:] != slabs[:-1]).any(axis=other_axes)
            edges = np.flatnonzero(changes) + 1
            size = math.gcd(size, int(np.gcd.reduce(edges)))
        if size == 0:  # nothing changes along this axis
            size = max(length, 1)
        block.append(size)
    return tuple(block)


def _keeps_its_block(scheme: QuantScheme, largest: Shape, shape: Shape) -> bool:
    """Say whether each of the scheme's own blocks lies within one of the largest."""
    if scheme.block is not None and len(scheme.block) > len(shape):
        return False
    sizes = zip(scheme.block_shape(shape), largest, shape, strict=True)
    return all(limit % size == 0 or limit == length for size, limit, length in sizes)


def _rebuilt(
    codes: NDArray[np.uint8], terms: Sequence[np.ndarray], scheme: QuantScheme, qparams: QParamsArray
) -> Stored:
    """Store moved codes, given the terms of each one's block number in the old `qparams`."""
    shape = codes.shape
    if not codes.size:
        if scheme.block is not None:
            scheme = scheme.with_block(scheme.block_shape(shape))
        grid = scheme.grid_shape(shape)
        return Stored.from_bytes(codes, scheme, qparams.pick(lambda array: np.ones(grid, array.dtype)))
    block = _largest_block(terms, shape)
    # Keep the scheme's own blocks wherever they still fit, so that a slice of a tensor is like the tensor.
    if _keeps_its_block(scheme, block, shape):
        block = scheme.block_shape(shape)
    else:
        scheme = scheme.with_block(block)
    corners = tuple(slice(None, None, size) for size in block)
    old_blocks = np.zeros(scheme.grid_shape(shape), np.intp)
    for term in terms:
        old_blocks += term[corners].astype(np.intp)
    return Stored.from_bytes(codes, scheme, qparams.pick(lambda array: array.ravel()[old_blocks]))


def _select_packed(tensor: Stored, key: Index) -> Stored:
    """Read only the chosen codes out of their packed bytes."""
    bits = tensor.scheme.value.bits
    positions = []
    for axis, length in enumerate(tensor.shape):
        positions.append(_indexed(_along(np.arange(length), axis, tensor.shape), key))
    *row_positions, columns = positions
    byte, shift = np.divmod(columns * bits, 8)
    packed = tensor.codes.view(np.uint8)[(*row_positions, byte)]
    low_bits = np.asarray((packed >> shift) & (2**bits - 1), np.uint8)
    terms = [_collapsed(_indexed(term, key)) for term in _block_number_terms(tensor)]
    return _rebuilt(tensor.sign_extended(low_bits), terms, tensor.scheme, tensor.qparams)


def _takes_whole_axis(key: object) -> bool:
    return key is ... or (isinstance(key, slice) and key == slice(None))


def _row_key(key: Index) -> Index:
    """Return the key's slice or integers for the first axis, or None if it does more than pick rows."""
    if isinstance(key, tuple):
        if len(key) not in (1, 2) or isinstance(key[0], tuple) or not all(map(_takes_whole_axis, key[1:])):
            return None
        key = key[0]
    if isinstance(key, slice) or np.asarray(key).dtype.kind in "iu":
        return key
    return None


def _select_whole_rows(tensor: Stored, key: Index) -> Stored | None:
    """Do an embedding lookup without unpacking, or return None unless each row has scales of its own."""
    rank = len(tensor.shape)
    scheme = tensor.scheme
    if rank < 2 or scheme.block is None or scheme.block_shape(tensor.shape)[0] > 1:
        return None
    rows = _row_key(key)
    if rows is None:
        return None
    codes = frozen(_indexed(tensor.codes, rows))
    shape = (*codes.shape[:-1], tensor.shape[-1])
    if len(scheme.block) == rank:
        index_axes = len(shape) - rank + 1  # those that took the first axis's place
        scheme = scheme.with_block((1,) * index_axes + scheme.block[1:])
    return Stored(codes, scheme, tensor.qparams.pick(lambda array: _indexed(array, rows)), shape)
