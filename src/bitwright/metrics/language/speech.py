"""What Whisper gives beside its words, each in a few tokens that a mean over all of them would hide."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import log_softmax, softmax

from bitwright.metrics.base import UNSEEN, Floats, Metric, bounded, checked, ratio
from bitwright.metrics.classification.low_margin import expected_changes
from bitwright.metrics.evidence import Evidence
from bitwright.metrics.language.generation import GenerationMetric
from bitwright.metrics.language.word_times import WordTimesMetric, has_word_times
from bitwright.records import Array, Batch, Score, Tensors
from bitwright.records.generation import TOKENS, Rules

_RIVALS = 8  # languages that are followed for each clip. By hand
_NO_SPEECH = 0.6  # Whisper's own default: over this probability, a clip has no speech
_COLLAR = 10  # steps of 0.02 seconds: the usual tolerance in scoring times


def generation_metrics(evidence: Evidence) -> list[Metric]:
    """The generation metric, and one more for each other thing that the model's callers read."""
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


def _divergences(wanted: Array, found: Array) -> Floats:
    """[rows]: KL, from log probabilities, [rows, choices]."""
    return np.asarray((np.exp(wanted) * (wanted - found)).sum(axis=-1), np.float64)


def _unseen_changes(wanted: Floats, found: Floats) -> float:
    """The changes to allow for among calls closer than any that was seen, given logits, [clips, rivals].

    At 90%, up to UNSEEN such calls may be expected. If their margins are spread evenly below the least that
    was seen, each changes with a chance of at most the mean noise over that margin.
    """
    margins = wanted[:, 0] - wanted[:, 1]
    noise = np.abs(found[:, 0] - found[:, 1] - margins).mean()
    return float(UNSEEN * noise / max(margins.min(), 1e-9))


class LanguageMetric(Metric):
    """A clip whose language changes loses its whole text. Few do, so their share is estimated from logits.

    Its one detail, `languages_changed`, is the fraction that was counted.
    """

    name = "language"
    counts_decisions = True
    description = "the share of clips whose detected language changes"
    outputs = ("logits",)
    power = 1
    gain = 0.4

    def __init__(self, rules: Rules) -> None:
        self._rules = rules

    def _log_probabilities(self, outputs: Tensors) -> Floats:
        """[samples, languages]. The language is the first token that the decoder predicts."""
        logits = checked(outputs["logits"][:, 0, self._rules.languages])
        return np.asarray(log_softmax(logits.astype(np.float64), axis=-1))

    def _has_speech(self, outputs: Tensors) -> Array:
        """[samples]. Silence has no language to keep."""
        first_logits = outputs["logits"][:, 0]
        if self._rules.no_timestamps is None:
            return np.ones(len(first_logits), bool)
        no_speech = softmax(first_logits, axis=-1)[:, self._rules.no_timestamps - 1]
        return np.asarray(no_speech <= _NO_SPEECH)

    def digest(self, batch: Batch, outputs: Tensors) -> tuple[Floats, Array]:
        return self._log_probabilities(outputs), self._has_speech(outputs)

    def distance(self, batch: Batch, digest: tuple[Floats, Array], outputs: Tensors) -> float:
        wanted, has_speech = digest
        return float((_divergences(wanted, self._log_probabilities(outputs)) * has_speech).mean())

    def observe(self, batch: Batch, digest: tuple[Floats, Array], outputs: Tensors) -> Floats:
        """[2, clips with speech, languages]: the float model's log probabilities, and the candidate's."""
        wanted, has_speech = digest
        return np.stack([wanted[has_speech], self._log_probabilities(outputs)[has_speech]])

    def score(self, observed: Sequence[Floats], samples: int) -> Score:
        wanted, found = np.concatenate(observed, axis=1)
        clips = len(wanted)
        if not clips:
            return Score(0.0, math.inf, 0)
        changed = wanted.argmax(axis=-1) != found.argmax(axis=-1)
        rivals = np.argsort(-wanted, axis=-1)[:, :_RIVALS]
        wanted = np.take_along_axis(wanted, rivals, axis=-1)
        found = np.take_along_axis(found, rivals, axis=-1)
        chances, slack = expected_changes(wanted, found)
        slack = min(slack, _unseen_changes(wanted, found))
        is_unexplained = changed & (found.argmax(axis=-1) == 0)  # it went to none of the rivals
        drop, error, groups = ratio(np.maximum(chances, is_unexplained), np.ones(clips))
        return bounded(drop, error, groups, clips, {"languages_changed": changed.mean()}, slack / clips)


class TimestampsMetric(Metric):
    """The generation metric's measure, for the choice among times wherever the float model writes one.

    Its details are `timestamps`, a count, and `timestamps_moved`, the fraction that move by over 0.2 seconds.
    """

    name = "timestamps"
    description = "exp(KL) - 1 over the timestamps that the float model writes"
    outputs = ("logits",)

    def __init__(self, rules: Rules) -> None:
        assert rules.no_timestamps is not None
        self._rules = rules
        self._first = rules.no_timestamps + 1

    def _log_probabilities(self, batch: Batch, outputs: Tensors) -> tuple[Array, Array]:
        """[timestamps, times], with the sample that each timestamp is of."""
        assert batch.mask is not None
        comes_next = self._rules.is_timestamp(batch.inputs[TOKENS][:, 1:]) & batch.mask[:, 1:]
        samples, positions = np.nonzero(comes_next)
        logits = checked(outputs["logits"][samples, positions, self._first :]).astype(np.float32)
        return log_softmax(logits, axis=-1) if len(logits) else logits, samples

    def digest(self, batch: Batch, outputs: Tensors) -> Array:
        return self._log_probabilities(batch, outputs)[0]

    def distance(self, batch: Batch, digest: Array, outputs: Tensors) -> float:
        found, _ = self._log_probabilities(batch, outputs)
        return float(_divergences(digest, found).mean()) if len(digest) else 0.0

    def observe(self, batch: Batch, digest: Any, outputs: Tensors) -> Floats:
        """[clips with timestamps, 3]: the sum of their KL, their number, and how many move."""
        found, samples = self._log_probabilities(batch, outputs)
        moved = np.abs(digest.argmax(axis=-1) - found.argmax(axis=-1)) > _COLLAR
        columns = _divergences(digest, found), np.ones(len(found)), moved
        table = np.stack([np.bincount(samples, column, batch.size) for column in columns], axis=1)
        return np.asarray(table[table[:, 1] > 0], np.float64)

    def score(self, observed: Sequence[Floats], samples: int) -> Score:
        table = np.concatenate(observed)
        if not len(table):
            return Score(0.0, math.inf, 0)
        divergences, counts, moved = table.T
        divergence, error, groups = ratio(divergences, counts)
        rise = math.expm1(min(divergence, 500))
        details = {"timestamps": counts.sum(), "timestamps_moved": moved.sum() / counts.sum()}
        return bounded(rise, (1 + rise) * error, groups, len(table), details)
