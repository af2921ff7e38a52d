"""Rounds weights to 2 to 6 bits, in a form that one lookup turns into int8.

Two neighbouring weights of a row share a code: a point of a spiral that fills the plane as a normal
distribution does, which is a little better than rounding each alone. Each block of 32 weights in a
row picks one of 16 sizes of the spiral, around the row's own. A weight is then
`codebook[gain + OFFSETS[pick], code, side] * scale[column]`. Blocks lie along a row, so each one's size is
searched after GPTQ has moved its values, whatever order the rows go in.
"""

from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
from scipy.spatial import KDTree

from bitwright.records import Array
from bitwright.tensor.kernels.jit import inline, kernel, kernel_with, round_code
from bitwright.tensor.rounding import to_codes
from bitwright.weights.gptq import Gptq, feed
from bitwright.weights.int8 import PAIR_LIMIT, Grid, partners, room

BLOCK = 32
_PAIRS = BLOCK // 2
# The spiral's deviation in int8 steps: eight sizes to the octave, from 1/2 to 90. Signs alternate, so that
# neighbouring sizes fit a block in unrelated ways.
SIZES = (2.0 ** (np.arange(61) / 8 - 1) * (-1.0) ** np.arange(61)).astype(np.float32)
OFFSETS = np.array([-11, -7, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 6, 9, 14, 20], np.int32)  # set by hand
_COVERED = 0.97  # of the distribution that places the points: the best for weights from Student's t to normal
_SPIKY = 3.3  # times the usual step: past it, a byte for each weight buys more there than anywhere else
_SPAN = 4.5  # in deviations: the reach of the lookup of the nearest point


@cache
def spiral_parts(bits: int) -> tuple[Array, ...]:
    """Small arrays from which a runtime computes `spiral` to the last bit, without a sine.

    Point `a * 2 ** bits + b` is turn `a` times turn `b`, as complex numbers, and its squared radius lies
    between those of two knots.
    """
    steps = np.arange(2**bits)
    outer, inner = (np.exp(1j * np.pi * (3 - 5**0.5) * steps * pace) for pace in (2**bits, 1))
    middles, rise = (
        -4 * np.log1p(-_COVERED * (steps + 0.5) / 2**bits),
        4 * _COVERED / (2**bits - _COVERED * (steps + 0.5)),
    )
    along, across = (np.stack([turn.real, turn.imag], axis=1) for turn in (inner, 1j * inner))
    real, imaginary, middles, rise = (x[:, None, None] for x in (outer.real, outer.imag, middles, rise))
    parts = real, along, imaginary, across, middles, rise, (steps[:, None] + 0.5) / 2**bits - 0.5
    return tuple(part.astype(np.float32) for part in parts)


@cache
def spiral(bits: int) -> Array:
    """[4 ** bits, 2]: points a golden angle apart, as dense as the root of a normal distribution."""
    real, along, imaginary, across, middles, rise, place = spiral_parts(bits)
    return np.asarray((real * along + imaginary * across) * np.sqrt(middles + rise * place)).reshape(-1, 2)


@cache
def codebook(bits: int) -> Array:
    """int8 [sizes, 4 ** bits, 2]."""
    return to_codes(spiral(bits) * SIZES[:, None, None], 1, -127, 127).astype(np.int8)


@cache
def _nearest(bits: int) -> Array:
    """[cells, cells]: the nearest point to each cell of a grid that is far finer than they lie."""
    cells = min(16 << bits, 512)
    axis = ((np.arange(cells) + 0.5) / cells * 2 - 1) * _SPAN
    return np.asarray(
        KDTree(spiral(bits)).query(np.stack(np.meshgrid(axis, axis, indexing="ij"), -1))[1], np.uint16
    )


