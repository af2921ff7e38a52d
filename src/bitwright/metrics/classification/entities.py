"""Named entities: the F1 score of whole spans lost, with the float model's spans as the truth."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import log_softmax

from bitwright.metrics.base import Floats, Metric, bounded, checked, ratio, real_positions
from bitwright.metrics.classification.classes import (
    TEMPERATURE,
    divergence,
    is_probability,
    log_probabilities,
)
from bitwright.metrics.classification.labels import as_classes, numbered
from bitwright.metrics.classification.low_margin import jitter_for, temperature
from bitwright.metrics.evidence import CLASS_WORDS, Evidence
from bitwright.records import Array, Batch, Score, Tensors
from bitwright.support.errors import InputError

_TAG = re.compile(r"([BIESLU])(?:[-_](.+))?")  # IOB, BIOES and BILOU
_DRAWS, _WIDEST_JITTER = 48, 0.75  # by simulation: the estimate's noise against its time, and its bias


def names_entities(names: Sequence[str]) -> bool:
    marks = [tag[1] for name in names if (tag := _TAG.fullmatch(name)) and (tag[2] or len(names) <= 5)]
    return 2 * len(marks) >= len(names) and bool({"B", "I"} & set(marks))


class _Tokens(NamedTuple):
    wanted: Array  # [tokens, tags]: log probabilities
    found: Array
    owner: Array  # [tokens]: the sample's place in the data
    label: Floats


class EntitiesMetric(Metric):
    name = "entities"
    counts_decisions = True
    description = "the F1 score of whole entities lost, with the float model's as the truth"
    power, gain = 1, 1.5

    def __init__(self, evidence: Evidence) -> None:
        self.outputs = (name := evidence.pick("entities", (3,), *CLASS_WORDS),)
        names = evidence.class_names
        if len(names) != evidence.floats[name].shape[-1] or not names_entities(names):
            raise InputError(
                "The entities metric needs the name of each tag, such as O, B-PER and I-PER. Put them under "
                "id2label in a config.json beside the model, or pass class_names; or use --metric class."
            )
        self._probabilities = all(map(is_probability, evidence.all_of(name)))
        tags = [_TAG.fullmatch(each) for each in names]
        kinds = [(tag[2] or "_") if tag else "" for tag in tags]
        self._kind = np.array([1 + kinds.index(kind) if kind else 0 for kind in kinds])  # 0 is outside
        self._opens = np.array([bool(tag and tag[1] in "BSU") for tag in tags])
        self._closes = np.array([bool(tag and tag[1] in "ESLU") for tag in tags])

    def _spans(self, tags: Array, owner: Array) -> Array:
        """[tokens]: at an entity's last token, a number for its kind and start; elsewhere 0. As conlleval."""
        kind, places = self._kind[tags], np.arange(len(tags))
        border = (
            (np.diff(kind) != 0) | (np.diff(owner) != 0) | self._opens[tags[1:]] | self._closes[tags[:-1]]
        )
        start = np.maximum.accumulate(np.where(np.append(True, border), places, 0))
        return np.where(np.append(border, True) & (kind > 0), start * (len(self._kind) + 1) + kind, 0)

    def _counts(self, truth: Array, found: Array, owner: Array) -> Array:
        """[2, tokens]: the entities ending there that only one side has, and those that either has."""
        ours, theirs = self._spans(truth, owner), self._spans(found, owner)
        either = (ours > 0).astype(np.float64) + (theirs > 0)
        return np.stack([either * (ours != theirs), either])

    def _f1(self, truth: Array, found: Array, owner: Array) -> float:
        wrong, either = self._counts(truth, found, owner).sum(1)
        return float(1 - wrong / max(either, 1))

    def _real(self, batch: Batch, shape: tuple[int, ...]) -> Array:
        return np.ones(shape[:2], bool) if (mask := real_positions(batch, shape)) is None else mask

    def digest(self, batch: Batch, outputs: Tensors) -> Floats:
        scores = outputs[self.outputs[0]]
        return log_probabilities(scores[self._real(batch, scores.shape)], self._probabilities)

    def distance(self, batch: Batch, digest: Floats, outputs: Tensors) -> float:
        return divergence(
            *(log_softmax(x / TEMPERATURE, axis=-1) for x in (digest, self.digest(batch, outputs)))
        )

    def observe(self, batch: Batch, digest: Floats, outputs: Tensors) -> _Tokens:
        real = self._real(batch, outputs[self.outputs[0]].shape)
        label = numbered(batch.label, real.size, len(self._kind))[real.reshape(-1)]
        wanted, found = (side.astype(np.float32) for side in (digest, checked(self.digest(batch, outputs))))
        return _Tokens(wanted, found, batch.ids[np.nonzero(real)[0] % batch.size], label)

    def score(self, observed: Sequence[_Tokens], samples: int) -> Score:
        wanted, found, owner, label = map(np.concatenate, zip(*observed, strict=True))
        owner, tags = (
            np.cumsum(np.diff(owner, prepend=owner[:1]) != 0),
            [x.argmax(-1) for x in (wanted, found)],
        )
        if not (entities := np.count_nonzero(self._spans(tags[0], owner))):
            raise InputError(
                "The float model finds no entity in the data, so there are none to keep. Give text that has "
                "some, with its capitals if the model is cased."
            )
        # Both models' logits get the same jitter, many times over: see `close_calls`.
        order = np.argsort(-wanted, axis=-1)[:, :2]
        before, after = (-np.diff(np.take_along_axis(side, order, -1))[:, 0] for side in (wanted, found))
        jitter, cooled = min(jitter_for(before), _WIDEST_JITTER), found / temperature(before, after)
        rng, counts = np.random.default_rng(0), np.zeros((2, len(owner)))
        close, shaken = np.flatnonzero(np.minimum(before, after) < 5 * jitter), [x.copy() for x in tags]
        for _ in range(_DRAWS):
            shake = rng.normal(0, jitter / math.sqrt(2), wanted[close].shape)
            shaken[0][close], shaken[1][close] = ((x[close] + shake).argmax(-1) for x in (wanted, cooled))
            counts += self._counts(shaken[0], shaken[1], owner)
        drop, error, groups = ratio(np.bincount(owner, counts[0]), np.bincount(owner, counts[1]))
        details = {"counted_drop": 100 * (1 - self._f1(tags[0], tags[1], owner)), "entities": float(entities)}
        details["agreement"] = (tags[0] == tags[1]).mean()
        truth, notes = as_classes(label, len(self._kind))
        if (known := truth >= 0).any():
            for key, side in zip(("float_f1", "f1"), tags, strict=True):
                details[key] = self._f1(truth[known], side[known], owner[known])
        slack = 0.5 * min(float(np.abs(after - before).max()) / jitter, 1) / entities  # one more close call
        return bounded(drop, error, groups, samples, details, slack, notes)
