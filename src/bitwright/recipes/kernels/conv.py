"""Conv on the integer kernel, in the QDQ form that runtimes fuse, and the operators between such layers."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import ClassVar

import numpy as np
import onnx_ir as ir

from bitwright.backends.cost_model import Work
from bitwright.graph.analysis.layers import rectified
from bitwright.graph.editor import Editor, Value, is_op, name_of, operand
from bitwright.recipes.kernels.base import Encoded, Kernel, carried_error
from bitwright.recipes.kernels.edits import corrected_bias, scale_and_zero_point, sites_in_graph
from bitwright.recipes.smoothed import Smoothed
from bitwright.recipes.storage.base import IntegerEncoding, Storage
from bitwright.records import Array, Layer
from bitwright.tensor.params import QuantizationParams

# These have integer kernels too. Left in float, each would cost two conversions.
_BETWEEN = ("Add", "MaxPool", "AveragePool", "GlobalAveragePool", "Concat")
# The weights' scales are raised until the bias takes at most so many codes. That leaves room in int32 for the
# products that are added to it.
_BIAS_CODES = 2**29
_LARGEST_BIAS_CODE = 2**30  # a corrected bias may pass `_BIAS_CODES`, and is clipped here
_SMALLEST_BIAS_SCALE = 1e-35  # keeps the product of two scales from underflowing in float32
_WANTS_ONE_TYPE = "arm"  # the class of processor whose kernels take no uint8 by int8
_NODE_BYTES = 400  # about what the QDQ nodes around a layer take in a file


class StaticConv(Kernel):
    """Quantizes a Conv's input, weights and output, so that a run of such layers stays in integers."""

    name = "static"
    operator = "QLinearConv"
    reason = "a fixed 8-bit range for activations is the fastest"
    joint = True
    is_signed: ClassVar[bool] = False
    """Whether its activations' codes are int8, and not uint8."""

    def is_offered_on(self, processor: str | None) -> bool:
        return self.is_signed == (processor == _WANTS_ONE_TYPE)

    def takes(self, layer: Layer, smoothed: Smoothed) -> bool:
        return layer.kind == "conv" and smoothed.observed(layer)

    def nbytes(self, layer: Layer) -> int:
        return 4 * layer.columns + _NODE_BYTES

    def work(self, layer: Layer, storage: Storage, positions: float) -> Work:
        kind = "int8 depthwise" if layer.depthwise else "int8 conv"
        is_pointwise = math.prod(layer.shape[2:]) == 1
        copies_patches = not layer.depthwise and not is_pointwise
        patch_values = positions * layer.rows if copies_patches else 0
        return {
            kind: positions * layer.size,
            "rescale": positions * layer.columns,
            "byte": layer.size,
            "patch": patch_values,
            "call": 1,
        }

    def least_scale(self, layer: Layer, smoothed: Smoothed) -> Array:
        return least_scale_for_bias(layer, smoothed)

    def activation_error(self, layer: Layer, smoothed: Smoothed) -> float:
        """That of its input, carried on by the weights, and that of its result."""
        inputs, input_error = _rounding_error(layer.inputs[0], smoothed)
        _, result_error = _rounding_error(layer.sites[0].end, smoothed)
        of_result = np.square(result_error, dtype=np.float64).mean(axis=0).sum()
        return carried_error(input_error, inputs, layer, smoothed) + float(of_result)

    def write(self, editor: Editor, layers: Sequence[Encoded], smoothed: Smoothed, alone: bool) -> None:
        """With `alone`, all readers of a layer's input see it quantized, as in a run of integer layers."""
        conv_nodes: dict[ir.Node, Encoded] = {}
        for encoded in layers:
            for _, node in sites_in_graph(editor, encoded.layer.sites):
                conv_nodes[node] = encoded
        convs = [encoded.layer for encoded in conv_nodes.values()]
        nodes_between = {
            node: name_of(result)
            for node, result in between(editor, convs)
            if name_of(result) in smoothed.activations
        }
        results = [layer.sites[0].end for layer in convs] + list(nodes_between.values())
        inputs = [layer.inputs[0] for layer in convs]
        params = _params_by_tensor(editor, results + inputs, nodes_between, smoothed)

        for node, encoded in conv_nodes.items():
            _quantize_weights(editor, node, encoded, params[encoded.layer.inputs[0]].scale)
        integer_nodes = {*conv_nodes, *nodes_between}
        for name, tensor_params in params.items():
            value = editor.values[name]
            if name in results:
                _quantize_result(editor, value, tensor_params, self.is_signed)
            else:
                readers = [use.node for use in value.uses()] if alone else integer_nodes
                _quantize_for(editor, value, tensor_params, self.is_signed, readers)


class SignedConv(StaticConv):
    """The same values in int8 throughout, as XNNPACK wants. On x86, one whose result forks runs in float."""

    name = "signed"
    reason = "a fixed 8-bit range is the fastest, and on ARM its codes must be int8, as the weights are"
    is_signed = True


def _rounding_error(name: str, smoothed: Smoothed) -> tuple[Array, Array]:
    """A tensor's sampled values, [positions, channels], and what its fixed range changes them by."""
    values = smoothed.statistics.sample([name]).rows
    params = smoothed.activations[name].params
    return values, params.dequantize(params.quantize(values)) - values


