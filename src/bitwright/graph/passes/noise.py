"""Makes a model that draws random numbers repeat itself, so that two models can be compared."""

import numpy as np
import onnx
import onnx_ir as ir

from bitwright.graph import serialized
from bitwright.graph.editor import Editor, Operand, Value, attribute, ints, is_op, operand
from bitwright.records import Array
from bitwright.support.scratch import Scratch

_RANDOM = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli")
# The fixed noise repeats after so many values. It is a prime, so that the repeat lines up with no axis.
_PERIOD = 65521


def draws_random_numbers(model: onnx.ModelProto) -> bool:
    """Tell whether a model has an operator that `freeze` would replace."""
    return not serialized.op_types(model).isdisjoint(_RANDOM)


def freeze(model: onnx.ModelProto, scratch: Scratch) -> onnx.ModelProto:
    """Replace each random draw by fixed noise of its distribution.

    A seed is not enough, since its stream moves on with each run. The noise follows from the order of the
    draws' names, so two models whose draws are named alike get the same.

    Returns:
        A copy, or the model itself if it draws nothing.
    """
    if not draws_random_numbers(model):
        return model
    editor = Editor(model, scratch)
    names = sorted(node.name or "" for node in editor.nodes() if is_op(node, *_RANDOM))
    for node in editor.nodes():
        if is_op(node, *_RANDOM):
            noise = _noise(node, seed=names.index(node.name or ""))
            editor.replace(node.outputs[0], _fixed_draw(editor, node, noise))
    return editor.finish()


def _noise(draw: ir.Node, seed: int) -> Array:
    """[_PERIOD], in float32."""
    rng = np.random.default_rng(seed)
    if "Normal" in draw.op_type:
        noise = rng.normal(attribute(draw, "mean", 0.0), abs(attribute(draw, "scale", 1.0)), _PERIOD)
    else:
        noise = rng.uniform(attribute(draw, "low", 0.0), attribute(draw, "high", 1.0), _PERIOD)
    return noise.astype(np.float32)


def _fixed_draw(editor: Editor, draw: ir.Node, noise: Array) -> Value:
    """Add the nodes that repeat the noise to the draw's shape, in the draw's type."""
    shape: Operand = ints(*attribute(draw, "shape", ()))
    if draw.inputs:
        shape = editor.op("Shape", operand(draw, 0))
    count = editor.op("ReduceProd", shape, keepdims=0)
    numbers = editor.op("Range", np.int64(0), count, np.int64(1))
    places = editor.op("Mod", numbers, np.int64(_PERIOD))
    drawn = editor.op("Reshape", editor.op("Gather", noise, places), shape)
    if is_op(draw, "Bernoulli"):
        drawn = editor.op("Less", drawn, editor.cast(operand(draw, 0)))
    default_type = draw.outputs[0].dtype or ir.DataType.FLOAT
    return editor.cast(drawn, ir.DataType(attribute(draw, "dtype", default_type)))
