"""What Whisper gives beside its words, each in a few tokens that a mean over all of them would hide."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import log_softmax, softmax

from bitwright.metrics.arrays import Flags, Floats, require_finite
from bitwright.metrics.base import Metric
from bitwright.metrics.bounds import UNSEEN, bounded_score, jackknife_ratio
from bitwright.metrics.classification.low_margin import expected_changes
from bitwright.metrics.classification.probabilities import divergences
from bitwright.metrics.evidence import Evidence
from bitwright.metrics.language.generation import GenerationMetric
from bitwright.metrics.language.perplexity import perplexity_rise
from bitwright.metrics.language.word_times import WordTimesMetric, has_word_times
from bitwright.records import Array, Batch, Score, Tensors
from bitwright.records.generation import TOKENS, Rules

_RIVALS = 8  # languages that are followed for each clip. By hand
_NO_SPEECH = 0.6  # Whisper's own default: over this probability, a clip has no speech
_COLLAR = 10  # steps of 0.02 seconds: the usual tolerance in scoring times


def generation_metrics(evidence: Evidence) -> list[Metric]:
    """Fit the generation metric, and one more for each other thing that the model's callers read."""
    words = GenerationMetric(evidence)
    rules = words.rules
    metrics: list[Metric] = [words]
    if rules.detects_language and len(rules.languages) > 1:
        metrics.append(LanguageMetric(rules))
    if rules.has_timestamps(evidence.floats["logits"].shape[-1]):
        metrics.append(TimestampsMetric(rules))
    if has_word_times(evidence):
        metrics.append(WordTimesMetric(evidence, rules))
    return metrics


def _unseen_changes(baseline: Floats, candidate: Floats) -> float:
    """Allow for changes among clips with a lower margin than any that was seen, given [clips, rivals].

    At 90%, up to UNSEEN such clips may be expected. If their margins are spread evenly below the least that
    was seen, each changes with a chance of at most the mean noise over that margin.
    """
    margins = baseline[:, 0] - baseline[:, 1]
    noise = np.abs(candidate[:, 0] - candidate[:, 1] - margins).mean()
    return float(UNSEEN * noise / max(margins.min(), 1e-9))


class _Languages(NamedTuple):
    log_p: Floats  # [samples, languages]
    has_speech: Flags  # [samples]. Silence has no language to keep


class LanguageMetric(Metric[_Languages, Floats]):
    """A clip whose language changes loses its whole text. Few do, so their share is estimated from logits.

    Its one detail, `languages_changed`, is the fraction that was counted.
    """

    name = "language"
    description = "the share of clips whose detected language changes"
    outputs = ("logits",)
    power = 1
    gain = 0.4
    counts_decisions = True

    def __init__(self, rules: Rules) -> None:
        self._rules = rules

    def _log_probabilities(self, outputs: Tensors) -> Floats:
        """Give [samples, languages]. The language is the first token that the decoder predicts."""
        logits = require_finite(outputs["logits"][:, 0, self._rules.languages])
        return np.asarray(log_softmax(logits.astype(np.float64), axis=-1))

    def _has_speech(self, outputs: Tensors) -> Flags:
        first_logits = outputs["logits"][:, 0]
        if self._rules.no_timestamps is None:
            return np.ones(len(first_logits), bool)
        no_speech_token = self._rules.no_timestamps - 1
        no_speech = softmax(first_logits, axis=-1)[:, no_speech_token]
        return np.asarray(no_speech <= _NO_SPEECH)

    def digest(self, batch: Batch, outputs: Tensors) -> _Languages:
        return _Languages(self._log_probabilities(outputs), self._has_speech(outputs))

    def distance(self, batch: Batch, digest: _Languages, outputs: Tensors) -> float:
        by_clip = divergences(digest.log_p, self._log_probabilities(outputs))
        return float((by_clip * digest.has_speech).mean())

    def observe(self, batch: Batch, digest: _Languages, outputs: Tensors) -> Floats:
        """Return both models' log probabilities, [2, clips with speech, languages]."""
        candidate = self._log_probabilities(outputs)
        return np.stack([digest.log_p[digest.has_speech], candidate[digest.has_speech]])

    def score(self, observed: Sequence[Floats], samples: int) -> Score:
        baseline, candidate = np.concatenate(observed, axis=1)
        clips = len(baseline)
        if not clips:
            return Score(0.0, math.inf, 0)
        changed = baseline.argmax(axis=-1) != candidate.argmax(axis=-1)
        rivals = np.argsort(-baseline, axis=-1)[:, :_RIVALS]
        baseline = np.take_along_axis(baseline, rivals, axis=-1)
        candidate = np.take_along_axis(candidate, rivals, axis=-1)

        chances, slack = expected_changes(baseline, candidate)
        slack = min(slack, _unseen_changes(baseline, candidate))
        is_unexplained = changed & (candidate.argmax(axis=-1) == 0)  # it went to none of the rivals
        estimate = jackknife_ratio(np.where(is_unexplained, 1.0, chances), np.ones(clips))
        return bounded_score(estimate, clips, {"languages_changed": changed.mean()}, slack / clips)


