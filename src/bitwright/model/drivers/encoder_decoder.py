"""An encoder and a decoder that writes text, as Optimum exports T5, BART and Whisper."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from bitwright.backends import Session
from bitwright.data.roles import fixed, is_cache, quoted
from bitwright.data.samples import content_key
from bitwright.data.text.translation import rules_of
from bitwright.graph import branches, serialized
from bitwright.graph.analysis.signature import signature_of
from bitwright.graph.load import Loaded, load
from bitwright.model.drivers.base import Driver, Loop, Role
from bitwright.model.writing.generator import Generator, without_last
from bitwright.records import Array, Batch, Run, Signature, Tensors, TensorSpec
from bitwright.records.generation import (
    CROSS_ATTENTIONS,
    DECODER,
    ENCODER,
    MASK,
    NOTHING,
    STATES,
    TOKENS,
    Rules,
)
from bitwright.support.errors import InputError
from bitwright.support.events import assume, fall_back
from bitwright.support.scratch import Scratch

_ENCODER = Role(ENCODER, "encoder")
_DECODER = Role(DECODER, "decoder", repeats=True)
# A merged decoder, or else its first step and its cached one.
_DECODER_FILES = ((DECODER,), ("decoder_model", "decoder_with_past_model"))
_ANY_VOCABULARY = 1 << 30  # stands for one whose size the graph does not state
_AGAIN = "Export the model again, into an empty folder."


class EncoderDecoder(Driver):
    """Its decisions are the tokens of the text that it writes."""

    roles = (_ENCODER, _DECODER)
    adds_inputs = True
    writes_tokens = True

    @classmethod
    def find(cls, files: Sequence[str]) -> list[str]:
        for home in ("onnx/", ""):
            for decoders in _DECODER_FILES:
                wanted = [f"{home}{stem}.onnx" for stem in (ENCODER, *decoders)]
                if set(wanted).issubset(files):
                    return wanted
        return []

    @classmethod
    def load_graphs(cls, paths: Sequence[Path], scratch: Scratch) -> list[Loaded]:
        encoder, *decoders = [load(path, scratch) for path in paths]
        decoder = decoders[0] if len(decoders) == 1 else _merge(decoders[0], decoders[1], scratch)
        _check_that_they_fit(encoder, decoder)
        return [encoder, decoder]

    @cached_property
    def rules(self) -> Rules:
        return rules_of(self.options)

    @cached_property
    def signature(self) -> Signature:
        encoder, decoder = (graph.signature for graph in self.graphs)
        tokens = TensorSpec(TOKENS, np.dtype(np.int64), ("batch_size", "written"))
        logits = [spec for spec in decoder.outputs if spec.name == "logits"]
        attentions = [spec for spec in decoder.outputs if spec.name.startswith(CROSS_ATTENTIONS)]
        operators = encoder.operators | decoder.operators
        return Signature((*encoder.inputs, tokens), (*logits, *attentions), operators=operators)

    def results(self, role: Role) -> Mapping[str, str]:
        if role == _ENCODER:
            return {self.data_signature.outputs[0].name: STATES}
        return {spec.name: spec.name for spec in self.signature.outputs}

    def feeds(self, role: Role, tensors: Tensors) -> Tensors:
        if role == _ENCODER:
            return tensors
        states = tensors[STATES]
        tokens = tensors[TOKENS]
        return {
            "input_ids": tokens,
            "cache_position": np.arange(tokens.shape[1]),
            STATES: states,
            MASK: tensors.get("attention_mask", np.ones(states.shape[:2], np.int64)),
        }

    def announce(self) -> None:
        assume("decoding", _describe(self.rules))
        if self.rules.ignored:
            ignored = ", ".join(self.rules.ignored)
            fall_back(__name__, f"Texts are written without the generation config's {ignored}.")
        unchecked = self._unchecked_outputs()
        if unchecked:
            fall_back(
                __name__, f"The text is not written from {quoted(unchecked)}, so those are not checked."
            )

    def _unchecked_outputs(self) -> list[str]:
        """An export may also give its inner states and self-attentions, which nothing is made from."""
        encoder, decoder = (graph.signature.outputs for graph in self.graphs)
        checked = {spec.name for spec in self.signature.outputs} | {"encoder_last_hidden_state"}
        names = [spec.name for spec in (*encoder[1:], *decoder)]
        return [name for name in names if name not in checked and not is_cache(name)]

    def _generator(self, sessions: Sequence[Session]) -> Generator:
        encoder, decoder = sessions
        return Generator(encoder, decoder, self.rules)

    def decide(self, sessions: Sequence[Session], batches: Sequence[Batch]) -> list[Array]:
        generator = self._generator(sessions)
        decisions = []
        for batch in batches:
            texts = generator.write_texts(generator.encode(batch.inputs), self._gets_timestamps(batch))
            decisions += [tokens[tokens != NOTHING] for tokens in without_last(texts)]
        return decisions

    def _gets_timestamps(self, batch: Batch) -> Array:
        """[samples]. Any caller may ask Whisper for timestamps, so half of all clips get them."""
        vocabulary = fixed(self.signature.outputs[0], -1) or _ANY_VOCABULARY
        if not self.rules.has_timestamps(vocabulary):
            return np.zeros(batch.size, bool)
        return np.array([_key_of_sample(batch, row) % 2 == 1 for row in range(batch.size)])

    def with_decisions(self, batch: Batch, decisions: Sequence[Array]) -> Batch:
        """The texts become one more input, and their mask takes the place of the encoder's."""
        source_mask = batch.source_mask if TOKENS in batch.inputs else batch.mask
        lengths = np.array([len(text) for text in decisions])
        width = lengths.max()
        if source_mask is not None and source_mask.shape[1] == width:
            width += 1  # a tensor's mask is found by its shape
        mask = np.arange(width) < lengths[:, None]
        tokens = np.full(mask.shape, self.rules.prompt[0])
        tokens[mask] = np.concatenate(decisions)
        return replace(batch, inputs={**batch.inputs, TOKENS: tokens}, mask=mask, source_mask=source_mask)

    def in_use(self, sessions: Sequence[Session]) -> Run:
        return self._generator(sessions)

    def loops(self, sessions: Sequence[Session], inputs: Tensors, decisions: int) -> tuple[Loop, ...]:
        feeds = self._generator(sessions).cached_step(inputs)
        steps = decisions - len(self.rules.prompt) + 1
        return (Loop(_DECODER, feeds, steps, rows=len(inputs[TOKENS])),)

    def timed(
        self, sessions: Sequence[Session], inputs: Tensors, loops: Sequence[Loop]
    ) -> Callable[[], object]:
        generator = self._generator(sessions)
        return lambda: generator.write(generator.encode(inputs), loops[0].steps, may_end=False)


