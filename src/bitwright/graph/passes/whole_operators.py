"""Joins norms and GELUs that an exporter spelt out into single operators.

Their inner tensors, such as squares and a tiny epsilon, fit neither 16-bit integers nor float16. A device's
own kernel keeps those in a wider type.
"""

import math

import numpy as np
import onnx
import onnx_ir as ir

from bitwright.graph import serialized
from bitwright.graph.editor import (
    Editor,
    Value,
    attribute,
    constant_shape,
    is_op,
    operand,
    optional_operand,
    other_operand,
    sole_user,
)
from bitwright.graph.passes.constants import lift_constants
from bitwright.support.scratch import Scratch

OPSET = 21
"""The first with 16-bit QuantizeLinear. It has LayerNormalization and Gelu too."""


def with_whole_operators(model: onnx.ModelProto, scratch: Scratch) -> onnx.ModelProto:
    """Raise a prepared graph to `OPSET`, and join its norms and GELUs. Their results keep their names.

    Raises:
        InputError: If it cannot be converted to that opset.
    """
    if serialized.opset(model) < OPSET:
        model = serialized.convert_opset(model, OPSET)
    editor = Editor(model, scratch)
    lift_constants(editor)
    for node in editor.nodes():
        if is_op(node, "Sqrt"):
            _join_layer_norm(editor, node)
        elif is_op(node, "Erf"):
            _join_gelu(editor, node)
    return editor.finish()


def _join_layer_norm(editor: Editor, root: ir.Node) -> None:
    """`(x - mean(x)) / sqrt(mean((x - mean(x)) ** 2) + epsilon) * gain`, and any offset after that."""
    with_epsilon = _with_number(editor, operand(root, 0).producer(), "Add")
    if with_epsilon is None:
        return
    variance, epsilon = with_epsilon
    squares = _averaged(editor, variance)
    centred = _base(editor, squares) if squares else None
    centring = centred.producer() if centred else None
    if centring is None or not is_op(centring, "Sub"):
        return
    given = operand(centring, 0)
    if _averaged(editor, operand(centring, 1)) is not given:
        return

    division = sole_user(root.outputs[0])
    if division is None or not is_op(division, "Div") or operand(division, 0) is not centred:
        return
    scaled = _by_vector(division.outputs[0], "Mul")
    if scaled is None:
        return
    result, gain = scaled
    offset = None
    shifted = _by_vector(result, "Add")
    if shifted is not None:
        result, offset = shifted
    editor.replace(result, editor.op("LayerNormalization", given, gain, offset, epsilon=epsilon))


def _join_gelu(editor: Editor, erf: ir.Node) -> None:
    """`x * (1 + erf(x / sqrt(2))) * 0.5`, or with the half taken of `x`."""
    scaling = operand(erf, 0).producer()
    given = _times(editor, scaling, math.sqrt(0.5))
    adding = sole_user(erf.outputs[0])
    added = _with_number(editor, adding, "Add")
    if given is None or adding is None or added is None or added[1] != 1:
        return
    gating = sole_user(adding.outputs[0])
    if gating is None or not is_op(gating, "Mul"):
        return

    gated = other_operand(gating, adding.outputs[0])
    halving = sole_user(gating.outputs[0])
    if _times(editor, gated.producer(), 0.5) is given:
        editor.replace(gating.outputs[0], editor.op("Gelu", given))
    elif gated is given and halving is not None and _times(editor, halving, 0.5) is not None:
        editor.replace(halving.outputs[0], editor.op("Gelu", given))


def _with_number(editor: Editor, node: ir.Node | None, kind: str) -> tuple[Value, float] | None:
    """The operands of a node of this kind, if one is a constant number. That comes second."""
    if node is None or not is_op(node, kind):
        return None
    places = (1, 0) if kind in ("Add", "Mul") else (1,)
    for place in places:
        if constant_shape(operand(node, place)) in ((), (1,)):
            return operand(node, 1 - place), float(editor.array(operand(node, place)).item())
    return None


def _times(editor: Editor, node: ir.Node | None, factor: float) -> Value | None:
    """What a node multiplies by this factor, or divides by its inverse."""
    for kind, wanted in (("Mul", factor), ("Div", 1 / factor)):
        operands = _with_number(editor, node, kind)
        if operands and np.isclose(operands[1], wanted):
            return operands[0]
    return None


def _base(editor: Editor, squares: Value) -> Value | None:
    """What was squared to give a value."""
    node = squares.producer()
    if node is not None and is_op(node, "Mul") and node.inputs[0] is node.inputs[1]:
        return operand(node, 0)
    operands = _with_number(editor, node, "Pow")
    return operands[0] if operands and operands[1] == 2 else None


def _averaged(editor: Editor, mean: Value) -> Value | None:
    """What a value is the mean of, if that is along the last axis and keeps it."""
    node = mean.producer()
    if node is None or not is_op(node, "ReduceMean") or not attribute(node, "keepdims", 1):
        return None
    axes = optional_operand(node, 1)
    if axes is None or axes.const_value is None or editor.array(axes).tolist() != [-1]:
        return None
    return operand(node, 0)


def _by_vector(value: Value, kind: str) -> tuple[Value, Value] | None:
    """The result and the constant vector of the one node that reads a value, if it is of this kind."""
    node = sole_user(value)
    if node is None or not is_op(node, kind):
        return None
    vector = other_operand(node, value)
    shape = constant_shape(vector)
    if shape is None or len(shape) != 1 or shape == (1,):
        return None
    return node.outputs[0], vector
