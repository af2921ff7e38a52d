"""Any model: the worst output's error relative to its spread, with every channel counting alike."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from bitwright.metrics.base import Metric
from bitwright.metrics.bounds import UNSEEN, bounded_score, jackknife, jackknife_ratio
from bitwright.metrics.evidence import Evidence
from bitwright.metrics.signals.lists import listed_parts
from bitwright.metrics.signals.parts import MOST_CHANNELS, Output, Part
from bitwright.metrics.signals.ranking import find_ranking
from bitwright.metrics.signals.spread import Sums
from bitwright.records import Array, Batch, Score, Tensors

_PartSums = tuple[Array, ...]
"""For a part of measures, its `Sums`. For one of labels, each sample's changed rows and all its rows."""


class _Digest(NamedTuple):
    of_parts: list[object]
    ranked: Tensors
    """The outputs whose rows a candidate's are lined up with, if there are any."""


def parts_of(names: Sequence[str], evidence: Evidence) -> list[Part]:
    """Make the parts for whole outputs. Lists are matched, and the rest are compared place by place."""
    listed = listed_parts(names, evidence)
    for part in listed:
        names = [name for name in names if name not in part.outputs]
    return [*(Output(name, evidence) for name in names), *listed]


class ErrorMetric(Metric[_Digest, list[_PartSums]]):
    """Compares outputs as numbers. Digests and observations have one item for each part.

    Args:
        evidence: A few runs of the float model.
        parts: What to compare. By default that is every output but a stream's state.
    """

    name = "error"
    description = "the worst output's error over its spread, as the RMS over its channels"
    default_budget = 5.0
    power = 1

    def __init__(self, evidence: Evidence, parts: Sequence[Part] = ()) -> None:
        parts = parts or parts_of([spec.name for spec in evidence.tensors], evidence)
        whole = [part.name for part in parts if isinstance(part, Output) and part.outputs == (part.name,)]
        self._ranking = find_ranking(whole, evidence)
        ranked = self._ranking.outputs if self._ranking else ()
        self._parts: list[Part] = [
            Output(part.name, evidence, is_ranked=True) if part.name in ranked else part for part in parts
        ]
        outputs: list[str] = []
        any_shape: set[str] = set()
        for part in self._parts:
            outputs += part.outputs
            if not part.same_shapes:
                any_shape.update(part.outputs)
        self.outputs = tuple(dict.fromkeys(outputs))
        self.any_shape = any_shape
        self.smooth = any(part.smooth for part in self._parts)

    @property
    def subjects(self) -> tuple[str, ...]:
        return tuple(part.name for part in self._parts)

    def digest(self, batch: Batch, outputs: Tensors) -> _Digest:
        ranked = {name: outputs[name].copy() for name in self._ranking.outputs} if self._ranking else {}
        return _Digest([part.digest(batch, outputs) for part in self._parts], ranked)

    def _lined_up(self, digest: _Digest, outputs: Tensors) -> Tensors:
        return self._ranking.lined_up(digest.ranked, outputs) if self._ranking else outputs

    def distance(self, batch: Batch, digest: _Digest, outputs: Tensors) -> float:
        outputs = self._lined_up(digest, outputs)
        total = 0.0
        for part, part_digest in zip(self._parts, digest.of_parts, strict=True):
            if self.smooth and not part.smooth:  # labels guide the search only where there is nothing else
                continue
            baseline, candidate, _ = part.pair(batch, part_digest, outputs)
            if not baseline.size:
                continue
            by_channel = part.squares(baseline, candidate).mean(0)
            if part.smooth:
                by_channel = by_channel * part.weight
            total += float(by_channel.mean())
        return total

    def observe(self, batch: Batch, digest: _Digest, outputs: Tensors) -> list[_PartSums]:
        outputs = self._lined_up(digest, outputs)
        observed: list[_PartSums] = []
        for part, part_digest in zip(self._parts, digest.of_parts, strict=True):
            part.check(batch, outputs)
            baseline, candidate, owner = part.pair(batch, part_digest, outputs)
            squares = part.squares(baseline, candidate)
            if not part.smooth:
                observed.append((np.bincount(owner, squares.mean(1)), np.bincount(owner)))
                continue
            if baseline.shape[1] > MOST_CHANNELS:  # summed over the whole batch, to keep the tally small
                owner = np.zeros_like(owner)
            observed.append(part.spread.sums(baseline, squares, owner))
        return observed

    def score(self, observed: Sequence[list[_PartSums]], samples: int) -> Score:
        by_part = zip(*observed, strict=True)
        scores = []
        details = {}
        for part, batches in zip(self._parts, by_part, strict=True):
            score = _score_part(part, batches, samples)
            scores.append(score)
            figure = "error" if part.smooth else "changed"
            details[f"{figure}:{part.name}"] = score.drop
        worst = max(scores, key=lambda score: score.drop)
        upper = max(score.upper for score in scores)
        return Score(worst.drop, upper, samples, worst.standard_error, details)


def _score_part(part: Part, batches: Sequence[_PartSums], samples: int) -> Score:
    fields = [np.concatenate(field) for field in zip(*batches, strict=True)]
    if part.smooth:
        sums = Sums._make(fields)
        estimate = jackknife(partial(part.spread.error, sums), len(sums.rows))
        return bounded_score(estimate, samples, {})
    changed, rows = fields
    slack = 0.0 if changed.any() else UNSEEN / max(rows.sum(), 1)
    return bounded_score(jackknife_ratio(changed, rows), samples, {}, slack)
