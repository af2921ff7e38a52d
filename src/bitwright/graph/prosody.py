"""Lets a voice speak with another model's durations and pitch, so that the two waveforms line up."""

import onnx
import onnx_ir as ir

from bitwright.graph import serialized
from bitwright.graph.analysis.lengths import duration_rounding
from bitwright.graph.analysis.oscillator import pitch_reader
from bitwright.graph.editor import TO_THE_END, Editor, Value, ints, operand
from bitwright.records.voice import DURATIONS, GIVEN_PROSODY, PITCH
from bitwright.support.scratch import Scratch

_FLOAT = ir.TensorType(ir.DataType.FLOAT)


def prosody_readers(graph: ir.Graph) -> dict[str, ir.Node]:
    """Find the nodes that read the durations and any pitch, in a graph that has a `duration_rounding`."""
    rounding = duration_rounding(graph)
    assert rounding is not None
    oscillator = pitch_reader(graph, rounding)
    if oscillator is None:
        return {DURATIONS: rounding}
    return {DURATIONS: rounding, PITCH: oscillator}


def take_prosody(model: ir.Model, scratch: Scratch) -> None:
    """Give a model with a `duration_rounding` the input `GIVEN_PROSODY`, and outputs for what it replaces."""
    editor = Editor(model, scratch)
    readers = prosody_readers(editor.graph)
    rounding = readers[DURATIONS]
    oscillator = readers.get(PITCH)

    given = ir.Value(name=GIVEN_PROSODY, type=_FLOAT, shape=ir.Shape([None, None]))
    editor.graph.inputs.append(given)
    columns = ints(1)

    count = _count_per_sample(editor, operand(rounding, 0), given)
    _replace_input(editor, rounding, editor.op("Slice", given, ints(0), count, columns), DURATIONS)
    if oscillator is not None:
        start = editor.op("Neg", _count_per_sample(editor, operand(oscillator, 0), given))
        _replace_input(editor, oscillator, editor.op("Slice", given, start, ints(TO_THE_END), columns), PITCH)
    editor.finish()


def taking_prosody(proto: onnx.ModelProto, scratch: Scratch) -> onnx.ModelProto:
    """Like `take_prosody`, on a copy."""
    model = serialized.editable(proto)
    take_prosody(model, scratch)
    return serialized.serialize(model)


def _count_per_sample(editor: Editor, own: Value, given: Value) -> Value:
    samples = editor.op("Gather", editor.op("Shape", given), ints(0))
    return editor.op("Div", editor.op("Size", own), samples)


def _replace_input(editor: Editor, reader: ir.Node, given: Value, output: str) -> None:
    """Feed a node what is given, unless that is NaN, and show what it read before as an output."""
    own = operand(reader, 0)
    shown = editor.op("Identity", own)
    shown.name = output
    shown.type = _FLOAT
    editor.graph.outputs.append(shown)

    flat_given = editor.op("Reshape", given, ints(-1))
    flat_own = editor.op("Reshape", own, ints(-1))
    chosen = editor.op("Where", editor.op("IsNaN", flat_given), flat_own, flat_given)
    reader.replace_input_with(0, editor.op("Reshape", chosen, editor.op("Shape", own)))
