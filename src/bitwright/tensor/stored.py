"""A tensor's codes, scheme and scales as one trusted record, and its conversions to and from floats."""

import math
import warnings
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bitwright.support.errors import BitwrightWarning, InputError
from bitwright.tensor.checks import first_index, not_finite
from bitwright.tensor.formats import NF4_TABLE, QuantMode, QuantStore, QuantValue, ScaleType, float_info
from bitwright.tensor.kernels import blocks, codes
from bitwright.tensor.kernels.blocks import ENCODE, FIT, MEASURE, Blocks, ScaleRule, Tiling
from bitwright.tensor.kernels.threads import run, thread_count
from bitwright.tensor.packing import pack_bits, unpack_bits
from bitwright.tensor.qparams import QParamsArray, frozen
from bitwright.tensor.scheme import QuantScheme, Shape

# Chosen by hand, in values: enough to repay waking a thread; what stays in the first-level cache between
# measuring and encoding; and the narrowest stripe of columns that still streams from memory.
_TASK, _PIECE, _LEAST_STRIPE = 2**17, 2**12, 256


def _thresholds(table: NDArray[np.float32]) -> NDArray[np.float32]:
    """The greatest float32 that rounds to each entry but the last. A tie goes to the even index."""
    middles = (table[:-1].astype(np.float64) + table[1:]) / 2
    nearest = middles.astype(np.float32)
    too_high = (nearest > middles) | ((nearest == middles) & (np.arange(middles.size) % 2 == 1))
    return np.where(too_high, np.nextafter(nearest, np.float32(-np.inf)), nearest)


@cache
def _kernel_format(value: QuantValue) -> codes.Format:
    kind = codes.INTEGER if value.is_integer else codes.FLOAT if value.is_float else codes.TABLE
    info = float_info(value.dtype if value.is_float else np.float32)
    low, high, least_normal = np.array([value.qmin, value.qmax, float(info.smallest_normal)], np.float32)
    table = np.concatenate([NF4_TABLE, _thresholds(NF4_TABLE)])
    return codes.Format(kind, value.bits, low, high, int(info.nmant), least_normal, table)


@cache
def _scale_limits(value: QuantValue, scale: ScaleType, mode: QuantMode) -> tuple[Any, ...]:
    """A `ScaleRule` without its counts."""
    info = float_info(scale.dtype)
    divisor = 2.0**value.emax if scale is ScaleType.UE8M0 else (value.qmax - value.qmin) / 2
    most = float(info.max)
    if mode is QuantMode.SYMMETRIC:  # no code may overflow when it is multiplied by its scale
        fraction, exponent = math.frexp(min(most, float(np.finfo(np.float32).max) / -value.qmin))
        most = math.ldexp(math.floor(fraction * 2 ** (info.nmant + 1)), exponent - int(info.nmant) - 1)
    limits = np.array([float(info.smallest_normal), float(info.smallest_subnormal), most], np.float32)
    return np.float32(divisor), int(info.nmant), *limits


def warn_of_scales(what: str, scale: ScaleType, small: int, large: int, blocks: int) -> None:
    """Say how many blocks have a scale that their type cannot hold."""
    for count, size, effect in ((small, "small", "coarse or zero"), (large, "large", "clipped")):
        if count and scale is not ScaleType.F32:
            warnings.warn(
                f"{what} has scales too {size} for {scale.name.lower()} in {count:,} of {blocks:,} blocks, "
                f"whose values are therefore {effect}. Rescale it, or use a scheme with scale=f32.",
                BitwrightWarning,
                stacklevel=4,
            )


