"""Rounds weights to 2 to 6 bits.

A weight is `levels[code] * (MULTIPLIERS[pick] * gain) * unit`: a code for each weight, a searched pick for
each block of 32 columns in a row, a gain for each row and a unit for each column. Blocks lie along a row, so
each one's scale is searched after GPTQ has moved its values, whatever order the rows go in.
"""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy.special import ndtr, ndtri

from bitwright.records import Array
from bitwright.tensor.kernels.jit import kernel, kernel_with, round_code
from bitwright.weights.gptq import Gptq
from bitwright.weights.int8 import Grid, room

BLOCK = 32
# Set by hand. Signs alternate and the levels are lopsided, so neighbours fit a block in unrelated ways.
MULTIPLIERS = np.array(
    [0.4, -0.58, 0.7, -0.78, 0.85, -0.91, 0.97, -1.03, 1.1, -1.18, 1.28, -1.42, 1.65, -2.1, 3, -5], np.float32
)
# How far the levels reach below and above zero, in deviations: fitted to weights with moderate tails.
_REACH = {2: (1.9, 3.0), 3: (2.3, 3.4), 4: (2.4, 3.4), 5: (2.6, 3.6), 6: (2.6, 3.4)}
_CELLS, _SPAN = 2048, 4.0  # a lookup of the nearest level, far finer than the levels lie
_USUAL_STEP, _COARSEST_STEP = 0.03, 0.16  # int8 steps in deviations: a peak of 4 or of 20, over 127
_LEAST_HALF = 2.0**-14


@cache
def levels(bits: int) -> Array:
    """Spaced as is best for a normal distribution: evenly in the quantiles of one √3 times as wide."""
    low, high = ndtr(np.array(_REACH[bits]) * (-1, 1) / 3**0.5)
    shares = low + (high - low) * (np.arange(2**bits) + 0.5) / 2**bits
    return np.asarray(np.round(3**0.5 * ndtri(shares) * 1024) / 1024, np.float32)


@cache
def _nearest(bits: int) -> Array:
    """The nearest code for each cell of a fine grid."""
    centres = ((np.arange(_CELLS) + 0.5) / _CELLS * 2 - 1) * _SPAN
    return np.asarray(np.searchsorted((levels(bits)[1:] + levels(bits)[:-1]) / 2, centres), np.uint8)


@dataclass(frozen=True, eq=False)
class Coded:
    """Columns are padded to whole blocks."""

    bits: int
    codes: Array
    """[rows, blocks * BLOCK]."""
    picks: Array
    """[rows, blocks]."""
    gain: Array
    """float16, for each row."""
    unit: Array
    """For each column, in the columns' own order."""
    step: Array | None = None
    """For each block of columns: the int8 grid in units, if the weights are rounded on to one."""
    place: Array | None = None
    """Where each column went, if they were sorted so that those in a block need about the same step."""

    def scales(self) -> Array:
        return np.asarray(MULTIPLIERS[self.picks] * self.gain.astype(np.float32)[:, None])

    def blocks(self) -> Array:
        """The levels, by row, block and place in it."""
        return np.asarray(levels(self.bits)[self.codes].reshape(*self.picks.shape, BLOCK))


@kernel_with(fastmath=True)
def _search(values: Array, gain: np.float32, nearest_level: Array, multipliers: Array, picks: Array) -> None:
    cells = np.empty(BLOCK, np.uint32)
    for block in range(len(picks)):
        x = values[block * BLOCK : (block + 1) * BLOCK]
        power, peak = np.float32(0), np.float32(0)
        for i in range(BLOCK):
            power += x[i] * x[i]
            peak = max(peak, abs(x[i]))
        typical = np.sqrt(power / BLOCK) / gain
        widest = max(1.6 * typical, 0.7 * peak / gain, abs(multipliers[1]))
        best, picks[block] = np.float32(1e30), len(multipliers) - 1
        for pick in range(len(multipliers)):
            if not 0.7 * typical <= abs(multipliers[pick]) <= 1.01 * widest:
                continue
            scale = np.float32(multipliers[pick] * gain)
            stretch = np.float32(_CELLS / 2 / _SPAN) / scale
            for i in range(BLOCK):
                cell = min(
                    max(x[i] * stretch + np.float32(_CELLS / 2), np.float32(0)), np.float32(_CELLS - 1)
                )
                cells[i] = np.int32(cell)
            error = np.float32(0)
            for i in range(BLOCK):
                error += (x[i] - nearest_level[cells[i]] * scale) ** 2
            if error < best:
                best, picks[block] = error, pick


