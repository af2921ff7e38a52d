"""Matches the user's arrays to a model's inputs, by name or by position."""

from collections.abc import Collection, Mapping

from bitwright.data.arrays.named import LABEL_NAMES, NamedArrays, Rows, positional_name
from bitwright.data.roles import is_derived, quoted
from bitwright.records import Signature
from bitwright.support.errors import InputError
from bitwright.support.npz import UNNAMED


def _by_position(arrays: Mapping[str, Rows], names: list[str]) -> tuple[dict[str, Rows], Rows | None]:
    listed = [arrays[name] for name in map(positional_name, range(len(arrays))) if name in arrays]
    if len(listed) < len(names):
        names = [name for name in names if not is_derived(name)]
    labels = listed[len(names)] if len(listed) > len(names) else arrays.get("label")
    return dict(zip(names, listed, strict=False)), labels


def by_input(arrays: Mapping[str, Rows], signature: Signature) -> tuple[dict[str, Rows], Rows | None]:
    """Return the arrays that are the model's inputs, by name, and the labels. Unnamed ones go by position."""
    names = [spec.name for spec in signature.inputs]
    if UNNAMED in arrays and UNNAMED not in names:
        return _by_position(arrays, names)
    labels = next((arrays[name] for name in LABEL_NAMES if name in arrays and name not in names), None)
    return {name: arrays[name] for name in names if name in arrays}, labels


def missing_input(signature: Signature, named: NamedArrays, carried: Collection[str]) -> InputError | None:
    """Make the error for the first input that is not given, derived or `carried` as state, if one is."""
    given, _ = by_input(named.arrays, signature)
    names = [spec.name for spec in signature.inputs]
    lacking = [name for name in names if name not in given and name not in carried]
    if given:
        lacking = [name for name in lacking if not is_derived(name)]
    if not lacking:
        return None
    or_state = ""
    if given and len(signature.outputs) > 1:
        or_state = ", or use --state if an output feeds it"
    if UNNAMED in named.arrays:
        return InputError(
            f"There is nothing for the input {lacking[0]!r} in {named.where}. Give one named array for each "
            f"of {quoted(names)}, in a .npz or a dict{or_state}."
        )
    return InputError(
        f"There is no array {lacking[0]!r} in {named.where} (it has {quoted(named.arrays)}). "
        f"Name the arrays after the model's inputs{or_state}."
    )
