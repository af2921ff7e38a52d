"""Quantizes an array: fits a scale to each block, and encodes the values."""

import math
import warnings
from functools import cache

import numpy as np
from numpy.typing import NDArray

from bitwright.support.errors import BitwrightWarning, InputError
from bitwright.tensor.arrays import FLOAT32_MAX, Floats, Shape, ceil_div, frozen
from bitwright.tensor.checks import first_index, not_finite
from bitwright.tensor.formats import QuantMode, QuantStore, QuantValue, ScaleType, float_info
from bitwright.tensor.kernels import convert
from bitwright.tensor.kernels.blocks import Blocks
from bitwright.tensor.kernels.codes import STEP
from bitwright.tensor.kernels.convert import ENCODE, FIT, MEASURE, Tiling
from bitwright.tensor.kernels.floats import INT32_MAX, INT32_MIN
from bitwright.tensor.kernels.scales import NO_ZERO_POINT, ScaleRule
from bitwright.tensor.kernels.threads import run, thread_count
from bitwright.tensor.matrices import TASK_VALUES, as_matrix, cut_into_tiles
from bitwright.tensor.qparams import QParamsArray
from bitwright.tensor.scheme import QuantScheme
from bitwright.tensor.stored import Stored, store_layout

# The narrowest stripe of columns that one task measures. Chosen by hand: it still streams from memory.
_LEAST_STRIPE = 256
# How many stripes there are for each thread, where the matrix is wide enough. Chosen by hand.
_STRIPES_PER_THREAD = 2


def quantize(array: np.ndarray, scheme: QuantScheme, what: str = "The tensor") -> Stored:
    """Fit scales to real values, and encode them.

    Args:
        array: The values, of any shape and real type.
        scheme: How to quantize them.
        what: How a warning about the scales begins.

    Raises:
        InputError: The block does not fit the shape, a value is not finite in float32, or a zero point is
            beyond 32 bits.
    """
    scheme.check_rank(array.shape)
    grid = scheme.grid_shape(array.shape)
    blocks = math.prod(grid)
    affine = scheme.mode is QuantMode.AFFINE
    codes = _empty_store(scheme, array.shape)
    scales = np.empty(blocks, np.float32)
    zero_points = np.zeros(blocks if affine else 0, np.int32)
    rule = _scale_rule(scheme)
    if array.size:
        matrix = as_matrix(scheme, array.shape, codes, scales, zero_points, merge_axes=True)
        if not _fit_and_encode(_flat_floats(array), matrix, rule):
            raise not_finite(array, "The tensor")
    else:
        scales[:] = 1
    _check_zero_points(zero_points, grid)
    too_small, too_large = rule.clamped.tolist()
    warn_of_scales(what, scheme.scale, too_small, too_large, blocks)
    stored_scales = scales.astype(scheme.scale.dtype, copy=False).reshape(grid)
    qparams = QParamsArray(stored_scales, zero_points.reshape(grid) if affine else None)
    return Stored(frozen(codes), scheme, qparams, array.shape)


def encode(array: np.ndarray, scheme: QuantScheme, qparams: QParamsArray) -> np.ndarray:
    """Encode real values under scales that are given, and return the stored codes.

    Raises:
        InputError: The block does not fit the shape, or a value is not finite in float32.
    """
    scheme.check_rank(array.shape)
    codes = _empty_store(scheme, array.shape)
    if array.size:
        # The kernel can also fit scales, so it is compiled for arrays that it may write to.
        scales, zero_points = qparams.widened
        matrix = as_matrix(scheme, array.shape, codes, scales.copy(), zero_points.copy(), merge_axes=True)
        if not _encode(_flat_floats(array), matrix, _scale_rule(scheme)):
            raise not_finite(array, "The tensor")
    return frozen(codes)


def warn_of_scales(what: str, scale: ScaleType, too_small: int, too_large: int, blocks: int) -> None:
    """Say how many blocks have a scale that a type narrower than float32 cannot hold.

    The warning points at the user's line, two calls above the function that calls this one.
    """
    if scale is ScaleType.F32:
        return
    for count, size, effect in ((too_small, "small", "coarse or zero"), (too_large, "large", "clipped")):
        if count:
            warnings.warn(
                f"{what} has scales too {size} for {scale.name.lower()} in {count:,} of {blocks:,} blocks, "
                f"whose values are therefore {effect}. Rescale it, or use a scheme with scale=f32.",
                BitwrightWarning,
                stacklevel=4,
            )


def _flat_floats(array: np.ndarray) -> Floats:
    with np.errstate(over="ignore"):
        return frozen(array, np.float32).ravel()


def _empty_store(scheme: QuantScheme, shape: Shape) -> np.ndarray:
    codes = np.empty(*store_layout(scheme, shape))
    if scheme.store is QuantStore.U32 and codes.size:
        codes[..., -1] = 0  # the kernel does not write a row's padding
    return codes


