"""Follows a change in one slice of the model, only as far as is needed to know what it costs.

Two slices on, an error has been mixed into the model's main stream like any other, and only its size matters.
The gain from there to the metric's loss is measured once for each slice, with all of its layers disturbed. So
time grows with the model's depth, and not with its square.

Cut `n` lies before slice `n`, and the last cut is the model's end.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from bitwright.backends import REFERENCE, Mode, RunError, Session
from bitwright.metrics import Metric, Reference
from bitwright.model.slices import Slice
from bitwright.records import Batch, Tensors
from bitwright.support.scratch import Scratch
from bitwright.support.threads import in_parallel

Change = Callable[[Slice], onnx.ModelProto | None]
"""Gives a slice with the change, or None if the slice has no part in it."""


@dataclass(frozen=True)
class Reach:
    """How large an error is at a cut; or at the end, where that is the metric's loss."""

    cut: int
    size: float


class Propagator:
    """Holds the float model in slices, and the probe batches' activations at every cut."""

    def __init__(
        self, slices: Sequence[Slice], batches: Sequence[Batch], metric: Metric, scratch: Scratch
    ) -> None:
        self.slices = slices
        self.end = len(slices)
        self._batches = batches
        self._metric = metric
        self._scratch = scratch
        self._sessions = [self._open(part.proto) for part in slices]
        self._float_tensors = scratch.cache()
        self._references = list(in_parallel(self._record, range(len(batches))))

    def follow(self, change: Change, start: int, stops: Sequence[int], few: int, many: int) -> list[Reach]:
        """Measure the mean error that a change causes.

        Args:
            change: What is disturbed.
            start: The first slice that it touches.
            stops: Cuts, from each of which on the error is measured at the first chance.
            few: The batches to run.
            many: The same if an error is followed to the end, since the metric's loss is noisier.

        Returns:
            One reach for each stop.
        """
        try:
            changed = {cut: change(self.slices[cut]) for cut in range(start, self.end)}
            sessions = {cut: self._open(model) for cut, model in changed.items() if model is not None}
            runs = [list(self._follow_batch(0, sessions, stops))]
            cuts = [reach.cut for reach in runs[0]]
            count = many if cuts[-1] == self.end else few
            runs += [list(self._follow_batch(index, sessions, cuts)) for index in range(1, count)]
        except RunError:  # the float model ran, so it is this change that the runtime cannot do here
            return [Reach(self.end, math.inf) for _ in stops]

        sizes = []
        weights = []
        for reaches, batch in zip(runs, self._batches, strict=False):
            if [reach.cut for reach in reaches] == cuts:
                sizes.append([reach.size for reach in reaches])
                weights.append(batch.size)
        means = np.average(sizes, axis=0, weights=weights)
        return [Reach(cut, float(size)) for cut, size in zip(cuts, means, strict=True)]

    def _open(self, model: onnx.ModelProto) -> Session:
        return REFERENCE.load(model, self._scratch, Mode.PROBE)

    def _advance(self, session: Session, cut: int, tensors: Tensors) -> Tensors:
        """From the tensors at a cut to those at the next."""
        part = self.slices[cut]
        tensors = part.with_feeds(tensors)
        tensors = {**tensors, **session(tensors)}
        needed = part.carried - part.finished.difference(self._metric.outputs)
        return {name: array for name, array in tensors.items() if name in needed}

    def _record(self, index: int) -> Reference:
        """The slices' own outputs are the baseline, so that float rounding between graphs is not counted."""
        tensors = self._batches[index].inputs
        for cut, session in enumerate(self._sessions):
            self._float_tensors[index, cut] = tensors
            tensors = self._advance(session, cut, tensors)
        return self._metric.reference(self._batches[index], tensors)

    def _follow_batch(
        self, index: int, changed: Mapping[int, Session], stops: Sequence[int]
    ) -> Iterator[Reach]:
        batch = self._batches[index]
        pending = list(stops)
        start = min(changed)
        is_mixed_from = max(changed) + 2
        tensors = self._float_tensors[index, start]
        for before in range(start, self.end):
            cut = before + 1
            tensors = self._advance(changed.get(before, self._sessions[before]), before, tensors)
            if cut == self.end or cut < max(pending[0], is_mixed_from):
                continue
            size = self._error_at(cut, index, tensors)
            if size is not None:
                yield Reach(cut, size)
                pending.pop(0)
                if not pending:
                    return
        loss = self._metric.loss(batch, self._references[index], tensors)
        for _ in pending:
            yield Reach(self.end, loss)

    def _error_at(self, cut: int, index: int, tensors: Tensors) -> float | None:
        """None if something disturbed goes round the last slice, or is not a float of its shape."""
        expected = self._float_tensors[index, cut]
        just_made = self.slices[cut - 1].makes()
        moved = [name for name, array in tensors.items() if not np.array_equal(array, expected[name])]
        for name in moved:
            is_comparable = tensors[name].dtype.kind == "f" and tensors[name].shape == expected[name].shape
            if name not in just_made or not is_comparable:
                return None
        return _relative_error(expected, tensors, moved, self._batches[index])


@np.errstate(all="ignore")
def _relative_error(expected: Tensors, found: Tensors, names: Collection[str], batch: Batch) -> float:
    """The squared relative error. Each token counts alike, since a norm follows, and padding not at all."""
    total = 0.0
    for name in names:
        power = np.square(expected[name])
        error = np.square(found[name] - expected[name])
        if power.ndim != 3:
            total += float(error.sum() / (power.sum() + 1e-30))
            continue
        by_token = error.sum(-1) / (power.sum(-1) + 1e-30)
        mask = batch.mask_of(power.shape)
        if mask is not None:
            by_token = by_token[mask]
        total += float(by_token.mean())
    return total if math.isfinite(total) else math.inf
