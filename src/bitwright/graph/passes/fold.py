"""Rewrites that keep a graph's result and bring its weights next to the operators that use them."""

import logging
import math

import numpy as np
import onnx
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from bitwright.graph.editor import (
    Editor,
    Value,
    attribute,
    constant_shape,
    is_op,
    name_of,
    operand,
    other_operand,
    sole_user,
    users,
)
from bitwright.records import Array

_FOLDABLE = (
    *("Transpose", "Identity", "Cast", "Reshape", "Squeeze", "Unsqueeze", "Flatten", "Slice", "Split"),
    *("Concat", "Add", "Sub", "Mul", "Div", "Neg", "Sqrt", "Reciprocal", "ReduceL2", "Pow"),
)
_SMALL = 256  # values: a copy of so few costs about what a node does
_SHARED = (ir.DataType.FLOAT, ir.DataType.BOOL, ir.DataType.UINT8, ir.DataType.INT64)


def _size(value: Value) -> int:
    return math.prod(constant_shape(value) or ())


def _is_float(value: Value) -> bool:
    return value.const_value is not None and value.const_value.dtype == ir.DataType.FLOAT


def lift_constants(editor: Editor) -> None:
    """Make Constant nodes and the initializers of subgraphs into initializers of the main graph.

    onnx-ir's passes would name them otherwise, and saved plans and calibrations hold the names.
    """
    for graph in list(editor.graph.subgraphs()):
        for value in list(graph.initializers.values()):
            if value.const_value is not None and not value.is_graph_output() and not value.is_graph_input():
                graph.initializers.pop(name_of(value))
                value.replace_all_uses_with(editor.initializer(value.const_value))
    for node in editor.nodes():
        if is_op(node, "Constant") and not node.outputs[0].is_graph_output():
            tensor = ir.convenience.get_const_tensor(node.outputs[0])
            if tensor is not None:
                editor.replace(node.outputs[0], editor.initializer(tensor))


def split_gemms(editor: Editor) -> None:
    """Spell Gemm as MatMul and Add, so that one kind of layer covers both. The runtime joins them again."""
    for node in editor.nodes():
        if not is_op(node, "Gemm") or not _is_float(operand(node, 1)):
            continue
        a, b = (
            editor.op("Transpose", operand(node, i), perm=[1, 0])
            if attribute(node, flag, 0)
            else operand(node, i)
            for i, flag in enumerate(("transA", "transB"))
        )
        result = editor.op("MatMul", a, b)
        editor.rename_like(result, node)
        if (alpha := attribute(node, "alpha", 1.0)) != 1:
            result = editor.op("Mul", result, np.float32(alpha))
        if len(node.inputs) > 2 and (bias := node.inputs[2]) is not None:
            if (beta := attribute(node, "beta", 1.0)) != 1:
                bias = editor.op("Mul", bias, np.float32(beta))
            result = editor.op("Add", result, bias)
        editor.replace(node.outputs[0], result)
    editor.graph.sort()


def _foldable(value: Value, node: ir.Node) -> bool:
    tensor = value.const_value
    if tensor is None or tensor.dtype == ir.DataType.STRING or tensor.dtype.bitwidth < 8:
        return False
    return _size(value) <= _SMALL or is_op(node, "ReduceL2") or len(users(value)) == 1


def _evaluate(editor: Editor, node: ir.Node, arrays: dict[str, Array]) -> list[Array] | None:
    proto = ir.serde.serialize_node(node)
    inputs, outputs = ([onnx.ValueInfoProto(name=name) for name in names] for names in (arrays, proto.output))
    try:
        graph = onnx.helper.make_graph([proto], "fold", inputs, outputs)
        with np.errstate(all="ignore"):
            results = ReferenceEvaluator(graph, opsets={"": editor.opset}).run(None, arrays)
    except (ValueError, TypeError, RuntimeError, IndexError) as error:
        logging.getLogger(__name__).info("Left the constant %r for the runtime: %s", node.name, error)
        return None
    return [np.asarray(result) for result in results]


def fold_constants(editor: Editor) -> None:
    """Compute operators on constants, unless that would copy a shared weight or make a larger one."""
    for node in editor.nodes():
        given = [value for value in node.inputs if value is not None]
        if not is_op(node, *_FOLDABLE) or any(value.is_graph_output() for value in node.outputs):
            continue
        if is_op(node, "Identity") and given[0].const_value is not None:
            node.outputs[0].replace_all_uses_with(given[0])
            editor.prune(node.outputs[0])
        elif all(_foldable(value, node) for value in given):
            arrays = {name_of(value): editor.array(value) for value in given}
            results = _evaluate(editor, node, arrays)
            limit = max(sum(array.nbytes for array in arrays.values()), 8 * _SMALL)
            if results and sum(result.nbytes for result in results) <= limit:
                for output, result in zip(list(node.outputs), results, strict=True):
                    editor.replace(output, editor.stored(result))


