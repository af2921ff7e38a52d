"""Rounds weights to 2 to 6 bits, in a form that one lookup turns into int8.

Two neighbouring weights of a row share a code: a point of a spiral that fills the plane as a normal
distribution does, which is a little better than rounding each alone. Each block of 32 weights in a
row picks one of 16 sizes of the spiral, around the row's own, which is called its gain. A weight is then
`codebook[gain + OFFSETS[pick], code, side] * scale[column]`. Blocks lie along a row, so each one's size is
searched after GPTQ has moved its values, whatever order the rows go in.
"""

from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from bitwright.records import Array
from bitwright.tensor.kernels.jit import inline, kernel, kernel_with, round_code
from bitwright.tensor.rounding import to_codes
from bitwright.weights.gptq import Gptq, feed
from bitwright.weights.int8 import LARGEST_CODE, PAIR_LIMIT, Grid, code_range, partner_codes

BLOCK = 32
"""The weights of a row that share a size."""
_PAIRS = BLOCK // 2
_SIZES_PER_OCTAVE = 8
_SIZE_NUMBERS = np.arange(61)
SIZES = (2.0 ** (_SIZE_NUMBERS / _SIZES_PER_OCTAVE - 1) * (-1.0) ** _SIZE_NUMBERS).astype(np.float32)
"""The spiral's deviation in int8 steps, from 1/2 to 90.

Signs alternate, so that neighbouring sizes fit a block in unrelated ways.
"""
OFFSETS = np.array([-11, -7, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 6, 9, 14, 20], np.int32)
"""The sizes that a block can pick, as steps through `SIZES` from its row's gain. Set by hand."""

# How much of their distribution the points cover: the best share for weights from Student's t to normal.
_COVERED = 0.97
# How far the lookup of the nearest point reaches from the spiral's centre, in deviations. Set by hand.
_LOOKUP_SPAN = 4.5
# That lookup's cells along each axis, for each level that a weight of the same width would have. Set by hand.
_LOOKUP_CELLS_PER_LEVEL = 16
# The most cells along each axis, which bounds the lookup's memory. Set by hand.
_MOST_LOOKUP_CELLS = 512

# A row's size is at least its peak over this, which is as far as the widest pick reaches.
_PEAK_OVER_ROW_SIZE = 18
# The least gain of a row, which leaves its blocks some smaller sizes to pick. Set by hand.
_LEAST_GAIN = 4
# A block tries no size under this multiple of its root mean square. Set by hand.
_NARROWEST_OVER_RMS = 0.68
# A block tries no size above both this multiple of its root mean square and the next. Set by hand.
_WIDEST_OVER_RMS = 1.4
# The same, as a multiple of the block's peak. Set by hand.
_WIDEST_OVER_PEAK = 0.55

# A row counts as having at least this share of the mean row's power, when columns are sized. Set by hand.
_ROW_POWER_FLOOR = 1e-4
# A column whose peak is under so many int8 steps has a scale that was raised for its bias's sake.
_LEAST_PEAK_CODE = 32
# A column is spiky if it needs this many times the usual step. Past that, a byte for each weight buys more
# there than anywhere else.
_SPIKY = 3.3
# The quantile of the columns' steps that counts as usual. Set by hand.
_USUAL_STEP_QUANTILE = 0.75
# At most one column in so many is kept in int8. Set by hand.
_COLUMNS_PER_SPIKY = 64
# How many quantiles of the columns' steps are tried as their common step. Set by hand.
_STEPS_TRIED = 21
# The spiral's squared error, as a share of the weights' power, is about this times `4 ** -bits`.
_SPIRAL_ERROR = 1.5

_TINY = 1e-30  # keeps weights of zero from a division by zero
_HUGE = 1e30  # stands in for infinity, which kernels with fastmath may not meet


