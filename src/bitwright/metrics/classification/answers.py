"""Question answering by extraction: the float model's probability of the chosen span, lost.

An answer is right only if both of its ends are, so the decision is among whole spans.
"""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

from bitwright.data.text.tokenizer import Tokenizer
from bitwright.metrics.arrays import Flags, Floats, require_finite
from bitwright.metrics.base import Metric
from bitwright.metrics.bounds import bounded_score
from bitwright.metrics.classification.low_margin import counted_loss, expected_loss
from bitwright.metrics.classification.probabilities import LEAST_LOGIT, TEMPERATURE, mean_divergence, softened
from bitwright.metrics.evidence import SPAN_WORDS, Evidence, mentions
from bitwright.metrics.punctuation import without_punctuation
from bitwright.records import Array, Batch, Score, Tensors

_LONGEST = 30  # tokens in an answer, as in BERT's recipe for SQuAD (Devlin et al. 2019)
_RIVALS = 8  # spans kept of each decision. By hand: it bounds the time
_ARTICLES = ("a", "an", "the")  # which SQuAD's own score leaves out (Rajpurkar et al. 2016)


class _Answer(NamedTuple):
    baseline: (
        Floats  # [rivals]: log probabilities of the float model's best spans, and the candidate's choice
    )
    candidate: Floats  # the candidate's, of the same spans
    f1: tuple[float, float] | None  # both models', against the sample's own answers


def _span_outputs(evidence: Evidence) -> tuple[str, ...]:
    """Name the output that scores starts and the one that scores ends, as far as the model has them."""
    names = []
    for word in SPAN_WORDS:
        names += [name for name in evidence.floats if mentions(name, word)][:1]
    return tuple(names)


def finds_answers(evidence: Evidence) -> bool:
    """Tell whether the model scores each token as an answer's start and as its end."""
    names = _span_outputs(evidence)
    if evidence.tokens is None or len(names) < 2:
        return False
    shape = evidence.batches[0].inputs[evidence.tokens].shape
    return all(evidence.floats[name].shape == shape for name in names)


def _passage(ids: Array, real: Flags) -> Flags:
    """Flag the [positions] between the last two separators, or all real ones if the text is not a pair."""
    places = np.flatnonzero(real)
    separator = ids[places[-1]]
    separators = places[ids[places] == separator]
    if len(separators) < 2 or separators[-1] - separators[-2] < 2:
        return real
    positions = np.arange(len(ids))
    return np.asarray((positions > separators[-2]) & (positions < separators[-1]))


def _spans(ids: Array, real: Flags) -> tuple[Array, Array]:
    """List the first and the last position of every possible answer, as [spans] each."""
    in_passage = _passage(ids, real)
    positions = np.flatnonzero(in_passage)
    starts = np.repeat(positions, _LONGEST + 1)
    ends = starts + np.tile(np.arange(_LONGEST + 1), len(positions))
    fits = np.isin(ends, positions)
    starts = starts[fits]
    ends = ends[fits]
    first_token = real.argmax()
    if in_passage[first_token]:
        return starts, ends
    # The span of the first token alone says that there is no answer.
    return np.append(starts, first_token), np.append(ends, first_token)


def _log_probabilities(scores: Floats, rivals: Array) -> Floats:
    """Normalize the scores of all [spans], and pick [_RIVALS]. Those that a short text lacks cannot win."""
    log_p = scores[rivals] - logsumexp(scores)
    return np.pad(log_p, (0, _RIVALS - len(rivals)), constant_values=LEAST_LOGIT)


def _words(text: str) -> Counter[str]:
    words = without_punctuation(text.casefold()).split()
    return Counter(word for word in words if word not in _ARTICLES)


