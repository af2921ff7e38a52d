"""Any model: the worst output's error relative to its spread, with every channel counting alike."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from bitwright.metrics.base import UNSEEN, Metric, bounded, jackknife, ratio
from bitwright.metrics.evidence import Evidence
from bitwright.metrics.signals.lists import listed_parts
from bitwright.metrics.signals.parts import MOST_CHANNELS, Output, Part
from bitwright.metrics.signals.spread import Sums
from bitwright.records import Array, Batch, Score, Tensors


def parts_of(names: Sequence[str], evidence: Evidence) -> list[Part]:
    """Whole outputs. Those whose length depends on the values are matched, and the rest keep their places."""
    listed = listed_parts(names, evidence)
    covered = {name for part in listed for name in part.outputs}
    return [*(Output(name, evidence) for name in names if name not in covered), *listed]


class ErrorMetric(Metric):
    name = "error"
    description = "the worst output's error over its spread, as the RMS over its channels"
    default_budget = 5.0
    power = 1

    def __init__(self, evidence: Evidence, parts: Sequence[Part] = ()) -> None:
        self._parts = parts or parts_of([spec.name for spec in evidence.tensors], evidence)
        self.outputs = tuple(dict.fromkeys(name for part in self._parts for name in part.outputs))
        self.smooth = any(part.smooth for part in self._parts)
        self.any_shape = {name for part in self._parts if not part.same_shapes for name in part.outputs}

    @property
    def subjects(self) -> tuple[str, ...]:
        return tuple(part.name for part in self._parts)

    def digest(self, batch: Batch, outputs: Tensors) -> list[Any]:
        return [part.digest(batch, outputs) for part in self._parts]

    def distance(self, batch: Batch, digest: list[Any], outputs: Tensors) -> float:
        total = 0.0
        for part, own in zip(self._parts, digest, strict=True):
            if part.smooth == self.smooth and (pair := part.pair(batch, own, outputs)).wanted.size:
                squares = part.squares(pair.wanted, pair.found).mean(0)
                total += float((squares * part.weight if part.smooth else squares).mean())
        return total

    def observe(self, batch: Batch, digest: list[Any], outputs: Tensors) -> list[tuple[Array, ...]]:
        observed: list[tuple[Array, ...]] = []
        for part, own in zip(self._parts, digest, strict=True):
            part.check(batch, outputs)
            wanted, found, owner = part.pair(batch, own, outputs)
            squares = part.squares(wanted, found)
            if part.smooth:  # wide outputs are summed over the whole batch, to keep the tally small
                observed.append(part.spread.sums(wanted, squares, owner * (wanted.shape[1] <= MOST_CHANNELS)))
            else:
                observed.append((np.bincount(owner, squares.mean(1)), np.bincount(owner)))
        return observed

    def score(self, observed: Sequence[list[tuple[Array, ...]]], samples: int) -> Score:
        scores, details = [], {}
        for part, batches in zip(self._parts, zip(*observed, strict=True), strict=True):
            sums = [np.concatenate(side) for side in zip(*batches, strict=True)]
            if part.smooth:
                found, slack = jackknife(partial(part.spread.error, Sums(*sums)), len(sums[0])), 0.0
            else:
                found, slack = ratio(*sums), 0.0 if sums[0].any() else UNSEEN / max(sums[1].sum(), 1)
            scores.append(bounded(*found, samples, {}, slack))
            details[f"{'error' if part.smooth else 'changed'}:{part.name}"] = scores[-1].drop
        worst = max(scores, key=lambda score: score.drop)
        return Score(worst.drop, max(score.upper for score in scores), samples, worst.standard_error, details)
