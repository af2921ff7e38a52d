"""A model that speaks: it predicts how long each phoneme lasts, and then makes the sound.

A duration that rounds the other way shifts all the sound after it, and no listener minds. So the two are
judged apart. The durations are compared as an output of their own, and both models then speak with the
float model's. The same goes for the pitch, where that drives an oscillator.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import onnx
import onnx_ir as ir

from bitwright.backends import Session
from bitwright.data.roles import token_input
from bitwright.graph import serialized
from bitwright.graph.analysis.lengths import ROUNDINGS, duration_rounding
from bitwright.graph.load import Loaded
from bitwright.graph.prosody import prosody_readers, take_prosody, taking_prosody
from bitwright.model.drivers.base import Driver, Role
from bitwright.records import Array, Batch, DataOptions, Run, Signature, Tensors, TensorSpec
from bitwright.records.voice import GIVEN_PROSODY, MOST_PHONEME_IDS, PITCH
from bitwright.support.errors import InputError
from bitwright.support.events import assume
from bitwright.support.scratch import Scratch

_FLOAT32 = np.dtype(np.float32)
_OWN_PROSODY = {GIVEN_PROSODY: np.full((1, 1), np.nan, np.float32)}


class Voice(Driver):
    """Its decisions are its prosody: the durations, and any pitch."""

    adds_inputs = True
    gives_durations = True

    def __init__(self, graphs: Sequence[Loaded], options: DataOptions) -> None:
        if options.state_pairs:
            raise InputError("A voice speaks each sentence afresh, and keeps no state. Leave out --state.")
        super().__init__(graphs, options.filled(length_limit=MOST_PHONEME_IDS))

    @classmethod
    def recognizes(cls, graphs: Sequence[Loaded]) -> bool:
        """Whether the graphs are a voice's, which they show whatever the data."""
        signature = graphs[0].signature
        if len(graphs) > 1 or token_input(signature) is None or signature.operators.isdisjoint(ROUNDINGS):
            return False
        return duration_rounding(serialized.view(graphs[0].proto).graph) is not None

    @cached_property
    def _prosody(self) -> tuple[str, ...]:
        """The names of the outputs that hold it."""
        return tuple(prosody_readers(serialized.view(self.graphs[0].proto).graph))

    @cached_property
    def signature(self) -> Signature:
        own = self.data_signature
        given = TensorSpec(GIVEN_PROSODY, _FLOAT32, (None, None))
        prosody = [TensorSpec(name, _FLOAT32, None) for name in self._prosody]
        return replace(own, inputs=(*own.inputs, given), outputs=(*own.outputs, *prosody))

    def announce(self) -> None:
        assume("durations", "compared on their own; both models then speak with the float model's")
        if PITCH in self._prosody:
            assume("pitch", "compared on its own; both models' oscillators then follow the float model's")

    # The teacher-forced pass

    def results(self, role: Role) -> Mapping[str, str]:
        return {name: name for name in serialized.output_names(self.graphs[0].proto)}

    def adapt_forced_pass(self, role: Role, model: ir.Model, scratch: Scratch) -> None:
        take_prosody(model, scratch)

    def feeds(self, role: Role, tensors: Tensors) -> Tensors:
        return {**_OWN_PROSODY, **tensors}

    def decide(self, sessions: Sequence[Session], batches: Sequence[Batch]) -> list[Array]:
        run = self.in_use(sessions)
        decisions: list[Array] = []
        for batch in batches:
            outputs = run(batch.inputs)
            prosody = [outputs[name].reshape(batch.size, -1) for name in self._prosody]
            decisions += list(np.hstack(prosody))
        return decisions

    def with_decisions(self, batch: Batch, decisions: Sequence[Array]) -> Batch:
        inputs = {**batch.inputs, GIVEN_PROSODY: np.stack(decisions)}
        return replace(batch, inputs=inputs, source_mask=batch.mask)

    # In use

    def as_checked(self, graph: onnx.ModelProto, scratch: Scratch) -> onnx.ModelProto:
        return super().as_checked(taking_prosody(graph, scratch), scratch)

    def in_use(self, sessions: Sequence[Session]) -> Run:
        return lambda inputs: sessions[0](self.feeds(self.roles[0], inputs))
