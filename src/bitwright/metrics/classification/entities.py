"""Named entities: the F1 score of whole spans lost, with the float model's spans as the truth."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bitwright.metrics.arrays import Floats, real_positions, require_finite
from bitwright.metrics.base import Metric
from bitwright.metrics.bounds import Estimate, bounded_score, jackknife_ratio
from bitwright.metrics.classification.labels import as_classes, label_numbers
from bitwright.metrics.classification.low_margin import FAR_JITTERS, jitter_for, margin_growth
from bitwright.metrics.classification.probabilities import (
    is_probability,
    log_probabilities,
    mean_divergence,
    softened,
)
from bitwright.metrics.evidence import CLASS_WORDS, Evidence
from bitwright.records import Array, Batch, Score, Tensors
from bitwright.support.errors import InputError

_TAG = re.compile(r"(?P<mark>[BIESLU])(?:[-_](?P<kind>.+))?")  # IOB, BIOES and BILOU
_MOST_BARE_TAGS = 5  # tags without a kind are believed only among so few: the five of BIOES
_DRAWS = 48  # of jitter. By simulation: the estimate's noise against its time
_WIDEST_JITTER = 0.75  # in logits. By simulation: a wider one biases the estimate
_OUTSIDE = 0  # the kind of a token that is in no entity


def names_entities(names: Sequence[str]) -> bool:
    """Tell whether most class names are tags that begin or continue entities, such as B-PER."""
    marks = []
    for name in names:
        tag = _TAG.fullmatch(name)
        if tag and (tag["kind"] or len(names) <= _MOST_BARE_TAGS):
            marks.append(tag["mark"])
    return 2 * len(marks) >= len(names) and ("B" in marks or "I" in marks)


class _TagScheme:
    """Finds entities in sequences of tags, as conlleval does.

    Its methods take the tags of all texts end to end, [tokens], with the text that each is in, `owner`.
    """

    def __init__(self, names: Sequence[str]) -> None:
        self.size = len(names)
        self._kinds = np.full(self.size, _OUTSIDE)
        self._opens = np.zeros(self.size, bool)
        self._closes = np.zeros(self.size, bool)
        kind_numbers: dict[str, int] = {}
        for number, name in enumerate(names):
            tag = _TAG.fullmatch(name)
            if tag:
                self._kinds[number] = kind_numbers.setdefault(tag["kind"] or "_", number + 1)
                self._opens[number] = tag["mark"] in "BSU"
                self._closes[number] = tag["mark"] in "ESLU"

    def entities(self, tags: Array, owner: Array) -> Array:
        """Give [tokens]: at an entity's last token, a number for its kind and its start; elsewhere 0."""
        kinds = self._kinds[tags]
        is_border = (np.diff(kinds) != 0) | (np.diff(owner) != 0)  # between each token and the next
        is_border |= self._opens[tags[1:]] | self._closes[tags[:-1]]
        is_first = np.append(True, is_border)
        is_last = np.append(is_border, True)
        starts = np.maximum.accumulate(np.where(is_first, np.arange(len(tags)), 0))
        return np.where(is_last & (kinds != _OUTSIDE), starts * (self.size + 1) + kinds, 0)

    def counts(self, truth: Array, tags: Array, owner: Array) -> Array:
        """Count the entities that end at each token, [2, tokens]: those that only one side has, and all."""
        true_entities = self.entities(truth, owner)
        entities = self.entities(tags, owner)
        ending = (true_entities > 0).astype(np.float64) + (entities > 0).astype(np.float64)
        unmatched = np.where(true_entities != entities, ending, 0.0)
        return np.stack([unmatched, ending])

    def f1(self, truth: Array, tags: Array, owner: Array) -> float:
        unmatched, total = self.counts(truth, tags, owner).sum(1)
        return float(1 - unmatched / max(total, 1))


class _Tokens(NamedTuple):
    baseline: Array  # [tokens, tags]: log probabilities
    candidate: Array
    ids: Array  # [tokens]: of the sample that each is in
    label: Floats  # [tokens], as `label_numbers` gives them


