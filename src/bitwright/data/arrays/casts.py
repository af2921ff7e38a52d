"""Brings arrays to the model's types, without changing a value unnoticed."""

import numpy as np

from bitwright.data.samples import Flags
from bitwright.records import Array, TensorSpec
from bitwright.support.errors import InputError


def _integer_range(spec: TensorSpec) -> tuple[int, int]:
    if spec.dtype.kind == "b":
        return 0, 1
    limits = np.iinfo(spec.dtype)
    return limits.min, limits.max


def cast(array: Array, spec: TensorSpec, where: str) -> Array:
    """Convert an array of any shape to an input's type. A float that overflows becomes infinite.

    Args:
        array: The user's values.
        spec: The input that they are for.
        where: What messages call their file or batch.

    Raises:
        InputError: If the conversion would lose anything else, such as a fraction or a sign.
    """
    wanted = spec.dtype
    if array.dtype == wanted or (wanted.kind in "OU" and array.dtype.kind == "U"):
        return array
    problem = f"{spec.name!r} in {where} is {array.dtype.name} and the model takes {wanted.name}"
    if array.dtype.kind not in "biuf" or wanted.kind in "OUS":
        raise InputError(f"{problem}. Convert it first.")
    if wanted.kind in "biu":
        if array.dtype.kind == "f":
            array = np.where(np.isfinite(array), array, 0)  # `usable_values` has such samples skipped
            if (array != np.rint(array)).any():
                raise InputError(f"{problem}, but it has fractions. Check that it is the right array.")
        least, most = _integer_range(spec)
        if array.size and not least <= int(array.min()) <= int(array.max()) <= most:
            raise InputError(
                f"{problem}, which cannot hold values from {array.min()} to {array.max()}. "
                "Check that it is the right array."
            )
    with np.errstate(over="ignore", invalid="ignore"):
        return array.astype(wanted)


def usable_values(given: Array, converted: Array, spec: TensorSpec) -> Flags | None:
    """Flag the values that are finite, or that this input takes although they are not.

    Args:
        given: An array before `cast`.
        converted: The same array after it.
        spec: The input that it is for.

    Returns:
        Flags in the array's shape, or None if all values are finite.
    """
    takes_floats = converted.dtype.kind == "f"
    array = converted if takes_floats else given
    if array.dtype.kind != "f":
        return None
    usable: Flags = np.isfinite(array)
    if usable.all():
        return None
    # An additive mask hides a position with minus infinity, and leaves the rest at zero.
    is_named_as_mask = any(word in spec.name.lower() for word in ("mask", "bias"))
    if is_named_as_mask or (usable.any() and not array[usable].any()):
        usable = usable | np.isneginf(array)
    if spec.takes_nan and takes_floats:
        usable = usable | np.isnan(array)
    if spec.takes_infinity and takes_floats:
        usable = usable | np.isinf(array)
    return usable
