"""Puts QuantizeLinear and DequantizeLinear around every operator, as an NPU needs them.

An operator has one width. Its results are quantized at that width, and an input of the other width is
converted for it. A layer has the width of its recipe. Pools and sums that read only 8 bits stay at 8, and all
else has 16.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from bitwright import tuning
from bitwright.graph import walk
from bitwright.graph.analysis.layers import rectified
from bitwright.graph.analysis.varying import MOVING, varying_nodes
from bitwright.graph.editor import (
    Editor,
    Value,
    constant_shape,
    is_float_constant,
    is_op,
    name_of,
    operand,
    optional_operand,
)
from bitwright.recipes.smoothed import Smoothed
from bitwright.records import Array

_NARROW = 8
_WIDE = 16
_TYPES: dict[int, type[np.uint8] | type[np.uint16]] = {_NARROW: np.uint8, _WIDE: np.uint16}
_FOLLOWING = ("Add", "Concat", "Relu", "AveragePool", "GlobalAveragePool")  # their inputs' width
_PRODUCTS = ("MatMul", "Conv", "ConvTranspose", "Gemm")
_RECTIFIABLE = ("Conv", "Add")  # the device takes a Relu after these into their saturation
_ONE_OPERAND = (*MOVING, "Clip", "Resize", "Dropout")  # their other inputs are settings
_BOUNDED = {"Softmax": (0, 1), "Sigmoid": (0, 1), "Tanh": (-1, 1)}  # the device knows these ranges
_SMALLEST_SPAN = 1e-12  # keeps a constant of zeros from a division by zero
_LARGEST_BIAS_CODE = 2**30
_KEY = "integer layer"


@dataclass(frozen=True, eq=False)
class IntegerLayer:
    """What a kernel notes on a node whose weights it has written."""

    activation_bits: int
    scales: Value
    """[columns]: of the weights, in the graph."""
    scale: Array
    """The same numbers."""

    def note_on(self, node: ir.Node) -> None:
        node.meta[_KEY] = self


@dataclass(frozen=True)
class _Mapping:
    """From floats to unsigned codes."""

    bits: int
    scale: Value
    zero_point: Value
    step: float | None
    """The scale, unless it is computed at load."""


def quantize_graph(editor: Editor, smoothed: Smoothed) -> None:
    """Quantize all of a graph with fixed shapes. A tensor that has no range stays in float."""
    quantize_around(editor, varying_nodes(editor.graph, has_fixed_shapes=True), smoothed)


def quantize_around(editor: Editor, nodes: Sequence[ir.Node], smoothed: Smoothed) -> None:
    """Quantize the inputs and results of these nodes, which are in the order that they run."""
    writer = _Writer(editor, smoothed)
    for node in nodes:
        if node.graph is not None:  # or it was a Relu, whose work the node before it has taken on
            writer.quantize(node)


class _Writer:
    def __init__(self, editor: Editor, smoothed: Smoothed) -> None:
        self._editor = editor
        self._smoothed = smoothed
        self._mappings: dict[Value, _Mapping] = {}
        """Of each tensor that a DequantizeLinear gives."""
        self._versions: dict[tuple[Value, int], Value] = {}
        """Of each tensor at a width that it was not made at."""
        self._varying = set(editor.graph.inputs)
        for node in varying_nodes(editor.graph, has_fixed_shapes=True):
            self._varying.update(node.outputs)

    def quantize(self, node: ir.Node) -> None:
        if is_op(node, "LayerNormalization"):
            self._give_an_offset(node)
        ranges = self._smoothed.ranges
        operands = self._operands(node)
        bits = self._width(node, list(operands.values()))
        for place, value in operands.items():
            # The oldest NPUs cannot multiply two tensors of 16 bits.
            is_right_factor = place == 1 and is_op(node, "MatMul")
            width = _NARROW if is_right_factor else bits
            if is_op(node, "Where") and is_float_constant(value) and node.outputs[0].name in ranges:
                # The device picks wrongly between constants whose codes are not those of the result.
                quantized = self._constant(value, self._observed(name_of(node.outputs[0]), width))
            else:
                quantized = self._at_width(value, width)
            node.replace_input_with(place, quantized)
        if is_op(node, "Conv") and _KEY in node.meta:
            self._quantize_bias(node, node.meta[_KEY])
        for result in walk.present(node.outputs):
            if result.name in ranges:
                self._quantize_result(node, result, bits)

    def _give_an_offset(self, norm: ir.Node) -> None:
        """The device refuses a norm of 16 bits that has none."""
        shape = constant_shape(operand(norm, 1))
        if shape is not None and optional_operand(norm, 2) is None:
            norm.resize_inputs(3)
            norm.replace_input_with(2, self._editor.constant(np.zeros(shape, np.float32)))

    def _operands(self, node: ir.Node) -> dict[int, Value]:
        """A node's float inputs by their places, without its settings and a layer's weights."""
        gives_floats = any(result.name in self._smoothed.ranges for result in node.outputs)
        operands = {}
        for place, value in enumerate(node.inputs[:1] if is_op(node, *_ONE_OPERAND) else node.inputs):
            if value is None or (place and is_op(node, *_PRODUCTS) and value not in self._varying):
                continue
            is_unpacked = gives_floats and self._is_unpacked(node, place, value)
            if value.name in self._smoothed.ranges or is_float_constant(value) or is_unpacked:
                operands[place] = value
        return operands

    def _is_unpacked(self, node: ir.Node, place: int, value: Value) -> bool:
        """Whether it is a stored weight, which is widened at load, and so was never observed."""
        is_condition = is_op(node, "Where") and place == 0
        is_computed = value.const_value is None and value not in self._varying
        return is_computed and not is_condition and _gives_floats(value.producer())

    def _width(self, node: ir.Node, operands: Sequence[Value]) -> int:
        if _KEY in node.meta:
            layer: IntegerLayer = node.meta[_KEY]
            return layer.activation_bits
        widths = {self._mappings[value].bits if value in self._mappings else _WIDE for value in operands}
        return _NARROW if is_op(node, *MOVING, *_FOLLOWING) and widths == {_NARROW} else _WIDE

    def _at_width(self, value: Value, bits: int) -> Value:
        if value in self._mappings and self._mappings[value].bits == bits:
            return value
        if (value, bits) not in self._versions:
            self._versions[value, bits] = self._converted(value, bits)
        return self._versions[value, bits]

    def _converted(self, value: Value, bits: int) -> Value:
        editor = self._editor
        if is_float_constant(value):
            array = editor.array(value)
            finite = array[np.isfinite(array)]
            return self._constant(value, self._covering(finite.min(initial=0), finite.max(initial=0), bits))
        if value in self._varying:
            return self._round_trip(value, self._observed(name_of(value), bits))
        return self._round_trip(value, self._found_at_load(value, bits))

    def _constant(self, value: Value, mapping: _Mapping) -> Value:
        assert mapping.step is not None
        steps = np.rint(self._editor.array(value).astype(np.float64) / mapping.step)
        codes = np.clip(steps + self._editor.array(mapping.zero_point), 0, 2**mapping.bits - 1)
        return self._restored(np.asarray(codes, _TYPES[mapping.bits]), mapping)

    def _quantize_result(self, node: ir.Node, result: Value, bits: int) -> None:
        """Give all readers the quantized result, under the same name."""
        end = result
        if is_op(node, *MOVING) and node.inputs[0] in self._mappings:
            mapping = self._mappings[operand(node, 0)]
        elif is_op(node, *_BOUNDED):
            low, high = _BOUNDED[node.op_type]
            mapping = self._with_step((high - low) / 2**bits, low, bits)
        else:
            if is_op(node, *_RECTIFIABLE):
                end = rectified(self._editor, result)
            mapping = self._observed(name_of(end), bits)
            if end is not result:
                mapping = self._clipping(mapping, end)
        self._editor.replace(end, self._round_trip(result, mapping))

    def _clipping(self, mapping: _Mapping, end: Value) -> _Mapping:
        """Narrow a mapping so that its saturation does the work of the Relu or the Clip that gives `end`."""
        clip = end.producer()
        assert clip is not None and mapping.step is not None
        ceiling = math.inf if is_op(clip, "Relu") else float(self._editor.array(operand(clip, 2)).item())
        return self._with_step(min(mapping.step, ceiling / (2**mapping.bits - 1)), 0, mapping.bits)

    def _quantize_bias(self, conv: ir.Node, layer: IntegerLayer) -> None:
        """It is an int32, in units of the input's scale times the weights'."""
        editor = self._editor
        bias = optional_operand(conv, 2)
        mapping = self._mappings.get(operand(conv, 0))
        if bias is None or mapping is None or mapping.step is None:
            return
        codes = np.rint(editor.array(bias).astype(np.float64) / (np.float32(mapping.step) * layer.scale))
        codes = np.clip(codes, -_LARGEST_BIAS_CODE, _LARGEST_BIAS_CODE).astype(np.int32)
        scales = editor.op("Mul", layer.scales, mapping.scale)
        conv.replace_input_with(2, editor.op("DequantizeLinear", codes, scales, axis=0))

    # Mappings

    def _observed(self, name: str, bits: int) -> _Mapping:
        """At 8 bits a range that calibration chose is best, and at 16 there is room for unseen peaks."""
        low, high = self._smoothed.ranges[name]
        if bits == _WIDE:
            return self._covering(tuning.WIDE_HEADROOM * low, tuning.WIDE_HEADROOM * high, bits)
        if name in self._smoothed.activations:
            params = self._smoothed.activations[name].params
            return self._with_step(float(params.scale), float(params.min), bits)
        return self._covering(low, high, bits)

    def _covering(self, low: float, high: float, bits: int) -> _Mapping:
        """A wide step is a power of two, so that the ones of a mask and other whole numbers stay exact."""
        low = min(float(low), 0)
        span = max(float(high), 0) - low or 1.0  # any step will do for zeros, if it is not far from others'
        step = span / (2**bits - 2)  # a code is kept back for rounding the zero point
        if bits == _WIDE:
            step = 2.0 ** math.ceil(math.log2(step))
        return self._with_step(step, low, bits)

    def _with_step(self, step: float, low: float, bits: int) -> _Mapping:
        zero_point = _TYPES[bits](round(-low / step))
        return _Mapping(
            bits, self._editor.constant(np.float32(step)), self._editor.constant(zero_point), step
        )

    def _found_at_load(self, value: Value, bits: int) -> _Mapping:
        """For a constant that the runtime has yet to compute. It folds these nodes too."""
        editor = self._editor
        middle = 2 ** (bits - 1)
        peak = editor.op("ReduceMax", editor.op("Abs", value), keepdims=0)
        scale = editor.op("Div", editor.op("Max", peak, np.float32(_SMALLEST_SPAN)), np.float32(middle - 1))
        return _Mapping(bits, scale, editor.constant(_TYPES[bits](middle)), step=None)

    # Nodes

    def _round_trip(self, value: Value, mapping: _Mapping) -> Value:
        codes = self._editor.op("QuantizeLinear", value, mapping.scale, mapping.zero_point)
        restored = self._restored(codes, mapping)
        if value in self._varying:
            self._varying.add(restored)
        return restored

    def _restored(self, codes: Value | Array, mapping: _Mapping) -> Value:
        restored = self._editor.op("DequantizeLinear", codes, mapping.scale, mapping.zero_point)
        self._mappings[restored] = mapping
        return restored


def _gives_floats(node: ir.Node | None) -> bool:
    """Whether a node ends the chain that widens a stored weight, and not one that computes a shape."""
    while node is not None and not is_op(node, "Cast"):
        node = node.inputs[0].producer() if node.inputs and node.inputs[0] is not None else None
    return node is not None and node.attributes["to"].value == ir.DataType.FLOAT
