"""Conv on the integer kernel, in the QDQ form that runtimes fuse, and the operators between such layers."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from bitwright.backends.cost_model import Work
from bitwright.graph.analysis.layers import rectified
from bitwright.graph.editor import Editor, Value, is_op, name_of, operand
from bitwright.recipes.kernels.base import Encoded, Kernel, corrected_bias, present
from bitwright.recipes.kernels.matmul import mapping
from bitwright.recipes.smoothed import Smoothed
from bitwright.recipes.storage.base import IntegerEncoding, Storage
from bitwright.records import Array, Layer
from bitwright.tensor.params import QuantizationParams

# These have integer kernels too. Left in float, each would cost two conversions.
_BETWEEN = ("Add", "MaxPool", "AveragePool", "GlobalAveragePool", "Concat")
_BIAS_CODES = 2**29  # leaves room in int32 for the products that are added to it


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


def _params(editor: Editor, name: str, smoothed: Smoothed) -> QuantizationParams:
    params, ceiling = smoothed.activations[name].params, _ceiling(editor, editor.values[name])
    if ceiling is None or not 0 < ceiling < params.max:
        return params
    return QuantizationParams.from_min_max(0, ceiling, params.qtype, False)


def _quantize_result(editor: Editor, result: Value, params: QuantizationParams) -> None:
    """Every reader of `result` gets its 8-bit version, under the same name."""
    node, raw = result.producer(), result
    if node and params.zero_point == 0 and params.max <= (_ceiling(editor, result) or -1):
        raw = operand(node, 0)  # saturation does the clipping, and not every runtime sees that
    editor.replace(result, _round_trip(editor, raw, params))


def _weights(editor: Editor, node: ir.Node, encoded: Encoded, input_scale: float) -> None:
    layer, weights = encoded.layer, encoded.weights
    assert isinstance(weights, IntegerEncoding)
    codes, zeros = weights.integers_in_layout(editor, layer), editor.zero_point(layer.columns)
    node.replace_input_with(1, editor.op("DequantizeLinear", codes, weights.scales(editor), zeros, axis=0))
    if (bias := corrected_bias(editor, layer.sites[0], encoded)) is not None:
        scale = np.float32(input_scale) * weights.scale
        whole = np.clip(np.rint(bias.astype(np.float64) / scale), -(2**30), 2**30).astype(np.int32)
        node.resize_inputs(3)
        scales = editor.op("Mul", weights.scales(editor), np.float32(input_scale))
        node.replace_input_with(2, editor.op("DequantizeLinear", whole, scales, axis=0))


class StaticConv(Kernel):
    name, operator, joint = "static", "QLinearConv", True
    reason = "a fixed 8-bit range for activations is the fastest"

    def takes(self, layer: Layer, smoothed: Smoothed) -> bool:
        return layer.kind == "conv" and smoothed.observed(layer)

    def nbytes(self, layer: Layer) -> int:
        return 4 * layer.columns + 400

    def work(self, layer: Layer, storage: Storage, positions: float) -> Work:
        kind, patches = ("depthwise", 0) if layer.depthwise else ("conv", math.prod(layer.shape[2:]) > 1)
        work = {
            f"int8 {kind}": positions * layer.size,
            "rescale": positions * layer.columns,
            "byte": layer.size,
        }
        return work | {"patch": patches * positions * layer.rows, "call": 1}

    def least_scale(self, layer: Layer, smoothed: Smoothed) -> Array:
        """The bias is an int32 in units of the input's scale times the weights'."""
        bias = smoothed.prepared.constant(name) if (name := layer.sites[0].bias) else np.zeros(1, np.float32)
        return np.asarray(
            np.maximum(np.abs(bias) / _BIAS_CODES, 1e-35) / smoothed.input_of(layer).params.scale
        )

    def write(self, editor: Editor, layers: Sequence[Encoded], smoothed: Smoothed, alone: bool) -> None:
        """With `alone`, all readers of a layer's input see it quantized, as in a run of integer layers."""
        nodes = {node: encoded for encoded in layers for _, node in present(editor, encoded.layer.sites)}
        convs = [encoded.layer for encoded in nodes.values()]
        passive = {n: name_of(x) for n, x in between(editor, convs) if name_of(x) in smoothed.activations}
        results = [layer.sites[0].end for layer in convs] + list(passive.values())
        params = {name: _params(editor, name, smoothed) for name in (*results, *(x.inputs[0] for x in convs))}
        for node, result in passive.items():  # the runtime fuses a MaxPool only between equal mappings
            if is_op(node, "MaxPool") and (source := name_of(operand(node, 0))) in params:
                params[result] = params[source]
        for node, encoded in nodes.items():
            _weights(editor, node, encoded, params[encoded.layer.inputs[0]].scale)
        for name, chosen in params.items():
            value = editor.values[name]
            if name in results:
                _quantize_result(editor, value, chosen)
            else:
                uses = [use for use in value.uses() if alone or use.node in nodes or use.node in passive]
                restored = _round_trip(editor, value, chosen)
                for use in uses:
                    use.node.replace_input_with(use.idx, restored)
