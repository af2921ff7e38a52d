"""Finds the oscillator of a voice that makes its sound from a predicted pitch, as Kokoro does.

The oscillator adds the pitch up into a phase, and takes the sine of that. So the least error in the pitch
soon puts the waveform out of phase, although it sounds the same.
"""

from collections.abc import Collection

import onnx_ir as ir

from bitwright.graph.analysis.lengths import behind, is_predicted
from bitwright.graph.analysis.weight_readers import multiplies
from bitwright.graph.editor import is_op


def pitch_reader(graph: ir.Graph, rounding: ir.Node) -> ir.Node | None:
    """Find the node whose first input is the pitch, if the graph has one oscillator.

    Args:
        graph: Of a voice.
        rounding: Its `duration_rounding`. A count of frames comes from that, and is no pitch.
    """
    layers = {node for node in graph if multiplies(node.op_type)}
    sines = [node for node in graph if is_op(node, "Sin")]
    sums = [node for node in _before(graph, sines, layers) if is_op(node, "CumSum")]
    phases = [node for node in sums if is_predicted(node, {rounding})]
    if len(phases) != 1:
        return None
    # The pitch comes a frame at a time. It is stretched to the sound's rate, and then tells what is voiced.
    stretches = [node for node in _before(graph, phases, layers) if is_op(node, "Resize")]
    return (stretches or phases)[0]


def _before(graph: ir.Graph, ends: Collection[ir.Node], layers: Collection[ir.Node]) -> list[ir.Node]:
    """The nodes that lead to these ends with no layer between, in the graph's order."""
    makers = {value.producer() for value in behind([end.inputs[0] for end in ends], layers)}
    return [node for node in graph if node in makers]
