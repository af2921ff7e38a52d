"""Conv on the integer kernel, in the QDQ form that runtimes fuse, and the operators between such layers."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from bitwright.graph.editor import Editor, Value, is_op, name_of, operand
from bitwright.graph.layers import rectified
from bitwright.recipes.context import Context, Encoded
from bitwright.recipes.encoding import Int8, IntegerEncoding
from bitwright.recipes.matmul import mapping
from bitwright.recipes.stored import corrected_bias, in_layout, present
from bitwright.records.layer import Layer
from bitwright.tensor.params import QuantizationParams

# These have integer kernels too. Left in float, each would cost two conversions.
_BETWEEN = ("Add", "MaxPool", "AveragePool", "GlobalAveragePool", "Concat")


def between(editor: Editor, layers: Sequence[Layer]) -> list[tuple[ir.Node, Value]]:
    """The nodes, with their results, that read only quantized tensors and lead to one of these layers."""
    wanted = {layer.inputs[0] for layer in layers}
    known = wanted | {layer.sites[0].end for layer in layers}
    found = []
    for node in editor.graph:
        if (
            is_op(node, *_BETWEEN)
            and len(node.outputs) == 1
            and all(x and x.name in known for x in node.inputs)
        ):
            result = node.outputs[0] if is_op(node, "MaxPool") else rectified(editor, node.outputs[0])
            if not is_op(node, "Concat") or node.attributes["axis"].value == 1:
                found.append((node, result))
                known.add(name_of(result))
    kept = []
    for node, result in reversed(found):
        if result.name in wanted or is_op(node, "Add"):
            kept.append((node, result))
            wanted.update(name_of(x) for x in node.inputs if x is not None)
    return kept[::-1]


def _round_trip(editor: Editor, x: Value, params: QuantizationParams) -> Value:
    scale, zero = mapping(editor, params)
    return editor.op("DequantizeLinear", editor.op("QuantizeLinear", x, scale, zero), scale, zero)


def _ceiling(editor: Editor, value: Value) -> float | None:
    """The top of the range, if a Relu or a Clip from 0 makes the value."""
    node = value.producer()
    if node is None or not is_op(node, "Relu", "Clip") or rectified(editor, operand(node, 0)) is not value:
        return None
    return float(editor.array(operand(node, 2)).item()) if is_op(node, "Clip") else math.inf


def _params(editor: Editor, name: str, context: Context) -> QuantizationParams:
    params, ceiling = context.tensor_params(name), _ceiling(editor, editor.values[name])
    if ceiling is None or not 0 < ceiling < params.max:
        return params
    return QuantizationParams.from_min_max(0, ceiling, params.qtype, False)


def _quantize_result(editor: Editor, result: Value, params: QuantizationParams) -> None:
    """Every reader of `result` gets its 8-bit version, under the same name."""
    node, raw = result.producer(), result
    if node and params.zero_point == 0 and params.max <= (_ceiling(editor, result) or -1):
        raw = operand(node, 0)  # saturation does the clipping, and not every runtime sees that
    editor.replace(result, _round_trip(editor, raw, params))


def _weights(editor: Editor, layer: Layer, node: ir.Node, encoded: Encoded, input_scale: float) -> None:
    weights = encoded.weights
    assert isinstance(weights, IntegerEncoding)
    if isinstance(weights, Int8):
        codes = editor.constant(layer.from_matrix(weights.codes))
    else:
        codes = in_layout(editor, layer, weights.integers(editor))
    zeros = np.zeros(layer.columns, np.int8)
    node.replace_input_with(1, editor.op("DequantizeLinear", codes, weights.scale, zeros, axis=0))
    if (bias := corrected_bias(editor, layer.sites[0], encoded)) is not None:
        scale = np.float32(input_scale) * weights.scale
        whole = np.clip(np.rint(bias.astype(np.float64) / scale), -(2**30), 2**30).astype(np.int32)
        node.resize_inputs(3)
        node.replace_input_with(2, editor.op("DequantizeLinear", whole, scale, axis=0))


def rewrite(editor: Editor, layers: Sequence[tuple[Layer, Encoded]], context: Context, alone: bool) -> None:
    """`alone` lets all readers of a layer's input see it quantized, as they do in a run of integer layers."""
    nodes = [(layer, encoded, node) for layer, encoded in layers for _, node in present(editor, layer.sites)]
    passive = between(editor, [layer for layer, _, _ in nodes])
    passive = [(node, result) for node, result in passive if name_of(result) in context.statistics.tensors]
    results = [layer.sites[0].end for layer, _, _ in nodes] + [name_of(result) for _, result in passive]
    params = {
        name: _params(editor, name, context) for name in (*results, *(x.inputs[0] for x, _, _ in nodes))
    }
    for node, result in passive:  # the runtime fuses a MaxPool only between equal mappings
        if is_op(node, "MaxPool") and (source := name_of(operand(node, 0))) in params:
            params[name_of(result)] = params[source]
    for layer, encoded, node in nodes:
        _weights(editor, layer, node, encoded, params[layer.inputs[0]].scale)
    readers = {node for _, _, node in nodes} | {node for node, _ in passive}
    for name, chosen in params.items():
        value = editor.values[name]
        if name in results:
            _quantize_result(editor, value, chosen)
        else:
            uses = [use for use in value.uses() if alone or use.node in readers]
            restored = _round_trip(editor, value, chosen)
            for use in uses:
                use.node.replace_input_with(use.idx, restored)
