"""Turns what users pass into real arrays and enum members, or says why it cannot."""

from enum import Enum
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from bitwright.support.errors import InputError

E = TypeVar("E", bound=Enum)


def member(kind: type[E], choice: object, what: str) -> E:
    """Find the member of an enum that a user means.

    Args:
        kind: The enum.
        choice: A member, or its name in any letter case.
        what: What the error calls a member, such as "scale type".

    Raises:
        InputError: It is no member. The message lists them.
    """
    if isinstance(choice, kind):
        return choice
    if isinstance(choice, str):
        name = choice.strip().upper()
        if name in kind.__members__:
            return kind[name]
    names = ", ".join(option.name.lower() for option in kind)
    raise InputError(f"{choice!r} is not a {what}. Choose from {names}.")


def _is_real(dtype: np.dtype) -> bool:
    if dtype.kind == "V":  # as the small floats of ml_dtypes claim to be
        return np.can_cast(dtype, np.float64)
    return dtype.kind in "biuf"


def real_array(values: object, what: str) -> np.ndarray:
    """Turn a user's values into an array of real numbers, in whatever type they have.

    Args:
        values: Anything that `numpy.asarray` takes.
        what: How the error begins, such as "The tensor".

    Raises:
        InputError: The values are ragged, or are not real numbers.
    """
    try:
        array = np.asarray(values)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{what} is not an array of numbers ({error}).") from error
    if not _is_real(array.dtype):
        raise InputError(f"{what} holds {array.dtype} values. Pass real numbers.")
    return array


def first_index(mask: NDArray[np.bool_]) -> tuple[int, ...]:
    """Return the index of the first true element, in C order."""
    flat_index = int(np.argmax(mask))
    return tuple(int(position) for position in np.unravel_index(flat_index, mask.shape))


def not_finite(array: np.ndarray, what: str) -> InputError:
    """Make the error for an array that is known not to be finite in float32.

    Args:
        array: The values as the user gave them, of any shape.
        what: How the message begins, such as "The tensor".

    Returns:
        An error that names the first NaN or infinity, or else the value that is too large for float32.
    """
    bad = ~np.isfinite(array)
    if bad.any():
        index = first_index(bad)
        return InputError(f"{what} holds {array[index]} at index {index}. Remove NaN and infinity first.")
    magnitudes = np.abs(array)
    index = first_index(magnitudes == magnitudes.max())
    return InputError(f"{what} holds {array[index]} at index {index}, beyond float32. Scale it down first.")