class EntitiesMetric(Metric[Floats, _Tokens]):
    """Compares the entities that the two models' tags spell.

    Raises:
        InputError: If the tags have no names that say how entities begin and continue.
    """

    name = "entities"
    description = "the F1 score of whole entities lost, with the float model's as the truth"
    power = 1
    gain = 1.5
    counts_decisions = True

    def __init__(self, evidence: Evidence) -> None:
        output = evidence.pick("entities", (3,), *CLASS_WORDS)
        names = evidence.class_names
        if len(names) != evidence.floats[output].shape[-1] or not names_entities(names):
            raise InputError(
                "The entities metric needs the name of each tag, such as O, B-PER and I-PER. Put them under "
                "id2label in a config.json beside the model, or pass class_names; or use --metric class."
            )
        self.outputs = (output,)
        self._are_probabilities = all(map(is_probability, evidence.all_of(output)))
        self._scheme = _TagScheme(names)

    def digest(self, batch: Batch, outputs: Tensors) -> Floats:
        """Keep the log probabilities of the tokens that are not padding, [tokens, tags]."""
        scores = outputs[self.outputs[0]]
        return log_probabilities(scores[real_positions(batch, scores.shape)], self._are_probabilities)

    def distance(self, batch: Batch, digest: Floats, outputs: Tensors) -> float:
        return mean_divergence(softened(digest), softened(self.digest(batch, outputs)))

    def observe(self, batch: Batch, digest: Floats, outputs: Tensors) -> _Tokens:
        real = real_positions(batch, outputs[self.outputs[0]].shape)
        rows, _ = np.nonzero(real)
        return _Tokens(
            baseline=digest.astype(np.float32),
            candidate=require_finite(self.digest(batch, outputs)).astype(np.float32),
            ids=batch.ids[rows % batch.size],
            label=label_numbers(batch.label, real.size, self._scheme.size)[real.reshape(-1)],
        )

    def score(self, observed: Sequence[_Tokens], samples: int) -> Score:
        baseline, candidate, ids, label = map(np.concatenate, zip(*observed, strict=True))
        starts_text = np.diff(ids, prepend=ids[:1]) != 0
        owner = np.cumsum(starts_text)
        float_tags = baseline.argmax(-1)
        tags = candidate.argmax(-1)
        entities = int(np.count_nonzero(self._scheme.entities(float_tags, owner)))
        if not entities:
            raise InputError(
                "The float model finds no entity in the data, so there are none to keep. Give text that has "
                "some, with its capitals if the model is cased."
            )

        estimate, unseen = self._smoothed_drop(baseline, candidate, owner)
        details = {
            "counted_drop": 100 * (1 - self._scheme.f1(float_tags, tags, owner)),
            "entities": float(entities),
            "agreement": (float_tags == tags).mean(),
        }
        truth, notes = as_classes(label, self._scheme.size)
        known = truth >= 0
        if known.any():
            details["float_f1"] = self._scheme.f1(truth[known], float_tags[known], owner[known])
            details["f1"] = self._scheme.f1(truth[known], tags[known], owner[known])
        return bounded_score(estimate, samples, details, unseen / entities, notes)

    def _smoothed_drop(self, baseline: Array, candidate: Array, owner: Array) -> tuple[Estimate, float]:
        """Give both models' logits the same jitter, many times over, as `low_margin` explains.

        Returns:
            The share of F1 that is lost, and the entities that one more low-margin token could cost.
        """
        best_two = np.argsort(-baseline, axis=-1)[:, :2]
        before = -np.diff(np.take_along_axis(baseline, best_two, -1))[:, 0]
        after = -np.diff(np.take_along_axis(candidate, best_two, -1))[:, 0]
        jitter = min(jitter_for(before), _WIDEST_JITTER)
        low_margin = np.flatnonzero(np.minimum(before, after) < FAR_JITTERS * jitter)
        float_logits = baseline[low_margin]
        logits = candidate[low_margin] / margin_growth(before, after)

        float_tags = baseline.argmax(-1)
        tags = candidate.argmax(-1)
        rng = np.random.default_rng(0)
        counts = np.zeros((2, len(owner)))
        for _ in range(_DRAWS):
            shake = rng.normal(0, jitter / math.sqrt(2), logits.shape)
            float_tags[low_margin] = (float_logits + shake).argmax(-1)
            tags[low_margin] = (logits + shake).argmax(-1)
            counts += self._scheme.counts(float_tags, tags, owner)
        unmatched, total = counts
        estimate = jackknife_ratio(np.bincount(owner, unmatched), np.bincount(owner, total))
        worst_noise = float(np.abs(after - before).max())
        return estimate, 0.5 * min(worst_noise / jitter, 1)
