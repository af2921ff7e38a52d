"""A score that the user's function gives a whole set of samples, such as F1, AUC or NDCG."""

import copy
import hashlib
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from bitwright.metrics.arrays import Flags
from bitwright.metrics.bounds import UNSEEN, bounded_score, jackknife
from bitwright.metrics.evidence import Evidence
from bitwright.metrics.user.function import FunctionMetric, WatchedArrays
from bitwright.records import Array, Batch, Run, Score, Tensors
from bitwright.support.errors import InputError
from bitwright.support.scratch import DiskCache

_CONTRACT = (
    "It is called as FUNCTION(model, samples). `samples` is a list of dicts of arrays, `model(samples[0])` "
    "gives a dict of outputs, and it returns one number, higher for a better model."
)
_ALL_ROWS = slice(None)

_Store = DiskCache[bytes, Tensors] | dict[bytes, Tensors]
_LoadOutputs = Callable[[], Tensors]


@dataclass(frozen=True)
class _Side:
    """One of the two models, and the outputs that it has already given."""

    run: Run | None
    batch_outputs: _Store  # by the ids of the batch
    other_outputs: _Store  # for inputs that the function made itself, by their fingerprint


class _Selection(NamedTuple):
    """Some samples of one batch."""

    batch: Batch
    rows: Flags | slice


class _Observation(NamedTuple):
    batch: Batch
    is_separable: bool  # it can be cut into samples


def _sample_arrays(batch: Batch, rows: Flags | slice) -> dict[str, Array]:
    """Build one item of the function's `samples`.

    The arrays are read-only, so that one that comes back to the model is known to be unchanged.
    """
    arrays = {"index": batch.ids, "label": batch.label, "group": batch.group, **batch.inputs}
    samples = {}
    for key, array in arrays.items():
        if array is None:
            continue
        selected = array.view() if isinstance(rows, slice) else array[rows]
        selected.flags.writeable = False
        samples[key] = selected
    return samples


def _fingerprint(inputs: Tensors) -> bytes:
    layout = []
    for name, array in inputs.items():
        objects = array.tolist() if array.dtype.hasobject else 0  # their bytes are only pointers
        layout.append((name, array.shape, array.dtype, objects))
    digest = hashlib.blake2b(repr(layout).encode())
    for array in inputs.values():
        digest.update(array.tobytes())
    return digest.digest()


def _stored_outputs(side: _Side, selection: _Selection) -> Tensors:
    outputs = side.batch_outputs[selection.batch.ids.tobytes()]
    if isinstance(selection.rows, slice):
        return outputs
    return {name: array[selection.rows] for name, array in outputs.items()}


def _jackknife_units(batches: Sequence[Batch], is_separable: bool) -> tuple[list[Array], int]:
    """Number what is left out together: a query, a sample, or a batch that cannot be cut.

    Returns:
        For each batch the unit of each sample, [samples], and the number of units.
    """
    keys: list[Array] = []
    for batch in batches:
        if not is_separable:
            keys.append(batch.ids[:1].repeat(batch.size))
        elif batch.group is None:
            keys.append(batch.ids)
        else:
            keys.append(batch.group)
    distinct = dict.fromkeys(np.concatenate(keys).tolist())
    numbers = {key: number for number, key in enumerate(distinct)}
    units = []
    for batch_keys in keys:
        units.append(np.array([numbers[key] for key in batch_keys.tolist()]))
    return units, len(numbers)


def _select(batches: Sequence[Batch], units: Sequence[Array], kept: Flags) -> list[_Selection]:
    selections = []
    for batch, batch_units in zip(batches, units, strict=True):
        rows = kept[batch_units]
        if rows.any():
            selections.append(_Selection(batch, _ALL_ROWS if rows.all() else rows))
    return selections


