"""A metric that the user wrote."""

import inspect
import runpy
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bitwright.errors import InputError
from bitwright.metrics.base import Floats, Metric, NotFiniteError, bounded, checked, ratio
from bitwright.metrics.error import ErrorMetric
from bitwright.metrics.evidence import Evidence
from bitwright.records import Array, Batch, Score, Tensors

_CONTRACT = (
    "It is called as FUNCTION(float_outputs, outputs) with two dicts of arrays, and returns the drop "
    "in percent: one number for the batch, or one for each sample."
)


def load_function(name: str) -> Callable[..., Any]:
    """FILE.py:FUNCTION. The file is run, since the user named it as code."""
    file, _, function = name.rpartition(":")
    if not Path(file).is_file():
        raise InputError(f"There is no file {file} for the metric. Write it as FILE.py:FUNCTION.")
    try:
        found = runpy.run_path(file, run_name="bitwright_metric").get(function)
    except (Exception, SystemExit) as error:
        raise InputError(f"{file} fails as it loads: {type(error).__name__}: {error}") from error
    if not callable(found):
        raise InputError(f"{file} has no function {function!r}. {_CONTRACT}")
    return found  # type: ignore[no-any-return]


def _copied(arrays: Tensors) -> dict[str, Array]:
    """The function may write to what it is given."""
    return {name: np.array(array) for name, array in arrays.items()}


class CustomMetric(Metric):
    """The function gives the score. The search, which needs a smooth loss, follows the relative error."""

    power, same_shapes = 1, False

    def __init__(self, function: Callable[..., Any], evidence: Evidence) -> None:
        self._function, self._guide = function, ErrorMetric(evidence, evidence.scored)
        self.outputs, batch, outputs = self._guide.outputs, evidence.batches[0], evidence.outputs[0]
        self.name = getattr(function, "__name__", type(function).__name__)
        self.description = f"what the function {self.name} returns"
        try:
            self._extras = {"inputs", "label", "mask"} & set(inspect.signature(function).parameters)
        except (TypeError, ValueError):
            self._extras = set()
        own = self._call(batch, self.digest(batch, outputs), outputs)
        if not np.abs(own).max() < 1e-3:
            fault = f"gives {own.mean():g} for the float model against itself, not 0"
            raise InputError(f"The metric {self.name} {fault}. {_CONTRACT}")

    def _call(self, batch: Batch, wanted: Tensors, outputs: Tensors) -> Floats:
        extras = {"inputs": _copied(batch.inputs), "label": batch.label, "mask": batch.mask}
        asked = {key: extras[key] for key in self._extras}
        try:
            value = self._function(_copied(wanted), _copied(self.digest(batch, outputs)), **asked)
            if value is None:
                raise TypeError("it returned nothing")
            return np.broadcast_to(np.asarray(value, np.float64), batch.size)
        except Exception as error:
            fault = f"{type(error).__name__}: {error}"
            raise InputError(f"The metric {self.name} fails: {fault}. {_CONTRACT}") from error

    def digest(self, batch: Batch, outputs: Tensors) -> Tensors:
        return {name: outputs[name] for name in self.outputs}

    def distance(self, batch: Batch, digest: Tensors, outputs: Tensors) -> float:
        if any(array.shape != outputs[name].shape for name, array in digest.items()):
            raise NotFiniteError
        return self._guide.distance(batch, self._guide.digest(batch, digest), outputs)

    def observe(self, batch: Batch, digest: Tensors, outputs: Tensors) -> Floats:
        for name, array in digest.items():
            if array.dtype.kind == "f" and np.isfinite(array).all():
                checked(outputs[name])
        values = checked(self._call(batch, digest, outputs))
        # One number for a batch is one observation, however many samples went into it.
        return np.array([[values.sum() / 100, batch.size]])

    def score(self, observed: Sequence[Floats], samples: int) -> Score:
        return bounded(*ratio(*np.concatenate(observed).T), samples, {})
