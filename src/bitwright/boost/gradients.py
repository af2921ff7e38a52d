"""Scales and rounding for training on quantized gradients.

The method is from Shi et al., "Quantized Training of Gradient Boosting Decision Trees", NeurIPS 2022.
"""

import math
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bitwright.boost.native import Array, kernel
from bitwright.support.errors import InputError
from bitwright.tensor.kernels.jit import inline, round_code
from bitwright.tensor.kernels.simd import Value, routine

MAX_BINS = 64  # the largest power of two whose codes fit a signed byte
BINS, BINS_WORDING = range(2, MAX_BINS + 1, 2), f"an even number from 2 to {MAX_BINS}"
_MASK = (1 << 64) - 1


def stream_key(seed: int, *counters: int) -> np.uint64:
    """The key of one stream of random numbers. The mixer is SplitMix64's (Steele et al. 2014)."""
    key = 0
    for counter in (seed, *counters):
        key = (key + int(counter) + 0x9E3779B97F4A7C15) & _MASK
        key = ((key ^ key >> 30) * 0xBF58476D1CE4E5B9) & _MASK
        key = ((key ^ key >> 27) * 0x94D049BB133111EB) & _MASK
        key ^= key >> 31
    return np.uint64(key)


@routine("uint32")
def _mix(bits: Value) -> Value:
    """MurmurHash3's 32-bit finalizer. Written in Numba, it would widen to 64 bits and vectorize badly."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        bits = (bits ^ (bits >> shift)) * factor
    return bits


@inline
def random_bits(key: Any, row: Any) -> Any:
    """32 random bits that depend on nothing but the key and the row number."""
    first = _mix(np.uint32(np.uint32(row) ^ np.uint32(key)))
    return _mix(np.uint32(first + np.uint32(key >> np.uint64(32)) + np.uint32(row >> 32)))


@inline
def _round_randomly(value: Any, bits: Any, low: Any, high: Any) -> Any:
    floor = np.floor(value)
    draw = np.float32(np.int32(bits >> np.uint32(8))) * np.float32(2.0**-24)
    return min(max(floor + np.float32(draw < value - floor), low), high)


@kernel
def round_rows(
    grad: Array,
    hess: Array,
    scales: Any,
    bins: int,
    stochastic: bool,
    key: np.uint64,
    first_row: int,
    codes: Array,
) -> None:
    """Write each row's uint16: its signed gradient code in the high byte, its hessian code in the low."""
    grad_scale, hess_scale = np.float32(scales[0]), np.float32(scales[1])
    half, top, zero = np.float32(bins // 2), np.float32(bins), np.float32(0)
    for row in range(grad.size):
        if stochastic:
            bits = random_bits(key, first_row + row)
            g = _round_randomly(grad[row] / grad_scale, bits, -half, half)
            h = _round_randomly(hess[row] / hess_scale, _mix(bits), zero, top)
        else:
            g = round_code(grad[row], grad_scale, -half, half)
            h = round_code(hess[row], hess_scale, zero, top)
        codes[row] = np.int32(g) * 256 + np.int32(h)


def _check_bins(bins: object) -> None:
    if not isinstance(bins, Integral) or int(bins) not in BINS:
        raise InputError(f"bins is {bins!r}. Give {BINS_WORDING}.")


def _pair(gradients: ArrayLike, hessians: ArrayLike) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    try:
        grad, hess = np.asarray(gradients, np.float64), np.asarray(hessians, np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"Gradients and hessians must be arrays of numbers: {error}.") from error
    if grad.shape != hess.shape:
        raise InputError(
            f"The gradients have shape {grad.shape}, the hessians {hess.shape}. Give one of each."
        )
    if not (np.isfinite(grad).all() and np.isfinite(hess).all()):
        raise InputError("A gradient or hessian is NaN or infinite. Check the labels and the objective.")
    if (hess < 0).any():
        raise InputError(f"A hessian is {hess.min():g}. Hessians cannot be negative: clip them at 0.")
    return grad, hess


@dataclass(frozen=True)
class GradientStats:
    """One worker's largest gradient and hessian. Merged over all workers, they give everyone's scales."""

    __module__ = "bitwright"
    max_abs_grad: float = 0.0
    max_hess: float = 0.0

    def __post_init__(self) -> None:
        for name in ("max_abs_grad", "max_hess"):
            value = getattr(self, name)
            if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
                raise InputError(f"{name} is {value!r}. Give a finite number that is not negative.")
            object.__setattr__(self, name, float(value))

    @classmethod
    def collect(cls, gradients: ArrayLike, hessians: ArrayLike) -> Self:
        """The maxima of these rows, or zeros if there are none."""
        grad, hess = _pair(gradients, hessians)
        return cls(float(np.abs(grad).max(initial=0)), float(hess.max(initial=0)))

    def merge(self, *others: "GradientStats") -> Self:
        """The maxima over this worker and the others."""
        every: list[GradientStats] = [self, *others]
        return type(self)(max(each.max_abs_grad for each in every), max(each.max_hess for each in every))

    def scales(self, bins: int = 4, constant_hessian: bool = False) -> tuple[float, float]:
        """The value of one step of a gradient's code, and of a hessian's."""
        _check_bins(bins)
        hess_steps = 1 if constant_hessian else int(bins)
        return self.max_abs_grad / (int(bins) // 2) or 1.0, self.max_hess / hess_steps or 1.0

    def quantize(
        self,
        gradients: ArrayLike,
        hessians: ArrayLike,
        bins: int = 4,
        *,
        rounding: Literal["stochastic", "nearest"] = "stochastic",
        constant_hessian: bool = False,
        seed: int = 0,
        iteration: int = 0,
        first_row: int = 0,
    ) -> tuple[NDArray[np.int8], NDArray[np.int8]]:
        """Codes in [-bins/2, bins/2] and [0, bins]. Values beyond the maxima saturate.

        Stochastic rounding is unbiased. Each draw depends only on `seed`, `iteration` and the row's global
        number, which counts from `first_row`, so any division of the rows gives the same codes.
        """
        if rounding not in ("stochastic", "nearest"):
            raise InputError(f"rounding is {rounding!r}. Choose 'stochastic' or 'nearest'.")
        grad, hess = _pair(gradients, hessians)
        # A power of two moves the scale into float32's range, and changes no quotient.
        (grad_scale, grad_power), (hess_scale, hess_power) = map(
            math.frexp, self.scales(bins, constant_hessian)
        )
        with np.errstate(over="ignore"):
            g = np.ldexp(grad, -grad_power).clip(-bins, bins).astype(np.float32).ravel()
            h = np.ldexp(hess, -hess_power).clip(0, bins).astype(np.float32).ravel()
        codes = np.empty(grad.size, np.uint16)
        key, stochastic = stream_key(seed, iteration), rounding == "stochastic"
        round_rows(g, h, (grad_scale, hess_scale), int(bins), stochastic, key, int(first_row), codes)
        both = codes >> 8, np.ones_like(codes) if constant_hessian else codes & 255
        grad_codes, hess_codes = (each.astype(np.int8).reshape(grad.shape) for each in both)
        return grad_codes, hess_codes

    @staticmethod
    def rows_per_word(bins: int = 4, word_bits: Literal[32, 64] = 32) -> int:
        """How many rows' packed words can be added before they must be widened."""
        _check_bins(bins)
        return int(np.iinfo(_word_type(word_bits)).max >> word_bits // 2) // int(bins)

    @staticmethod
    def pack(grad_codes: ArrayLike, hess_codes: ArrayLike, word_bits: Literal[32, 64] = 32) -> NDArray[Any]:
        """One word a row, gradient above hessian, so that one addition updates both sums."""
        word, half = _word_type(word_bits), word_bits // 2
        grad, hess = _pair(grad_codes, hess_codes)
        both = np.stack([np.abs(grad), hess])
        if (both >= 1 << half - 1).any() or (both % 1).any():
            raise InputError(f"Codes must be whole numbers that fit {half} signed bits. Use a wider word.")
        return np.asarray((grad.astype(word) << half) + hess.astype(word))

    @staticmethod
    def unpack(words: ArrayLike, word_bits: Literal[32, 64] = 32) -> tuple[NDArray[Any], NDArray[Any]]:
        """The gradient and hessian sums in packed words, or in sums of them."""
        values, half = np.asarray(words).astype(_word_type(word_bits)), word_bits // 2
        return values >> half, values & (1 << half) - 1


def _word_type(word_bits: int) -> Any:
    if word_bits not in (32, 64):
        raise InputError(f"word_bits is {word_bits!r}. Choose 32 or 64.")
    return np.int32 if word_bits == 32 else np.int64
