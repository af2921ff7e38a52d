"""A GPU or an NPU, which is often emulated, and then takes seconds for one sample."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from bitwright.backends.cost_model import Processor
from bitwright.records import Tensors
from bitwright.support.scratch import Scratch


@dataclass(frozen=True, eq=False)
class DeviceRun:
    """What a device made of one graph."""

    outputs: Sequence[Tensors]
    """Of each call."""
    on_device: Mapping[str, int]
    """The nodes that it took, counted by operator."""
    on_cpu: Mapping[str, int]
    """Those that it left to the CPU."""
    is_emulated: bool


class Device(ABC):
    """Runs a few calls of a saved graph, to show that it agrees with the CPU that stands in for it."""

    name: str
    processor: Processor
    """What its kinds of work cost beside one another. These rank plans, and are never shown as times."""

    @property
    @abstractmethod
    def version(self) -> str:
        """The installed release of its driver for the runtime.

        Raises:
            InputError: If that is not installed.
        """

    @abstractmethod
    def require(self, scratch: Scratch) -> None:
        """Start it on a graph of one node.

        Raises:
            InputError: If it is not installed or cannot be started.
        """

    @abstractmethod
    def run(self, path: Path, calls: Sequence[Tensors], scratch: Scratch) -> DeviceRun:
        """Load a graph, and run it on the inputs of each call.

        Raises:
            RunError: If it cannot load or run this graph.
        """
