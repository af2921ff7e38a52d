"""What the metrics that call a user's function share: loading it, and seeing which outputs it reads."""

import runpy
from abc import abstractmethod
from collections.abc import Callable, ItemsView, ValuesView
from pathlib import Path
from typing import Any

import numpy as np

from bitwright.metrics.arrays import require_finite
from bitwright.metrics.base import Metric, Observation
from bitwright.metrics.evidence import Evidence
from bitwright.records import Array, Batch, Tensors
from bitwright.support.errors import InputError

Function = Callable[..., Any]
"""A user's function. What it returns is checked where it is called."""


def load_function(name: str) -> Function:
    """Load a function from a file. The file is run, since the user named it as code.

    Args:
        name: FILE.py:FUNCTION.

    Raises:
        InputError: If the file is missing, fails as it runs, or has no such function.
    """
    file, _, function_name = name.rpartition(":")
    if not Path(file).is_file():
        raise InputError(f"There is no file {file} for your function. Write it as FILE.py:FUNCTION.")
    try:
        namespace = runpy.run_path(file, run_name="bitwright_metric")
    except (Exception, SystemExit) as error:
        raise InputError(f"{file} fails as it loads: {type(error).__name__}: {error}") from error
    function: object = namespace.get(function_name)
    if not callable(function):
        raise InputError(f"{file} has no function {function_name!r}. Write it as FILE.py:FUNCTION.")
    return function


class WatchedArrays(dict[str, Array]):
    """A dict of arrays that notes which of them are read. They are copies, as a function may write to them.

    Args:
        arrays: What the function is to be given.
        read: The set to which the name of each array that is read is added.
    """

    def __init__(self, arrays: Tensors, read: set[str]) -> None:
        super().__init__({name: np.array(array) for name, array in arrays.items()})
        self._read = read

    def __getitem__(self, name: str) -> Array:
        self._read.add(name)
        return super().__getitem__(name)

    # A dict's own methods below bypass `__getitem__`, and its own view types cannot be instantiated.

    def get(self, name: str, default: Any = None) -> Any:
        if name not in self:
            return default
        return self[name]

    def values(self) -> ValuesView[Array]:  # type: ignore[override]
        return ValuesView(self)

    def items(self) -> ItemsView[str, Array]:  # type: ignore[override]
        return ItemsView(self)


class FunctionMetric(Metric[Tensors, Observation]):
    """A user's function gives the score. The search needs a smooth loss, so it follows a built-in guide.

    The function counts as covering the outputs that it was seen to read.

    Args:
        function: The user's function.
        evidence: A few runs of the float model.
        guide: Builds the metric whose loss is followed, for the outputs that the function reads.

    Raises:
        InputError: If the function fails on the float model's outputs.
    """

    power = 1
    gain = 0.2  # as if a budget of 1% went with one of 5% on the error

    def __init__(self, function: Function, evidence: Evidence, guide: Callable[[Evidence], Metric]) -> None:
        self.name = getattr(function, "__name__", type(function).__name__)
        self.outputs = tuple(spec.name for spec in evidence.scored)
        self.any_shape = self.outputs
        self._function = function
        self._read: set[str] = set()
        self._try_out(evidence)
        self._covered = tuple(name for name in self.outputs if name in self._read) or self.outputs
        self._guide = guide(evidence.only(*self._covered))

    @property
    def covered(self) -> tuple[str, ...]:
        return self._covered

    @abstractmethod
    def _try_out(self, evidence: Evidence) -> None:
        """Call the function on the float model, to find its faults early and to see what it reads."""

    def digest(self, batch: Batch, outputs: Tensors) -> Tensors:
        return {name: outputs[name] for name in self.outputs}

    def distance(self, batch: Batch, digest: Tensors, outputs: Tensors) -> float:
        return self._guide.loss(batch, self._guide.reference(batch, digest), outputs)

    def _finite_outputs(self, baseline: Tensors, outputs: Tensors) -> Tensors:
        """Pick the candidate's scored outputs, each of which must be finite if the float model's is."""
        for name, array in baseline.items():
            if array.dtype.kind == "f" and np.isfinite(array).all():
                require_finite(outputs[name])
        return {name: outputs[name] for name in self.outputs}