@dataclass(frozen=True, eq=False)
class Coded:
    bits: int
    codes: Array
    """[rows, blocks, 16]. A row's columns are dealt out to its blocks in runs: see `by_block`."""
    picks: Array
    """[rows, blocks]."""
    gain: Array
    """[rows]."""
    run: int
    spiky: Array
    """The few columns that are kept in int8, since one large weight would leave the rest no precision."""
    exact: Array
    """int8 [rows, spiky]."""

    def integers(self, columns: int) -> Array:
        """int8 [rows, columns]."""
        sizes = (self.gain[:, None].astype(np.int32) + OFFSETS[self.picks]) << 2 * self.bits
        pairs = codebook(self.bits).view(np.int16).ravel().take(sizes[..., None] + self.codes)
        whole = in_order(pairs.view(np.int8), self.run).reshape(len(pairs), -1)[:, :columns]
        whole[:, self.spiky] = self.exact
        return whole


def by_block(matrix: Array, run: int) -> Array:
    """From [rows, columns] to [rows, blocks, BLOCK], giving each block in turn a run of columns."""
    padded = np.pad(matrix, ((0, 0), (0, -matrix.shape[1] % BLOCK))) if matrix.shape[1] % BLOCK else matrix
    return padded.reshape(len(matrix), BLOCK // run, -1, run).swapaxes(1, 2).reshape(len(matrix), -1, BLOCK)


def in_order(blocks: Array, run: int) -> Array:
    """Undo `by_block`, from [rows, blocks, any] to [rows, turns, blocks, run]."""
    return np.ascontiguousarray(blocks.reshape(*blocks.shape[:2], -1, run).swapaxes(1, 2))


@inline
def _code(x: np.float32, y: np.float32, stretch: np.float32, nearest: Array) -> int:
    middle, last = np.float32(len(nearest) / 2), np.float32(len(nearest) - 1)
    across = np.uint32(min(max(x * stretch + middle, np.float32(0)), last))
    return nearest[across, np.uint32(min(max(y * stretch + middle, np.float32(0)), last))]  # type: ignore[no-any-return]


@inline
def _nearest_that_fits(x: np.float32, y: np.float32, points: Array, first: int, second: int) -> int:
    (left, right), (bottom, top) = room(first), room(second)
    best, least = 0, np.float32(1e30)
    for code in range(len(points)):
        error = (x - points[code, 0]) ** 2 + (y - points[code, 1]) ** 2
        if error < least and left <= points[code, 0] <= right and bottom <= points[code, 1] <= top:
            best, least = code, error
    return best


@kernel_with(fastmath=True)
def _round_row(
    values: Array, book: Array, nearest: Array, partner: Array, picks: Array, codes: Array, whole: Array
) -> int:
    """Fill in [blocks] picks, [blocks * 16] codes and the int8 that they stand for. Returns the gain."""
    power, peak = np.float32(0), np.float32(0)
    for value in values:
        power, peak = power + value * value, max(peak, abs(value))
    size = max(np.sqrt(power / len(values)), peak / 18, np.float32(0.5))  # the widest pick reaches so far
    gain = min(max(round(8 * np.log2(size) + 8), 4), len(SIZES) - 1)
    for block in range(len(picks)):
        x, start = values[block * BLOCK : (block + 1) * BLOCK], block * BLOCK
        power, peak = np.float32(0), np.float32(0)
        for i in range(BLOCK):
            power, peak = power + x[i] * x[i], max(peak, abs(x[i]))
        typical, least, chosen = np.sqrt(power / BLOCK), np.float32(1e30), -1
        widest = max(1.4 * typical, 0.55 * peak)
        for pick in range(len(OFFSETS)):
            place = gain + OFFSETS[pick]
            last = pick == len(OFFSETS) - 1 or gain + OFFSETS[pick + 1] >= len(SIZES)
            if place < 0 or (abs(SIZES[place]) < 0.68 * typical and not last):
                continue
            if chosen >= 0 and abs(SIZES[place]) > widest:
                break
            stretch, error = np.float32(len(nearest) / 2 / _SPAN) / SIZES[place], np.float32(0)
            for i in range(_PAIRS):
                code = _code(x[2 * i], x[2 * i + 1], stretch, nearest)
                error += (x[2 * i] - book[place, code, 0]) ** 2 + (x[2 * i + 1] - book[place, code, 1]) ** 2
            if error < least or chosen < 0:
                least, chosen = error, pick
            if last:
                break
        picks[block], place = chosen, gain + OFFSETS[chosen]
        points, stretch = book[place], np.float32(len(nearest) / 2 / _SPAN) / SIZES[place]
        for i in range(0, BLOCK, 2):
            code, first, second = (
                _code(x[i], x[i + 1], stretch, nearest),
                partner[start + i],
                partner[start + i + 1],
            )
            if (
                max(abs(np.int32(points[code, 0]) + first), abs(np.int32(points[code, 1]) + second))
                > PAIR_LIMIT
            ):
                code = _nearest_that_fits(x[i], x[i + 1], points, first, second)
            codes[(start + i) // 2], whole[start + i], whole[start + i + 1] = (
                code,
                points[code, 0],
                points[code, 1],
            )
    return gain


@kernel
def _round_rows(
    book: Array, nearest: Array, state: Any, rows: Array, wanted: Array, errors: Array, spread: Array
) -> None:
    real, spiky, paired, gains, picks, codes, whole = state
    for step, row in enumerate(rows):
        values, partner = feed(wanted, errors, spread, step), partners(whole, row, paired).copy()
        apart, beside = values[spiky], partner[spiky]
        values[spiky], partner[spiky] = 0, 0
        gains[row] = _round_row(values, book, nearest, partner, picks[row], codes[row], whole[row])
        for n, column in enumerate(spiky):
            low, high = room(beside[n])
            whole[row, column] = np.int8(round_code(apart[n], 1, low, high))
        for n in range(len(values)):
            errors[step, n] -= whole[row, n] * real[n]


def column_scales(weights: Array, bits: int, grid: Grid) -> tuple[Array, Array]:
    """[columns] int8 scales that make the columns alike, so that one size suits a block; and the spiky ones.

    A spiky column needs a coarser scale than its size asks for. All others follow it only as far as pays.
    """
    squares = np.square(weights / np.float32(peak := max(weights.max(), -weights.min(), 1e-30)))
    by_row = squares.mean(axis=1)
    by_column = (1 / np.maximum(by_row, 1e-4 * by_row.mean() + 1e-30)) @ squares
    size = np.maximum(np.sqrt(by_column * by_row.mean() / len(weights), dtype=np.float64) * peak, 1e-30)
    live = np.abs(weights).max(axis=0) >= 32 * grid.scale  # the others have a floor for their bias's sake
    ratio = np.where(live, grid.scale / size, 0)
    worst = np.argsort(-ratio, kind="stable")[: len(ratio) // 64]
    spiky = np.sort(worst[ratio[worst] > _SPIKY * np.quantile(ratio, 0.75)])
    live[spiky] = False
    needed = ratio[live] if live.any() else np.ones(1)
    steps = np.quantile(needed, np.linspace(0, 1, 21))[:, None]
    tried = np.maximum(needed, steps) ** 2
    errors = tried.mean(axis=1) * (1.5 * 4.0**-bits * (1 / tried).mean(axis=1) + 1 / 12)
    return np.asarray(np.maximum(grid.scale, size * steps[errors.argmin()]), np.float32), spiky


def round_coded(weights: Array, bits: int, run: int, gptq: Gptq, grid: Grid, spiky: Array) -> Coded:
    """`weights` is [rows, columns]. GPTQ makes up for the rounding of the points to int8 too."""
    values = by_block(weights / grid.scale, run).reshape(len(weights), -1)
    numbers = by_block(np.arange(1, weights.shape[1] + 1)[None], run).ravel()  # padding is 0
    real, places = (numbers > 0).astype(np.float32), np.argsort(numbers)[-weights.shape[1] :][spiky]
    whole, codes = np.zeros(values.shape, np.int8), np.zeros((len(values), values.shape[1] // 2), np.uint16)
    picks, gains = (
        np.zeros((len(values), values.shape[1] // BLOCK), np.uint8),
        np.zeros(len(values), np.uint8),
    )
    state = real, places, grid.paired, gains, picks, codes, whole
    gptq.round(values, partial(_round_rows, codebook(bits), _nearest(bits), state))
    return Coded(bits, codes.reshape(*picks.shape, _PAIRS), picks, gains, run, spiky, whole[:, places])