def share_weights(editor: Editor) -> None:
    """Store once a weight that the exporter wrote twice, as it is or transposed."""
    seen: dict[tuple[int, bytes], list[Value]] = {}
    for value in list(editor.graph.initializers.values()):
        if (
            value.dtype not in _SHARED
            or _size(value) < 64 * _SMALL
            or not value.uses()
            or value.is_graph_output()
        ):
            continue
        array = editor.array(value)
        twins = seen.setdefault((array.size, np.array([array.min(), array.max()]).tobytes()), [])
        for twin in twins:
            kept = editor.array(twin)
            if np.array_equal(kept, array):
                value.replace_all_uses_with(twin)
                break
            if array.ndim == 2 and np.array_equal(kept.T, array):
                if any(is_op(user, "Gather") for user in users(value)):  # a table is kept the right way up
                    twins[twins.index(twin)] = value
                    value, twin = twin, value
                value.replace_all_uses_with(editor.op("Transpose", twin, perm=[1, 0]))
                break
        else:
            twins.append(value)


def _channel_vector(editor: Editor, value: Value, channels: int, trailing: int) -> Array | None:
    """A constant as one number for each channel, where `trailing` axes follow the channel axis."""
    shape = constant_shape(value)
    if shape is None or not _is_float(value) or len(shape) > trailing + (2 if trailing else 1):
        return None
    if _size(value) == 1 or (
        _size(value) == channels and shape[-1 - trailing :][0] == channels and len(shape) > trailing
    ):
        return np.broadcast_to(editor.array(value).reshape(-1), channels)
    return None


def _affine(editor: Editor, result: Value, channels: int, trailing: int) -> tuple[Array, Array] | None:
    """The factor and offset for each channel that the only user of `result` applies."""
    user = sole_user(result)
    ones, zeros = np.ones(channels, np.float32), np.zeros(channels, np.float32)
    if user is None or len([value for value in user.outputs if value.name]) != 1:
        return None
    if is_op(user, "BatchNormalization") and trailing and user.inputs[0] is result:
        if any(constant_shape(value) != (channels,) for value in user.inputs[1:]):
            return None
        gain, offset, mean, variance = (editor.array(operand(user, index)) for index in range(1, 5))
        factor = gain / np.sqrt(variance + np.float32(attribute(user, "epsilon", 1e-5)))
        return factor, offset - mean * factor
    if is_op(user, "Mul") or (is_op(user, "Add") and trailing):
        vector = _channel_vector(editor, other_operand(user, result), channels, trailing)
        if vector is not None and np.isfinite(vector).all():
            return (vector, zeros) if is_op(user, "Mul") else (ones, vector)
    return None


def absorb_affines(editor: Editor) -> None:
    """Fold batch norms, and constant factors and offsets, into the Conv or MatMul before them."""
    for node in editor.nodes():
        conv = is_op(node, "Conv")
        if not (conv or is_op(node, "MatMul")) or not _is_float(weight := operand(node, 1)):
            continue
        shape = constant_shape(weight) or ()
        bias = node.inputs[2] if len(node.inputs) > 2 else None
        if len(weight.uses()) > 1 or (bias is not None and not _is_float(bias)) or conv == (len(shape) <= 2):
            continue
        channels, trailing = shape[0 if conv else -1], len(shape) - 2
        while len(shape) > 1 and (found := _affine(editor, node.outputs[0], channels, trailing)):
            factor, offset = found
            spread = factor.reshape(-1, *[1] * (trailing + 1)) if conv else factor
            editor.assign(weight, (editor.array(weight) * spread).astype(np.float32))
            if conv:
                total = offset if bias is None else editor.array(bias) * factor + offset
                bias = editor.stored(total.astype(np.float32))
                node.resize_inputs(3)
                node.replace_input_with(2, bias)
            editor.replace(users(node.outputs[0])[0].outputs[0], node.outputs[0])


def regroup_gelus(editor: Editor) -> None:
    """The runtime fuses `x * (1 + erf) * 0.5` into one Gelu, but not `x * (0.5 * (1 + erf))`."""
    for node in editor.nodes():
        chain = [node]
        for kind in ("Add", "Mul", "Mul"):
            if (user := sole_user(chain[-1].outputs[0])) and is_op(user, kind):
                chain.append(user)
        if not is_op(node, "Erf") or [link.op_type for link in chain] != ["Erf", "Add", "Mul", "Mul"]:
            continue
        total = chain[1].outputs[0]
        half, x = other_operand(chain[2], total), other_operand(chain[3], chain[2].outputs[0])
        if half.const_value is not None and x.const_value is None:
            editor.replace(chain[3].outputs[0], editor.op("Mul", editor.op("Mul", x, total), half))