class EvaluateMetric(FunctionMetric[_Observation]):
    """The drop is the share of the float model's score that the candidate loses.

    For the bound, the function is called again on parts of the samples. No model runs an input twice.
    """

    def _try_out(self, evidence: Evidence) -> None:
        self.description = f"the share of the float model's score that is lost, by the function {self.name}"
        self._input_types = {spec.name: spec.dtype for spec in evidence.signature.inputs}
        self._is_stream = bool(evidence.data_options.state_pairs)
        self._scratch = evidence.scratch
        self._baseline = _Side(evidence.run, self._new_store(), self._new_store())
        self._candidate = _Side(evidence.run, self._new_store(), self._new_store())  # until `running`
        self._baseline_scores: dict[bytes, float] = {}  # by the ids of the samples

        known = []
        for batch, outputs in evidence.results():
            known.append((_sample_arrays(batch, _ALL_ROWS), partial(self.digest, batch, outputs)))
        try:
            self._call(self._baseline, known, quiet=True)
        except InputError as error:  # so few samples may lack a class that the score needs
            if not isinstance(error.__cause__, ValueError | ZeroDivisionError):
                raise
            self._read.clear()

    def _new_store(self) -> _Store:
        return self._scratch.cache() if self._scratch else {}

    def running(self, run: Run) -> Self:
        metric = copy.copy(self)
        # Each candidate's outputs for a batch replace the last one's, so that the disk does not fill.
        metric._candidate = _Side(run, self._candidate.batch_outputs, self._new_store())
        return metric

    def _call(self, side: _Side, known: Sequence[tuple[Tensors, _LoadOutputs]], quiet: bool) -> float:
        """Call the user's function for one of the models.

        Args:
            side: The model.
            known: Each item of the function's `samples`, with a way to get the model's outputs for it.
            quiet: Whether to hide the function's warnings.
        """

        def identity(inputs: Tensors) -> tuple[int, ...]:
            return tuple(id(inputs.get(name)) for name in self._input_types)

        loaders = {identity(samples): load for samples, load in known}

        def model(inputs: Tensors) -> Tensors:
            load = loaders.get(identity(inputs))
            outputs = load() if load else self._run_once(side, inputs)
            return WatchedArrays(outputs, self._read)

        try:
            with warnings.catch_warnings(action="ignore" if quiet else None):
                return float(self._function(model, [dict(samples) for samples, _ in known]))
        except Exception as error:
            fault = f"{type(error).__name__}: {error}"
            raise InputError(f"The function {self.name} fails: {fault}. {_CONTRACT}") from error

    def _run_once(self, side: _Side, given: Tensors) -> Tensors:
        inputs = {name: np.asarray(given[name], dtype) for name, dtype in self._input_types.items()}
        key = _fingerprint(inputs)
        if key not in side.other_outputs:
            assert side.run is not None
            side.other_outputs[key] = side.run(inputs)
        return side.other_outputs[key]

    def observe(self, batch: Batch, digest: Tensors, outputs: Tensors) -> _Observation:
        """Put both models' outputs on disk, where they wait for `score`."""
        candidate = self._finite_outputs(digest, outputs)
        key = batch.ids.tobytes()
        self._baseline.batch_outputs[key] = digest
        self._candidate.batch_outputs[key] = candidate

        arrays = [*batch.inputs.values(), *digest.values(), *candidate.values()]
        if batch.label is not None:
            arrays.append(batch.label)
        has_rows = all(array.shape[:1] == (batch.size,) for array in arrays)
        return _Observation(batch, is_separable=has_rows and not self._is_stream)

    def _evaluate(self, side: _Side, selections: Sequence[_Selection], quiet: bool) -> float:
        known = []
        for selection in selections:
            samples = _sample_arrays(selection.batch, selection.rows)
            known.append((samples, partial(_stored_outputs, side, selection)))
        return self._call(side, known, quiet)

    def _both_scores(self, selections: Sequence[_Selection], quiet: bool) -> tuple[float, float]:
        """Score the float model, unless that was done for an earlier candidate, and then the candidate."""
        key = b"".join(batch.ids[rows].tobytes() for batch, rows in selections)
        if key not in self._baseline_scores:
            self._baseline_scores[key] = self._evaluate(self._baseline, selections, quiet)
        return self._baseline_scores[key], self._evaluate(self._candidate, selections, quiet)

    def score(self, observed: Sequence[_Observation], samples: int) -> Score:
        batches = [observation.batch for observation in observed]
        everything = [_Selection(batch, _ALL_ROWS) for batch in batches]
        baseline, candidate = self._both_scores(everything, quiet=False)
        if not baseline or not math.isfinite(baseline):
            raise InputError(
                f"The function {self.name} gives {baseline:g} for the float model on {samples:,} samples, so "
                f"no share of it can be lost. Give more samples, or mend it. {_CONTRACT}"
            )
        is_separable = all(observation.is_separable for observation in observed)
        units, count = _jackknife_units(batches, is_separable)

        def share_lost(kept: Flags) -> float:
            if kept.all():
                return (baseline - candidate) / abs(baseline)
            try:
                before, after = self._both_scores(_select(batches, units, kept), quiet=True)
            except InputError:  # a part may lack a class that the score needs
                return math.nan
            return (before - after) / abs(baseline)

        estimate = jackknife(share_lost, count)
        slack = 0.0 if estimate.error > 1e-12 else UNSEEN / samples
        return bounded_score(estimate, samples, {"float_score": baseline, "score": candidate}, slack)