def _describe(rules: Rules) -> str:
    parts = ["greedy" if rules.beams == 1 else f"{rules.beams} beams", f"up to {rules.most} tokens"]
    if rules.detects_language:
        parts.append("in the language that the model detects")
    if rules.writes_timestamps:
        parts.append("with timestamps")
    elif rules.no_timestamps is not None:
        parts.append("with timestamps on half of the clips")
    return ", ".join(parts)


def _key_of_sample(batch: Batch, row: int) -> int:
    arrays = [array[row] for name, array in sorted(batch.inputs.items()) if name != TOKENS]
    return content_key(b"".join(array.tobytes() for array in arrays))


def _merge(first_step: Loaded, cached_step: Loaded, scratch: Scratch) -> Loaded:
    """The first step holds all the weights, so it has the size of a merged decoder."""
    proto = branches.merge(first_step.proto, cached_step.proto, scratch)
    files = tuple(dict.fromkeys((*first_step.files, *cached_step.files)))
    fingerprint = hashlib.sha256((first_step.fingerprint + cached_step.fingerprint).encode()).hexdigest()
    graph_files = (*first_step.graph_files, *cached_step.graph_files)
    return Loaded(proto, signature_of(proto, files[0]), first_step.nbytes, files, fingerprint, graph_files)


def _check_that_they_fit(encoder: Loaded, decoder: Loaded) -> None:
    inputs = {spec.name: spec for spec in decoder.signature.inputs}
    outputs = {spec.name for spec in decoder.signature.outputs}
    reads_tokens = inputs.keys() >= {"input_ids", STATES}
    if not (branches.is_merged(decoder.proto) and reads_tokens and "logits" in outputs):
        raise InputError(f"{decoder.files[0]} is not a merged decoder of tokens to logits. {_AGAIN}")

    given_width = fixed(encoder.signature.outputs[0], -1)
    taken_width = fixed(inputs[STATES], -1)
    if given_width and taken_width and given_width != taken_width:
        raise InputError(
            f"The encoder gives vectors of {given_width} and the decoder takes {taken_width}, so they are "
            f"graphs of different models. {_AGAIN}"
        )
    if serialized.opset(encoder.proto) != serialized.opset(decoder.proto):
        raise InputError(f"The encoder and the decoder have different opsets. {_AGAIN}")

    known = {"input_ids", "cache_position", STATES, MASK, branches.FLAG}
    for name in inputs:
        if name not in known and not is_cache(name):
            raise InputError(
                f"The decoder takes {name!r}, which neither the encoder nor the text gives. {_AGAIN}"
            )