class TimestampsMetric(Metric[Array, Floats]):
    """Applies the generation metric's measure to the choice among times, wherever the float model writes one.

    Its details are `timestamps`, a count, and `timestamps_moved`, the fraction that move by over 0.2 seconds.
    """

    name = "timestamps"
    description = "exp(KL) - 1 over the timestamps that the float model writes"
    outputs = ("logits",)

    def __init__(self, rules: Rules) -> None:
        assert rules.no_timestamps is not None
        self._rules = rules
        self._first_timestamp = rules.no_timestamps + 1

    def _log_probabilities(self, batch: Batch, outputs: Tensors) -> tuple[Array, Array]:
        """Give [timestamps, times], and the sample that each timestamp belongs to, [timestamps]."""
        assert batch.mask is not None
        comes_next = self._rules.is_timestamp(batch.inputs[TOKENS][:, 1:]) & batch.mask[:, 1:]
        owner, positions = np.nonzero(comes_next)
        logits = outputs["logits"][owner, positions, self._first_timestamp :]
        logits = require_finite(logits).astype(np.float32)
        if not len(logits):
            return logits, owner
        return log_softmax(logits, axis=-1), owner

    def digest(self, batch: Batch, outputs: Tensors) -> Array:
        log_p, _ = self._log_probabilities(batch, outputs)
        return log_p

    def distance(self, batch: Batch, digest: Array, outputs: Tensors) -> float:
        candidate, _ = self._log_probabilities(batch, outputs)
        if not len(digest):
            return 0.0
        return float(divergences(digest, candidate).mean())

    def observe(self, batch: Batch, digest: Array, outputs: Tensors) -> Floats:
        """Return [clips with timestamps, 3]: the sum of their KL, their number, and how many move."""
        candidate, owner = self._log_probabilities(batch, outputs)
        moved = np.abs(digest.argmax(axis=-1) - candidate.argmax(axis=-1)) > _COLLAR
        columns = (divergences(digest, candidate), np.ones(len(candidate)), moved)
        table = np.stack([np.bincount(owner, column, batch.size) for column in columns], axis=1)
        has_timestamps = table[:, 1] > 0
        return np.asarray(table[has_timestamps], np.float64)

    def score(self, observed: Sequence[Floats], samples: int) -> Score:
        table = np.concatenate(observed)
        if not len(table):
            return Score(0.0, math.inf, 0)
        divergence_sums, counts, moved = table.T
        estimate = perplexity_rise(jackknife_ratio(divergence_sums, counts))
        details = {"timestamps": counts.sum(), "timestamps_moved": moved.sum() / counts.sum()}
        return bounded_score(estimate, len(table), details)
