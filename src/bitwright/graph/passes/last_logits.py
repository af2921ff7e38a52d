"""Lets a language model's caller say for how many of the last tokens it wants logits."""

import numpy as np
import onnx_ir as ir

from bitwright.graph import walk
from bitwright.graph.editor import Value, attribute, is_op, operand

_TOKEN_AXIS = 1
_AFTER_THE_HEAD = ("Identity", "Add", "Mul", "Div", "Tanh", "Cast")  # a bias, a scale or a soft cap


def _pick_of_last_token(logits: Value) -> ir.Node | None:
    """The Unsqueeze of the Gather that hands the head one token alone, if the graph has them."""
    node = logits.producer()
    while node is not None and is_op(node, *_AFTER_THE_HEAD):
        node = operand(node, 0).producer()
    if node is None or not is_op(node, "MatMul"):
        return None
    unsqueeze = operand(node, 0).producer()
    if unsqueeze is None or not is_op(unsqueeze, "Unsqueeze"):
        return None
    gather = operand(unsqueeze, 0).producer()
    if gather is None or not is_op(gather, "Gather") or attribute(gather, "axis", 0) != _TOKEN_AXIS:
        return None
    return unsqueeze


def keep_last_logits(graph: ir.Graph, count_name: str) -> None:
    """Add the input `count_name`, int64 [1], and give the logits of that many tokens at the end.

    Args:
        graph: It is changed in place. Its one output is an Identity of the logits, [samples, tokens,
            vocabulary], for all tokens or for the last alone.
        count_name: What the new input is called.
    """
    (logits,) = graph.outputs
    count = Value(name=count_name, type=ir.TensorType(ir.DataType.INT64), shape=ir.Shape([1]))
    graph.inputs.append(count)

    def constant(name: str, number: int) -> Value:
        value = Value(name=f"{count_name}/{name}", const_value=ir.tensor(np.array([number], np.int64)))
        graph.register_initializer(value)
        return value

    replaced = _pick_of_last_token(logits)
    if replaced is None:
        replaced = logits.producer()
        assert replaced is not None
        of_all_tokens = operand(replaced, 0)
    else:
        gather = operand(replaced, 0).producer()
        assert gather is not None
        of_all_tokens = operand(gather, 0)

    start = ir.node("Neg", [count], outputs=[Value(name=f"{count_name}/start")], name="")
    graph.insert_before(replaced, start)
    end = constant("end", np.iinfo(np.int64).max)
    operands = (of_all_tokens, start.outputs[0], end, constant("axis", _TOKEN_AXIS))
    replaced.op_type = "Slice"
    replaced.attributes.clear()
    replaced.resize_inputs(len(operands))
    for place, value in enumerate(operands):
        replaced.replace_input_with(place, value)

    needed = walk.needed(graph.outputs)
    graph.remove([node for node in graph if needed.isdisjoint(node.outputs)], safe=True)
    if logits.shape is not None:
        logits.shape = ir.Shape([None, None, logits.shape[-1]])
