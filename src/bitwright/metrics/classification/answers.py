"""Question answering by extraction: the float model's probability of the chosen span, lost.

An answer is right only if both of its ends are, so the decision is among whole spans.
"""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import log_softmax, logsumexp

from bitwright.data.text.tokenizer import Tokenizer
from bitwright.metrics.base import Floats, Metric, bounded, checked
from bitwright.metrics.classification.classes import TEMPERATURE, divergence
from bitwright.metrics.classification.low_margin import LEAST_LOGIT, expected_loss
from bitwright.metrics.evidence import Evidence, says
from bitwright.records import Array, Batch, Score, Tensors

_LONGEST = 30  # tokens in an answer, as in BERT's recipe for SQuAD (Devlin et al. 2019)
_RIVALS = 8  # spans kept of each decision. By hand: it bounds the time
_ARTICLES = ("a", "an", "the")  # which SQuAD's own score leaves out (Rajpurkar et al. 2016)


class _Answer(NamedTuple):
    wanted: Floats  # [rivals]: the float model's log probabilities of its best spans, and of the choice
    found: Floats  # the candidate's, of the same spans
    f1: tuple[float, float] | None  # both models', against the sample's own answers


def _named(evidence: Evidence, word: str) -> str | None:
    return next((name for name in evidence.floats if says(name, word)), None)


def finds_answers(evidence: Evidence) -> bool:
    """Whether the model scores each token as an answer's start and as its end."""
    names = [_named(evidence, "start_logit"), _named(evidence, "end_logit")]
    if evidence.tokens is None:
        return False
    shape = evidence.batches[0].inputs[evidence.tokens].shape
    return all(name is not None and evidence.floats[name].shape == shape for name in names)


def _context(ids: Array, real: Array) -> Array:
    """[positions]: the tokens between the last two separators, or all real ones if there is no pair."""
    places = np.flatnonzero(real)
    separators = places[ids[places] == ids[places[-1:]]]
    if len(separators) < 2 or separators[-1] - separators[-2] < 2:
        return real
    every = np.arange(len(ids))
    return np.asarray((every > separators[-2]) & (every < separators[-1]))


def _spans(ids: Array, real: Array) -> tuple[Array, Array]:
    """[spans] each: the first and last token of every answer. The first token alone says there is none."""
    inside = _context(ids, real)
    first = np.repeat(np.flatnonzero(inside), _LONGEST + 1)
    last = first + np.tile(np.arange(_LONGEST + 1), inside.sum())
    allowed = np.isin(last, np.flatnonzero(inside))
    none = np.flatnonzero(real)[:1] if not inside[real.argmax()] else np.zeros(0, int)
    return np.append(first[allowed], none), np.append(last[allowed], none)


def _words(text: str) -> Counter[str]:
    spaced = "".join(" " if unicodedata.category(char)[0] in "PS" else char for char in text.casefold())
    return Counter(word for word in spaced.split() if word not in _ARTICLES)


def word_f1(found: str, answers: str) -> float:
    """The best overlap in words with one of the answers, which are a line each. No line means no answer."""
    best = 0.0
    own = _words(found)
    for truth in map(_words, answers.split("\n")):
        total = own.total() + truth.total()
        best = max(best, 2 * (own & truth).total() / total if total else 1.0)
    return best


class AnswerMetric(Metric):
    name = "answers"
    averages_wide_outputs = True
    counts_decisions = True
    description = (
        "the float model's probability of the chosen answer, lost: the exact match to expect to lose"
    )
    gain = TEMPERATURE

    def __init__(self, evidence: Evidence) -> None:
        self.outputs = (str(_named(evidence, "start_logit")), str(_named(evidence, "end_logit")))
        self._tokens = str(evidence.tokens)
        source = evidence.data_options.tokenizer
        label = evidence.batches[0].label
        has_answers = source is not None and label is not None and label.dtype.kind == "U"
        self._tokenizer = Tokenizer(source) if has_answers else None

    def _real(self, batch: Batch) -> Array:
        shape = batch.inputs[self._tokens].shape
        mask = batch.mask_of(shape)
        return np.ones(shape, bool) if mask is None else mask

    def digest(self, batch: Batch, outputs: Tensors) -> Floats:
        """[2, samples, positions]: the logits of starts and of ends."""
        logits = np.stack([outputs[name] for name in self.outputs]).astype(np.float64)
        return checked(np.where(self._real(batch), np.maximum(logits, LEAST_LOGIT), LEAST_LOGIT))

    def distance(self, batch: Batch, digest: Floats, outputs: Tensors) -> float:
        wanted = log_softmax(digest / TEMPERATURE, axis=-1)
        found = log_softmax(self.digest(batch, outputs) / TEMPERATURE, axis=-1)
        return divergence(wanted, found)

    def observe(self, batch: Batch, digest: Floats, outputs: Tensors) -> list[_Answer]:
        candidate = self.digest(batch, outputs)
        labelled = batch.label is not None and batch.label.dtype.kind == "U"
        answers = []
        for row, (ids, real) in enumerate(zip(batch.inputs[self._tokens], self._real(batch), strict=True)):
            if not real.any():
                continue
            first, last = _spans(ids, real)
            wanted = digest[0, row, first] + digest[1, row, last]
            found = candidate[0, row, first] + candidate[1, row, last]
            rivals = np.argsort(-wanted, kind="stable")[:_RIVALS]
            chosen = found.argmax()
            if chosen not in rivals:
                rivals[-1] = chosen
            f1 = None
            if self._tokenizer and batch.label is not None and labelled:
                texts = [ids[first[span] : last[span] + 1].tolist() for span in (rivals[0], chosen)]
                before, after = (word_f1(self._tokenizer.decode(text), batch.label[row]) for text in texts)
                f1 = before, after
            answers.append(_Answer(_log_chances(wanted, rivals), _log_chances(found, rivals), f1))
        return answers

    def score(self, observed: Sequence[list[_Answer]], samples: int) -> Score:
        answers = [answer for batch in observed for answer in batch]
        wanted = np.array([answer.wanted for answer in answers])
        found = np.array([answer.found for answer in answers])
        drop, error, groups, slack = expected_loss(wanted, found, np.arange(len(answers)), np.zeros((0, 2)))
        chosen = found.argmax(axis=1)
        kept = np.exp(wanted[np.arange(len(chosen)), chosen]).sum() / np.exp(wanted[:, 0]).sum()
        details = {"agreement": (chosen == 0).mean(), "counted_drop": 100 * (1 - kept)}
        overlaps = [answer.f1 for answer in answers if answer.f1]
        if overlaps:
            details["float_f1"], details["f1"] = np.mean(overlaps, axis=0)
        return bounded(drop, error, groups, samples, details, slack)


def _log_chances(scores: Floats, rivals: Array) -> Floats:
    """[_RIVALS], from all spans' scores. A short text has fewer spans, and the rest cannot win."""
    chances = scores[rivals] - logsumexp(scores)
    return np.pad(chances, (0, _RIVALS - len(rivals)), constant_values=LEAST_LOGIT)
