"""Random numbers that depend only on a key and a row's global number.

No generator carries state. So a row gets the same draw on any number of threads and ranks, and a run that
resumes needs nothing but its trees.
"""

import numpy as np

from bitwright.boost.arrays import Array
from bitwright.boost.native import kernel
from bitwright.boost.places import RowPlace
from bitwright.tensor.kernels.jit import inline
from bitwright.tensor.kernels.simd import Value, routine

# The first counter of each use of a seed. The rounding of gradients takes the trees' numbers, from 0 up.
BIN_SAMPLE_STREAM = -1
ROW_SAMPLE_STREAM = -2
COLUMN_SAMPLE_STREAM = -3
HOLD_OUT_STREAM = -4

_LOW_64_BITS = (1 << 64) - 1


def stream_key(seed: int, *counters: int) -> np.uint64:
    """Return the key of one stream of random numbers. The mixer is SplitMix64's (Steele et al. 2014)."""
    key = 0
    for counter in (seed, *counters):
        key = (key + int(counter) + 0x9E3779B97F4A7C15) & _LOW_64_BITS
        key = ((key ^ (key >> 30)) * 0xBF58476D1CE4E5B9) & _LOW_64_BITS
        key = ((key ^ (key >> 27)) * 0x94D049BB133111EB) & _LOW_64_BITS
        key ^= key >> 31
    return np.uint64(key)


@routine("uint32")
def mix_bits(bits: Value) -> Value:
    """Apply MurmurHash3's 32-bit finalizer. In Numba it would widen to 64 bits, and vectorize badly."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        bits = (bits ^ (bits >> shift)) * factor
    return bits


@inline
def random_bits(key: np.uint64, row: int) -> np.uint32:
    """Return 32 random bits that depend on nothing but the key and the row's global number."""
    low_halves = mix_bits(np.uint32(np.uint32(row) ^ np.uint32(key)))
    high_key = np.uint32(key >> np.uint64(32))
    bits: np.uint32 = mix_bits(np.uint32(low_halves + high_key + np.uint32(row >> 32)))
    return bits


@kernel
def draw_rows(key: np.uint64, first_row: int, share: float, chosen: Array) -> None:
    """Choose each row at random, by its global number alone.

    Args:
        key: From `stream_key`.
        first_row: The global number of the first row.
        share: The probability that a row is chosen.
        chosen: (row) booleans that receive the result.
    """
    for row in range(chosen.size):
        chosen[row] = random_bits(key, first_row + row) < share * 2.0**32


def sample_rows(key: np.uint64, place: RowPlace, rows: slice, share: float) -> Array:
    """Return (row) whether `draw_rows` chooses each of a block of `rows`, of the rank with this `place`."""
    chosen = np.empty(rows.stop - rows.start, np.bool_)
    for piece, first_row in place.pieces(rows):
        draw_rows(key, first_row, share, chosen[piece])
    return chosen