class SpiralParts(NamedTuple):
    """Small float32 arrays from which a runtime computes `spiral` to the last bit, without a sine.

    Point `a * levels + b`, where `levels = 2 ** bits`, has the direction of outer turn `a` times inner turn
    `b`, as complex numbers. Its squared radius lies on a straight piece, of which there is one for each `a`.

    Attributes:
        real: [levels, 1, 1]: the outer turns' real parts.
        along: [levels, 2]: the inner turns.
        imaginary: [levels, 1, 1]: the outer turns' imaginary parts.
        across: [levels, 2]: the inner turns, a right angle on.
        middles: [levels, 1, 1]: the squared radius in the middle of each piece.
        rise: [levels, 1, 1]: how much it grows over each piece.
        place: [levels, 1]: where each `b` lies on its piece, from -1/2 to 1/2.
    """

    real: Array
    along: Array
    imaginary: Array
    across: Array
    middles: Array
    rise: Array
    place: Array


def _as_points(turns: Array) -> Array:
    return np.stack([turns.real, turns.imag], axis=1)


@cache
def spiral_parts(bits: int) -> SpiralParts:
    """Return the parts of the spiral for weights of this width."""
    levels = 2**bits
    steps = np.arange(levels)
    golden_angles = 1j * np.pi * (3 - 5**0.5) * steps
    outer = np.exp(golden_angles * levels)
    inner = np.exp(golden_angles)
    centres = steps + 0.5
    middles = -4 * np.log1p(-_COVERED * centres / levels)
    rise = 4 * _COVERED / (levels - _COVERED * centres)
    place = centres / levels - 0.5
    return SpiralParts(
        real=outer.real[:, None, None].astype(np.float32),
        along=_as_points(inner).astype(np.float32),
        imaginary=outer.imag[:, None, None].astype(np.float32),
        across=_as_points(1j * inner).astype(np.float32),
        middles=middles[:, None, None].astype(np.float32),
        rise=rise[:, None, None].astype(np.float32),
        place=place[:, None].astype(np.float32),
    )


@cache
def spiral(bits: int) -> Array:
    """Return [4 ** bits, 2]: points a golden angle apart, as dense as the root of a normal density."""
    parts = spiral_parts(bits)
    directions = parts.real * parts.along + parts.imaginary * parts.across
    radii = np.sqrt(parts.middles + parts.rise * parts.place)
    return np.asarray(directions * radii).reshape(-1, 2)


@cache
def codebook(bits: int) -> Array:
    """Return int8 [sizes, 4 ** bits, 2]: the spiral at each of `SIZES`, rounded."""
    points = spiral(bits) * SIZES[:, None, None]
    return to_codes(points, 1, -LARGEST_CODE, LARGEST_CODE).astype(np.int8)


@cache
def _nearest_point_lookup(bits: int) -> Array:
    """Return [cells, cells]: the nearest point to each cell of a grid that is far finer than the spiral."""
    cells = min(_LOOKUP_CELLS_PER_LEVEL * 2**bits, _MOST_LOOKUP_CELLS)
    axis = ((np.arange(cells) + 0.5) / cells * 2 - 1) * _LOOKUP_SPAN
    centres = np.stack(np.meshgrid(axis, axis, indexing="ij"), -1)
    _, nearest = KDTree(spiral(bits)).query(centres)
    return np.asarray(nearest, np.uint16)


@dataclass(frozen=True, eq=False)
class Coded:
    """A matrix of [rows, columns] as codes of the spiral, without its columns' scales.

    Attributes:
        bits: The width of a weight. A code has twice as many bits.
        codes: uint16 [rows, blocks, 16]: a point for each pair of weights.
        picks: uint8 [rows, blocks]: each block's index into `OFFSETS`.
        gain: uint8 [rows]: each row's index into `SIZES`.
        run: A row's columns are dealt out to its blocks in runs of this length: see `by_block`.
        spiky: [spiky]: the few columns that are kept in int8, since one large weight would leave the rest no
            precision.
        exact: int8 [rows, spiky]: their codes.
    """

    bits: int
    codes: Array
    picks: Array
    gain: Array
    run: int
    spiky: Array
    exact: Array

    def integers(self, columns: int) -> Array:
        """Decode to int8 [rows, columns], given the number of columns before padding."""
        size_indices = self.gain[:, None].astype(np.int32) + OFFSETS[self.picks]
        first_points = size_indices << (2 * self.bits)
        points = codebook(self.bits).view(np.int16).ravel()  # one element holds both weights of a point
        pairs = points.take(first_points[..., None] + self.codes)
        padded = in_order(pairs.view(np.int8), self.run).reshape(len(pairs), -1)
        integers = padded[:, :columns]
        integers[:, self.spiky] = self.exact
        return integers


