"""Makes a model that draws random numbers repeat itself, so that two models can be compared."""

import numpy as np
import onnx
import onnx_ir as ir

from bitwright.graph import protos
from bitwright.graph.editor import Editor, attribute, ints, is_op, operand
from bitwright.support.scratch import Scratch

_RANDOM = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli")
_PERIOD = 65521  # a prime, so that the repeat does not line up with an axis


def draws_random_numbers(model: onnx.ModelProto) -> bool:
    return any(node.op_type in _RANDOM for node in protos.all_nodes(model))


def freeze(model: onnx.ModelProto, scratch: Scratch) -> onnx.ModelProto:
    """Replace each draw by fixed noise of its distribution. A seed is not enough: its stream moves on."""
    if not draws_random_numbers(model):
        return model
    editor = Editor(model, scratch)
    draws = sorted(node.name or "" for node in editor.nodes() if is_op(node, *_RANDOM))
    for node in editor.nodes():
        if not is_op(node, *_RANDOM):
            continue
        rng = np.random.default_rng(draws.index(node.name or ""))
        if "Normal" in node.op_type:
            noise = rng.normal(attribute(node, "mean", 0.0), abs(attribute(node, "scale", 1.0)), _PERIOD)
        else:
            noise = rng.uniform(attribute(node, "low", 0.0), attribute(node, "high", 1.0), _PERIOD)
        shape = editor.op("Shape", operand(node, 0)) if node.inputs else ints(*attribute(node, "shape", ()))
        count = editor.op("ReduceProd", shape, keepdims=0)
        places = editor.op("Mod", editor.op("Range", np.int64(0), count, np.int64(1)), np.int64(_PERIOD))
        drawn = editor.op("Reshape", editor.op("Gather", noise.astype(np.float32), places), shape)
        if is_op(node, "Bernoulli"):
            drawn = editor.op("Less", drawn, editor.cast(operand(node, 0)))
        dtype = ir.DataType(attribute(node, "dtype", node.outputs[0].dtype or ir.DataType.FLOAT))
        editor.replace(node.outputs[0], editor.cast(drawn, dtype))
    return editor.finish()
