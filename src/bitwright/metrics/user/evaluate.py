"""A score that the user's function gives a whole set of samples, such as F1, AUC or NDCG."""

import copy
import hashlib
import math
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bitwright.metrics.base import UNSEEN, Metric, bounded, jackknife
from bitwright.metrics.evidence import Evidence
from bitwright.metrics.user.custom import FunctionMetric, Watched
from bitwright.records import Array, Batch, Run, Score, Tensors
from bitwright.support.errors import InputError

_CONTRACT = (
    "It is called as FUNCTION(model, samples). `samples` is a list of dicts of arrays, `model(samples[0])` "
    "gives a dict of outputs, and it returns one number, higher for a better model."
)
Rows = Array | slice
Answer = Callable[[], Tensors]


def _samples(batch: Batch, rows: Rows) -> dict[str, Array]:
    """Read-only, so that an array that comes back to the model is known to be unchanged."""
    extras = {"index": batch.ids, "label": batch.label, "group": batch.group}
    arrays = {key: x for key, x in {**extras, **batch.inputs}.items() if x is not None}
    samples = {key: x.view() if isinstance(rows, slice) else x[rows] for key, x in arrays.items()}
    for array in samples.values():
        array.flags.writeable = False
    return samples


def _digest(inputs: Tensors) -> bytes:
    spelled = [(name, x.shape, x.dtype, x.tolist() if x.dtype.hasobject else 0) for name, x in inputs.items()]
    digest = hashlib.blake2b(repr(spelled).encode())
    for array in inputs.values():
        digest.update(array.tobytes())
    return digest.digest()


class EvaluateMetric(FunctionMetric):
    """For the bound, the function is called again on parts of the samples. No model runs an input twice."""

    def _try_out(self, evidence: Evidence) -> None:
        self.description = f"the share of the float model's score that is lost, by the function {self.name}"
        self._types = {spec.name: spec.dtype for spec in evidence.signature.inputs}
        self._runs = [evidence.run, evidence.run]  # the float model and the candidate
        self._new_cache: Callable[[], Any] = evidence.scratch.cache if evidence.scratch else dict
        self._kept: Any = self._new_cache()  # each side's outputs for the batches
        self._answers: list[Any] = [self._new_cache(), self._new_cache()]  # and for inputs of its own making
        self._stream, self._float_scores = bool(evidence.data_options.state_pairs), dict[bytes, float]()
        pairs = zip(evidence.batches, evidence.outputs, strict=True)
        known = [(_samples(batch, slice(None)), partial(self.digest, batch, each)) for batch, each in pairs]
        try:
            self._call(0, known, quiet=True)
        except InputError as error:  # so few samples may lack a class that the score needs
            if not isinstance(error.__cause__, ValueError | ZeroDivisionError):
                raise
            self._read.clear()

    def running(self, run: Run) -> Metric:
        own = copy.copy(self)
        own._runs, own._answers = [self._runs[0], run], [self._answers[0], self._new_cache()]
        return own

    def _call(self, side: int, known: Sequence[tuple[Tensors, Answer]], quiet: bool) -> float:
        def identity(inputs: Tensors) -> tuple[int, ...]:
            return tuple(id(inputs.get(name)) for name in self._types)

        ready, answers = {identity(samples): answer for samples, answer in known}, self._answers[side]

        def model(given: Tensors) -> Tensors:
            if answer := ready.get(identity(given)):
                return Watched(answer(), self._read)
            inputs = {name: np.asarray(given[name], dtype) for name, dtype in self._types.items()}
            if (key := _digest(inputs)) not in answers:
                run = self._runs[side]
                assert run is not None
                answers[key] = run(inputs)
            return Watched(answers[key], self._read)

        try:
            with warnings.catch_warnings(action="ignore" if quiet else None):
                return float(self._function(model, [dict(samples) for samples, _ in known]))
        except Exception as error:
            fault = f"{type(error).__name__}: {error}"
            raise InputError(f"The function {self.name} fails: {fault}. {_CONTRACT}") from error

    def observe(self, batch: Batch, digest: Tensors, outputs: Tensors) -> tuple[Batch, bool]:
        """The batch, and whether it can be cut into samples. The outputs wait on disk."""
        sides = digest, self._finite(digest, outputs)
        for side, arrays in enumerate(sides):
            self._kept[side, batch.ids.tobytes()] = arrays
        arrays = {"label": batch.ids if batch.label is None else batch.label}
        lengths = {x.shape[:1] for each in (batch.inputs, arrays, *sides) for x in each.values()}
        return batch, lengths == {(batch.size,)} and not self._stream

    def _score(self, side: int, parts: Sequence[tuple[Batch, Rows]], quiet: bool) -> float:
        def answer(batch: Batch, rows: Rows) -> Answer:
            def load() -> Tensors:
                outputs: Tensors = self._kept[side, batch.ids.tobytes()]
                return outputs if isinstance(rows, slice) else {name: x[rows] for name, x in outputs.items()}

            return load

        key = b"".join(batch.ids[rows].tobytes() for batch, rows in parts)
        if side == 0 and key in self._float_scores:
            return self._float_scores[key]
        found = self._call(side, [(_samples(*part), answer(*part)) for part in parts], quiet)
        if side == 0:
            self._float_scores[key] = found
        return found

    def score(self, observed: Sequence[tuple[Batch, bool]], samples: int) -> Score:
        batches, separable = [batch for batch, _ in observed], all(cut for _, cut in observed)
        before, after = (self._score(side, [(x, slice(None)) for x in batches], False) for side in (0, 1))
        if not before or not math.isfinite(before):
            raise InputError(
                f"The function {self.name} gives {before:g} for the float model on {samples:,} samples, so "
                f"no share of it can be lost. Give more samples, or mend it. {_CONTRACT}"
            )
        # What is left out together: a query, a sample, or a batch that cannot be cut.
        keys = [
            (x.ids if x.group is None else x.group) if separable else x.ids[:1].repeat(x.size)
            for x in batches
        ]
        numbers = {key: at for at, key in enumerate(dict.fromkeys(np.concatenate(keys).tolist()))}
        units = [np.array([numbers[key] for key in each.tolist()]) for each in keys]

        def lost(kept: NDArray[np.bool_]) -> float:
            if kept.all():
                return (before - after) / abs(before)
            masks = ((batch, kept[unit]) for batch, unit in zip(batches, units, strict=True))
            parts = [(batch, slice(None) if rows.all() else rows) for batch, rows in masks if rows.any()]
            with suppress(InputError):  # a part may lack a class that the score needs
                return (self._score(0, parts, True) - self._score(1, parts, True)) / abs(before)
            return math.nan

        drop, error, groups = jackknife(lost, len(numbers))
        slack = 0.0 if error > 1e-12 else UNSEEN / samples
        return bounded(drop, error, groups, samples, {"float_score": before, "score": after}, slack)
