"""Classifiers: the float model's probability of the chosen class, lost."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bitwright.metrics.arrays import Floats, require_finite
from bitwright.metrics.base import Metric
from bitwright.metrics.bounds import bounded_score
from bitwright.metrics.classification.grids import ALL_COLUMNS, ClassGrid, Grid
from bitwright.metrics.classification.labels import as_classes, label_numbers
from bitwright.metrics.classification.low_margin import counted_loss, expected_loss
from bitwright.metrics.classification.probabilities import (
    LEAST_LOGIT,
    TEMPERATURE,
    joined_classes,
    mean_divergence,
    softened,
)
from bitwright.metrics.evidence import CLASS_WORDS, SPAN_WORDS, Evidence, mentions
from bitwright.records import Array, Batch, Score, Tensors

_RIVALS = 8  # classes kept of a decision. By hand: it bounds time and memory
_MOST_PIXELS = 1024  # decisions kept of an image. By hand: it bounds time and memory
_SUSPICIOUS_SAMPLES = 16  # so many samples that all get one class are warned of. By hand


class Decisions(NamedTuple):
    """Both models' decisions in one output, for one batch or for several joined."""

    # [decisions, rivals]: log probabilities of the float model's best classes, and of the candidate's choice
    baseline: Floats
    candidate: Floats  # the candidate's, of the same classes
    owner: Array  # [decisions]: the sample that each belongs to, counted from 0
    chosen: Array  # [decisions, 2]: the float model's class, and the candidate's
    label: Floats  # [decisions], as `label_numbers` gives them
    ids: Array  # [samples]
    classes: int
    is_stress: bool  # some are made on stress samples


class _Rows(NamedTuple):
    """The decisions of an output that count."""

    log_p: Floats  # [decisions, classes]
    places: Array  # [decisions]: flat indices among all the output's decisions
    total: int  # the number of those


class ClassMetric(Metric[list[Floats], list[Decisions]]):
    """Compares the decisions of one output, or of the two that score the ends of a span.

    Digests and observations have one item for each of those outputs.
    """

    name = "class"
    description = "the float model's probability of the chosen class, lost: the accuracy drop to expect"
    gain = TEMPERATURE / 2  # for two classes whose margins are spread evenly
    counts_decisions = True

    def __init__(self, evidence: Evidence) -> None:
        span_ends = tuple(name for name in evidence.floats if mentions(name, *SPAN_WORDS))
        self.outputs = span_ends or (evidence.pick("class", range(6), *CLASS_WORDS),)
        first = self.outputs[0]
        columns = joined_classes(evidence, first) or ALL_COLUMNS
        self.grids = [ClassGrid(name, evidence, columns) for name in self.outputs]
        if columns != ALL_COLUMNS:
            width = evidence.floats[first].shape[1]
            self.unread = {first: np.delete(np.arange(width), columns)}
        elif evidence.spec(first).last_op == "Concat" and not self.grids[0].are_probabilities:
            self.unread = {first: None}  # which of the joined heads holds the classes is not known
        # Tokens and pixels bring enough low-margin decisions by themselves.
        self.learns_from_float = evidence.floats[first].ndim < 3
        self._best_two: dict[int, Floats] = {}  # by a sample's id: its best log probabilities, [outputs, 2]

    def learn_from_float(self, batch: Batch, outputs: Tensors) -> None:
        if not self.learns_from_float:
            return
        heads = self.digest(batch, outputs)
        if all(len(log_p) == batch.size and np.isfinite(log_p).all() for log_p in heads):
            descending = [np.sort(log_p, axis=-1)[:, ::-1] for log_p in heads]
            best_two = np.stack([log_p[:, :2] for log_p in descending], axis=1)
            self._best_two.update(zip(batch.ids.tolist(), best_two, strict=True))

    def margins(self) -> Mapping[int, float]:
        return {sample: float(np.ptp(best, axis=-1).min()) for sample, best in self._best_two.items()}

    def _rows(self, batch: Batch, outputs: Tensors, grid: Grid) -> _Rows:
        scores = grid.scores(batch, outputs)
        scores_spans = len(self.outputs) > 1
        if scores_spans and batch.mask is not None and scores.shape == batch.mask.shape:
            impossible = 0 if grid.are_probabilities else -np.inf
            scores = np.where(batch.mask, scores, impossible)
        total = math.prod(scores.shape[:-1])
        most = _MOST_PIXELS * batch.size
        if grid.is_map and total > most:
            places = np.sort(np.random.default_rng(0).integers(0, total, most))
        else:
            places = grid.real_places(batch, scores.shape[:-1])
        return _Rows(grid.log_probabilities(scores, places), places, total)

    def digest(self, batch: Batch, outputs: Tensors) -> list[Floats]:
        """Keep each output's log probabilities, [decisions, classes]."""
        return [self._rows(batch, outputs, grid).log_p for grid in self.grids]

    def distance(self, batch: Batch, digest: list[Floats], outputs: Tensors) -> float:
        losses = []
        for baseline, candidate in zip(digest, self.digest(batch, outputs), strict=True):
            losses.append(mean_divergence(softened(baseline), softened(candidate)))
        return float(np.mean(losses))

    def observe(self, batch: Batch, digest: list[Floats], outputs: Tensors) -> list[Decisions]:
        heads = zip(self.grids, digest, strict=True)
        return [_decisions(batch, baseline, self._rows(batch, outputs, grid)) for grid, baseline in heads]

    def score(self, observed: Sequence[list[Decisions]], samples: int) -> Score:
        decisions = _joined(observed)
        scored = set(decisions.ids.tolist())
        unscored = [best for sample, best in self._best_two.items() if sample not in scored]
        estimate, slack = expected_loss(
            decisions.baseline, decisions.candidate, decisions.owner, np.array(unscored).reshape(-1, 2)
        )

        float_classes, candidate_classes = decisions.chosen.T
        details = {
            "agreement": (float_classes == candidate_classes).mean(),
            "counted_drop": 100 * counted_loss(decisions.baseline, decisions.candidate),
        }
        truth, notes = as_classes(decisions.label, decisions.classes)
        known = truth >= 0
        if known.any():
            details["float_accuracy"] = (float_classes[known] == truth[known]).mean()
            details["accuracy"] = (candidate_classes[known] == truth[known]).mean()

        is_one_class = len(np.unique(float_classes)) == 1
        is_suspicious = is_one_class and samples >= _SUSPICIOUS_SAMPLES and not decisions.is_stress
        if is_suspicious:
            notes += (
                f"The float model gives all {samples} samples that were scored the same class, so the drop "
                "says nothing of the others. Add samples of each class, and check their preprocessing.",
            )
        score = bounded_score(estimate, samples, details, slack, notes)
        # Of two classes, the other is then a rare positive, which has a metric of its own.
        if is_suspicious and decisions.classes > 2:
            return replace(score, upper=math.inf)
        return score