def least_scale_for_bias(layer: Layer, smoothed: Smoothed) -> Array:
    """Find the least scales, [columns], at which a Conv's bias fits an int32 beside an 8-bit input."""
    bias_name = layer.sites[0].bias
    bias = smoothed.prepared.constant(bias_name) if bias_name else np.zeros(1, np.float32)
    least_bias_scale = np.maximum(np.abs(bias) / _BIAS_CODES, _SMALLEST_BIAS_SCALE)
    return np.asarray(least_bias_scale / smoothed.input_of(layer).params.scale)


def between(editor: Editor, layers: Sequence[Layer]) -> list[tuple[ir.Node, Value]]:
    """Find the nodes between convolutions that can run in integers too.

    Args:
        editor: The graph.
        layers: Its convolutions that run in integers.

    Returns:
        In the graph's order, each node that reads only quantized tensors and is a sum or leads to one of the
        layers. Each comes with its result, which is after any Relu that its integer kernel takes in.
    """
    needed = {layer.inputs[0] for layer in layers}
    quantized = needed | {layer.sites[0].end for layer in layers}
    candidates = []
    for node in editor.graph:
        if _has_integer_kernel(node) and all(value and value.name in quantized for value in node.inputs):
            result = node.outputs[0]
            if not is_op(node, "MaxPool"):
                result = rectified(editor, result)
            candidates.append((node, result))
            quantized.add(name_of(result))

    useful = []
    for node, result in reversed(candidates):
        if result.name in needed or is_op(node, "Add"):
            useful.append((node, result))
            needed.update(name_of(value) for value in node.inputs if value is not None)
    return useful[::-1]


def _has_integer_kernel(node: ir.Node) -> bool:
    if not is_op(node, *_BETWEEN) or len(node.outputs) != 1:
        return False
    return not is_op(node, "Concat") or node.attributes["axis"].value == 1


def _params_by_tensor(
    editor: Editor, names: Sequence[str], nodes_between: Mapping[ir.Node, str], smoothed: Smoothed
) -> dict[str, QuantizationParams]:
    params = {name: _params_of(editor, name, smoothed) for name in names}
    for node, result in nodes_between.items():
        source = name_of(operand(node, 0))
        if is_op(node, "MaxPool") and source in params:  # the runtime fuses one only between equal mappings
            params[result] = params[source]
    return params


def _params_of(editor: Editor, name: str, smoothed: Smoothed) -> QuantizationParams:
    """The calibrated mapping, narrowed if it reaches past the Clip that makes the tensor."""
    params = smoothed.activations[name].params
    ceiling = _ceiling(editor, editor.values[name])
    if ceiling is None or not 0 < ceiling < params.max:
        return params
    return QuantizationParams.from_min_max(0, ceiling, params.qtype, False)


def _ceiling(editor: Editor, value: Value) -> float | None:
    """The top of the range, if a Relu or a Clip from 0 makes the value."""
    node = value.producer()
    if node is None or not is_op(node, "Relu", "Clip") or rectified(editor, operand(node, 0)) is not value:
        return None
    if is_op(node, "Relu"):
        return math.inf
    return float(editor.array(operand(node, 2)).item())


def _round_trip(editor: Editor, value: Value, params: QuantizationParams, is_signed: bool) -> Value:
    scale, zero_point = scale_and_zero_point(editor, params)
    if is_signed:
        zero_point = editor.constant(np.int8(int(params.zero_point) - 128))
    codes = editor.op("QuantizeLinear", value, scale, zero_point)
    return editor.op("DequantizeLinear", codes, scale, zero_point)


def _quantize_result(editor: Editor, result: Value, params: QuantizationParams, is_signed: bool) -> None:
    """Give every reader of `result` its 8-bit version, under the same name."""
    source = result
    clip = result.producer()
    ceiling = _ceiling(editor, result)
    if clip and ceiling and params.zero_point == 0 and params.max <= ceiling:
        source = operand(clip, 0)  # saturation does the clipping, and not every runtime sees that
    editor.replace(result, _round_trip(editor, source, params, is_signed))


def _quantize_for(
    editor: Editor, value: Value, params: QuantizationParams, is_signed: bool, readers: Collection[ir.Node]
) -> None:
    """Give these readers of `value` its 8-bit version. Any others keep the float one."""
    uses = [use for use in value.uses() if use.node in readers]
    restored = _round_trip(editor, value, params, is_signed)
    for use in uses:
        use.node.replace_input_with(use.idx, restored)


def _quantize_weights(editor: Editor, conv: ir.Node, encoded: Encoded, input_scale: float) -> None:
    """Give a Conv its weights from int8, and its bias from int32."""
    layer = encoded.layer
    weights = encoded.weights
    assert isinstance(weights, IntegerEncoding)
    codes = weights.integers_in_layout(editor, layer)
    zero_points = editor.zero_point(layer.columns)
    restored = editor.op("DequantizeLinear", codes, weights.scales(editor), zero_points, axis=0)
    conv.replace_input_with(1, restored)

    bias = corrected_bias(editor, layer.sites[0], encoded)
    if bias is None:
        return
    bias_scale = np.float32(input_scale) * weights.scale
    bias_codes = np.rint(bias.astype(np.float64) / bias_scale)
    bias_codes = np.clip(bias_codes, -_LARGEST_BIAS_CODE, _LARGEST_BIAS_CODE).astype(np.int32)
    bias_scales = editor.op("Mul", weights.scales(editor), np.float32(input_scale))
    conv.resize_inputs(3)
    conv.replace_input_with(2, editor.op("DequantizeLinear", bias_codes, bias_scales, axis=0))
