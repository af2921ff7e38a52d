"""Turns what users pass into real arrays and enum members, or says why it cannot."""

from enum import Enum
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from bitwright.support.errors import InputError

E = TypeVar("E", bound=Enum)


def member(kind: type[E], choice: object, what: str) -> E:
    """An enum member, given as itself or by its name in any letter case."""
    if isinstance(choice, kind):
        return choice
    if isinstance(choice, str) and choice.strip().upper() in kind.__members__:
        return kind[choice.strip().upper()]
    names = ", ".join(option.name.lower() for option in kind)
    raise InputError(f"{choice!r} is not a {what}. Choose from {names}.")


def is_real(dtype: np.dtype[Any]) -> bool:
    """Whether this holds real numbers. The small floats of ml_dtypes count, whatever kind they claim."""
    return dtype.kind in "biuf" or (dtype.kind == "V" and np.can_cast(dtype, np.float64))


def real_array(values: object, what: str) -> NDArray[Any]:
    try:
        array = np.asarray(values)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{what} is not an array of numbers ({error}).") from error
    if not is_real(array.dtype):
        raise InputError(f"{what} holds {array.dtype} values. Pass real numbers.")
    return array


def first_index(mask: NDArray[np.bool_]) -> tuple[int, ...]:
    return tuple(int(i) for i in np.unravel_index(int(np.argmax(mask)), mask.shape))


def not_finite(array: NDArray[Any], what: str) -> InputError:
    """The error for an array with a NaN or infinity in it, or a value that would be one in float32."""
    bad = ~np.isfinite(array)
    if bad.any():
        index = first_index(bad)
        return InputError(f"{what} holds {array[index]} at index {index}. Remove NaN and infinity first.")
    index = first_index(np.abs(array) == np.abs(array).max())
    return InputError(f"{what} holds {array[index]} at index {index}, beyond float32. Scale it down first.")
