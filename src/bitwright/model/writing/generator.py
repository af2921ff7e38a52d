"""The driver of an encoder and a merged decoder: one encoding, and then a loop of cached steps."""

from dataclasses import dataclass, replace

import numpy as np

from bitwright.backends.base import Port, Session
from bitwright.graph.branches import FLAG
from bitwright.model.writing.search import beam_search, greedy_search, padded
from bitwright.records import Array, Tensors
from bitwright.records.generation import MASK, NOTHING, STATES, TOKENS, WRITTEN, Rules
from bitwright.support.errors import InputError

_PAST = "past_key_values."
_PRESENT = "present."
_SOURCE = "encoder_input_ids"  # no input of the decoder, but some rules read it


@dataclass(frozen=True, eq=False)
class Generator:
    encoder: Session
    decoder: Session
    rules: Rules

    def _states(self, inputs: Tensors) -> Array:
        """Sounds and pictures are encoded singly: a batch of them is no faster, and takes far more memory."""
        names = list(self.encoder.inputs)
        states = next(iter(self.encoder.outputs))
        parts = [inputs]
        if "input_ids" not in names:
            parts = [{name: inputs[name][[row]] for name in names} for row in range(len(inputs[names[0]]))]
        return np.concatenate([self.encoder(part)[states] for part in parts])

    def encode(self, inputs: Tensors) -> Tensors:
        """What the decoder's first step takes, apart from its tokens. Samples lie along axis 0 of each."""
        states = self._states(inputs)
        feeds = {STATES: states, MASK: inputs.get("attention_mask", np.ones(states.shape[:2], np.int64))}
        if "input_ids" in inputs:
            feeds[_SOURCE] = inputs["input_ids"]
        for name, port in self.decoder.inputs.items():
            if name.startswith(_PAST):
                feeds[name] = np.zeros(_empty_cache_shape(name, port, len(states)), states.dtype)
        return feeds

    def first(self, encoded: Tensors, tokens: Array) -> Tensors:
        """The feeds of the decoder's first step, which reads all of `tokens`, [samples, length]."""
        return {
            **encoded,
            "input_ids": tokens,
            "cache_position": np.arange(tokens.shape[1]),
            FLAG: np.array([False]),
        }

    def after(self, feeds: Tensors, outputs: Tensors, chosen: Array, parents: Array | None = None) -> Tensors:
        """The next step's feeds.

        Args:
            feeds: Those of the last step.
            outputs: What it gave.
            chosen: [rows]: the next tokens.
            parents: [rows]: the row of the last step that each continues, if beams have changed places.
        """
        past = {}
        for name in (name for name in outputs if name.startswith(_PRESENT)):
            past_name = name.replace(_PRESENT, _PAST)
            if ".encoder." not in name:
                past[past_name] = outputs[name] if parents is None else outputs[name][parents]
            elif not feeds[FLAG]:  # only the first step gives these, and a sample's beams have the same
                past[past_name] = outputs[name]
        return {
            **feeds,
            **past,
            "input_ids": chosen[:, None],
            "cache_position": feeds["cache_position"][-1:] + 1,
            FLAG: np.array([True]),
        }

    def _prompts(self, encoded: Tensors) -> Array:
        """[samples, length], each with its detected language."""
        prompts = np.tile(self.rules.prompt, (len(encoded[STATES]), 1))
        if self.rules.detects_language:
            languages = np.array(self.rules.languages)
            logits = self.decoder(self.first(encoded, prompts[:, :1].copy()))["logits"]
            prompts[:, self.rules.prompt.index(NOTHING)] = languages[logits[:, 0, languages].argmax(-1)]
        return prompts

    def write(self, encoded: Tensors, most: int, may_end: bool = True) -> Array:
        """[samples, tokens]: the prompt and up to `most` more, with NOTHING after each text's end."""
        rules = self.rules if may_end else replace(self.rules, least=most, forced_ends=())
        prompts = self._prompts(encoded)
        if rules.beams == 1:
            return greedy_search(_Steps(self, encoded), prompts, encoded.get(_SOURCE), rules, most)
        repeated = {name: np.repeat(array, rules.beams, axis=0) for name, array in encoded.items()}
        return beam_search(_Steps(self, repeated), prompts, repeated.get(_SOURCE), rules, most)

    def write_texts(self, encoded: Tensors, timed: Array) -> Array:
        """Whole texts, as `write` gives them. Those that `timed`, [samples], marks get timestamps."""
        texts: dict[int, Array] = {}
        for with_timestamps in np.unique(timed):
            rows = np.flatnonzero(timed == with_timestamps)
            rules = self.rules.with_timestamps() if with_timestamps else self.rules
            part = {name: array[rows] for name, array in encoded.items()}
            written = replace(self, rules=rules).write(part, rules.most)
            texts.update(zip(rows.tolist(), written, strict=True))
        return padded([texts[row] for row in range(len(timed))])

    def cached_step(self, inputs: Tensors) -> Tensors:
        """The decoder's feeds for one more token after the given text."""
        feeds = self.first(self.encode(inputs), inputs[TOKENS])
        return self.after(feeds, self.decoder(feeds), inputs[TOKENS][:, -1].copy())

    def __call__(self, inputs: Tensors) -> Tensors:
        """The decoder's outputs for the given text, and the text that it writes by itself."""
        encoded = self.encode(inputs)
        outputs = self.decoder(self.first(encoded, inputs[TOKENS]))
        outputs = {name: array for name, array in outputs.items() if not name.startswith(_PRESENT)}
        timed = self.rules.is_timestamp(inputs[TOKENS][:, len(self.rules.prompt) - 1])
        return {**outputs, WRITTEN: without_last(self.write_texts(encoded, timed))}


def _empty_cache_shape(name: str, port: Port, samples: int) -> tuple[int, ...]:
    """[samples, heads, no tokens, width]."""
    if len(port.shape) == 4:
        _, heads, _, width = port.shape
        if isinstance(heads, int) and isinstance(width, int):
            return samples, heads, 0, width
    raise InputError(f"The decoder does not fix the heads of {name!r}. Export it again.")


class _Steps:
    """The decoder as a search's `Step`. It keeps the cache from one call to the next."""

    def __init__(self, generator: Generator, encoded: Tensors) -> None:
        self._generator = generator
        self._feeds = encoded
        self._outputs: Tensors | None = None

    def __call__(self, tokens: Array, parents: Array | None) -> Array:
        if self._outputs is None:
            self._feeds = self._generator.first(self._feeds, tokens)
        else:
            self._feeds = self._generator.after(self._feeds, self._outputs, tokens[:, -1].copy(), parents)
        self._outputs = self._generator.decoder(self._feeds)
        return self._outputs["logits"][:, -1].astype(np.float32, copy=False)


def without_last(tokens: Array) -> Array:
    """Each text as a decoder reads it."""
    return np.where(tokens[:, 1:] == NOTHING, NOTHING, tokens[:, :-1])
