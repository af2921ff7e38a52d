"""For WebGPU in float16, which is faster, but overflows without a word."""

from typing import ClassVar

import numpy as np
import onnx
import onnx_ir as ir

from bitwright import tuning
from bitwright.graph import serialized, walk
from bitwright.graph.analysis.varying import MOVING, varying_nodes
from bitwright.graph.editor import Editor, Value, is_float_constant, is_op, name_of, operand, sole_user
from bitwright.graph.passes.whole_operators import with_whole_operators
from bitwright.model.prepared import Prepared
from bitwright.recipes.dialects.gpu import Gpu
from bitwright.recipes.smoothed import Ranges, Smoothed
from bitwright.support.errors import InputError
from bitwright.support.scratch import Scratch

_HALF = np.finfo(np.float16)
# The operators that lose nothing in float16 but its rounding. Squares, roots, sums and exponentials of a
# tensor that fits often do not, so they stay in float32. All float inputs of these have one type.
_SAFE = (
    *MOVING,
    *("MatMul", "MatMulNBits", "Gemm", "Conv", "ConvTranspose", "LayerNormalization", "Softmax"),
    *("Add", "Sub", "Mul", "Div", "Neg", "Concat", "Where", "Clip"),
    *("Relu", "LeakyRelu", "Gelu", "Erf", "Sigmoid", "Tanh", "HardSigmoid"),
)
# By operator, the inputs that are floats, if not all are.
_FLOAT_INPUTS = {**dict.fromkeys(MOVING, (0,)), "Where": (1, 2), "MatMulNBits": (0, 2, 5)}


class HalfGpu(Gpu):
    """Computes in float16 wherever the observed values fit well. The inputs and outputs stay in float32."""

    needs_ranges: ClassVar[bool] = True

    def check(self, prepared: Prepared) -> None:
        if any(graph.is_merged for graph in prepared.graphs):
            raise InputError(
                "Only one branch of a merged decoder is observed, so it is not known what would overflow in "
                "float16 in the other. Use --target webgpu."
            )

    def adapt(self, model: onnx.ModelProto, scratch: Scratch) -> onnx.ModelProto:
        """A graph with the runtime's own operators has its norms whole already."""
        unwrapped = super().adapt(model, scratch)
        if "Sqrt" not in serialized.op_types(unwrapped):
            return unwrapped
        return with_whole_operators(unwrapped, scratch)

    def finish(self, editor: Editor, smoothed: Smoothed) -> None:
        super().finish(editor, smoothed)
        nodes = varying_nodes(editor.graph, has_fixed_shapes=False)
        varying = {*editor.graph.inputs, *(value for node in nodes for value in node.outputs)}
        fitting = [node for node in nodes if _fits(editor, node, varying, smoothed.ranges)]
        halves: dict[Value, Value] = {}
        for node in fitting:
            _to_half(editor, node, halves)


def _float_inputs(node: ir.Node) -> dict[int, Value]:
    places = _FLOAT_INPUTS.get(node.op_type, range(len(node.inputs)))
    return {place: value for place, value in enumerate(node.inputs) if value and place in places}


def _fits(editor: Editor, node: ir.Node, varying: set[Value], ranges: Ranges) -> bool:
    """Whether all that a node reads and gives is known to lie well within float16's normal numbers."""
    if node.op_type not in _SAFE:
        return False
    if is_op(node, "Div") and operand(node, 1) in varying:  # a divisor may come near 0
        return False
    peaks = [_peak(value, ranges) for value in node.outputs]
    for value in _float_inputs(node).values():
        if is_float_constant(value):
            peaks.append(float(np.abs(editor.array(value)).max(initial=0)))
        elif value in varying or value.name in ranges:  # any other is a weight that unpacks at load
            peaks.append(_peak(value, ranges))
    return all(map(_is_in_reach, peaks))


def _peak(value: Value, ranges: Ranges) -> float | None:
    """A product that a kernel wrote was not observed, but is about as large as its sum with the bias."""
    user = sole_user(value)
    if value.name not in ranges and user is not None and is_op(user, "Add"):
        value = user.outputs[0]
    if value.name not in ranges:
        return None
    return max(map(abs, ranges[name_of(value)]))


def _is_in_reach(peak: float | None) -> bool:
    if peak is None:
        return False
    least = tuning.HALF_HEADROOM * float(_HALF.smallest_normal)
    return peak == 0 or least <= peak <= float(_HALF.max) / tuning.HALF_HEADROOM


def _to_half(editor: Editor, node: ir.Node, halves: dict[Value, Value]) -> None:
    """Put Casts around a node. `halves` has the float16 twins so far, so that neighbours need none."""
    for place, value in _float_inputs(node).items():
        if value not in halves:
            halves[value] = editor.cast(value, ir.DataType.FLOAT16)
        node.replace_input_with(place, halves[value])
    for result in walk.present(node.outputs):
        widened = editor.cast(result)
        editor.replace(result, widened)
        result.type = ir.TensorType(ir.DataType.FLOAT16)
        halves[widened] = result
