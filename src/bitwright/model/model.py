"""A model as the user gave it."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from bitwright import tuning
from bitwright.backends import Mode
from bitwright.data.images.ultralytics import with_ultralytics_options
from bitwright.graph import serialized
from bitwright.graph.load import Loaded
from bitwright.model.drivers.base import Driver
from bitwright.model.drivers.catalog import DRIVERS
from bitwright.model.drivers.voice import Voice
from bitwright.records import Batch, DataOptions, Signature
from bitwright.support.scratch import Scratch


@dataclass(frozen=True, eq=False)
class Model:
    """Its graphs, and the driver that runs them."""

    graphs: tuple[Loaded, ...]
    """One for each of the driver's roles."""
    driver: Driver

    @property
    def signature(self) -> Signature:
        """What the stages feed it and read from it."""
        return self.driver.signature

    @property
    def mode(self) -> Mode:
        """How it is opened for many runs."""
        return Mode.MAPPED if self.nbytes > tuning.MOST_COPIED_BYTES else Mode.SERVING

    @property
    def nbytes(self) -> int:
        return sum(graph.nbytes for graph in self.graphs)

    @property
    def files(self) -> tuple[Path, ...]:
        """The graphs' files and their external data."""
        files: list[Path] = []
        for graph in self.graphs:
            files += graph.files
        return tuple(dict.fromkeys(files))

    @property
    def fingerprint(self) -> str:
        """A digest of the weights and the nodes, by which a saved calibration knows its model."""
        fingerprints = [graph.fingerprint for graph in self.graphs]
        if len(fingerprints) == 1:
            return fingerprints[0]
        return hashlib.sha256("".join(fingerprints).encode()).hexdigest()

    def for_data(self, batch: Batch, options: DataOptions) -> "Model":
        """The model with the driver that its data calls for, and any optional inputs that the data fills.

        Args:
            batch: One of the data's.
            options: As the reader of the data resolved them.
        """
        first = replace(self.graphs[0], signature=self.graphs[0].signature.taking(batch.inputs))
        graphs = (first, *self.graphs[1:])
        if isinstance(self.driver, Voice):
            return Model(graphs, Voice(graphs, options))
        for kind in DRIVERS:
            if kind.roles == self.driver.roles and kind.suits(first.signature, batch, options):
                return Model(graphs, kind(graphs, options))
        raise AssertionError("the driver that loaded a model suits any data")


def load_model(paths: Sequence[Path], driver: type[Driver], options: DataOptions, scratch: Scratch) -> Model:
    """Read and check a model's files.

    Args:
        paths: The files, as the driver found them.
        driver: The kind of driver, unless the graphs are a voice's.
        options: What the user and the model's configs say about its use.
        scratch: Takes the large tensors.

    Raises:
        InputError: If a file cannot be read, or the files do not make one model.
    """
    graphs = tuple(driver.load_graphs(paths, scratch))
    options = with_ultralytics_options(options, serialized.metadata(graphs[0].proto))
    kind = Voice if Voice.recognizes(graphs) else driver
    return Model(graphs, kind(graphs, options))