def store_layout(scheme: QuantScheme, shape: Shape) -> tuple[Shape, np.dtype[Any]]:
    """The shape and type of the stored codes. Each packed row is padded to whole words."""
    if scheme.store is QuantStore.NATIVE:
        return shape, scheme.value.dtype
    return (*shape[:-1], -(-(shape or (1,))[-1] * scheme.value.bits // 32)), np.dtype(np.uint32)


def _as_matrix(scheme: QuantScheme, shape: Shape, stored: NDArray[Any], grids: Any, merge: bool) -> Blocks:
    """Rows are all axes but the last. `merge` joins last axes where that keeps each block in one run."""
    lengths, sizes, bits = list(shape or (1,)), list(scheme.block_shape(shape) or (1,)), scheme.stored_bits
    columns, width = lengths.pop(), sizes.pop()
    row_bytes = columns if scheme.store is QuantStore.NATIVE else -(-columns * bits // 32) * 4
    while merge and lengths and 8 * row_bytes == columns * bits:
        if width < columns and (sizes[-1] > 1 or columns % width):
            break
        length = lengths.pop()
        columns, width, row_bytes = columns * length, width * sizes.pop(), row_bytes * length
    grid_rows = np.zeros(1, np.int64)
    for length, size in zip(lengths, sizes, strict=True):
        grid_rows = (grid_rows[:, None] * -(-length // size) + np.arange(length) // size).ravel()
    across = -(-columns // width)
    if across == 1:  # a lone block may as well end on a whole vector
        width = -(-columns // 32) * 32
    affine, form = scheme.mode is QuantMode.AFFINE, _kernel_format(scheme.value)
    (scales, zero_points), flat = grids, stored.ravel().view(np.uint8)
    return Blocks(flat, scales, zero_points, grid_rows, columns, row_bytes, across, width, bits, affine, form)


def _tiles(matrix: Blocks, multiple: int = codes.STEP) -> tuple[int, Tiling]:
    """The number of tasks and their shape, cutting rows only at multiples of `multiple`."""
    columns, piece = (max(size // multiple, 1) * multiple for size in (_TASK, _PIECE))
    tiling = Tiling(max(_TASK // matrix.columns, 1), columns, -(-matrix.columns // columns), piece)
    return -(-matrix.grid_rows.size // tiling.rows) * tiling.across, tiling


@dataclass(frozen=True, eq=False)
class Stored:
    codes: NDArray[Any]
    scheme: QuantScheme
    qparams: QParamsArray
    shape: Shape
    plans: dict[Any, Any] = field(default_factory=dict)
    """What products worked out about this tensor, kept for the next one."""

    @staticmethod
    def from_bytes(loose: NDArray[np.uint8], scheme: QuantScheme, qparams: QParamsArray) -> "Stored":
        """Store codes that are given one a byte, in the tensor's shape."""
        shape, dtype = store_layout(scheme, loose.shape)
        if scheme.store is QuantStore.NATIVE:
            return Stored(frozen(loose).view(dtype), scheme, qparams, loose.shape)
        packed = pack_bits(np.atleast_1d(loose), scheme.value.bits)
        words = np.zeros(shape, dtype)
        words.view(np.uint8)[..., : packed.shape[-1]] = packed
        return Stored(frozen(words), scheme, qparams, loose.shape)

    def to_bytes(self) -> NDArray[np.uint8]:
        """The codes, one a byte, in the tensor's shape. Integers are sign-extended."""
        if self.scheme.store is QuantStore.NATIVE:
            return self.codes.view(np.uint8)
        narrow = unpack_bits(self.codes.view(np.uint8), self.scheme.value.bits, (self.shape or (1,))[-1])
        return self.extended(narrow.reshape(self.shape))

    def extended(self, narrow: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """Codes in the low bits of each byte, as the native store would hold them."""
        sign = np.uint8(self.scheme.value.is_integer << self.scheme.value.bits - 1)
        return np.asarray(np.subtract(narrow ^ sign, sign))

    @cached_property
    def matrix(self) -> Blocks:
        return _as_matrix(self.scheme, self.shape, self.codes, self.qparams.widened, merge=False)

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.qparams.nbytes

    def dequantize(self) -> NDArray[np.float32]:
        out = np.empty(self.shape, np.float32)
        if out.size:
            matrix = _as_matrix(self.scheme, self.shape, self.codes, self.qparams.widened, merge=True)
            run(blocks.dequantize, *_tiles(matrix), matrix, out.ravel())
        return out


def quantize(
    array: NDArray[Any], scheme: QuantScheme, qparams: QParamsArray | None = None, what: str = "The tensor"
) -> Stored:
    """Encode real values, with scales that are given or else fitted to them."""
    scheme.check_rank(array.shape)
    with np.errstate(over="ignore"):
        x = frozen(array, np.float32).ravel()
    shape, dtype = store_layout(scheme, array.shape)
    stored = np.empty(shape, dtype)
    if scheme.store is QuantStore.U32 and x.size:
        stored[..., -1] = 0
    grid, affine = scheme.grid_shape(array.shape), scheme.mode is QuantMode.AFFINE
    grids: tuple[NDArray[Any], ...]
    if qparams is None:
        grids = np.empty(math.prod(grid), np.float32), np.zeros(math.prod(grid) * affine, np.int32)
    else:
        grids = tuple(map(np.array, qparams.widened))
    scales, zero_points = grids
    rule = ScaleRule._make((*_scale_limits(scheme.value, scheme.scale, scheme.mode), np.zeros(2, np.int64)))
    if not x.size:
        scales[:] = 1
    elif not _encode(x, _as_matrix(scheme, array.shape, stored, grids, True), rule, qparams is None):
        raise not_finite(array, "The tensor")
    if qparams is None:
        if (failed := zero_points == blocks.NO_ZERO_POINT).any():
            raise InputError(
                f"Block {first_index(failed.reshape(grid))} lies so far from 0, for its width, that its zero "
                "point is beyond 32 bits. Use the symmetric mode, or subtract an offset from the data."
            )
        small, large = rule.clamped.tolist()
        warn_of_scales(what, scheme.scale, small, large, scales.size)
        narrow = scales.astype(scheme.scale.dtype, copy=False).reshape(grid)
        qparams = QParamsArray(narrow, zero_points.reshape(grid) if affine else None)
    return Stored(frozen(stored), scheme, qparams, array.shape)


def _encode(x: NDArray[np.float32], matrix: Blocks, rule: ScaleRule, fit: bool) -> bool:
    """Fill `matrix`, and say whether all of `x` was finite."""
    if fit and matrix.scales.size == matrix.grid_rows.size * matrix.grid_columns and matrix.width <= _TASK:
        whole_blocks = _tiles(matrix, math.lcm(matrix.width, codes.STEP))
        return not run(blocks.quantize, *whole_blocks, matrix, rule, x, MEASURE | FIT | ENCODE)
    if fit:
        _measure(x, matrix, rule)
        blocks.fit(matrix, rule)
    return not run(blocks.quantize, *_tiles(matrix), matrix, rule, x, ENCODE)


def _measure(x: NDArray[np.float32], matrix: Blocks, rule: ScaleRule) -> None:
    """Gather the extremes of blocks that are large or span rows. No two tasks may share a block."""
    rows, target = matrix.grid_rows.size, matrix
    if matrix.grid_columns > 1:
        stripe = max(-(-matrix.grid_columns // (2 * thread_count())), _LEAST_STRIPE // matrix.width)
        columns = stripe * matrix.width
        tiling = Tiling(rows, columns, -(-matrix.columns // columns), columns)
        tasks = tiling.across
    else:  # each piece of each row counts as a block, and these are combined afterwards
        across = -(-matrix.columns // _TASK)
        highs, lows = np.empty(rows * across, np.float32), np.empty(rows * across * matrix.affine, np.int32)
        target = matrix._replace(
            scales=highs, zero_points=lows, grid_rows=np.arange(rows), grid_columns=across, width=_TASK
        )
        tasks, tiling = _tiles(matrix, _TASK)
    for grid in (matrix, target):
        grid.scales.view(np.int32)[:], grid.zero_points[:] = -(2**31), 2**31 - 1
    run(blocks.quantize, tasks, tiling, target, rule, x, MEASURE)
    if target is not matrix:
        cells = np.repeat(matrix.grid_rows, target.grid_columns)
        np.maximum.at(matrix.scales.view(np.int32), cells, target.scales.view(np.int32))
        if matrix.affine:
            np.minimum.at(matrix.zero_points, cells, target.zero_points)
