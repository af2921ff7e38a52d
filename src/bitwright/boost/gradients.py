"""Scales and rounding for training on quantized gradients.

The method is from Shi et al., "Quantized Training of Gradient Boosting Decision Trees", NeurIPS 2022.
"""

import math
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Literal, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bitwright.boost.arrays import Array
from bitwright.boost.native import kernel
from bitwright.boost.random_streams import mix_bits, random_bits, stream_key
from bitwright.support.errors import InputError
from bitwright.tensor.kernels.jit import inline, round_code

MAX_BINS = 64  # the largest power of two whose codes fit a signed byte
ALLOWED_BINS = range(2, MAX_BINS + 1, 2)
BINS_WORDING = f"an even number from 2 to {MAX_BINS}"


@inline
def _round_randomly(value: np.float32, bits: np.uint32, low: np.float32, high: np.float32) -> np.float32:
    """Round up with a probability equal to the fraction, and saturate."""
    floor = np.floor(value)
    uniform = np.float32(np.int32(bits >> np.uint32(8))) * np.float32(2.0**-24)
    rounded: np.float32 = floor + np.float32(uniform < value - floor)
    return min(max(rounded, low), high)


@kernel
def round_rows(
    grad: Array,
    hess: Array,
    scales: tuple[float, float],
    bins: int,
    stochastic: bool,
    key: np.uint64,
    first_row: int,
    codes: Array,
) -> None:
    """Round each row's gradient and hessian to codes.

    Args:
        grad: (row) float32.
        hess: (row) float32.
        scales: The value of one step of a gradient's code, and of a hessian's.
        bins: The number of steps.
        stochastic: Whether to round at random, or else to the nearest.
        key: The key of the random draws.
        first_row: The global number of the first row.
        codes: (row) uint16. Receives the signed gradient code in the high byte, and the hessian's in the low.
    """
    grad_scale = np.float32(scales[0])
    hess_scale = np.float32(scales[1])
    grad_limit = np.float32(bins // 2)
    hess_limit = np.float32(bins)
    zero = np.float32(0)
    for row in range(grad.size):
        if stochastic:
            bits = random_bits(key, first_row + row)
            grad_code = _round_randomly(grad[row] / grad_scale, bits, -grad_limit, grad_limit)
            hess_code = _round_randomly(hess[row] / hess_scale, mix_bits(bits), zero, hess_limit)
        else:
            grad_code = round_code(grad[row], grad_scale, -grad_limit, grad_limit)
            hess_code = round_code(hess[row], hess_scale, zero, hess_limit)
        codes[row] = np.int32(grad_code) * 256 + np.int32(hess_code)


@inline
def widen(word: np.int64) -> np.int64:
    """Turn a packed word of 16 + 16 bits into one of 32 + 32."""
    grad_sum = np.int64(word) >> 16
    return (grad_sum << 32) + (word & 0xFFFF)


def _check_bins(bins: object) -> None:
    if not isinstance(bins, Integral) or int(bins) not in ALLOWED_BINS:
        raise InputError(f"bins is {bins!r}. Give {BINS_WORDING}.")


def _word_type(word_bits: int) -> type[np.signedinteger]:
    if word_bits == 32:
        return np.int32
    if word_bits == 64:
        return np.int64
    raise InputError(f"word_bits is {word_bits!r}. Choose 32 or 64.")


def _checked_arrays(
    gradients: ArrayLike, hessians: ArrayLike
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    try:
        grad = np.asarray(gradients, np.float64)
        hess = np.asarray(hessians, np.float64)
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


def _in_float32(values: Array, scale: float, low: int, high: int) -> tuple[Array, float]:
    """Return the flattened values and their scale, both divided by one power of two.

    That moves the scale into float32's range, and changes no quotient.
    """
    mantissa, power = math.frexp(scale)
    with np.errstate(over="ignore"):
        scaled = np.ldexp(values, -power).clip(low, high)
        return scaled.astype(np.float32).ravel(), mantissa


@dataclass(frozen=True)
class GradientStats:
    """One worker's largest gradient and hessian. Merged over all workers, they give everyone's scales.

    Args:
        max_abs_grad: The largest magnitude of a gradient.
        max_hess: The largest hessian.

    Raises:
        InputError: If either is negative, or is not a finite number.
    """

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
        """Find the maxima of one worker's rows.

        Args:
            gradients: Finite numbers, of any shape.
            hessians: Finite numbers that are not negative, of the same shape.

        Returns:
            The maxima, which are 0 if there are no rows.

        Raises:
            InputError: If the arrays are not as described.
        """
        grad, hess = _checked_arrays(gradients, hessians)
        return cls(float(np.abs(grad).max(initial=0)), float(hess.max(initial=0)))

    def merge(self, *others: "GradientStats") -> Self:
        """Combine the maxima of several workers.

        Args:
            *others: The statistics of the other workers.

        Returns:
            The maxima over this worker and the others.
        """
        workers: list[GradientStats] = [self, *others]
        max_abs_grad = max(worker.max_abs_grad for worker in workers)
        max_hess = max(worker.max_hess for worker in workers)
        return type(self)(max_abs_grad, max_hess)

    def scales(self, bins: int = 4, constant_hessian: bool = False) -> tuple[float, float]:
        """Compute the value of one step of a gradient's code, and of a hessian's.

        Args:
            bins: The number of steps: even, from 2 to 64.
            constant_hessian: Whether all hessians are equal, so that one step covers them.

        Returns:
            The gradients' scale and the hessians'. Each is 1 where its maximum is 0.

        Raises:
            InputError: If `bins` is not allowed.
        """
        _check_bins(bins)
        grad_steps = int(bins) // 2
        hess_steps = 1 if constant_hessian else int(bins)
        grad_scale = self.max_abs_grad / grad_steps
        hess_scale = self.max_hess / hess_steps
        return grad_scale or 1.0, hess_scale or 1.0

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
        """Round gradients and hessians to integer codes. Values beyond the maxima saturate.

        Stochastic rounding is unbiased. Each draw depends only on `seed`, `iteration` and the row's global
        number, so any division of the rows among workers gives the same codes.

        Args:
            gradients: Finite numbers, of any shape. Rows are counted in flattened order.
            hessians: Finite numbers that are not negative, of the same shape.
            bins: The number of steps: even, from 2 to 64.
            rounding: "stochastic", or "nearest" with ties to even.
            constant_hessian: Whether all hessians are equal. Their codes are then all 1.
            seed: Keys the random draws.
            iteration: Keys the random draws, so that each round has its own.
            first_row: The global number of this worker's first row.

        Returns:
            Gradient codes from -bins/2 to bins/2, and hessian codes from 0 to bins, in the inputs' shape.

        Raises:
            InputError: If the arrays are not as described, or `bins` or `rounding` is not allowed.
        """
        if rounding not in ("stochastic", "nearest"):
            raise InputError(f"rounding is {rounding!r}. Choose 'stochastic' or 'nearest'.")
        grad, hess = _checked_arrays(gradients, hessians)
        grad_scale, hess_scale = self.scales(bins, constant_hessian)
        flat_grad, grad_scale = _in_float32(grad, grad_scale, -bins, bins)
        flat_hess, hess_scale = _in_float32(hess, hess_scale, 0, bins)

        codes = np.empty(grad.size, np.uint16)
        key = stream_key(seed, iteration)
        scales = (grad_scale, hess_scale)
        round_rows(
            flat_grad, flat_hess, scales, int(bins), rounding == "stochastic", key, int(first_row), codes
        )

        grad_codes = codes >> 8
        hess_codes = np.ones_like(codes) if constant_hessian else codes & 255
        return grad_codes.astype(np.int8).reshape(grad.shape), hess_codes.astype(np.int8).reshape(grad.shape)

    @staticmethod
    def rows_per_word(bins: int = 4, word_bits: Literal[32, 64] = 32) -> int:
        """Count the rows whose packed words can be added before the sum must be widened.

        Args:
            bins: The number of steps: even, from 2 to 64.
            word_bits: The size of a packed word.

        Returns:
            The most rows whose sums are sure to fit the halves of a word.

        Raises:
            InputError: If `bins` or `word_bits` is not allowed.
        """
        _check_bins(bins)
        largest_word = np.iinfo(_word_type(word_bits)).max
        largest_half = int(largest_word >> (word_bits // 2))
        return largest_half // int(bins)

    @staticmethod
    def pack(
        grad_codes: ArrayLike, hess_codes: ArrayLike, word_bits: Literal[32, 64] = 32
    ) -> NDArray[np.signedinteger]:
        """Pack each row's two codes into one word, so that one addition updates both sums.

        Args:
            grad_codes: Whole numbers, of any shape. They take the upper half of a word.
            hess_codes: Whole numbers that are not negative, of the same shape. They take the lower half.
            word_bits: The size of a word.

        Returns:
            int32 or int64 words, in the inputs' shape.

        Raises:
            InputError: If a code is not a whole number that fits half a word.
        """
        word_type = _word_type(word_bits)
        half_bits = word_bits // 2
        grad, hess = _checked_arrays(grad_codes, hess_codes)
        magnitudes = np.stack([np.abs(grad), hess])
        if (magnitudes >= 1 << (half_bits - 1)).any() or (magnitudes % 1).any():
            raise InputError(
                f"Codes must be whole numbers that fit {half_bits} signed bits. Use a wider word."
            )
        return np.asarray((grad.astype(word_type) << half_bits) + hess.astype(word_type))

    @staticmethod
    def unpack(
        words: ArrayLike, word_bits: Literal[32, 64] = 32
    ) -> tuple[NDArray[np.signedinteger], NDArray[np.signedinteger]]:
        """Take packed words, or sums of them, apart.

        Args:
            words: Integers, of any shape.
            word_bits: The size of a word.

        Returns:
            The sums of gradient codes and of hessian codes, in the shape of `words`.

        Raises:
            InputError: If `word_bits` is not 32 or 64.
        """
        values = np.asarray(words).astype(_word_type(word_bits))
        half_bits = word_bits // 2
        lower_half = (1 << half_bits) - 1
        return values >> half_bits, values & lower_half
