"""A folder laid out as sherpa-onnx's own models are: the graphs side by side, with tokens.txt."""

import shutil
from collections.abc import Collection
from pathlib import Path

from bitwright.bundles.base import Contents, copy_graph
from bitwright.bundles.hub_folder import HubFolder
from bitwright.bundles.replacing import replacing
from bitwright.model.drivers.transducer import Transducer
from bitwright.sources.folder import companions, folder_files
from bitwright.sources.source import Source


class SherpaFolder(HubFolder):
    """It is checked, replaced and given a card as a hub's folder is."""

    @classmethod
    def suits(cls, source: Source, out: Path) -> bool:
        return source.driver is Transducer and super().suits(source, out)

    @property
    def graph_paths(self) -> list[Path]:
        return [self.out / name for name in self.source.graph_names]

    def write(self, contents: Contents, editable: Collection[Path] = ()) -> None:
        names = self.source.graph_names
        with replacing(self.out, self.source.folder, self._names_within(editable)) as draft:
            self._copy_companions(draft)
            contents.save([draft / name for name in names])
            self._write_card(draft / "README.md", contents.report, names[-1])

    def write_float(self) -> list[Path]:
        with replacing(self.out, self.source.folder) as draft:
            self._copy_companions(draft)
            for graph, name in zip(self.source.graphs, self.source.graph_names, strict=True):
                copy_graph(graph, draft / name)
        return self.graph_paths

    def _copy_companions(self, draft: Path) -> None:
        """The driver's files may come from a sub-folder, as the graphs may."""
        folder = self.source.folder
        assert folder is not None
        for name in (*companions(folder_files(folder)), *self.source.driver_files):
            shutil.copyfile(folder / name, draft / Path(name).name)
