"""Gives two models one signature, or says why they cannot have one."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from bitwright.records import Array, Run, Signature, Tensors, TensorSpec
from bitwright.support.errors import InputError

_ADVICE = "Compare two versions of one model, with the same inputs and outputs."
# NumPy's kinds of type that can stand in for another. bfloat16 and the float8 types are of kind V.
_FAMILIES = {"V": "f", "u": "i", "b": "i"}


def common_signature(a: Signature, b: Signature) -> Signature:
    """Find what both models take and give, in A's types. B may have more outputs, and other widths of number.

    Raises:
        InputError: If the names, the kinds of number or the shapes differ.
    """
    inputs = _common_specs("input", a.inputs, b.inputs, b_may_have_more=False)
    outputs = _common_specs("output", a.outputs, b.outputs, b_may_have_more=True)
    sequences = _common_specs("output", a.sequences, b.sequences, b_may_have_more=True)
    return Signature(inputs, outputs, sequences, a.operators)


def retyped(tensors: Tensors, specs: Sequence[TensorSpec]) -> dict[str, Array]:
    """Cast each tensor to the type of the spec of its name, if there is one."""
    types = {spec.name: spec.dtype for spec in specs}
    with np.errstate(over="ignore"):
        return {
            name: array.astype(types.get(name, array.dtype), copy=False) for name, array in tensors.items()
        }


def adapted(run: Run, native: Signature, common: Signature) -> Run:
    """Make a run of a model whose own signature is `native` take and give the common types."""

    def in_common_types(inputs: Tensors) -> Tensors:
        outputs = run(retyped(inputs, native.inputs))
        return retyped(outputs, common.outputs)

    return in_common_types


def _common_specs(
    role: str, of_a: Sequence[TensorSpec], of_b: Sequence[TensorSpec], b_may_have_more: bool
) -> tuple[TensorSpec, ...]:
    a_names = [spec.name for spec in of_a]
    b_by_name = {spec.name: spec for spec in of_b}
    b_lacks_some = not b_by_name.keys() >= set(a_names)
    b_has_more = len(b_by_name) > len(a_names)
    if b_lacks_some or (b_has_more and not b_may_have_more):
        raise InputError(
            f"The models' {role}s differ: A has {a_names} and B has {list(b_by_name)}. {_ADVICE}"
        )
    return tuple(_common_spec(role, spec, b_by_name[spec.name]) for spec in of_a)


def _common_spec(role: str, a: TensorSpec, b: TensorSpec) -> TensorSpec:
    """A's spec, with the lengths that only B fixes."""
    clash = InputError(f"The {role} {a.name!r} is {_described(a)} in A and {_described(b)} in B. {_ADVICE}")
    if _family(a) != _family(b):
        raise clash
    if a.shape is None or b.shape is None:
        return a
    if len(a.shape) != len(b.shape):
        raise clash
    shape = list(a.shape)
    for axis, b_length in enumerate(b.shape):
        if not isinstance(b_length, int):
            continue
        if isinstance(shape[axis], int) and shape[axis] != b_length:
            raise clash
        shape[axis] = b_length
    return replace(a, shape=tuple(shape))


def _family(spec: TensorSpec) -> str:
    return _FAMILIES.get(spec.dtype.kind, spec.dtype.kind)


def _described(spec: TensorSpec) -> str:
    shape = "of any shape" if spec.shape is None else list(spec.shape)
    return f"{spec.dtype} {shape}"
