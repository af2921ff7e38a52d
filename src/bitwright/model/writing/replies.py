"""Reads a prompt and writes a reply with a language model's one graph, which keeps a cache."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from bitwright.backends import Session
from bitwright.data.roles import complete, is_cache
from bitwright.graph.branches import FLAG
from bitwright.records import Array, Signature, Tensors

_TOKEN_AXIS = 2  # of a cache, which is [rows, heads, tokens, width]


@dataclass(frozen=True, eq=False)
class Context:
    """What a model has read so far, for one chat or for several side by side."""

    mask: Array
    """[rows, tokens]: 0 where a shorter chat's cache is padded."""
    cache: Tensors
    """By the names of the graph's inputs."""
    logits: Array
    """[rows, vocabulary]: for the next token."""

    def rows(self, kept: Array) -> "Context":
        """Return the context of only the chats that `kept`, bool [rows], marks."""
        cache = {name: array[kept] for name, array in self.cache.items()}
        return Context(self.mask[kept], cache, self.logits[kept])


def side_by_side(contexts: Sequence[Context]) -> Context:
    """Join contexts, so that the weights are read once for a step of them all."""
    longest = max(context.mask.shape[1] for context in contexts)

    def padded(array: Array, axis: int) -> Array:
        widths = [(0, 0)] * array.ndim
        widths[axis] = (0, longest - array.shape[axis])
        return np.pad(array, widths)

    mask = np.concatenate([padded(context.mask, 1) for context in contexts])
    cache = {}
    for name in contexts[0].cache:
        cache[name] = np.concatenate([padded(context.cache[name], _TOKEN_AXIS) for context in contexts])
    return Context(mask, cache, np.concatenate([context.logits for context in contexts]))


def token_feeds(signature: Signature, tokens: Array, mask: Array, more: Tensors) -> Tensors:
    """Make all of a graph's inputs, in its own types, from its tokens, their mask and any others."""
    feeds = complete(signature, {"input_ids": tokens, "attention_mask": mask, **more})
    return {spec.name: np.ascontiguousarray(feeds[spec.name], spec.dtype) for spec in signature.inputs}


@dataclass(frozen=True, eq=False)
class Replier:
    """A loaded language model, run as a chat client runs it."""

    session: Session
    signature: Signature

    def prompt_feeds(self, tokens: Array) -> Tensors:
        """Make the graph's inputs for the first tokens of a chat, [rows, length]."""
        return token_feeds(self.signature, tokens, np.ones_like(tokens), {})

    def step_feeds(self, context: Context, tokens: Array) -> Tensors:
        """Make the graph's inputs for one more token of each chat, [rows]."""
        mask = np.pad(context.mask, ((0, 0), (0, 1)), constant_values=1)
        return token_feeds(self.signature, tokens[:, None], mask, {**context.cache, FLAG: np.array([True])})

    def read(self, tokens: Array) -> Context:
        """Read the first tokens of a chat, [rows, length]."""
        return self._run(self.prompt_feeds(tokens))

    def step(self, context: Context, tokens: Array) -> Context:
        """Read one more token of each chat, [rows]."""
        return self._run(self.step_feeds(context, tokens))

    def follow(self, context: Context, reply: Array) -> Array:
        """Read a given reply, [rows, length], a token at a time.

        Returns:
            [rows, length + 1, vocabulary]: the logits before its first token, and after each.
        """
        logits = [context.logits]
        for tokens in reply.T:
            context = self.step(context, tokens)
            logits.append(context.logits)
        return np.stack(logits, axis=1)

    def write(self, context: Context, ends: Collection[int], most: int) -> list[Array]:
        """Write each chat's reply by greedy search.

        Args:
            context: Their prompts.
            ends: The tokens that end a reply.
            most: The length at which a reply is cut.

        Returns:
            For each row, its reply with any end token, [tokens].
        """
        replies: list[list[int]] = [[] for _ in context.mask]
        unfinished = np.arange(len(replies))
        for length in range(1, most + 1):
            tokens = context.logits.argmax(-1)
            for row, token in zip(unfinished, tokens.tolist(), strict=True):
                replies[row].append(token)
            goes_on = ~np.isin(tokens, list(ends))
            if length == most or not goes_on.any():
                break
            if not goes_on.all():
                context = context.rows(goes_on)
                unfinished = unfinished[goes_on]
            context = self.step(context, tokens[goes_on])
        return [np.array(reply, np.int64) for reply in replies]

    def _run(self, feeds: Tensors) -> Context:
        outputs = self.session(feeds)
        past_names = [spec.name for spec in self.signature.inputs if is_cache(spec.name)]
        present = [outputs[spec.name] for spec in self.signature.outputs if is_cache(spec.name)]
        logits = outputs["logits"][:, -1].astype(np.float32)
        return Context(feeds["attention_mask"], dict(zip(past_names, present, strict=True)), logits)
