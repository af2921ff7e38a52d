"""The driver of an encoder and a merged decoder: one encoding, and then a loop of cached steps."""

from dataclasses import dataclass

import numpy as np

from bitwright.errors import InputError
from bitwright.graph.branches import FLAG
from bitwright.records import Array, Tensors
from bitwright.records.generation import MASK, NOTHING, STATES, TOKENS, WRITTEN, Rules, room_for
from bitwright.runtime.session import Session

_PAST, _PRESENT = "past_key_values.", "present."


@dataclass(frozen=True, eq=False)
class Generator:
    encoder: Session
    decoder: Session
    rules: Rules

    def encode(self, inputs: Tensors) -> Tensors:
        """What the decoder's first step takes, apart from its tokens.

        Sounds and pictures are encoded singly: a batch of them is no faster, and takes far more memory.
        """
        given, count = self.encoder.inputs, len(inputs[self.encoder.inputs[0]])
        parts = (
            [inputs] if "input_ids" in given else [{x: inputs[x][[n]] for x in given} for n in range(count)]
        )
        states = np.concatenate([self.encoder(part)[self.encoder.outputs[0]] for part in parts])
        feeds = {STATES: states, MASK: inputs.get("attention_mask", np.ones(states.shape[:2], np.int64))}
        for value in (value for value in self.decoder.inner.get_inputs() if value.name.startswith(_PAST)):
            if len(value.shape) != 4 or not all(isinstance(x, int) for x in value.shape[1::2]):
                raise InputError(f"The decoder does not fix the heads of {value.name!r}. Export it again.")
            feeds[value.name] = np.zeros((len(states), value.shape[1], 0, value.shape[3]), states.dtype)
        return feeds

    def first(self, encoded: Tensors, tokens: Array) -> Tensors:
        return {
            **encoded,
            "input_ids": tokens,
            "cache_position": np.arange(tokens.shape[1]),
            FLAG: np.array([False]),
        }

    def after(self, feeds: Tensors, outputs: Tensors, chosen: Array) -> Tensors:
        """The next step's feeds. The encoder's keys and values stay as the first step gave them."""
        fresh = (
            name
            for name in outputs
            if name.startswith(_PRESENT) and not (feeds[FLAG] and ".encoder." in name)
        )
        past = {name.replace(_PRESENT, _PAST): outputs[name] for name in fresh}
        place = feeds["cache_position"][-1:] + 1
        return {
            **feeds,
            **past,
            "input_ids": chosen[:, None],
            "cache_position": place,
            FLAG: np.array([True]),
        }

    def _prompts(self, encoded: Tensors) -> Array:
        tokens, languages = (
            np.tile(self.rules.prompt, (len(encoded[STATES]), 1)),
            np.array(self.rules.languages),
        )
        if NOTHING in self.rules.prompt:
            logits = self.decoder(self.first(encoded, tokens[:, :1].copy()))["logits"]
            tokens[:, self.rules.prompt.index(NOTHING)] = languages[logits[:, 0, languages].argmax(-1)]
        return tokens

    def write(self, encoded: Tensors, most: int, may_end: bool = True) -> Array:
        """[samples, tokens]: the prompt and up to `most` more, with NOTHING after each text's end."""
        feeds = self.first(encoded, tokens := self._prompts(encoded))
        ended = np.zeros(len(tokens), bool)
        for _ in range(most):
            outputs = self.decoder(feeds)
            chosen = self.rules.choose(outputs["logits"][:, -1], tokens, may_end)
            tokens = np.column_stack([tokens, np.where(ended, NOTHING, chosen)])
            if (ended := ended | np.isin(chosen, self.rules.ends)).all():
                break
            feeds = self.after(feeds, outputs, chosen)
        return tokens

    def cached_step(self, inputs: Tensors) -> Tensors:
        """The decoder's feeds for one more token after the given text."""
        feeds = self.first(self.encode(inputs), inputs[TOKENS])
        return self.after(feeds, self.decoder(feeds), inputs[TOKENS][:, -1].copy())

    def __call__(self, inputs: Tensors) -> Tensors:
        """The logits of the given text, and the text that it writes by itself."""
        encoded = self.encode(inputs)
        logits = self.decoder(self.first(encoded, inputs[TOKENS]))["logits"]
        written = self.write(encoded, min(room_for(inputs[TOKENS].shape[1]), self.rules.most))
        return {"logits": logits, WRITTEN: without_last(written)}


def without_last(tokens: Array) -> Array:
    """Each text as a decoder reads it."""
    return np.where(tokens[:, 1:] == NOTHING, NOTHING, tokens[:, :-1])
