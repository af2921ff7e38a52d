"""A metric that the user wrote."""

import inspect
import runpy
from abc import abstractmethod
from collections.abc import Callable, ItemsView, Sequence, ValuesView
from pathlib import Path
from typing import Any

import numpy as np

from bitwright.metrics.base import Floats, Metric, bounded, checked, ratio
from bitwright.metrics.evidence import Evidence
from bitwright.records import Array, Batch, Score, Tensors
from bitwright.support.errors import InputError

Function = Callable[..., Any]
_CONTRACT = (
    "It is called as FUNCTION(float_outputs, outputs) with two dicts of arrays, and returns the drop "
    "in percent: one number for the batch, or one for each sample."
)


def load_function(name: str) -> Function:
    """FILE.py:FUNCTION. The file is run, since the user named it as code."""
    file, _, function = name.rpartition(":")
    if not Path(file).is_file():
        raise InputError(f"There is no file {file} for your function. Write it as FILE.py:FUNCTION.")
    try:
        found = runpy.run_path(file, run_name="bitwright_metric").get(function)
    except (Exception, SystemExit) as error:
        raise InputError(f"{file} fails as it loads: {type(error).__name__}: {error}") from error
    if not callable(found):
        raise InputError(f"{file} has no function {function!r}. Write it as FILE.py:FUNCTION.")
    return found  # type: ignore[no-any-return]


def name_of(function: Function) -> str:
    return getattr(function, "__name__", type(function).__name__)


class Watched(dict[str, Array]):
    """Copies of some arrays, since a function may write to them. Names that are read go into `read`."""

    def __init__(self, arrays: Tensors, read: set[str]) -> None:
        super().__init__({name: np.array(array) for name, array in arrays.items()})
        self._read = read

    def __getitem__(self, name: str) -> Array:
        self._read.add(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def values(self) -> ValuesView[Array]:  # type: ignore[override]
        return ValuesView(self)

    def items(self) -> ItemsView[str, Array]:  # type: ignore[override]
        return ItemsView(self)


class FunctionMetric(Metric):
    """A user's function gives the score. The search, which needs a smooth loss, follows the guide's.

    It counts as the judge of the outputs that it was seen to read.
    """

    power, gain = 1, 0.2  # as if a budget of 1% went with one of 5% on the error

    def __init__(self, function: Function, evidence: Evidence, guide: Callable[[Evidence], Metric]) -> None:
        self.name, self._function, self._read = name_of(function), function, set[str]()
        self.outputs = self.any_shape = tuple(spec.name for spec in evidence.scored)
        self._try_out(evidence)
        self._judged = tuple(name for name in self.outputs if name in self._read) or self.outputs
        self.guide = guide(evidence.only(*self._judged))

    @property
    def judged(self) -> tuple[str, ...]:
        return self._judged

    @abstractmethod
    def _try_out(self, evidence: Evidence) -> None:
        """Call the function on the float model, to find its faults early and to see what it reads."""

    def digest(self, batch: Batch, outputs: Tensors) -> Tensors:
        return {name: outputs[name] for name in self.outputs}

    def distance(self, batch: Batch, digest: Tensors, outputs: Tensors) -> float:
        return self.guide.loss(batch, self.guide.reference(batch, digest), outputs)

    def _finite(self, digest: Tensors, outputs: Tensors) -> Tensors:
        for name, array in digest.items():
            if array.dtype.kind == "f" and np.isfinite(array).all():
                checked(outputs[name])
        return {name: outputs[name] for name in self.outputs}


class CustomMetric(FunctionMetric):
    """The function compares the two models' outputs for one batch."""

    def _try_out(self, evidence: Evidence) -> None:
        self.description = f"what the function {self.name} returns"
        try:
            self._extras = {"inputs", "label", "mask"} & set(inspect.signature(self._function).parameters)
        except (TypeError, ValueError):
            self._extras = set()
        outputs = self.digest(batch := evidence.batches[0], evidence.outputs[0])
        if not np.abs(own := self._call(batch, outputs, outputs)).max() < 1e-3:
            fault = f"gives {own.mean():g} for the float model against itself, not 0"
            raise InputError(f"The metric {self.name} {fault}. {_CONTRACT}")

    def _call(self, batch: Batch, wanted: Tensors, found: Tensors) -> Floats:
        """[samples], or [1] for one number."""
        extras = {"inputs": Watched(batch.inputs, set()), "label": batch.label, "mask": batch.mask}
        asked = {key: extras[key] for key in self._extras}
        try:
            value = self._function(Watched(wanted, set()), Watched(found, self._read), **asked)
            if value is None:
                raise TypeError("it returned nothing")
            np.broadcast_to(values := np.asarray(value, np.float64), batch.size)
        except Exception as error:
            fault = f"{type(error).__name__}: {error}"
            raise InputError(f"The metric {self.name} fails: {fault}. {_CONTRACT}") from error
        return values.reshape(-1)

    def observe(self, batch: Batch, digest: Tensors, outputs: Tensors) -> Floats:
        values = checked(self._call(batch, digest, self._finite(digest, outputs)))
        # One number for a batch is one observation, however many samples went into it.
        weight = np.full(len(values), batch.size / len(values))
        return np.stack([weight * values / 100, weight], axis=1)

    def score(self, observed: Sequence[Floats], samples: int) -> Score:
        return bounded(*ratio(*np.concatenate(observed).T), samples, {})
