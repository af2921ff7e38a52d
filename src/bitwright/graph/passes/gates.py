"""Spreads the unpacking of weights over the runtime's passes of constant folding.

A pass keeps every intermediate result until it ends, so unpacking all at once takes several times the float
model's memory. Each stage's chains wait for a gate instead: an If on a constant, whose branches are a Dropout
of the gate before. The runtime inlines the If in one pass, and removes the Dropout only at the start of the
next.
"""

import numpy as np
import onnx
import onnx_ir as ir

from bitwright import tuning
from bitwright.graph.editor import Editor, Value

GATED_SINCE = (1, 17)  # earlier releases do not inline an If, and would unpack on every call
# The runtime makes ten passes at most, and what is left by then is run on every call, without a word.
_STAGES = 8
# Each stage unpacks this share of what the one before it did. A weight takes about ten times as much
# memory while it is unpacked as it does from then on, so all stages then peak alike.
_TAPER = 0.9
_GATE = "unpacking gate"


def spread(editor: Editor) -> None:
    """Share out the editor's chains of unpacking over the stages, the largest first.

    The graph computes the same. A small one is left as it is.
    """
    chains = sorted(editor.chains, key=lambda chain: -chain[0])
    total = sum(size for size, _ in chains)
    stages = min(_STAGES, total // tuning.LEAST_WEIGHTS_PER_STAGE, len(chains))
    if stages < 2:
        return
    gate = editor.constant(np.ones(1, np.float32))
    stage = 0
    done = 0
    for size, constants in chains:
        end_of_stage = total * (1 - _TAPER ** (stage + 1)) / (1 - _TAPER**stages)
        if done and done + size / 2 > end_of_stage:
            gate = _next_gate(editor, gate)
            stage += 1
        done += size
        if stage:
            for constant in constants:
                _hold(editor, constant, gate)


def is_gate(node: onnx.NodeProto) -> bool:
    return node.op_type == "If" and all(branch.g.name == _GATE for branch in node.attribute)


def _next_gate(editor: Editor, before: Value) -> Value:
    """[1]: a one that becomes a constant a pass after `before` does."""

    def branch() -> ir.Graph:
        kind = ir.TensorType(ir.DataType.FLOAT)
        result = ir.Value(name=editor.fresh_name(), type=kind, shape=ir.Shape([1]))
        return ir.Graph([], [result], nodes=[ir.node("Dropout", [before], outputs=[result])], name=_GATE)

    return editor.op("If", editor.cast(before, ir.DataType.BOOL), then_branch=branch(), else_branch=branch())


def _hold(editor: Editor, constant: Value, gate: Value) -> None:
    """Make a constant's readers wait for a gate, by expanding it to a shape of [1], which changes nothing."""
    shape = editor.once(gate, lambda: editor.cast(gate, ir.DataType.INT64))
    uses = list(constant.uses())
    held = editor.op("Expand", constant, shape)
    for use in uses:
        use.node.replace_input_with(use.idx, held)
