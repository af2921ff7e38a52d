"""Makes two models answer the same questions, or says why they cannot."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import onnx

from bitwright.graph import protos
from bitwright.graph.passes.noise import freeze
from bitwright.records import Array, Signature, Tensors, TensorSpec
from bitwright.support.errors import InputError
from bitwright.support.scratch import Scratch

_ADVICE = "Compare two versions of one model, with the same inputs and outputs."


def _family(spec: TensorSpec) -> str:
    return {"V": "f", "u": "i", "b": "i"}.get(spec.dtype.kind, spec.dtype.kind)


def _spelled(spec: TensorSpec) -> str:
    return f"{spec.dtype} {'of any shape' if spec.shape is None else list(spec.shape)}"


def _common(role: str, a: TensorSpec, b: TensorSpec) -> TensorSpec:
    """A's spec, with the lengths that only B fixes."""
    clash = InputError(f"The {role} {a.name!r} is {_spelled(a)} in A and {_spelled(b)} in B. {_ADVICE}")
    if _family(a) != _family(b):
        raise clash
    if a.shape is None or b.shape is None:
        return a
    if len(a.shape) != len(b.shape):
        raise clash
    axes = list(zip(a.shape, b.shape, strict=True))
    if any(isinstance(x, int) and isinstance(y, int) and x != y for x, y in axes):
        raise clash
    return replace(a, shape=tuple(y if isinstance(y, int) else x for x, y in axes))


def common_signature(a: Signature, b: Signature) -> Signature:
    """What both models take and give. B may have more outputs, and other widths of number."""

    def merged(role: str, ours: Sequence[TensorSpec], theirs: Sequence[TensorSpec]) -> tuple[TensorSpec, ...]:
        names, known = [spec.name for spec in ours], {spec.name: spec for spec in theirs}
        if not known.keys() >= set(names) or (role == "input" and len(known) > len(names)):
            raise InputError(f"The models' {role}s differ: A has {names} and B has {list(known)}. {_ADVICE}")
        return tuple(_common(role, spec, known[spec.name]) for spec in ours)

    inputs, outputs = merged("input", a.inputs, b.inputs), merged("output", a.outputs, b.outputs)
    return Signature(inputs, outputs, merged("output", a.sequences, b.sequences), a.operators)


def retyped(tensors: Tensors, specs: Sequence[TensorSpec]) -> dict[str, Array]:
    types = {spec.name: spec.dtype for spec in specs}
    with np.errstate(over="ignore"):
        return {name: x.astype(types.get(name, x.dtype), copy=False) for name, x in tensors.items()}


def adapted(
    run: Callable[[Tensors], Tensors], own: Signature, common: Signature
) -> Callable[[Tensors], Tensors]:
    """`run`, taking and giving the common types."""
    return lambda inputs: retyped(run(retyped(inputs, own.inputs)), common.outputs)


def with_one_noise(models: Sequence[onnx.ModelProto], scratch: Scratch) -> list[onnx.ModelProto]:
    """Freeze random draws alike. They pair up by their outputs' names, or else by their order."""
    copies = [protos.copy_of(model) for model in models]
    draws = [
        [node for node in protos.all_nodes(model) if node.op_type.startswith(("Random", "Bernoulli"))]
        for model in copies
    ]
    by_name = len({frozenset(name for node in nodes for name in node.output) for nodes in draws}) == 1
    for nodes in draws:
        for number, node in enumerate(sorted(nodes, key=lambda n: list(n.output)) if by_name else nodes):
            node.name = f"draw {number}"
    return [freeze(model, scratch) for model in copies]