@kernel
def _gain(values: Array, columns: int, reach: float) -> np.float32:
    """A row's size, as a number that float16 holds."""
    power, peak = 0.0, 0.0
    for value in values:
        power, peak = power + np.float64(value) ** 2, max(peak, abs(value))
    fraction, exponent = math.frexp(min(max((power / columns) ** 0.5, peak / reach, _LEAST_HALF), 1e4))
    return np.float32(math.ldexp(np.rint(fraction * 2048), exponent - 11))


@kernel
def _round_row(
    values: Array,
    columns: int,
    table: Array,
    nearest: Array,
    nearest_level: Array,
    picks: Array,
    codes: Array,
) -> tuple[np.float32, Array, Array]:
    """Fill in the picks and codes. Returns the gain, the blocks' scales and what the codes stand for."""
    gain = _gain(values, columns, abs(MULTIPLIERS[-1]) * -table[0])
    _search(values, gain, nearest_level, MULTIPLIERS, picks)
    scales, restored = np.empty(len(picks), np.float32), np.empty_like(values)
    for block in range(len(picks)):
        scales[block] = scale = MULTIPLIERS[picks[block]] * gain
        for n in range(block * BLOCK, (block + 1) * BLOCK):
            cell = min(max((values[n] / scale / _SPAN + 1) * (_CELLS / 2), 0.0), _CELLS - 1.0)
            codes[n] = nearest[int(cell)]
            restored[n] = table[codes[n]] * scale
    return gain, scales, restored


@kernel
def _round_to_grid(
    scales: Array, table: Array, step: Array, partner: Array, codes: Array, whole: Array
) -> Array:
    """Round on to int8 as the runtime will, moving a code to the next level until its pair fits."""
    restored = np.empty(len(codes), np.float32)
    for n in range(len(codes)):
        low, high = room(partner[n])
        divisor = step[n // BLOCK] / scales[n // BLOCK]
        code = round_code(table[codes[n]], divisor, -128, 127)
        if not low <= code <= high:
            above = code > high
            move = -1 if above == (divisor > 0) else 1
            while (code > high if above else code < low) and 0 <= codes[n] + move < len(table):
                codes[n] += move
                code = round_code(table[codes[n]], divisor, -128, 127)
        whole[n] = np.int8(code)
        restored[n] = code * step[n // BLOCK]
    return restored


def _units(weights: Array) -> Array:
    """Each column's typical size once rows are evened out, so that one multiplier suits a whole block."""
    squares = np.square(weights / np.float32(max(weights.max(), -weights.min(), 1e-30)))
    by_row = squares.mean(axis=1)
    by_column = (1 / np.maximum(by_row, 1e-4 * by_row.mean() + 1e-30)) @ squares
    unit = np.sqrt(by_column * by_row.mean() / len(weights)) * max(weights.max(), -weights.min())
    return np.asarray(np.maximum(unit, 1e-30), np.float32)


def round_coded(weights: Array, bits: int, gptq: Gptq, grid: Grid | None = None) -> Coded:
    """`weights` is [rows, columns]. With a `grid`, GPTQ also makes up for the rounding on to int8."""
    rows, columns = weights.shape
    padding = (0, -columns % BLOCK)
    unit = _units(weights)
    step = place = None
    if grid:
        # A block shares its coarsest step, so one dead or spiky column must not set that for the others.
        faint = np.abs(weights).max(axis=0) < 32 * grid.scale
        unit = np.maximum(unit, grid.scale / np.where(faint, _USUAL_STEP, _COARSEST_STEP)).astype(np.float32)
        order = np.argsort(grid.scale / unit, kind="stable")
        needed = np.pad((grid.scale / unit)[order], padding, mode="edge")
        step, place = needed[BLOCK - 1 :: BLOCK] * np.float32(1.02), np.argsort(order)
    normalised = np.pad((weights / unit).take(order, 1) if grid else weights / unit, ((0, 0), padding))
    table, nearest = levels(bits), _nearest(bits)
    tables = table, nearest, table[nearest]
    codes, whole = np.zeros(normalised.shape, np.uint8), np.zeros(normalised.shape, np.int8)
    picks, gains = np.zeros((rows, normalised.shape[1] // BLOCK), np.uint8), np.zeros(rows, np.float16)

    def rounder(row: int, values: Array) -> Array:
        gains[row], scales, restored = _round_row(values, columns, *tables, picks[row], codes[row])
        if grid and step is not None:
            restored = _round_to_grid(scales, table, step, grid.partner(whole, row), codes[row], whole[row])
        restored[columns:] = 0
        return restored

    gptq.round(normalised, rounder)
    return Coded(bits, codes, picks, gains, unit, step, place)
