"""Several labels at once: the F1 score lost, with the float model's labels as the truth."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import expit, log_expit, logit, ndtr

from bitwright.metrics.base import Floats, Metric, bounded, by_sample, checked, ratio, real_positions
from bitwright.metrics.classification.classes import TEMPERATURE, class_axis, is_probability
from bitwright.metrics.classification.grids import Grid
from bitwright.metrics.classification.low_margin import jitter_for, temperature
from bitwright.metrics.evidence import CLASS_WORDS, Evidence
from bitwright.records import Array, Batch, Score, Tensors
from bitwright.support.errors import InputError

_MOST_DECISIONS = 1 << 15  # of one sample. By hand: it bounds the tally
_SUREST, _WIDEST_JITTER = 15.0, 0.75  # in logits: where float32 probabilities end, and by simulation


class _Decisions(NamedTuple):
    wanted: Array  # [decisions]: logits
    found: Array
    owner: Array  # the sample of the batch that each belongs to
    label: Array | None  # 1 for yes, 0 for no and -1 for unknown; None if the labels do not fit
    size: int


def f1(truth: Array, found: Array) -> float:
    return float(2 * (truth & found).sum() / max(truth.sum() + found.sum(), 1))


def _real_places(batch: Batch, shape: tuple[int, ...]) -> Array:
    count = math.prod(shape)
    mask = real_positions(batch, shape) if len(shape) > 2 and count else None
    return np.arange(count) if mask is None else np.flatnonzero(np.repeat(mask, count // mask.size))


class LabelGrid(Grid):
    """A yes to label `n` is class `n + 1`."""

    independent = True

    def __init__(self, output: str, evidence: Evidence) -> None:
        examples = evidence.all_of(output)
        self.output = output
        self.probabilities = all(is_probability(x.reshape(-1)) for x in examples)
        self.is_map = examples[0].ndim > 3
        self._axis = class_axis(examples[0], evidence)

    def scores(self, batch: Batch, outputs: Tensors) -> Array:
        scores = outputs[self.output]
        scores = scores.reshape(-1, 1) if scores.ndim < 2 else np.moveaxis(scores, self._axis, -1)
        return scores[..., None]

    def real(self, batch: Batch, shape: tuple[int, ...]) -> Array:
        return _real_places(batch, shape)

    def classes(self, chosen: Array, places: Array, shape: tuple[int, ...]) -> Array:
        return np.asarray(chosen * (1 + places % shape[-1]))


class MultilabelMetric(Metric):
    name = "multilabel"
    counts_decisions = True
    description = "the F1 score lost over all labels, with the float model's as the truth"
    power, gain = 1, 1.5

    def __init__(self, evidence: Evidence) -> None:
        self.outputs = (name := evidence.pick("multilabel", range(1, 6), *CLASS_WORDS),)
        self.grid = LabelGrid(name, evidence)
        self._probabilities = self.grid.probabilities
        if evidence.spec(name).last_op == "Concat" and not self._probabilities:
            self.unread = {name: None}

    def _places(self, batch: Batch, shape: tuple[int, ...]) -> Array:
        places = _real_places(batch, shape)
        if len(places) > (most := _MOST_DECISIONS * batch.size):
            rng = np.random.default_rng(np.abs(batch.ids))
            places = places[np.sort(rng.integers(0, len(places), most))]
        return places

    def digest(self, batch: Batch, outputs: Tensors) -> Floats:
        scores = outputs[self.outputs[0]]
        scores = scores.reshape(-1)[self._places(batch, scores.shape)].astype(np.float64)
        checked(scores.max(initial=0))
        logits = logit(scores.clip(0, 1)) if self._probabilities else scores
        return np.asarray(logits.clip(-_SUREST, _SUREST))

    def distance(self, batch: Batch, digest: Floats, outputs: Tensors) -> float:
        """The mean KL divergence of a yes or no, at a raised temperature."""
        wanted, found = digest / TEMPERATURE, self.digest(batch, outputs) / TEMPERATURE
        sides = (expit(s * wanted) * (log_expit(s * wanted) - log_expit(s * found)) for s in (1, -1))
        return float(np.mean(sum(sides)))

    def observe(self, batch: Batch, digest: Floats, outputs: Tensors) -> _Decisions:
        scores, given = outputs[self.outputs[0]], batch.label
        places, size = self._places(batch, scores.shape), len(by_sample(scores, batch))
        label: Array | None = np.full(len(places), -1, np.int8)
        if given is not None:
            fits = (
                given.size == scores.size and given.dtype.kind in "biuf" and np.isin(given, (-1, 0, 1)).all()
            )
            label = given.reshape(-1)[places].astype(np.int8) if fits else None
        wanted, found = (side.astype(np.float32) for side in (digest, self.digest(batch, outputs)))
        return _Decisions(wanted, found, (places * size // scores.size).astype(np.int32), label, size)

    def score(self, observed: Sequence[_Decisions], samples: int) -> Score:
        starts = np.cumsum([0, *(each.size for each in observed)])
        owner = np.concatenate([each.owner + start for each, start in zip(observed, starts, strict=False)])
        wanted, found = np.concatenate([(x.wanted, x.found) for x in observed], axis=1, dtype=np.float64)
        if not (wanted > 0).any():
            raise InputError(
                "The float model says yes to no label in the data, so there are no labels to keep. Give "
                "samples that have some, or use --metric error."
            )
        # The chance that a jittered threshold falls between the two logits: see `close_calls`.
        jitter, free = min(jitter_for(np.abs(wanted)), _WIDEST_JITTER), np.abs(wanted) < _SUREST
        cooled = found / np.where(free, temperature(wanted[free], found[free]), 1)
        changed = np.abs(ndtr(wanted / jitter) - ndtr(cooled / jitter))
        yes = (wanted > 0).astype(np.float64) + (found > 0)
        drop, error, groups = ratio(np.bincount(owner, changed), np.bincount(owner, yes))
        details = {"counted_drop": 100 * (1 - f1(wanted > 0, found > 0)), "positives": (wanted > 0).sum()}
        labels, notes = [each.label for each in observed if each.label is not None], []
        if len(labels) < len(observed):
            notes.append("The labels are not a 0 or 1 for each of the model's, so F1 on them is left out.")
        elif ((label := np.concatenate(labels)) > 0).any():
            known = (label >= 0) | (0 not in label)  # with no zeros, -1 means no
            for key, side in (("float_f1", wanted), ("f1", found)):
                details[key] = f1(label[known] > 0, side[known] > 0)
        slack = min(float(np.abs(cooled - wanted).max()) / jitter, 1) / yes.sum()  # one more close call
        return bounded(drop, error, groups, samples, details, slack, notes)
