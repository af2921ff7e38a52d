"""Follows a change in one slice of the model, only as far as is needed to know what it costs.

Two slices on, an error has been mixed into the model's main stream like any other, and only its size matters.
The gain from there to the metric's loss is measured once for each slice, with all of its layers disturbed. So
time grows with the model's depth, and not with its square.
"""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from bitwright.backends.onnx_runtime.session import RunError, Session, brief
from bitwright.metrics import Metric, Reference
from bitwright.model.slices import Slice
from bitwright.records import Batch, Tensors
from bitwright.support.scratch import Scratch
from bitwright.support.threads import CORES, WORKERS, in_parallel

Change = Callable[[Slice], onnx.ModelProto | None]
"""A slice with the change, or None if it has no part in it."""


@dataclass(frozen=True)
class Reach:
    """How large an error is at a cut, or at the end, where that is the metric's loss."""

    cut: int
    size: float


def _size(expected: Tensors, found: Tensors, names: Collection[str], batch: Batch) -> float:
    """The squared relative error. Each token counts alike, since a norm follows, and padding not at all."""
    total = 0.0
    for name in names:
        x, error = expected[name], np.square(found[name] - expected[name])
        if x.ndim == 3:
            real = ... if (mask := batch.mask_of(x.shape)) is None else mask
            total += float((error.sum(-1) / (np.square(x).sum(-1) + 1e-30))[real].mean())
        else:
            total += float(error.sum() / (np.square(x).sum() + 1e-30))
    return total if math.isfinite(total) else math.inf


class Propagator:
    """Holds the float model in slices, and the probe batches' activations at every cut."""

    def __init__(
        self, slices: Sequence[Slice], batches: Sequence[Batch], metric: Metric, scratch: Scratch
    ) -> None:
        self.slices, self._batches, self._metric, self._scratch = slices, batches, metric, scratch
        self._sessions = [self._open(part.proto) for part in slices]
        self._floats = scratch.cache()
        self._references = list(in_parallel(self._record, range(len(batches))))

    def _open(self, model: onnx.ModelProto) -> Session:
        chosen = brief(CORES // WORKERS)
        chosen.enable_cpu_mem_arena = False
        return Session.of(model, self._scratch, chosen=chosen)

    def _step(self, session: Session, cut: int, tensors: Tensors) -> Tensors:
        return {name: x for name, x in {**tensors, **session(tensors)}.items() if name in self._needed(cut)}

    def _needed(self, cut: int) -> frozenset[str]:
        part = self.slices[cut]
        return part.carried - part.finished.difference(self._metric.outputs)

    def _record(self, number: int) -> Reference:
        """The slices' own answers are the baseline, so that float rounding between graphs is not counted."""
        tensors = self._batches[number].inputs
        for cut, session in enumerate(self._sessions):
            self._floats[number, cut] = tensors
            tensors = self._step(session, cut, tensors)
        return self._metric.reference(self._batches[number], tensors)

    def _follow(self, number: int, sessions: dict[int, Session], stops: Sequence[int]) -> Iterator[Reach]:
        """The error at the first cut from each stop on that nothing disturbed goes round."""
        batch, waiting, start = self._batches[number], list(stops), min(sessions)
        tensors = self._floats[number, start]
        for cut in range(start + 1, len(self.slices) + 1):
            tensors = self._step(sessions.get(cut - 1, self._sessions[cut - 1]), cut - 1, tensors)
            if cut == len(self.slices):
                loss = self._metric.loss(batch, self._references[number], tensors)
                yield from (Reach(cut, loss) for _ in waiting)
            elif cut >= waiting[0] and cut > max(sessions) + 1:
                floats, made = self._floats[number, cut], self.slices[cut - 1].makes()
                moved = [name for name, x in tensors.items() if not np.array_equal(x, floats[name])]
                if all(
                    n in made and tensors[n].dtype.kind == "f" and tensors[n].shape == floats[n].shape
                    for n in moved
                ):
                    with np.errstate(all="ignore"):
                        yield Reach(cut, _size(floats, tensors, moved, batch))
                    if not (waiting := waiting[1:]):
                        return

    def follow(self, change: Change, start: int, stops: Sequence[int], few: int, many: int) -> list[Reach]:
        """The mean error at each stop: of `few` batches, or `many` for the metric's noisier loss."""
        try:
            changed = {cut: change(self.slices[cut]) for cut in range(start, len(self.slices))}
            sessions = {cut: self._open(model) for cut, model in changed.items() if model is not None}
            first = list(self._follow(0, sessions, stops))
            cuts = [reach.cut for reach in first]
            count = many if cuts[-1] == len(self.slices) else few
            found = [first, *(list(self._follow(number, sessions, cuts)) for number in range(1, count))]
        except RunError:  # the float model ran, so it is this change that the runtime cannot do here
            return [Reach(len(self.slices), math.inf) for _ in stops]
        alike = [
            (row, batch.size)
            for row, batch in zip(found, self._batches, strict=False)
            if [x.cut for x in row] == cuts
        ]
        sizes = np.average(
            [[x.size for x in row] for row, _ in alike], axis=0, weights=[size for _, size in alike]
        )
        return [Reach(cut, float(size)) for cut, size in zip(cuts, sizes, strict=True)]
