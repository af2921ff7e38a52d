"""Describes the inputs and outputs of a graph."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from bitwright.graph import serialized, walk
from bitwright.graph.analysis.endings import last_operators
from bitwright.graph.analysis.missing import tested_for_infinity, tested_for_nan
from bitwright.graph.analysis.outcomes import rankings, rounded_measures, selections, skip_connections
from bitwright.graph.editor import Value, name_of
from bitwright.graph.passes.defaults import optional_inputs
from bitwright.records import Signature, TensorSpec
from bitwright.support.errors import InputError

_QUOTED_CHARACTERS = 200  # of the library's own message


def signature_of(proto: onnx.ModelProto, path: Path) -> Signature:
    """Describe what a model takes and gives, with all that its edges say of those tensors.

    Args:
        proto: The model.
        path: Its file, for messages.

    Raises:
        InputError: If its graph is malformed, an input is not a tensor, or nothing can be fed or measured.
    """
    model = _view(proto, path)
    graph = model.graph
    inputs = [value for value in graph.inputs if not value.is_initializer()]
    for value in inputs:
        if not _is_tensor(value):
            raise InputError(
                f"Input {value.name!r} of {path} is not a tensor, and only tensors can be fed. "
                "Export the model with tensor inputs."
            )
    outputs = [value for value in graph.outputs if _is_tensor(value)]
    sequences = serialized.sequence_outputs(proto)
    if not inputs or not (outputs or sequences):
        lacking = "outputs" if inputs else "inputs"
        raise InputError(f"{path} has no tensor {lacking}, so nothing can be measured.")

    nodes = walk.in_flow_order(graph)
    last_ops = last_operators(graph)
    rounded = rounded_measures(nodes)
    selected = selections(nodes)
    ranked = rankings(nodes)
    skips = skip_connections(inputs, nodes)
    with_nan = tested_for_nan(model)
    with_infinity = tested_for_infinity(model)

    def describe(value: Value) -> TensorSpec:
        return replace(
            _declared(value),
            last_op=last_ops.get(name_of(value), ""),
            rounded=value in rounded,
            selected=value in selected,
            ranked=value in ranked,
            skips_from=skips.get(value, frozenset()),
            takes_nan=value in with_nan,
            takes_infinity=value in with_infinity,
        )

    return Signature(
        inputs=tuple(map(describe, inputs)),
        outputs=tuple(map(describe, outputs)),
        sequences=tuple(TensorSpec(name, np.dtype(object), None, last_ops[name]) for name in sequences),
        operators=frozenset(node.op_type for node in walk.all_nodes(model)),
        optional=tuple(describe(value) for value in optional_inputs(model) if _is_tensor(value)),
    )


def _view(proto: onnx.ModelProto, path: Path) -> ir.Model:
    try:
        return serialized.view(proto)
    except (serialized.UnreadableError, ValueError) as error:
        root: BaseException = error
        while root.__cause__ is not None:  # the outer errors only quote the part that was being read
            root = root.__cause__
        cause = " ".join(str(root).split())[:_QUOTED_CHARACTERS]
        raise InputError(
            f"{path} is corrupt: its graph cannot be read ({cause}). Export it again."
        ) from error


def _is_tensor(value: Value) -> bool:
    return isinstance(value.type, ir.TensorType) and value.dtype != ir.DataType.UNDEFINED


def _declared(value: Value) -> TensorSpec:
    """A tensor's name, type and shape."""
    assert value.dtype is not None
    dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(int(value.dtype)))
    if value.shape is None:
        return TensorSpec(name_of(value), dtype, None)
    return TensorSpec(name_of(value), dtype, tuple(map(_axis, value.shape)))


def _axis(length: int | ir.SymbolicDim) -> int | str | None:
    """Some exporters give a free axis the length 0 or -1, or an empty name."""
    if isinstance(length, int):
        return length if length > 0 else None
    return length.value or None
