"""Writes text with an encoder and a merged decoder: one encoding, and then a loop of cached steps."""

from dataclasses import dataclass, replace

import numpy as np

from bitwright.backends.base import Port, Session
from bitwright.graph.branches import FLAG
from bitwright.model.writing.search import beam_search, greedy_search, padded
from bitwright.records import Array, Tensors
from bitwright.records.generation import MASK, NOTHING, STATES, TOKENS, WRITTEN, Rules
from bitwright.support.errors import InputError

# What leads the names of the decoder's cache, among its inputs and among its outputs.
_PAST = "past_key_values."
_PRESENT = "present."
_SOURCE = "encoder_input_ids"  # no input of the decoder, but some rules read it


@dataclass(frozen=True, eq=False)
class Generator:
    """A loaded encoder and decoder, and the rules that they write by."""

    encoder: Session
    decoder: Session
    rules: Rules

    def __call__(self, inputs: Tensors) -> Tensors:
        """Run the model as it is verified.

        Args:
            inputs: The encoder's, and under `TOKENS` a text for each sample, [samples, length].

        Returns:
            The decoder's outputs for that text, but for its cache; and under `WRITTEN` the text that it
            writes by itself, as `without_last` gives it.
        """
        tokens = inputs[TOKENS]
        encoded = self.encode(inputs)
        outputs = self.decoder(self.first(encoded, tokens))
        outputs = {name: array for name, array in outputs.items() if not name.startswith(_PRESENT)}
        is_timed = self.rules.is_timestamp(tokens[:, len(self.rules.prompt) - 1])
        outputs[WRITTEN] = without_last(self.write_texts(encoded, is_timed))
        return outputs

    def encode(self, inputs: Tensors) -> Tensors:
        """Run the encoder on a batch's inputs.

        Returns:
            What the decoder's first step takes, apart from its tokens. Samples lie along axis 0 of each.

        Raises:
            InputError: If the decoder does not say what shape its cache has.
        """
        states = self._encoder_states(inputs)
        mask = inputs.get("attention_mask", np.ones(states.shape[:2], np.int64))
        feeds = {STATES: states, MASK: mask}
        if "input_ids" in inputs:
            feeds[_SOURCE] = inputs["input_ids"]
        for name, port in self.decoder.inputs.items():
            if name.startswith(_PAST):
                feeds[name] = np.zeros(_empty_cache_shape(name, port, len(states)), states.dtype)
        return feeds

    def write(self, encoded: Tensors, most: int, may_end: bool = True) -> Array:
        """Write a text for each sample, by greedy search or with beams as the rules say.

        Args:
            encoded: What `encode` gave.
            most: The most tokens to add to the prompt.
            may_end: Whether a text may have fewer. If not, every model takes the same steps.

        Returns:
            [samples, tokens]: the prompt and what was written, with NOTHING after each text's end.
        """
        rules = self.rules
        if not may_end:
            rules = replace(rules, least=most, forced_ends=())
        prompts = self._prompts(encoded)
        if rules.beams == 1:
            return greedy_search(_Steps(self, encoded), prompts, encoded.get(_SOURCE), rules, most)
        by_beam = {name: np.repeat(array, rules.beams, axis=0) for name, array in encoded.items()}
        return beam_search(_Steps(self, by_beam), prompts, by_beam.get(_SOURCE), rules, most)

    def write_texts(self, encoded: Tensors, is_timed: Array) -> Array:
        """Write whole texts, as long as the rules allow.

        Args:
            encoded: What `encode` gave.
            is_timed: bool [samples]: those whose texts get timestamps.

        Returns:
            [samples, tokens], as `write` gives them.
        """
        texts: dict[int, Array] = {}
        for with_timestamps in np.unique(is_timed):
            samples = np.flatnonzero(is_timed == with_timestamps)
            rules = self.rules.with_timestamps() if with_timestamps else self.rules
            part = {name: array[samples] for name, array in encoded.items()}
            written = replace(self, rules=rules).write(part, rules.most)
            texts.update(zip(samples.tolist(), written, strict=True))
        return padded([texts[sample] for sample in range(len(is_timed))])

    def first(self, encoded: Tensors, tokens: Array) -> Tensors:
        """Make the feeds of the decoder's first step, which reads all of `tokens`, [samples, length]."""
        return {
            **encoded,
            "input_ids": tokens,
            "cache_position": np.arange(tokens.shape[1]),
            FLAG: np.array([False]),
        }

    def after(self, feeds: Tensors, outputs: Tensors, chosen: Array, parents: Array | None = None) -> Tensors:
        """Make the feeds of the decoder's next step.

        Args:
            feeds: Those of the last step.
            outputs: What it gave.
            chosen: [rows]: the next tokens.
            parents: [rows]: the row of the last step that each continues, if beams have changed places.
        """
        was_first_step = not feeds[FLAG]
        cache = {}
        for name, array in outputs.items():
            if not name.startswith(_PRESENT):
                continue
            input_name = name.replace(_PRESENT, _PAST)
            if ".encoder." not in name:
                cache[input_name] = array if parents is None else array[parents]
            elif was_first_step:  # only it gives cross-attention's keys and values, and beams share them
                cache[input_name] = array
        return {
            **feeds,
            **cache,
            "input_ids": chosen[:, None],
            "cache_position": feeds["cache_position"][-1:] + 1,
            FLAG: np.array([True]),
        }

    def cached_step(self, inputs: Tensors) -> Tensors:
        """Make the decoder's feeds for one more token after the text that `inputs` holds under `TOKENS`."""
        tokens = inputs[TOKENS]
        feeds = self.first(self.encode(inputs), tokens)
        return self.after(feeds, self.decoder(feeds), tokens[:, -1].copy())

    def _encoder_states(self, inputs: Tensors) -> Array:
        """[samples, positions, width]."""
        output = next(iter(self.encoder.outputs))
        if "input_ids" in self.encoder.inputs:
            return self.encoder(inputs)[output]
        # Sounds and pictures are encoded singly: a batch of them is no faster, and takes far more memory.
        names = list(self.encoder.inputs)
        states = []
        for sample in range(len(inputs[names[0]])):
            alone = {name: inputs[name][[sample]] for name in names}
            states.append(self.encoder(alone)[output])
        return np.concatenate(states)

    def _prompts(self, encoded: Tensors) -> Array:
        """[samples, length], each with its detected language."""
        prompts = np.tile(self.rules.prompt, (len(encoded[STATES]), 1))
        if self.rules.detects_language:
            languages = np.array(self.rules.languages)
            start_tokens = prompts[:, :1].copy()
            logits = self.decoder(self.first(encoded, start_tokens))["logits"]
            likeliest = logits[:, 0, languages].argmax(-1)
            prompts[:, self.rules.prompt.index(NOTHING)] = languages[likeliest]
        return prompts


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
    """Drop the last token of each text, which a decoder writes but never reads.

    Args:
        tokens: [samples, length], with NOTHING after each text's end.

    Returns:
        [samples, length - 1], padded alike.
    """
    has_ended = tokens[:, 1:] == NOTHING
    return np.where(has_ended, NOTHING, tokens[:, :-1])
