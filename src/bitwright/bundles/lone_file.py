"""One ONNX file, which any runtime loads."""

from collections.abc import Collection, Sequence
from pathlib import Path

from bitwright.bundles.base import Bundle, Contents, attachment_path, copy_graph
from bitwright.graph.save import data_file
from bitwright.sources.source import Source
from bitwright.support.files import PathLike, check_apart, check_outside, check_writable


class LoneFile(Bundle):
    """The user named the file itself, so an earlier one is replaced whoever wrote it."""

    @classmethod
    def suits(cls, source: Source, out: Path) -> bool:
        return not source.has_several_graphs

    @property
    def graph_paths(self) -> list[Path]:
        return [self.out]

    @property
    def _attachments(self) -> list[Path]:
        return [attachment_path(self.out, suffix) for suffix in self.suffixes]

    def check(self, needs_bytes: int, inputs: Sequence[PathLike], editable: Collection[Path] = ()) -> None:
        outputs = [self.out, *self._attachments]
        check_outside(outputs, inputs)
        check_writable(self.out, needs_bytes=needs_bytes)
        for path in self._attachments:
            check_writable(path)
        check_apart(outputs)

    def files_at_risk(self) -> list[Path]:
        return [self.out, *self._attachments, data_file(self.out)]

    def write(self, contents: Contents, editable: Collection[Path] = ()) -> None:
        contents.save(self.graph_paths)

    def write_float(self) -> list[Path]:
        (graph,) = self.source.graphs
        copy_graph(graph, self.out)
        return [self.out]
