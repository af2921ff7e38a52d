"""A float model that has been found."""

from dataclasses import dataclass
from pathlib import Path

from bitwright.model.drivers.base import Driver
from bitwright.records import DataOptions
from bitwright.records.data_options import Config
from bitwright.sources.chat_use import ChatUse
from bitwright.sources.export.check import ExportCheck
from bitwright.support.errors import InputError


@dataclass(frozen=True, eq=False)
class Source:
    """Its ONNX files, where it came from, and what its own files say about its data."""

    graphs: tuple[Path, ...]
    """The files for the driver to load. Those that were made for the job are deleted when it ends."""
    data_options: DataOptions
    """The user's, and the model's wherever the user gave none."""
    folder: Path | None
    """Set if the model was named by a folder or a hub id."""
    name: str
    data: object
    """To read in place of the caller's, since an export may have drawn a batch from an iterator."""
    driver: type[Driver] = Driver
    driver_files: tuple[str, ...] = ()
    """The files within `folder` that the driver asked for beside its graphs, such as a list of tokens."""
    originals: tuple[Path, ...] = ()
    """Other files of the user's that were read: a voice's config, or a graph that `graphs` extends."""
    export_check: ExportCheck | None = None
    """Set if the model was exported. It is to be run on the data, once that is open."""
    file: Path | None = None
    """Set if the model was named by the path of a file on this machine."""
    chat: ChatUse | None = None
    """What the job allows, if this is a chat model."""
    genai_config: Config | None = None
    """Set if the graph is the one that onnxruntime-genai runs."""

    @property
    def has_several_graphs(self) -> bool:
        return len(self.driver.roles) > 1

    @property
    def graph_names(self) -> list[str]:
        """The name of a file for each of the driver's roles, in the order that the graphs run."""
        return [f"{role.stem}.onnx" for role in self.driver.roles]

    @property
    def is_more_than_a_file(self) -> bool:
        """Whether one ONNX file would lose a part of the model: its configs, or its other graphs."""
        return self.folder is not None or self.has_several_graphs

    @property
    def usual_output(self) -> Path:
        """Where the result goes by default: never into the hub's cache or a scratch folder."""
        if self.file:
            return self.file.with_suffix(".quantized.onnx")
        if self.is_more_than_a_file:
            return Path(f"{self.name}-quantized")
        return Path(f"{self.name}.quantized.onnx")

    @property
    def usual_float_output(self) -> Path:
        """Where an export of the float model goes by default."""
        if self.is_more_than_a_file:
            return Path(f"{self.name}-onnx")
        return Path(f"{self.name}.onnx")

    def alone(self, command: str) -> Path:
        """Return the model's only graph.

        Args:
            command: The one that needs it, for the message.

        Raises:
            InputError: If the model has several graphs.
        """
        if self.has_several_graphs:
            raise InputError(
                f"{self.name} has several graphs, and `{command}` takes one. Name its ONNX file."
            )
        return self.graphs[0]
