"""What every bundle can answer."""

import shutil
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx

from bitwright.bundles.card import ReportContent
from bitwright.graph.analysis.endings import with_map_types
from bitwright.graph.external import locations
from bitwright.graph.load import load, parse
from bitwright.graph.save import embed_weights, save
from bitwright.sources.source import Source
from bitwright.support.files import PathLike, atomic_paths
from bitwright.support.scratch import open_scratch


def attachment_path(graph: Path, suffix: str) -> Path:
    """Name a file that lies beside a graph, such as `model.onnx.plan.json`."""
    return Path(f"{graph}{suffix}")


@dataclass(frozen=True, eq=False)
class Contents:
    """A quantized model, and what is saved with it."""

    graphs: Sequence[onnx.ModelProto]
    """One for each of the driver's roles."""
    attachments: Mapping[str, bytes]
    """The files that go beside the last graph, by the suffix that each adds to its name."""
    report: ReportContent

    def save(self, paths: Sequence[Path]) -> None:
        """Write each graph at its path. The last one and its attachments are written all or none."""
        for graph, path in zip(self.graphs[:-1], paths[:-1], strict=True):
            save(graph, path, {})
        beside = {attachment_path(paths[-1], suffix): raw for suffix, raw in self.attachments.items()}
        save(self.graphs[-1], paths[-1], beside)


@dataclass(frozen=True, eq=False)
class Bundle(ABC):
    """The files and names that one kind of client loads, for one model at one place."""

    source: Source
    """The float model."""
    out: Path
    """The file or folder that the user named."""
    suffixes: Sequence[str] = ()
    """Those of the attachments that will be written."""

    @classmethod
    @abstractmethod
    def suits(cls, source: Source, out: Path) -> bool:
        """Tell whether this is the bundle for such a model under such a name."""

    @property
    @abstractmethod
    def graph_paths(self) -> list[Path]:
        """Where the quantized graphs go: one for each of the driver's roles."""

    @abstractmethod
    def check(self, needs_bytes: int, inputs: Sequence[PathLike], editable: Collection[Path] = ()) -> None:
        """Check, before the work, that the place can take the bundle. Nothing is changed.

        Args:
            needs_bytes: About the size of the graphs.
            inputs: What the job uses, none of which may lie inside an output. Some may be yet to come.
            editable: Files of an earlier result that may be replaced even if the user has changed them.

        Raises:
            InputError: If the place holds something of the user's, or is of the wrong kind.
            OutputError: If it cannot be written.
        """

    @abstractmethod
    def files_at_risk(self) -> list[Path]:
        """List the files that writing may replace or remove. The caller checks that none is an input."""

    @abstractmethod
    def write(self, contents: Contents, editable: Collection[Path] = ()) -> None:
        """Write a quantized model, whole or not at all, in a place that has passed `check`.

        Raises:
            InputError: If the user has changed the place since.
            OutputError: If it cannot be written.
        """

    @abstractmethod
    def write_float(self) -> list[Path]:
        """Like `write`, for the float model itself. Returns the path of each of the source's graphs."""


def copy_graph(graph: Path, copy: Path) -> None:
    """Copy an ONNX file. External data is gathered into it, or into a data file named after the copy."""
    if not locations(parse(graph), graph):
        with atomic_paths(copy) as (temporary,):
            shutil.copyfile(graph, temporary)
        return
    with open_scratch() as scratch:
        loaded = load(graph, scratch)
        whole = embed_weights(loaded.proto, scratch)
        save(with_map_types(whole, loaded.map_types), copy, {})
