"""What every back end can do: open, run and time a saved model, and say what its operators cost."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path

import onnx

from bitwright.backends.cost_model import Processor
from bitwright.backends.device import Device
from bitwright.records import Array, Run, Tensors
from bitwright.support.errors import InputError
from bitwright.support.scratch import Scratch

Version = tuple[int, int]
Shape = tuple[int, ...]


class RunError(InputError):
    """The runtime refused a model or its inputs."""


class Mode(Enum):
    """What a session is opened for."""

    SERVING = auto()
    """Many runs, with the settings that a user's own program would have."""
    MAPPED = auto()
    """Many runs of a model that is too large to copy. Its weights are read from their file as needed."""
    BRIEF = auto()
    """A few runs on all cores, so that loading matters more than running."""
    PROBE = auto()
    """A few runs beside many other sessions, none of which may keep memory between runs."""
    AS_WRITTEN = auto()
    """The graph as its file spells it out, with nothing fused or folded."""


@dataclass(frozen=True)
class Port:
    """An input or an output, as the runtime sees it."""

    element_type: int | None
    """An `onnx.TensorProto` type, or None for what is not a tensor."""
    shape: tuple[int | str | None, ...]


class Session(ABC):
    """One loaded graph."""

    inputs: Mapping[str, Port]
    """Those that it must be given."""
    outputs: Mapping[str, Port]

    @abstractmethod
    def __call__(self, tensors: Tensors) -> dict[str, Array]:
        """Run the graph on those of the tensors that it takes, and return its outputs.

        Raises:
            RunError: If the runtime cannot run it on these.
        """


@dataclass(frozen=True)
class Node:
    """One node as the runtime ran it."""

    op: str
    inputs: tuple[Shape, ...]
    """Their shapes. Weights that were packed at load are left out."""
    values: int
    """The size of its first output."""
    seconds: float


@dataclass(frozen=True)
class Footprint:
    """What loading a model costs a fresh process. A figure that could not be measured is None."""

    load_seconds: float | None = None
    memory_bytes: int | None = None
    """The resident memory that loading adds."""
    trimmed_bytes: int | None = None
    """What is left of that once glibc has returned its free memory."""
    peak_bytes: int | None = None


OutputShapes = list[list[int] | None]


class Backend(ABC):
    """One runtime, on one kind of device."""

    name: str
    is_portable: bool
    """Whether files for it must do without ONNX Runtime's own operators and its ways of folding."""
    runtime: str = "ONNX Runtime"
    """What `open` loads a file in."""
    device: Device | None = None
    """Where the files will really run, if the sessions only stand in for that. Nothing is then timed."""

    @property
    @abstractmethod
    def version(self) -> str:
        """The installed release of the runtime."""

    def require(self, scratch: Scratch) -> None:  # noqa: B027 (most need nothing)
        """Make sure, before the long work, that it can run a model on this machine.

        Raises:
            InputError: If it is not installed, or cannot be started.
        """

    @abstractmethod
    def has(self, operator: str, domain: str) -> bool:
        """Whether it has a kernel for this operator that is worth using."""

    @abstractmethod
    def cost_model(self, processor: str | None = None) -> Processor:
        """What its operators cost on a class of processor, by default the one that it usually runs on."""

    @abstractmethod
    def oldest_version(self, model: onnx.ModelProto) -> Version:
        """The oldest release of ONNX Runtime that can load the model."""

    @abstractmethod
    def open(self, path: Path, mode: Mode = Mode.SERVING, threads: int | None = None) -> Session:
        """Load a saved graph.

        Args:
            path: The ONNX file.
            mode: What the session is for.
            threads: For each run. By default, as suits the mode.

        Raises:
            RunError: If the runtime cannot load it.
        """

    @abstractmethod
    def profile(self, model: onnx.ModelProto, inputs: Tensors, scratch: Scratch) -> list[Node]:
        """List the nodes that it runs for these inputs, after the fusions that it makes on any processor."""

    @abstractmethod
    def footprint(
        self, graphs: Sequence[tuple[Path, Tensors]], scratch: Scratch, odd_inputs: Sequence[Tensors] = ()
    ) -> tuple[Footprint, list[OutputShapes | None]]:
        """Load a model in a fresh process, where a kernel that dies takes no job with it.

        Args:
            graphs: Each file of the model, with inputs to run it on once.
            scratch: For the files that the process reads.
            odd_inputs: More to try on the first graph, after the measurement.

        Returns:
            The figures; and for each of the odd inputs, its outputs' shapes, or None if the run failed.
        """

    def load(
        self, model: onnx.ModelProto, scratch: Scratch, mode: Mode = Mode.SERVING, threads: int | None = None
    ) -> Session:
        """Like `open`, for a graph in memory whose large tensors may be in the scratch store."""
        path = scratch.new_path(".onnx")
        path.write_bytes(model.SerializeToString())
        try:
            return self.open(path, mode, threads)
        finally:
            path.unlink()


def outputs_if_accepted(run: Run, inputs: Tensors) -> Tensors | None:
    """Run a model on inputs of a size that it has not met, and return None if it refuses them.

    A model's axes often claim more freedom than its operators have, so only a run can tell.
    """
    try:
        return run(inputs)
    except RunError:
        return None
