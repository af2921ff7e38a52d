"""Gives each sample the decisions that the float model makes for it, for the teacher-forced pass."""

import threading
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from bitwright.backends import REFERENCE, Session
from bitwright.data.split import joined, picked
from bitwright.data.stress.base import Stressor, Use
from bitwright.model.drivers.base import Loop
from bitwright.model.model import Model
from bitwright.records import Array, Batch, Tensors
from bitwright.support.cache import Cache
from bitwright.support.cluster import world
from bitwright.support.events import track
from bitwright.support.scratch import Scratch
from bitwright.support.threads import in_parallel


class Teacher:
    """The float model in use. Each sample is run when it is first needed, and is known by its id after that.

    It leaves everything as it is for a driver that adds no inputs.
    """

    def __init__(self, model: Model, scratch: Scratch) -> None:
        self._model = model
        self._driver = model.driver
        self._scratch = scratch
        self._decisions: dict[int, Array] = {}
        self._sessions: list[Session] | None = None
        self._lock = threading.Lock()

    def _open(self) -> list[Session]:
        with self._lock:
            if self._sessions is None:
                protos = [self._driver.as_checked(graph.proto, self._scratch) for graph in self._model.graphs]
                self._sessions = [REFERENCE.load(proto, self._scratch, self._model.mode) for proto in protos]
            return self._sessions

    def _decide(self, batches: Sequence[Batch]) -> dict[int, Array]:
        """Each sample's decisions, by its id."""
        undecided = [batch for batch in batches if not self._decisions.keys() >= set(batch.ids.tolist())]
        if undecided:
            all_decisions = self._driver.decide(self._open(), undecided)
            for sample, decisions in zip(_ids(undecided), all_decisions, strict=True):
                self._decisions.setdefault(sample, decisions)
        return {sample: self._decisions[sample] for sample in _ids(batches)}

    def complete(self, batch: Batch) -> Batch:
        """The batch with all that the teacher-forced pass takes."""
        if not self._driver.needs_decisions(batch):
            return batch
        return self.complete_for_check(batch)

    def complete_for_check(self, batch: Batch) -> Batch:
        """The batch with the float model's decisions, which a plan's own are compared with."""
        if not self._driver.adds_inputs:
            return batch
        decided = self._decide([batch])
        return self._driver.with_decisions(batch, [decided[sample] for sample in _ids([batch])])

    def completing(self, stressor: Stressor) -> Stressor:
        """A stressor that takes and gives completed batches."""
        if not self._driver.adds_inputs:
            return stressor
        inputs = [spec.name for spec in self._driver.data_signature.inputs]
        return _Completed(stressor, inputs, self)

    def decide_ahead(
        self, calibration: Sequence[Batch], held_out: Sequence[Batch], timed: Tensors, cache: Cache
    ) -> tuple[Loop, ...]:
        """Run all that a job will need side by side, and then let the float model's sessions go.

        Args:
            calibration: The batches to calibrate and search on, not yet completed.
            held_out: Those to verify on.
            timed: The inputs of the call that is timed.
            cache: Keeps the decisions between jobs.

        Returns:
            What repeats in that call, for a sample of the median length.
        """
        if not self._driver.adds_inputs:
            return ()
        lacking = [place for place, batch in enumerate(calibration) if self._driver.needs_decisions(batch)]
        batches = joined(picked(calibration, lacking), held_out)
        facts = ("decisions", len(lacking), len(held_out))
        decided = cache.kept(facts, lambda: self._decide_all(batches), world())
        self._decisions |= decided
        median = int(np.median([len(decisions) for decisions in decided.values()]))
        loops = self._driver.loops(self._open(), timed, median)
        self._sessions = None
        return loops

    def _decide_all(self, batches: Sequence[Batch]) -> dict[int, Array]:
        """Ranks share out groups of batches, each of which is loaded by the thread that runs it."""
        size = self._driver.decides_together
        groups = [batches[start : start + size] for start in range(0, len(batches), size)]
        mine = [groups[index] for index in world().share(len(groups))]

        own: dict[int, Array] = {}
        results = in_parallel(lambda group: self._decide(list(group)), mine)
        for of_group in track(results, "write with the float model", len(mine)):
            own |= of_group
        decided: dict[int, Array] = {}
        for of_rank in world().allgather(own):
            decided |= of_rank
        return decided


def _ids(batches: Sequence[Batch]) -> list[int]:
    ids: list[int] = []
    for batch in batches:
        ids += batch.ids.tolist()
    return ids


class _Completed(Stressor):
    """Stresses the user's own inputs, and has the float model decide anew for each result."""

    def __init__(self, inner: Stressor, inputs: Sequence[str], teacher: Teacher) -> None:
        self.name = inner.name
        self.share = inner.share
        self.allowance = inner.allowance
        self._inner = inner
        self._inputs = inputs
        self._teacher = teacher

    def _as_given(self, batch: Batch) -> Batch:
        inputs = {name: batch.inputs[name] for name in self._inputs}
        return replace(batch, inputs=inputs, mask=batch.source_mask, source_mask=None)

    def derive(self, batches: Sequence[Batch], use: Use, most: float, seed: int) -> Sequence[Batch]:
        given = [self._as_given(batch) for batch in batches]
        return list(in_parallel(self._teacher.complete, self._inner.derive(given, use, most, seed)))
