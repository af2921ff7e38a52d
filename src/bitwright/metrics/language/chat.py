"""Chat models: exp(KL) - 1 over the tokens of replies, and freely written replies."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bitwright.metrics.arrays import Floats
from bitwright.metrics.base import Metric
from bitwright.metrics.evidence import Evidence
from bitwright.metrics.language.faults import Pair, Text, reply_faults
from bitwright.metrics.language.perplexity import PerplexityMetric, VocabularySample
from bitwright.records import Array, Batch, Score, Tensors
from bitwright.records.chat import FLOAT_REPLY, REPLY_LOGITS, end_tokens
from bitwright.records.generation import WRITTEN


class _Observation(NamedTuple):
    sums: Floats  # the perplexity metric's observation
    replies: Pair | None  # None unless both models wrote freely


def recognize_chat(evidence: Evidence) -> str | None:
    """Say why the chat metric applies to a model, or give None if it does not."""
    if REPLY_LOGITS in evidence.outputs[0]:
        return "The model has a chat template, and writes replies."
    return None


class ChatMetric(Metric[VocabularySample, _Observation]):
    """Compares the two models on each token of a reply, and looks for faults in the candidate's own replies.

    Raises:
        InputError: If the model is not being run as a chat model.
    """

    name = "chat"
    description = "the rise in perplexity on replies, estimated as exp(KL) - 1"
    per_token = True

    def __init__(self, evidence: Evidence) -> None:
        if not recognize_chat(evidence):
            raise evidence.unfit(self.name, "a model with a chat template, and chats as its data")
        self._ends = end_tokens(evidence.data_options)
        self._divergence = PerplexityMetric(evidence, reads_text=False)
        self.outputs = self._divergence.outputs

    def digest(self, batch: Batch, outputs: Tensors) -> VocabularySample:
        return self._divergence.digest(batch, outputs)

    def distance(self, batch: Batch, digest: VocabularySample, outputs: Tensors) -> float:
        return self._divergence.distance(batch, digest, outputs)

    def _text(self, reply: Array) -> Text:
        """From a reply with any end token, [1, tokens]."""
        (tokens,) = reply
        if tokens[-1] in self._ends:
            return Text(tokens[:-1])
        return Text(tokens, is_cut=True)

    def observe(self, batch: Batch, digest: VocabularySample, outputs: Tensors) -> _Observation:
        replies = None
        if WRITTEN in outputs:  # only a plan that is run from its saved files writes freely
            replies = Pair(self._text(batch.inputs[FLOAT_REPLY]), self._text(outputs[WRITTEN]))
        return _Observation(self._divergence.observe(batch, digest, outputs), replies)

    def score(self, observed: Sequence[_Observation], samples: int) -> Score:
        score = self._divergence.score([batch.sums for batch in observed], samples)
        pairs = [batch.replies for batch in observed if batch.replies]
        if not pairs:
            return score
        details = {
            **score.details,
            "replies_changed": _share([not np.array_equal(a.tokens, b.tokens) for a, b, _ in pairs]),
            "float_replies_ended": _share([not pair.baseline.is_cut for pair in pairs]),
            "replies_ended": _share([not pair.candidate.is_cut for pair in pairs]),
        }
        phrases = reply_faults(pairs)
        failure = None
        if phrases:
            failure = f"Writing freely, it {' and '.join(phrases)}, where the float model does not."
        return replace(score, details=details, failure=failure)


def _share(flags: Sequence[bool]) -> float:
    return sum(flags) / len(flags)