def by_block(matrix: Array, run: int) -> Array:
    """Deal each row's columns out to its blocks, giving each block in turn a run of them.

    Args:
        matrix: [rows, columns]. It is padded with zeros to whole blocks.
        run: The number of neighbouring columns that stay together. It divides `BLOCK`.

    Returns:
        [rows, blocks, BLOCK].
    """
    padding = -matrix.shape[1] % BLOCK
    if padding:
        matrix = np.pad(matrix, ((0, 0), (0, padding)))
    by_turn = matrix.reshape(len(matrix), BLOCK // run, -1, run)
    return by_turn.swapaxes(1, 2).reshape(len(matrix), -1, BLOCK)


def in_order(blocks: Array, run: int) -> Array:
    """Undo `by_block`, but for its padding.

    Args:
        blocks: [rows, blocks, turns * run].
        run: The number of neighbouring entries that stayed together.

    Returns:
        [rows, turns, blocks, run]. Flattened, each row has its columns in order.
    """
    by_turn = blocks.reshape(*blocks.shape[:2], -1, run)
    return np.ascontiguousarray(by_turn.swapaxes(1, 2))


@inline
def _cells_per_step(lookup: Array, size_index: int) -> np.float32:
    """Return how many cells of the lookup one int8 step spans, at this size of the spiral."""
    cells: np.float32 = np.float32(len(lookup) / 2 / _LOOKUP_SPAN) / SIZES[size_index]
    return cells


@inline
def _nearest_code(x: np.float32, y: np.float32, cells_per_step: np.float32, lookup: Array) -> int:
    middle = np.float32(len(lookup) / 2)
    last = np.float32(len(lookup) - 1)
    x_cell = np.uint32(min(max(x * cells_per_step + middle, np.float32(0)), last))
    y_cell = np.uint32(min(max(y * cells_per_step + middle, np.float32(0)), last))
    code: int = lookup[x_cell, y_cell]
    return code


@inline
def _nearest_code_that_fits(
    x: np.float32, y: np.float32, points: Array, x_partner: int, y_partner: int
) -> int:
    """Search all of `points`, [codes, 2], for the nearest whose sums with the partners cannot saturate."""
    x_low, x_high = code_range(x_partner)
    y_low, y_high = code_range(y_partner)
    best_code = 0
    least_error = np.float32(_HUGE)
    for code in range(len(points)):
        error = (x - points[code, 0]) ** 2 + (y - points[code, 1]) ** 2
        if error < least_error and x_low <= points[code, 0] <= x_high and y_low <= points[code, 1] <= y_high:
            best_code = code
            least_error = error
    return best_code


@inline
def _choose_gain(values: Array) -> int:
    """Return the index of the size that is nearest to a row's root mean square, or that reaches its peak."""
    power = np.float32(0)
    peak = np.float32(0)
    for value in values:
        power = power + value * value
        peak = max(peak, abs(value))
    size = max(np.sqrt(power / len(values)), peak / _PEAK_OVER_ROW_SIZE, np.float32(0.5))
    nearest_index: int = round(_SIZES_PER_OCTAVE * np.log2(size) + _SIZES_PER_OCTAVE)
    return min(max(nearest_index, _LEAST_GAIN), len(SIZES) - 1)


@inline
def _choose_pick(block: Array, gain: int, book: Array, lookup: Array) -> int:
    """Return the index of the offset that leaves the least error in a block, among the plausible ones."""
    power = np.float32(0)
    peak = np.float32(0)
    for i in range(BLOCK):
        power = power + block[i] * block[i]
        peak = max(peak, abs(block[i]))
    rms = np.sqrt(power / BLOCK)
    widest = max(_WIDEST_OVER_RMS * rms, _WIDEST_OVER_PEAK * peak)
    best_pick = -1
    least_error = np.float32(_HUGE)
    for pick in range(len(OFFSETS)):
        size_index = gain + OFFSETS[pick]
        is_last = pick == len(OFFSETS) - 1 or gain + OFFSETS[pick + 1] >= len(SIZES)
        if size_index < 0 or (abs(SIZES[size_index]) < _NARROWEST_OVER_RMS * rms and not is_last):
            continue
        if best_pick >= 0 and abs(SIZES[size_index]) > widest:
            break
        cells_per_step = _cells_per_step(lookup, size_index)
        error = np.float32(0)
        for pair in range(_PAIRS):
            x = block[2 * pair]
            y = block[2 * pair + 1]
            code = _nearest_code(x, y, cells_per_step, lookup)
            error += (x - book[size_index, code, 0]) ** 2 + (y - book[size_index, code, 1]) ** 2
        if error < least_error or best_pick < 0:
            least_error = error
            best_pick = pick
        if is_last:
            break
    return best_pick


@kernel_with(fastmath=True)
def _round_row(
    values: Array, book: Array, lookup: Array, partners: Array, picks: Array, codes: Array, integers: Array
) -> int:
    """Round one row, and return its gain.

    Args:
        values: [blocks * BLOCK]: the row in int8 steps, block by block.
        book: See `codebook`.
        lookup: See `_nearest_point_lookup`.
        partners: int8 [blocks * BLOCK]: the paired row's integers.
        picks: [blocks], to fill in.
        codes: [blocks * 16], to fill in.
        integers: int8 [blocks * BLOCK], to fill in with what the codes stand for.
    """
    gain = _choose_gain(values)
    for number in range(len(picks)):
        start = number * BLOCK
        block = values[start : start + BLOCK]
        pick = _choose_pick(block, gain, book, lookup)
        picks[number] = pick
        size_index = gain + OFFSETS[pick]
        points = book[size_index]
        cells_per_step = _cells_per_step(lookup, size_index)
        for i in range(0, BLOCK, 2):
            column = start + i
            code = _nearest_code(block[i], block[i + 1], cells_per_step, lookup)
            x_partner = partners[column]
            y_partner = partners[column + 1]
            x_sum = np.int32(points[code, 0]) + x_partner
            y_sum = np.int32(points[code, 1]) + y_partner
            if max(abs(x_sum), abs(y_sum)) > PAIR_LIMIT:
                code = _nearest_code_that_fits(block[i], block[i + 1], points, x_partner, y_partner)
            codes[column // 2] = code
            integers[column] = points[code, 0]
            integers[column + 1] = points[code, 1]
    return gain


@kernel
def _round_rows(
    book: Array,
    lookup: Array,
    column_mask: Array,
    spiky: Array,
    paired: bool,
    outputs: tuple[Array, Array, Array, Array],
    rows: Array,
    targets: Array,
    errors: Array,
    spread: Array,
) -> None:
    """A `Rounder`, once the arguments up to `outputs` are bound. Columns are in the order of `by_block`."""
    gains, picks, codes, integers = outputs
    for step, row in enumerate(rows):
        values = feed(targets, errors, spread, step)
        partners = partner_codes(integers, row, paired).copy()

        # The spiral sees zeros in place of the spiky columns, which are rounded straight to int8.
        spiky_values = values[spiky]
        spiky_partners = partners[spiky]
        values[spiky] = 0
        partners[spiky] = 0
        gains[row] = _round_row(values, book, lookup, partners, picks[row], codes[row], integers[row])
        for index, column in enumerate(spiky):
            low, high = code_range(spiky_partners[index])
            integers[row, column] = np.int8(round_code(spiky_values[index], 1, low, high))

        for column in range(len(values)):
            errors[step, column] -= integers[row, column] * column_mask[column]


def _column_sizes(weights: Array) -> Array:
    """Return float64 [columns]: each column's root mean square, as if all rows had the same power."""
    peak = max(weights.max(), -weights.min(), _TINY)
    squares = np.square(weights / np.float32(peak))
    row_power = squares.mean(axis=1)
    floored_row_power = np.maximum(row_power, _ROW_POWER_FLOOR * row_power.mean() + _TINY)
    column_sums = (1 / floored_row_power) @ squares
    column_power = column_sums * row_power.mean() / len(weights)
    sizes: Array = np.maximum(np.sqrt(column_power, dtype=np.float64) * peak, _TINY)
    return sizes


def _spiky_columns(relative_steps: Array) -> Array:
    most = len(relative_steps) // _COLUMNS_PER_SPIKY
    coarsest = np.argsort(-relative_steps, kind="stable")[:most]
    usual_step = np.quantile(relative_steps, _USUAL_STEP_QUANTILE)
    return np.sort(coarsest[relative_steps[coarsest] > _SPIKY * usual_step])


def _common_step(relative_steps: Array, bits: int) -> Array:
    """Return [1]: the least step for all columns, relative to their sizes, that leaves the least error.

    A coarse step makes more columns alike, which suits the spiral, but adds to the error of rounding to int8.
    """
    candidates = np.quantile(relative_steps, np.linspace(0, 1, _STEPS_TRIED))[:, None]
    squared_steps = np.maximum(relative_steps, candidates) ** 2  # [candidates, columns]
    # Both errors are in squared steps.
    spiral_errors = _SPIRAL_ERROR * 4.0**-bits * (1 / squared_steps).mean(axis=1)
    int8_error = 1 / 12
    errors = squared_steps.mean(axis=1) * (spiral_errors + int8_error)
    best: Array = candidates[errors.argmin()]
    return best


def column_scales(weights: Array, bits: int, grid: Grid) -> tuple[Array, Array]:
    """Choose int8 scales that make the columns alike, so that one size of the spiral suits a whole block.

    A spiky column needs a coarser scale than its size asks for. All others follow it only as far as pays.

    Args:
        weights: [rows, columns].
        bits: The width of a weight.
        grid: The finest scales that may be used.

    Returns:
        The scales, float32 [columns], and the sorted numbers of the columns to keep in int8, [spiky].
    """
    sizes = _column_sizes(weights)
    has_say = np.abs(weights).max(axis=0) >= _LEAST_PEAK_CODE * grid.scale
    relative_steps = np.where(has_say, grid.scale / sizes, 0)
    spiky = _spiky_columns(relative_steps)
    has_say[spiky] = False
    needed_steps = relative_steps[has_say] if has_say.any() else np.ones(1)
    scales = np.maximum(grid.scale, sizes * _common_step(needed_steps, bits))
    return np.asarray(scales, np.float32), spiky


def round_coded(weights: Array, bits: int, run: int, gptq: Gptq, grid: Grid, spiky: Array) -> Coded:
    """Round weights to points of the spiral. GPTQ makes up for the rounding of the points to int8 too.

    Args:
        weights: [rows, columns].
        bits: The width of a weight, from 2 to 6.
        run: See `by_block`.
        gptq: The order of the rows, and how their errors are passed on.
        grid: The columns' scales, and whether rows are paired.
        spiky: [spiky]: the columns to keep in int8.
    """
    rows, columns = weights.shape
    values = by_block(weights / grid.scale, run).reshape(rows, -1)
    padded_columns = values.shape[1]

    # Deal out the columns' numbers too, from 1, to see where each went. Padding is 0.
    dealt_numbers = by_block(np.arange(1, columns + 1)[None], run).ravel()
    column_mask = (dealt_numbers > 0).astype(np.float32)
    places = np.argsort(dealt_numbers)[-columns:]
    spiky_places = places[spiky]

    gains = np.zeros(rows, np.uint8)
    picks = np.zeros((rows, padded_columns // BLOCK), np.uint8)
    codes = np.zeros((rows, padded_columns // 2), np.uint16)
    integers = np.zeros((rows, padded_columns), np.int8)
    outputs = (gains, picks, codes, integers)
    lookup = _nearest_point_lookup(bits)
    rounder = partial(_round_rows, codebook(bits), lookup, column_mask, spiky_places, grid.paired, outputs)
    gptq.round(values, rounder)
    codes_by_block = codes.reshape(*picks.shape, _PAIRS)
    return Coded(bits, codes_by_block, picks, gains, run, spiky, integers[:, spiky_places])
