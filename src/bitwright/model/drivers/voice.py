"""A model that speaks: it predicts how long each phoneme lasts, and then makes the sound.

A duration that rounds the other way shifts all the sound after it, and no listener minds. So the two are
judged apart. The durations are compared as an output of their own, and both models then speak with the
float model's.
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
from bitwright.graph.durations import take_durations, taking_durations
from bitwright.graph.load import Loaded
from bitwright.model.drivers.base import Driver, Role
from bitwright.records import Array, Batch, DataOptions, Run, Signature, Tensors, TensorSpec
from bitwright.records.voice import DURATIONS, GIVEN_DURATIONS, MOST_PHONEME_IDS
from bitwright.support.errors import InputError
from bitwright.support.events import assume
from bitwright.support.scratch import Scratch

_FLOAT32 = np.dtype(np.float32)
_OWN_DURATIONS = {GIVEN_DURATIONS: np.full((1, 1), np.nan, np.float32)}


class Voice(Driver):
    """Its decisions are the durations."""

    adds_inputs = True
    gives_durations = True

    def __init__(self, graphs: Sequence[Loaded], options: DataOptions) -> None:
        if options.state_pairs:
            raise InputError("A voice speaks each sentence afresh, and keeps no state. Leave out --state.")
        super().__init__(graphs, options.filled(length_limit=MOST_PHONEME_IDS))

    @classmethod
    def recognizes(cls, graphs: Sequence[Loaded]) -> bool:
        signature = graphs[0].signature
        if len(graphs) > 1 or token_input(signature) is None or signature.operators.isdisjoint(ROUNDINGS):
            return False
        return duration_rounding(serialized.view(graphs[0].proto).graph) is not None

    @classmethod
    def suits(cls, signature: Signature, batch: Batch, options: DataOptions) -> bool:
        return False

    @cached_property
    def signature(self) -> Signature:
        own = self.data_signature
        given = TensorSpec(GIVEN_DURATIONS, _FLOAT32, (None, None))
        durations = TensorSpec(DURATIONS, _FLOAT32, None)
        return replace(own, inputs=(*own.inputs, given), outputs=(*own.outputs, durations))

    def announce(self) -> None:
        assume("durations", "compared on their own; both models then speak with the float model's")

    # The teacher-forced pass

    def results(self, role: Role) -> Mapping[str, str]:
        return {name: name for name in serialized.output_names(self.graphs[0].proto)}

    def adapt_forced_pass(self, role: Role, model: ir.Model, scratch: Scratch) -> None:
        take_durations(model, scratch)

    def feeds(self, role: Role, tensors: Tensors) -> Tensors:
        return {**_OWN_DURATIONS, **tensors}

    def decide(self, sessions: Sequence[Session], batches: Sequence[Batch]) -> list[Array]:
        run = self.in_use(sessions)
        durations: list[Array] = []
        for batch in batches:
            durations += list(run(batch.inputs)[DURATIONS].reshape(batch.size, -1))
        return durations

    def with_decisions(self, batch: Batch, decisions: Sequence[Array]) -> Batch:
        inputs = {**batch.inputs, GIVEN_DURATIONS: np.stack(decisions)}
        return replace(batch, inputs=inputs, source_mask=batch.mask)

    # In use

    def as_checked(self, graph: onnx.ModelProto, scratch: Scratch) -> onnx.ModelProto:
        return super().as_checked(taking_durations(graph, scratch), scratch)

    def in_use(self, sessions: Sequence[Session]) -> Run:
        return lambda inputs: sessions[0](self.feeds(self.roles[0], inputs))
