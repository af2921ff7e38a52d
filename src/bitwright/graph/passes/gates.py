"""Spreads the unpacking of weights over the runtime's passes of constant folding.

A pass keeps every intermediate result until it ends, so unpacking all at once takes several times the float
model's memory. Each stage's chains wait for a gate instead: an If on a constant, whose branches are a Dropout
of the gate before. The runtime inlines the If in one pass, and removes the Dropout only at the start of the
next.
"""

import numpy as np
import onnx
import onnx_ir as ir

from bitwright.graph.editor import Editor, Value

GATED_SINCE = (1, 17)  # earlier releases do not inline an If, and would unpack on every call
# The runtime makes ten passes at most, and what is left by then is run on every call, without a word.
_STAGES = 8
_GATE = "unpacking gate"
_LEAST_WEIGHTS = 1_500_000  # in a stage: a pass over the graph takes about as long as unpacking them
_SHRINK = 0.92  # each stage has less room than the last, by the int8 that it left


def _gate(editor: Editor, before: Value) -> Value:
    def branch() -> ir.Graph:
        result = ir.Value(
            name=editor.fresh_name(), type=ir.TensorType(ir.DataType.FLOAT), shape=ir.Shape([1])
        )
        return ir.Graph([], [result], nodes=[ir.node("Dropout", [before], outputs=[result])], name=_GATE)

    return editor.op("If", editor.cast(before, ir.DataType.BOOL), then_branch=branch(), else_branch=branch())


def is_gate(node: onnx.NodeProto) -> bool:
    return node.op_type == "If" and all(branch.g.name == _GATE for branch in node.attribute)


def spread(editor: Editor) -> None:
    """The largest chains go first, while there is most room."""
    chains = sorted(editor.chains, key=lambda chain: -chain[0])
    total = sum(size for size, _ in chains)
    shares = _SHRINK ** np.arange(min(_STAGES, total // _LEAST_WEIGHTS, len(chains)))
    if len(shares) < 2:
        return
    gates, done, borders = (
        [editor.constant(np.ones(1, np.float32))],
        0,
        total * np.cumsum(shares) / shares.sum(),
    )
    for size, constants in chains:
        if done + size / 2 > borders[len(gates) - 1] and done:
            gates.append(_gate(editor, gates[-1]))
        done += size
        for constant in constants if gates[1:] else ():
            shape = editor.once(gates[-1], lambda: editor.cast(gates[-1], ir.DataType.INT64))
            uses, held = list(constant.uses()), editor.op("Expand", constant, shape)
            for use in uses:
                use.node.replace_input_with(use.idx, held)
