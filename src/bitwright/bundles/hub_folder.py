"""A folder laid out as on the Hugging Face hub, for transformers.js, Optimum and sentence-transformers."""

import logging
import os
import shutil
from collections.abc import Collection, Sequence
from pathlib import Path

import onnx

from bitwright.bundles.base import Bundle, Contents, copy_graph
from bitwright.bundles.card import ReportContent, model_card
from bitwright.bundles.hub_configs import write_companions, write_loading_hints
from bitwright.bundles.replacing import check_replaceable, replacing
from bitwright.graph.save import data_file, pointing_at
from bitwright.sources.source import Source
from bitwright.support.errors import InputError
from bitwright.support.files import PathLike, check_outside, check_parent
from bitwright.support.hub import repository_of

_GRAPHS = "onnx"  # the sub-folder in which those clients look


class HubFolder(Bundle):
    """The graphs under their conventional names, with the model's configs, tokenizer and card."""

    @classmethod
    def suits(cls, source: Source, out: Path) -> bool:
        return source.is_more_than_a_file and out.suffix.lower() != ".onnx"

    @property
    def graph_paths(self) -> list[Path]:
        return [self.out / _GRAPHS / name for name in self.source.graph_names]

    def check(self, needs_bytes: int, inputs: Sequence[PathLike], editable: Collection[Path] = ()) -> None:
        # An input that exists is among `files_at_risk`, where the message can name it.
        yet_to_come = [path for path in inputs if not Path(path).exists()]
        check_outside([self.out], yet_to_come)
        real_out = os.path.realpath(self.out)
        for folder in (self.source.folder, self.source.graphs[0].parent):
            if folder and folder.resolve().is_relative_to(real_out):
                raise InputError(f"The output {self.out} holds the model itself. Choose another folder.")
        check_replaceable(self.out, self._names_within(editable))
        check_parent(self.out, needs_bytes)

    def files_at_risk(self) -> list[Path]:
        return [path for path in self.out.rglob("*") if not path.is_dir()]

    def write(self, contents: Contents, editable: Collection[Path] = ()) -> None:
        names = self._names_within(self.graph_paths)
        with replacing(self.out, self.source.folder, self._names_within(editable)) as draft:
            graphs = [draft / name for name in names]
            (draft / _GRAPHS).mkdir()
            self._write_companions(draft)
            contents.save(graphs)
            write_loading_hints(draft, graphs)
            self._write_card(draft / "README.md", contents.report, names[-1])
            for graph in graphs:
                _add_browser_name(graph)

    def write_float(self) -> list[Path]:
        """The float model keeps its own card, and takes no name that says it is quantized."""
        names = self.source.graph_names
        if len(names) != len(self.source.graphs):  # the driver joins some of the files as it loads them
            names = [graph.name for graph in self.source.graphs]
        with replacing(self.out, self.source.folder) as draft:
            copies = [draft / _GRAPHS / name for name in names]
            (draft / _GRAPHS).mkdir()
            self._write_companions(draft)
            for graph, copy in zip(self.source.graphs, copies, strict=True):
                copy_graph(graph, copy)
            write_loading_hints(draft, copies)
        return [self.out / _GRAPHS / name for name in names]

    def _write_companions(self, draft: Path) -> None:
        write_companions(self.source, draft)

    def _names_within(self, paths: Collection[Path]) -> list[str]:
        return [path.relative_to(self.out).as_posix() for path in paths]

    def _write_card(self, path: Path, report: ReportContent, graph_name: str) -> None:
        """It takes the place of the float model's, which was copied there if there is one."""
        original = path.read_text("utf-8-sig", errors="replace") if path.exists() else ""
        repository = repository_of(self.source.folder) if self.source.folder else None
        card = model_card(self.source.name, repository, original, report, graph_name)
        path.write_text(card, "utf-8", errors="replace")


def _add_browser_name(graph: Path) -> None:
    """Give a graph a second name: the one that transformers.js asks for in a browser."""
    alias = graph.with_stem(f"{graph.stem}_quantized")
    if data_file(graph).exists():
        # A loader asks for the data file that is named after the graph, so each name gets its own.
        shutil.copyfile(data_file(graph), data_file(alias))
        without_weights = onnx.load(graph, load_external_data=False)
        alias.write_bytes(pointing_at(without_weights, data_file(alias)))
        return
    try:
        alias.hardlink_to(graph)
    except OSError as error:
        logging.getLogger(__name__).info("Copying the model, since it cannot be linked: %s", error)
        shutil.copyfile(graph, alias)