def _decisions(batch: Batch, baseline: Floats, candidate: _Rows) -> Decisions:
    """Keep only the classes that matter: the float model's best, and the candidate's choice."""
    classes = baseline.shape[-1]
    chosen = require_finite(candidate.log_p).argmax(-1)
    rivals = np.argsort(-baseline, axis=-1, kind="stable")[:, :_RIVALS]
    has_chosen = (rivals == chosen[:, None]).any(-1)
    rivals[:, -1] = np.where(has_chosen, rivals[:, -1], chosen)
    return Decisions(
        baseline=_of_rivals(baseline, rivals),
        candidate=_of_rivals(candidate.log_p, rivals),
        owner=candidate.places * batch.size // max(candidate.total, 1),
        chosen=np.stack([rivals[:, 0], chosen], 1),
        label=label_numbers(batch.label, candidate.total, classes)[candidate.places],
        ids=batch.ids,
        classes=classes,
        is_stress=batch.stress,
    )


def _of_rivals(log_p: Floats, rivals: Array) -> Floats:
    """Pick [decisions, _RIVALS]. Where there are fewer classes, the rest cannot win."""
    padding = ((0, 0), (0, _RIVALS - rivals.shape[1]))
    return np.pad(np.take_along_axis(log_p, rivals, -1), padding, constant_values=LEAST_LOGIT)


def _joined(observed: Sequence[list[Decisions]]) -> Decisions:
    """Join the decisions of all batches and outputs, with the samples counted through."""
    parts = []
    first_sample = 0
    for heads in observed:
        parts += [head._replace(owner=head.owner + first_sample) for head in heads]
        first_sample += len(heads[0].ids)
    return Decisions(
        baseline=np.concatenate([part.baseline for part in parts]),
        candidate=np.concatenate([part.candidate for part in parts]),
        owner=np.concatenate([part.owner for part in parts]),
        chosen=np.concatenate([part.chosen for part in parts]),
        label=np.concatenate([part.label for part in parts]),
        ids=np.concatenate([part.ids for part in parts]),
        classes=max(part.classes for part in parts),
        is_stress=any(part.is_stress for part in parts),
    )
