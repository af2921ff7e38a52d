"""Classifiers: the float model's probability of the chosen class, lost."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import log_softmax

from bitwright.data.stress.base import FIRST_ID
from bitwright.metrics.base import Floats, Metric, bounded, checked, real_positions
from bitwright.metrics.classification.grids import Grid
from bitwright.metrics.classification.labels import as_classes, numbered
from bitwright.metrics.classification.low_margin import LEAST_LOGIT, expected_loss
from bitwright.metrics.evidence import CLASS_WORDS, Evidence, says
from bitwright.records import Array, Batch, Score, Tensors

# By hand, these bound time and memory: classes kept of a decision, and decisions of an image.
_RIVALS, _MOST_PIXELS = 8, 1024
_LEAST_PROBABILITY = 1e-12  # a floor that keeps logarithms finite
TEMPERATURE = 2.5  # of the smooth loss. By hand, in the range usual for distillation


def is_probability(array: Array, axis: int = -1) -> bool:
    if not array.size or not 0 <= array.min() <= array.max() <= 1:
        return False
    lone = array.ndim < 2 or array.shape[axis] == 1
    return lone or bool(np.allclose(array.sum(axis, dtype=np.float64), 1, atol=1e-2))


def class_axis(array: Array, evidence: Evidence) -> int:
    """Maps of classes come channels first, unless they have the form of an image that comes channels last.

    All else has its classes last.
    """
    if array.ndim <= 3:
        return -1
    for image in evidence.batches[0].inputs.values():
        if image.ndim == array.ndim == 4 and image.shape[3] in (1, 3) and image.shape[1] > 3:
            aspect = image.shape[1] / image.shape[2]
            as_last = math.isclose(array.shape[1], aspect * array.shape[2], abs_tol=1)
            as_first = math.isclose(array.shape[2], aspect * array.shape[3], abs_tol=1)
            if as_last and not as_first:
                return -1
    return 1


def log_probabilities(scores: Array, probabilities: bool) -> Floats:
    """Of [..., classes]. A lone score stands for two classes."""
    scores = scores.astype(np.float64)
    if scores.shape[-1] == 1:
        scores = np.concatenate([1 - scores if probabilities else np.zeros_like(scores), scores], -1)
    if probabilities:
        scores = np.log(np.maximum(scores, _LEAST_PROBABILITY))
    return np.asarray(log_softmax(np.maximum(scores, LEAST_LOGIT), axis=-1))


def divergence(wanted: Array, found: Array) -> float:
    """The mean KL divergence between log probabilities, [..., classes]."""
    return float((np.exp(wanted) * (wanted - found)).sum() / max(wanted.size // wanted.shape[-1], 1))


def joined_classes(evidence: Evidence, name: str) -> slice | None:
    """The columns that sum to one, where the graph joins them to others."""
    examples = evidence.all_of(name)
    if evidence.spec(name).last_op != "Concat" or any(
        x.shape[1:] != examples[0].shape[1:2] for x in examples
    ):
        return None
    if examples[0].ndim != 2 or is_probability(table := np.concatenate(examples).astype(np.float64)):
        return None
    inside = np.flatnonzero(((table >= 0) & (table <= 1)).all(0))
    for start in inside[:64]:  # few columns come before the classes
        stops = start + 1 + np.flatnonzero((np.abs(table[:, start:].cumsum(1) - 1) < 1e-3).all(0))
        if len(stops) and stops[-1] > start + 1 and is_probability(table[:, start : stops[-1]]):
            return slice(start, stops[-1])
    return None


class Decisions(NamedTuple):
    wanted: Floats  # [decisions, rivals]: the float model's log probabilities of its best, and of the choice
    found: Floats  # the candidate's, of the same classes
    owner: Array  # [decisions]: the sample of the batch that each belongs to
    chosen: Array  # [decisions, 2]: the float model's class, and the candidate's
    label: Floats  # [decisions]
    ids: Array  # [samples]
    classes: int


class ClassGrid(Grid):
    """`columns` are those of the output that hold the classes."""

    def __init__(self, output: str, evidence: Evidence, columns: slice) -> None:
        examples = evidence.all_of(output)
        self.output = output
        self.is_map = examples[0].ndim > 3
        self._axis = class_axis(examples[0], evidence)
        self._columns = columns
        self.probabilities = columns != slice(None) or all(is_probability(x, self._axis) for x in examples)

    def scores(self, batch: Batch, outputs: Tensors) -> Array:
        scores = outputs[self.output]
        if scores.ndim < 2:
            scores = scores.reshape(batch.size if scores.size % batch.size == 0 else 1, -1)
        return np.moveaxis(scores, self._axis, -1)[..., self._columns]

    def real(self, batch: Batch, shape: tuple[int, ...]) -> Array:
        mask = real_positions(batch, shape)
        return np.flatnonzero(mask) if mask is not None and len(shape) == 2 else np.arange(math.prod(shape))


class ClassMetric(Metric):
    name = "class"
    averages_wide_outputs = True
    counts_decisions = True
    description = "the float model's probability of the chosen class, lost: the accuracy drop to expect"
    gain = TEMPERATURE / 2  # for two classes whose margins are spread evenly

    def __init__(self, evidence: Evidence) -> None:
        spans = [name for name in evidence.floats if says(name, "start_logit", "end_logit")]
        self.outputs = tuple(spans or [evidence.pick("class", range(6), *CLASS_WORDS)])
        first = self.outputs[0]
        columns = joined_classes(evidence, first) or slice(None)
        self.grids = [ClassGrid(name, evidence, columns) for name in self.outputs]
        if columns != slice(None):
            self.unread = {first: np.delete(np.arange(evidence.floats[first].shape[1]), columns)}
        elif evidence.spec(first).last_op == "Concat" and not self.grids[0].probabilities:
            self.unread = {first: None}  # which of the joined heads holds the classes is not known
        self.learns_from_float = evidence.floats[first].ndim < 3  # tokens and pixels are close calls enough
        self._best_two: dict[int, Floats] = {}  # by each sample's place in the data

    def learn_from_float(self, batch: Batch, outputs: Tensors) -> None:
        heads = self.digest(batch, outputs) if self.learns_from_float else []
        if heads and all(len(rows) == batch.size and np.isfinite(rows).all() for rows in heads):
            best = np.stack([np.sort(rows, axis=-1)[:, :-3:-1] for rows in heads], axis=1)
            self._best_two |= zip(batch.ids.tolist(), best, strict=True)

    def margins(self) -> Mapping[int, float]:
        return {at: float(np.ptp(best, axis=-1).min()) for at, best in self._best_two.items()}

    def _rows(self, batch: Batch, outputs: Tensors, grid: Grid) -> tuple[Floats, Array, int]:
        """The log probabilities of the decisions that count, their flat places, and the number of all."""
        scores = grid.scores(batch, outputs)
        if len(self.outputs) > 1 and batch.mask is not None and scores.shape == batch.mask.shape:
            scores = np.where(batch.mask, scores, 0 if grid.probabilities else -np.inf)  # answer spans
        count = math.prod(scores.shape[:-1])
        if grid.is_map and count > _MOST_PIXELS * batch.size:
            places = np.sort(np.random.default_rng(0).integers(0, count, _MOST_PIXELS * batch.size))
        else:
            places = grid.real(batch, scores.shape[:-1])
        return log_probabilities(grid.rows(scores, places), grid.probabilities), places, count

    def digest(self, batch: Batch, outputs: Tensors) -> list[Floats]:
        return [self._rows(batch, outputs, grid)[0] for grid in self.grids]

    def distance(self, batch: Batch, digest: list[Floats], outputs: Tensors) -> float:
        """At a raised temperature, so that all samples and many classes count, and not a few close calls."""
        pairs = zip(digest, self.digest(batch, outputs), strict=True)
        softened = ([log_softmax(rows / TEMPERATURE, axis=-1) for rows in pair] for pair in pairs)
        return float(np.mean([divergence(*pair) for pair in softened]))

    def observe(self, batch: Batch, digest: list[Floats], outputs: Tensors) -> list[Decisions]:
        observed = []
        for grid, wanted in zip(self.grids, digest, strict=True):
            found, places, decisions = self._rows(batch, outputs, grid)
            chosen, classes = checked(found).argmax(-1), wanted.shape[-1]
            rivals = np.argsort(-wanted, axis=-1, kind="stable")[:, :_RIVALS]
            rivals[:, -1] = np.where((rivals == chosen[:, None]).any(-1), rivals[:, -1], chosen)
            padding = ((0, 0), (0, _RIVALS - rivals.shape[1]))
            pair = (np.take_along_axis(side, rivals, -1) for side in (wanted, found))
            best, theirs = (np.pad(side, padding, constant_values=LEAST_LOGIT) for side in pair)
            owner, choices = places * batch.size // max(decisions, 1), np.stack([rivals[:, 0], chosen], 1)
            label = numbered(batch.label, decisions, classes)[places]
            observed.append(Decisions(best, theirs, owner, choices, label, batch.ids, classes))
        return observed

    def score(self, observed: Sequence[list[Decisions]], samples: int) -> Score:
        starts = np.cumsum([0, *(len(parts[0].ids) for parts in observed)])
        owner = np.concatenate([x.owner + starts[at] for at, parts in enumerate(observed) for x in parts])
        parts = [part for each in observed for part in each]
        wanted, found, _, chosen, label, ids = (np.concatenate([x[at] for x in parts]) for at in range(6))
        scored = set(ids.tolist())
        others = np.array([best for at, best in self._best_two.items() if at not in scored]).reshape(-1, 2)
        drop, error, groups, slack = expected_loss(wanted, found, owner, others)
        kept = np.exp(wanted[np.arange(len(found)), found.argmax(-1)]).sum() / np.exp(wanted[:, 0]).sum()
        details = {"agreement": (chosen[:, 0] == chosen[:, 1]).mean(), "counted_drop": 100 * (1 - kept)}
        classes = max(part.classes for part in parts)
        truth, notes = as_classes(label, classes)
        if (known := truth >= 0).any():
            details["float_accuracy"], details["accuracy"] = (chosen[known] == truth[known, None]).mean(0)
        is_one_class = samples >= 16 and len(np.unique(chosen[:, 0])) == 1 and ids.max() < FIRST_ID
        if is_one_class:
            notes += (
                f"The float model gives all {samples} samples that were scored the same class, so the drop "
                "says nothing of the others. Add samples of each class, and check their preprocessing.",
            )
        score = bounded(drop, error, groups, samples, details, slack, notes)
        # Of two classes the other is then a rare positive, which has a judge of its own.
        return replace(score, upper=math.inf) if is_one_class and classes > 2 else score