def _check_zero_points(zero_points: NDArray[np.int32], grid: Shape) -> None:
    failed = zero_points == NO_ZERO_POINT
    if failed.any():
        raise InputError(
            f"Block {first_index(failed.reshape(grid))} lies so far from 0, for its width, that its zero "
            "point is beyond 32 bits. Use the symmetric mode, or subtract an offset from the data."
        )


def _scale_rule(scheme: QuantScheme) -> ScaleRule:
    """Return the scheme's rule, with counters of its own."""
    shared = _shared_scale_rule(scheme.value, scheme.scale, scheme.mode)
    return shared._replace(clamped=np.zeros(2, np.int64))


@cache
def _shared_scale_rule(value: QuantValue, scale: ScaleType, mode: QuantMode) -> ScaleRule:
    limits = float_info(scale.dtype)
    mantissa = int(limits.nmant)
    divisor = 2.0**value.emax if scale is ScaleType.UE8M0 else (value.qmax - value.qmin) / 2
    most = float(limits.max)
    if mode is QuantMode.SYMMETRIC:  # no code may overflow when it is multiplied by its scale
        most = _round_down(min(most, FLOAT32_MAX / -value.qmin), mantissa)
    return ScaleRule(
        divisor=np.float32(divisor),
        mantissa=mantissa,
        least_normal=np.float32(float(limits.smallest_normal)),
        least=np.float32(float(limits.smallest_subnormal)),
        most=np.float32(most),
        clamped=np.empty(0, np.int64),
    )


def _round_down(number: float, mantissa: int) -> float:
    """Round a positive number down to a float with this many bits of mantissa."""
    fraction, exponent = math.frexp(number)
    significand = math.floor(fraction * 2 ** (mantissa + 1))
    return math.ldexp(significand, exponent - mantissa - 1)


def _encode(values: Floats, matrix: Blocks, rule: ScaleRule) -> bool:
    """Fill the matrix's codes under its scales, and return whether every value was finite."""
    tasks, tiling = cut_into_tiles(matrix)
    flagged = run(convert.quantize, tasks, tiling, matrix, rule, values, ENCODE)
    return not flagged


def _fit_and_encode(values: Floats, matrix: Blocks, rule: ScaleRule) -> bool:
    """Fill the matrix's scales and codes, and return whether every value was finite."""
    rows_have_own_scales = matrix.scales.size == matrix.grid_rows.size * matrix.grid_columns
    if rows_have_own_scales and matrix.width <= TASK_VALUES:
        # Each task holds whole blocks, so one pass over the values does everything.
        tasks, tiling = cut_into_tiles(matrix, math.lcm(matrix.width, STEP))
        flagged = run(convert.quantize, tasks, tiling, matrix, rule, values, MEASURE | FIT | ENCODE)
        return not flagged
    # No two tasks may measure into the same cell.
    if matrix.grid_columns > 1:
        _measure_by_stripes(values, matrix, rule)
    else:
        _measure_by_pieces(values, matrix, rule)
    convert.fit(matrix, rule)
    return _encode(values, matrix, rule)


def _reset_extremes(matrix: Blocks) -> None:
    matrix.scales.view(np.int32)[:] = INT32_MIN
    matrix.zero_points[:] = INT32_MAX


def _measure_by_stripes(values: Floats, matrix: Blocks, rule: ScaleRule) -> None:
    """Gather the blocks' extremes. Each task takes a stripe of whole blocks, down all the rows."""
    even_share = ceil_div(matrix.grid_columns, _STRIPES_PER_THREAD * thread_count())
    stripe_blocks = max(even_share, _LEAST_STRIPE // matrix.width)
    columns = stripe_blocks * matrix.width
    stripes = ceil_div(matrix.columns, columns)
    tiling = Tiling(rows=matrix.grid_rows.size, columns=columns, across=stripes, piece=columns)
    _reset_extremes(matrix)
    run(convert.quantize, stripes, tiling, matrix, rule, values, MEASURE)


def _measure_by_pieces(values: Floats, matrix: Blocks, rule: ScaleRule) -> None:
    """Gather the extremes of blocks as wide as the matrix: first for each piece of each row, then in all."""
    rows = matrix.grid_rows.size
    pieces_per_row = ceil_div(matrix.columns, TASK_VALUES)
    count = rows * pieces_per_row
    pieces = matrix._replace(
        scales=np.empty(count, np.float32),
        zero_points=np.empty(count if matrix.affine else 0, np.int32),
        grid_rows=np.arange(rows),
        grid_columns=pieces_per_row,
        width=TASK_VALUES,
    )
    _reset_extremes(matrix)
    _reset_extremes(pieces)
    tasks, tiling = cut_into_tiles(matrix, TASK_VALUES)
    run(convert.quantize, tasks, tiling, pieces, rule, values, MEASURE)
    block_of_piece = np.repeat(matrix.grid_rows, pieces_per_row)
    np.maximum.at(matrix.scales.view(np.int32), block_of_piece, pieces.scales.view(np.int32))
    if matrix.affine:
        np.minimum.at(matrix.zero_points, block_of_piece, pieces.zero_points)
