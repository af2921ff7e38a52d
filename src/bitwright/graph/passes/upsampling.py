"""Spells a 1-D ConvTranspose as a Conv, so that it can be fitted to its inputs and run in integers.

With a stride of s, each input step makes s output steps, and each of those sees every s-th tap. So one Conv
computes all s phases as channels of their own, and they are then interleaved.
"""

import numpy as np
import onnx_ir as ir

from bitwright.graph.editor import (
    TO_THE_END,
    Editor,
    Value,
    attribute,
    constant_shape,
    ints,
    is_float_constant,
    is_op,
    operand,
    optional_operand,
)
from bitwright.records import Array


def upsample_by_phases(editor: Editor) -> None:
    """Replace each ConvTranspose of the main graph whose taps divide evenly among its phases."""
    for node in editor.nodes():
        if node.graph is editor.graph and is_op(node, "ConvTranspose") and _has_even_phases(node):
            _replace(editor, node)
    editor.graph.sort()


def _has_even_phases(node: ir.Node) -> bool:
    weight = operand(node, 1)
    bias = optional_operand(node, 2)
    shape = constant_shape(weight) or ()
    if len(shape) != 3 or not is_float_constant(weight) or len(weight.uses()) > 1 or weight.is_graph_output():
        return False
    if bias is not None and not is_float_constant(bias):
        return False
    (stride,) = attribute(node, "strides", [1])
    is_plain = attribute(node, "group", 1) == 1 and list(attribute(node, "dilations", [1])) == [1]
    has_stated_pads = (
        attribute(node, "auto_pad", "NOTSET") == "NOTSET" and "output_shape" not in node.attributes
    )
    return is_plain and has_stated_pads and shape[2] % stride == 0 and min(_cuts(node)) >= 0


def _cuts(node: ir.Node) -> tuple[int, int]:
    """The steps that it leaves out at the start and at the end of its result."""
    before, after = attribute(node, "pads", [0, 0])
    (extra,) = attribute(node, "output_padding", [0])
    return before, after - extra


def _filters_by_phase(weights: Array, stride: int) -> Array:
    """From [inputs, outputs, taps] to [outputs * phases, inputs, taps of a phase]."""
    inputs, outputs, _ = weights.shape
    by_phase = weights.reshape(inputs, outputs, -1, stride)[:, :, ::-1]
    return np.ascontiguousarray(by_phase.transpose(1, 3, 0, 2).reshape(outputs * stride, inputs, -1))


def _replace(editor: Editor, node: ir.Node) -> None:
    weight = operand(node, 1)
    bias = optional_operand(node, 2)
    (stride,) = attribute(node, "strides", [1])
    filters = _filters_by_phase(editor.array(weight), stride)
    editor.assign(weight, filters)
    operands = [operand(node, 0), weight]
    if bias is not None:
        operands.append(editor.stored(np.repeat(editor.array(bias), stride)))

    reach = filters.shape[2] - 1
    phases = editor.op("Conv", *operands, pads=[reach, reach])
    editor.rename_like(phases, node)
    editor.replace(node.outputs[0], _interleaved(editor, phases, len(filters) // stride, stride, _cuts(node)))


def _interleaved(editor: Editor, phases: Value, channels: int, stride: int, cuts: tuple[int, int]) -> Value:
    """From [samples, channels * phases, steps] to [samples, channels, steps * phases], less the cuts."""
    # A 0 keeps an axis as it is. A -1 fails on an empty batch, and the runtime makes one out of a Concat.
    by_phase = editor.reshape(editor.op("Unsqueeze", phases, ints(2)), 0, channels, stride, 0)
    by_step = editor.op("Transpose", by_phase, perm=[0, 1, 3, 2])
    whole = editor.op("Reshape", by_step, editor.op("Mul", editor.op("Shape", phases), ints(0, 0, stride)))
    before, after = cuts
    if not before and not after:
        return whole
    return editor.op("Slice", whole, ints(before), ints(-after or TO_THE_END), ints(2))