def word_f1(answer: str, right_answers: str) -> float:
    """Score an answer by its best overlap in words with one of the right answers, from 0 to 1.

    Args:
        answer: What the model picked.
        right_answers: One on each line. An empty text means that the question has no answer.
    """
    words = _words(answer)
    best = 0.0
    for line in right_answers.split("\n"):
        right_words = _words(line)
        total = words.total() + right_words.total()
        if not total:
            return 1.0
        best = max(best, 2 * (words & right_words).total() / total)
    return best


def _right_answers(batch: Batch) -> Array | None:
    if batch.label is not None and batch.label.dtype.kind == "U":
        return batch.label
    return None


class AnswerMetric(Metric[Floats, list[_Answer]]):
    """Compares the spans that the two models pick, for a model that `finds_answers`."""

    name = "answers"
    description = (
        "the float model's probability of the chosen answer, lost: the exact match to expect to lose"
    )
    gain = TEMPERATURE
    counts_decisions = True

    def __init__(self, evidence: Evidence) -> None:
        self.outputs = _span_outputs(evidence)
        self._token_input = str(evidence.tokens)
        self._tokenizer = None
        source = evidence.data_options.tokenizer
        if source is not None and _right_answers(evidence.batches[0]) is not None:
            self._tokenizer = Tokenizer(source)

    def _real_tokens(self, batch: Batch) -> Flags:
        shape = batch.inputs[self._token_input].shape
        mask = batch.mask_of(shape)
        return np.ones(shape, bool) if mask is None else mask

    def digest(self, batch: Batch, outputs: Tensors) -> Floats:
        """Keep the logits of starts and of ends, [2, samples, positions]."""
        logits = np.stack([outputs[name] for name in self.outputs]).astype(np.float64)
        logits = np.maximum(logits, LEAST_LOGIT)
        return require_finite(np.where(self._real_tokens(batch), logits, LEAST_LOGIT))

    def distance(self, batch: Batch, digest: Floats, outputs: Tensors) -> float:
        return mean_divergence(softened(digest), softened(self.digest(batch, outputs)))

    def observe(self, batch: Batch, digest: Floats, outputs: Tensors) -> list[_Answer]:
        logits = self.digest(batch, outputs)
        texts = zip(batch.inputs[self._token_input], self._real_tokens(batch), strict=True)
        right_answers = _right_answers(batch)
        answers = []
        for row, (ids, real) in enumerate(texts):
            if not real.any():
                continue
            starts, ends = _spans(ids, real)
            baseline = digest[0, row, starts] + digest[1, row, ends]
            candidate = logits[0, row, starts] + logits[1, row, ends]
            rivals = np.argsort(-baseline, kind="stable")[:_RIVALS]
            chosen = candidate.argmax()
            if chosen not in rivals:
                rivals[-1] = chosen

            f1 = None
            if self._tokenizer and right_answers is not None:
                best = rivals[0]
                float_text = self._tokenizer.decode(ids[starts[best] : ends[best] + 1].tolist())
                text = self._tokenizer.decode(ids[starts[chosen] : ends[chosen] + 1].tolist())
                f1 = (word_f1(float_text, right_answers[row]), word_f1(text, right_answers[row]))
            answer = _Answer(_log_probabilities(baseline, rivals), _log_probabilities(candidate, rivals), f1)
            answers.append(answer)
        return answers

    def score(self, observed: Sequence[list[_Answer]], samples: int) -> Score:
        answers = list(itertools.chain.from_iterable(observed))
        baseline = np.array([answer.baseline for answer in answers])
        candidate = np.array([answer.candidate for answer in answers])
        estimate, slack = expected_loss(baseline, candidate, np.arange(len(answers)), np.zeros((0, 2)))
        details = {
            "agreement": (candidate.argmax(axis=1) == 0).mean(),
            "counted_drop": 100 * counted_loss(baseline, candidate),
        }
        f1_scores = [answer.f1 for answer in answers if answer.f1]
        if f1_scores:
            details["float_f1"], details["f1"] = np.mean(f1_scores, axis=0)
        return bounded_score(estimate, samples, details, slack)
