"""A chat model: one graph that reads a prompt, and then writes a reply with a cache."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import onnx_ir as ir

from bitwright.backends import Session
from bitwright.data.chat.samples import most_reply_tokens
from bitwright.data.chat.template import ChatTemplate
from bitwright.data.roles import fixed, is_cache
from bitwright.data.stress.chats import LongChats
from bitwright.graph.load import Loaded
from bitwright.graph.passes.last_logits import keep_last_logits
from bitwright.model.drivers.base import Call, Driver, Loop, Role
from bitwright.model.drivers.decoding_loop import has_growing_cache
from bitwright.model.writing.replies import Replier, side_by_side, token_feeds
from bitwright.records import Array, Batch, DataOptions, Run, Signature, Tensors
from bitwright.records.chat import FLOAT_REPLY, REPLY_LENGTH, REPLY_LENGTH_SPEC, REPLY_LOGITS, end_tokens
from bitwright.records.generation import WRITTEN
from bitwright.support.errors import InputError
from bitwright.support.events import assume
from bitwright.support.scratch import Scratch

_MODEL = Role("model", repeats=True)
_TYPICAL_TOKENS = 128  # in the prompt that is timed, and in the reply that its steps are counted for
_MOST_TOKENS_SIDE_BY_SIDE = 4096  # in the caches of the chats that the float model writes at once
_CANDIDATES_FOR_EXAMPLE = 32
# A report may be published with its model, so it shows none of the user's own chats.
_SHOWN_PROMPTS = (
    "Why does bread rise?",
    "Write two lines of verse about a lighthouse.",
    "Write a Python function that reverses a string.",
)


class Chat(Driver):
    """Its decisions are the tokens of a reply. A sample that comes with a reply is scored on that one."""

    roles = (_MODEL,)
    adds_inputs = True
    writes_tokens = True
    decides_together = 16
    most_checked = 64
    long_inputs = LongChats

    def __init__(self, graphs: Sequence[Loaded], options: DataOptions) -> None:
        if (options.samples_per_run or 1) > 1:
            raise InputError("A chat model runs one chat at a time. Leave out --samples-per-run.")
        super().__init__(graphs, options)
        (graph,) = graphs
        _check_that_it_can_chat(graph)
        self._graph_signature = graph.signature
        self._ends = end_tokens(options)
        self._limit = options.max_length or options.length_limit
        self._most_reply = most_reply_tokens(self._limit)

    @cached_property
    def data_signature(self) -> Signature:
        return replace(self._graph_signature, inputs=(*self._graph_signature.inputs, REPLY_LENGTH_SPEC))

    @cached_property
    def signature(self) -> Signature:
        logits = next(spec for spec in self._graph_signature.outputs if spec.name == "logits")
        reply_logits = replace(logits, name=REPLY_LOGITS, shape=(None, None, fixed(logits, -1)))
        return replace(self.data_signature, outputs=(reply_logits,))

    def as_fed(self, batch: Batch) -> Batch:
        """A chat runs alone, so it has no padding."""
        return replace(batch, mask=None)

    def most_typical(self, batches: Sequence[Batch]) -> int:
        first = batches[:_CANDIDATES_FOR_EXAMPLE]
        lengths = np.array([(len(_text(batch.inputs)), _reply_length(batch.inputs)) for batch in first])
        return int(np.abs(lengths - lengths.mean(axis=0)).sum(axis=1).argmin())

    def announce(self) -> None:
        assume("decoding", f"greedy, without penalties, for up to {self._most_reply} tokens")

    # The teacher-forced pass

    def results(self, role: Role) -> Mapping[str, str]:
        return {"logits": REPLY_LOGITS}

    def adapt_forced_pass(self, role: Role, model: ir.Model, scratch: Scratch) -> None:
        keep_last_logits(model.graph, REPLY_LENGTH)

    def feeds(self, role: Role, tensors: Tensors) -> Tensors:
        return {**tensors, REPLY_LENGTH: np.maximum(tensors[REPLY_LENGTH], 1)}

    def needs_decisions(self, batch: Batch) -> bool:
        return _reply_length(batch.inputs) == 0

    def decide(self, sessions: Sequence[Session], batches: Sequence[Batch]) -> list[Array]:
        return self._write(self._replier(sessions), [_prompt(batch.inputs) for batch in batches])

    def with_decisions(self, batch: Batch, decisions: Sequence[Array]) -> Batch:
        (reply,) = decisions
        inputs = batch.inputs
        if self.needs_decisions(batch):
            inputs = self._inputs(np.append(_text(inputs), reply[:-1])[None], len(reply))
        return replace(batch, inputs={**inputs, FLOAT_REPLY: reply[None]})

    def _inputs(self, tokens: Array, reply_length: int) -> Tensors:
        """Those of the teacher-forced pass, for tokens [rows, length]."""
        length = {REPLY_LENGTH: np.array([reply_length])}
        return token_feeds(self.data_signature, tokens, np.ones_like(tokens), length)

    # In use

    def _replier(self, sessions: Sequence[Session]) -> Replier:
        return Replier(sessions[0], self._graph_signature)

    def _write(self, replier: Replier, prompts: Sequence[Array]) -> list[Array]:
        """The reply to each prompt, [tokens]."""
        replies: dict[int, Array] = {}
        for places in _alike_in_length([len(prompt) + self._most_reply for prompt in prompts]):
            context = side_by_side([replier.read(prompts[place][None]) for place in places])
            written = replier.write(context, self._ends, self._most_reply)
            replies.update(zip(places, written, strict=True))
        return [replies[place] for place in range(len(prompts))]

    def in_use(self, sessions: Sequence[Session]) -> Run:
        replier = self._replier(sessions)

        def run(inputs: Tensors) -> Tensors:
            prompt = _prompt(inputs)
            given_reply = _text(inputs)[len(prompt) :]
            context = replier.read(prompt[None])
            outputs = {REPLY_LOGITS: replier.follow(context, given_reply[None])}
            if FLOAT_REPLY in inputs:
                (written,) = replier.write(context, self._ends, self._most_reply)
                outputs[WRITTEN] = written[None]
            return outputs

        return run

    def call_to_time(self, signature: Signature, batch: Batch, batch_size: int) -> Call:
        length = min(_TYPICAL_TOKENS, self._limit // 2) if self._limit else _TYPICAL_TOKENS
        prompt = np.resize(_text(batch.inputs), length)
        return Call(self._inputs(np.tile(prompt, (batch_size, 1)), reply_length=1))

    def loops(self, sessions: Sequence[Session], inputs: Tensors, decisions: int) -> tuple[Loop, ...]:
        """Replies are cut short, so the steps go by the prompt and not by `decisions`."""
        replier = self._replier(sessions)
        prompts = inputs["input_ids"]
        rows, length = prompts.shape
        feeds = replier.step_feeds(replier.read(prompts), prompts[:, -1])
        return (Loop(_MODEL, feeds, steps=length, rows=rows, prompt_tokens=prompts.size),)

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self.options.tokenizer)

    def show(self, sessions: Sequence[Session]) -> dict[str, str]:
        template = self._template
        room = self._limit - self._most_reply if self._limit else None
        prompts = {}
        for text in _SHOWN_PROMPTS:
            tokens, _ = template.prompt_and_reply([{"role": "user", "content": text}])
            if room is None or len(tokens) <= room:
                prompts[text] = np.array(tokens)
        replies = self._write(self._replier(sessions), list(prompts.values()))
        return {text: template.decode(reply.tolist()) for text, reply in zip(prompts, replies, strict=True)}


def _text(inputs: Tensors) -> Array:
    """[tokens]."""
    return np.asarray(inputs["input_ids"][0])


def _reply_length(inputs: Tensors) -> int:
    return int(inputs[REPLY_LENGTH][0])


def _prompt(inputs: Tensors) -> Array:
    """[tokens]: those before the reply."""
    text = _text(inputs)
    reply_tokens_read = max(_reply_length(inputs) - 1, 0)
    return text[: len(text) - reply_tokens_read]


def _alike_in_length(lengths: Sequence[int]) -> Iterator[list[int]]:
    """Yield the places in groups whose caches, padded to one length, fit in memory together."""
    group: list[int] = []
    for place in np.argsort(lengths, kind="stable").tolist():
        if group and (len(group) + 1) * lengths[place] > _MOST_TOKENS_SIDE_BY_SIDE:
            yield group
            group = []
        group.append(place)
    if group:
        yield group


def _check_that_it_can_chat(graph: Loaded) -> None:
    signature = graph.signature
    inputs = {spec.name: spec for spec in signature.inputs}
    outputs = [spec.name for spec in signature.outputs]
    caches = [spec for spec in signature.inputs if is_cache(spec.name)]
    has_names = inputs.keys() >= {"input_ids", "attention_mask"} and "logits" in outputs
    gives_cache_back = len(caches) == sum(map(is_cache, outputs))
    has_usual_axes = all(len(spec.shape or ()) == 4 for spec in caches)
    if not (has_names and has_growing_cache(signature) and gives_cache_back and has_usual_axes):
        raise InputError(
            f"{graph.files[0]} cannot hold a chat: that takes the inputs input_ids and attention_mask, the "
            "output logits, and a cache that grows. Name the model's checkpoint, or give plain text."
        )
