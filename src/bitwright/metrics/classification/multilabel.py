"""Several labels at once: the F1 score lost, with the float model's labels as the truth."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import expit, log_expit, logit, ndtr

from bitwright.metrics.arrays import Flags, Floats, by_sample, require_finite, subsample
from bitwright.metrics.base import Metric
from bitwright.metrics.bounds import Estimate, bounded_score, jackknife_ratio
from bitwright.metrics.classification.grids import LabelGrid
from bitwright.metrics.classification.low_margin import jitter_for, margin_growth
from bitwright.metrics.classification.probabilities import SUREST_LOGIT, TEMPERATURE
from bitwright.metrics.evidence import CLASS_WORDS, Evidence
from bitwright.records import Array, Batch, Score, Tensors
from bitwright.support.errors import InputError

_MOST_DECISIONS = 1 << 15  # of one sample. By hand: it bounds the tally
_WIDEST_JITTER = 0.75  # in logits. By simulation


class _Decisions(NamedTuple):
    baseline: Array  # [decisions]: logits
    candidate: Array
    owner: Array  # the sample of the batch that each belongs to
    label: Array | None  # 1 for yes, 0 for no and -1 for unknown; None if the user's labels do not fit
    samples: int


class MultilabelMetric(Metric[Floats, _Decisions]):
    """Compares the two models' yes or no to each label."""

    name = "multilabel"
    description = "the F1 score lost over all labels, with the float model's as the truth"
    power = 1
    gain = 1.5
    counts_decisions = True

    def __init__(self, evidence: Evidence) -> None:
        output = evidence.pick("multilabel", range(1, 6), *CLASS_WORDS)
        self.outputs = (output,)
        self.grid = LabelGrid(output, evidence)
        if evidence.spec(output).last_op == "Concat" and not self.grid.are_probabilities:
            self.unread = {output: None}  # which of the joined heads holds the labels is not known

    def _places(self, batch: Batch, shape: tuple[int, ...]) -> Array:
        return subsample(self.grid.real_places(batch, shape), _MOST_DECISIONS * batch.size, batch)

    def digest(self, batch: Batch, outputs: Tensors) -> Floats:
        """Keep the logits, [decisions]."""
        output = outputs[self.outputs[0]]
        scores = output.reshape(-1)[self._places(batch, output.shape)].astype(np.float64)
        require_finite(scores.max(initial=0))  # -inf is only a sure no
        logits = logit(scores.clip(0, 1)) if self.grid.are_probabilities else scores
        return np.asarray(logits.clip(-SUREST_LOGIT, SUREST_LOGIT))

    def distance(self, batch: Batch, digest: Floats, outputs: Tensors) -> float:
        """Compute the mean KL divergence of a yes or no, at a raised temperature."""
        baseline = digest / TEMPERATURE
        candidate = self.digest(batch, outputs) / TEMPERATURE
        of_yes = expit(baseline) * (log_expit(baseline) - log_expit(candidate))
        of_no = expit(-baseline) * (log_expit(-baseline) - log_expit(-candidate))
        return float(np.mean(of_yes + of_no))

    def observe(self, batch: Batch, digest: Floats, outputs: Tensors) -> _Decisions:
        output = outputs[self.outputs[0]]
        places = self._places(batch, output.shape)
        samples = len(by_sample(output, batch))
        return _Decisions(
            baseline=digest.astype(np.float32),
            candidate=self.digest(batch, outputs).astype(np.float32),
            owner=(places * samples // output.size).astype(np.int32),
            label=_labels_at(places, batch.label, output.size),
            samples=samples,
        )

    def score(self, observed: Sequence[_Decisions], samples: int) -> Score:
        starts = np.cumsum([0, *(batch.samples for batch in observed)])
        owner = np.concatenate([batch.owner + start for batch, start in zip(observed, starts, strict=False)])
        baseline = np.concatenate([batch.baseline for batch in observed], dtype=np.float64)
        candidate = np.concatenate([batch.candidate for batch in observed], dtype=np.float64)
        float_yes = baseline > 0
        yes = candidate > 0
        if not float_yes.any():
            raise InputError(
                "The float model says yes to no label in the data, so there are no labels to keep. Give "
                "samples that have some, or use --metric error."
            )

        estimate, slack = _smoothed_drop(baseline, candidate, owner)
        details = {"counted_drop": 100 * (1 - _f1(float_yes, yes)), "positives": float(float_yes.sum())}
        notes = []
        labels = [batch.label for batch in observed if batch.label is not None]
        if len(labels) < len(observed):
            notes.append("The labels are not a 0 or 1 for each of the model's, so F1 on them is left out.")
        else:
            details |= _labelled_f1(np.concatenate(labels), float_yes, yes)
        return bounded_score(estimate, samples, details, slack, notes)


def _labels_at(places: Array, label: Array | None, decisions: int) -> Array | None:
    if label is None:
        return np.full(len(places), -1, np.int8)
    if label.size == decisions and label.dtype.kind in "biuf" and np.isin(label, (-1, 0, 1)).all():
        return np.asarray(label.reshape(-1)[places], np.int8)
    return None


def _smoothed_drop(baseline: Floats, candidate: Floats, owner: Array) -> tuple[Estimate, float]:
    """Count each decision by the chance that a jittered threshold falls between its two logits.

    See `low_margin` for the reason. All three arrays are [decisions].

    Returns:
        The share of F1 that is lost, and what one more low-margin decision could add.
    """
    jitter = min(jitter_for(np.abs(baseline)), _WIDEST_JITTER)
    is_unclipped = np.abs(baseline) < SUREST_LOGIT
    growth = margin_growth(baseline[is_unclipped], candidate[is_unclipped])
    rescaled = candidate / np.where(is_unclipped, growth, 1)
    chances = np.abs(ndtr(baseline / jitter) - ndtr(rescaled / jitter))
    positives = (baseline > 0).astype(np.float64) + (candidate > 0).astype(np.float64)
    estimate = jackknife_ratio(np.bincount(owner, chances), np.bincount(owner, positives))
    worst_noise = float(np.abs(rescaled - baseline).max())
    return estimate, min(worst_noise / jitter, 1) / positives.sum()


def _labelled_f1(label: Array, float_yes: Flags, yes: Flags) -> dict[str, float]:
    truth = label > 0
    if not truth.any():
        return {}
    known = label >= 0
    if 0 not in label:  # then -1 means no
        known[:] = True
    return {"float_f1": _f1(truth[known], float_yes[known]), "f1": _f1(truth[known], yes[known])}


def _f1(truth: Flags, predicted: Flags) -> float:
    return float(2 * (truth & predicted).sum() / max(truth.sum() + predicted.sum(), 1))
