"""Lets a voice speak with another model's durations, so that the two waveforms line up."""

import onnx
import onnx_ir as ir

from bitwright.graph import serialized
from bitwright.graph.analysis.lengths import duration_rounding
from bitwright.graph.editor import Editor, ints, operand
from bitwright.records.voice import DURATIONS, GIVEN_DURATIONS
from bitwright.support.scratch import Scratch

_FLOAT = ir.TensorType(ir.DataType.FLOAT)


def take_durations(model: ir.Model, scratch: Scratch) -> None:
    """Add the output `DURATIONS` and the input `GIVEN_DURATIONS` to a model with a `duration_rounding`."""
    editor = Editor(model, scratch)
    rounding = duration_rounding(editor.graph)
    assert rounding is not None
    own = operand(rounding, 0)

    shown = editor.op("Identity", own)
    shown.name = DURATIONS
    shown.type = _FLOAT
    editor.graph.outputs.append(shown)

    given = ir.Value(name=GIVEN_DURATIONS, type=_FLOAT, shape=ir.Shape([None, None]))
    editor.graph.inputs.append(given)
    flat_given = editor.op("Reshape", given, ints(-1))
    flat_own = editor.op("Reshape", own, ints(-1))
    chosen = editor.op("Where", editor.op("IsNaN", flat_given), flat_own, flat_given)
    rounding.replace_input_with(0, editor.op("Reshape", chosen, editor.op("Shape", own)))
    editor.finish()


def taking_durations(proto: onnx.ModelProto, scratch: Scratch) -> onnx.ModelProto:
    """Like `take_durations`, on a copy."""
    model = serialized.editable(proto)
    take_durations(model, scratch)
    return serialized.serialize(model)
