"""Brings arrays to the model's types, without changing a value unnoticed."""

import numpy as np
from numpy.typing import NDArray

from bitwright.records import Array, TensorSpec
from bitwright.support.errors import InputError


def cast(array: Array, spec: TensorSpec, where: str) -> Array:
    """A float that overflows becomes infinite; any other loss is refused."""
    wanted = spec.dtype
    if array.dtype == wanted or (wanted.kind in "OU" and array.dtype.kind == "U"):
        return array
    problem = f"{spec.name!r} in {where} is {array.dtype.name} and the model takes {wanted.name}"
    if array.dtype.kind not in "biuf" or wanted.kind in "OUS":
        raise InputError(f"{problem}. Convert it first.")
    if wanted.kind in "biu":
        if array.dtype.kind == "f":
            array = np.where(np.isfinite(array), array, 0)  # such samples are found by `finite`, and skipped
            if (array != np.rint(array)).any():
                raise InputError(f"{problem}, but it has fractions. Check that it is the right array.")
        least, most = (0, 1) if wanted.kind == "b" else (np.iinfo(wanted).min, np.iinfo(wanted).max)
        if array.size and not least <= int(array.min()) <= int(array.max()) <= most:
            raise InputError(
                f"{problem}, which cannot hold values from {array.min()} to {array.max()}. "
                "Check that it is the right array."
            )
    with np.errstate(over="ignore", invalid="ignore"):
        return array.astype(wanted)


def finite(before: Array, after: Array, spec: TensorSpec) -> NDArray[np.bool_] | None:
    """Which values are usable, given an array before and after its cast, in its shape. None means all."""
    array = after if after.dtype.kind == "f" else before
    if array.dtype.kind != "f":
        return None
    good: NDArray[np.bool_] = np.isfinite(array)
    if good.all():
        return None
    # An additive mask hides a position with minus infinity, and leaves the rest at zero.
    named_mask = any(word in spec.name.lower() for word in ("mask", "bias"))
    if named_mask or (good.any() and not array[good].any()):
        good = good | np.isneginf(array)
    if spec.takes_nan and after.dtype.kind == "f":
        good = good | np.isnan(array)
    if spec.takes_infinity and after.dtype.kind == "f":
        good = good | np.isinf(array)
    return good
