"""What `quantize` returns."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx

from bitwright.files import PathLike, check_writable
from bitwright.graph.save import save
from bitwright.models.output_folder import check_folder, write_folder
from bitwright.models.sources import Source
from bitwright.recipes.plan import Plan
from bitwright.records import Reading
from bitwright.report.html import render_html
from bitwright.report.summary import summarize

SUFFIXES = (".report.json", ".report.html", ".plan.json")


def wants_folder(source: Source, out: PathLike) -> bool:
    return source.folder is not None and Path(out).suffix.lower() != ".onnx"


def check_output(source: Source, out: PathLike, inputs: tuple[PathLike, ...], needs_bytes: int) -> None:
    if wants_folder(source, out):
        check_folder(source, out)
        return
    check_writable(out, inputs, needs_bytes)
    for suffix in SUFFIXES:
        check_writable(f"{out}{suffix}", inputs)


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """A quantized model that kept its budget on held-out data. Printing it gives the summary."""

    __module__ = "bitwright"
    model: onnx.ModelProto
    plan: Plan
    report: dict[str, Any]
    _source: Source = field(kw_only=True)
    _inputs: tuple[PathLike, ...] = field(kw_only=True)
    _external: bool = field(kw_only=True)

    def save(self, path: PathLike) -> Path:
        """Write the model, with PATH.report.json, PATH.report.html and PATH.plan.json, and return its path.

        For a model that was named by a hub id or a folder, a path that does not end in .onnx becomes a
        drop-in folder.
        """
        check_output(self._source, path, self._inputs, self.report["size"]["bytes"])
        if wants_folder(self._source, path):
            return write_folder(self._source, path, self._write)
        return self._write(Path(path))

    def _write(self, path: Path) -> Path:
        texts = (
            json.dumps(self.report, indent=1),
            render_html(self.report),
            json.dumps(self.plan.to_dict(), indent=1),
        )
        beside = {
            Path(f"{path}{end}"): f"{text}\n".encode(errors="replace")
            for end, text in zip(SUFFIXES, texts, strict=True)
        }
        save(self.model, path, self._external, beside)
        return path

    def __getstate__(self) -> dict[str, Any]:
        """Plain values only, so that a pickle names no private class."""
        source = self._source
        return vars(self) | {"_source": (source.onnx, source.reading.pooling, source.folder, source.name)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if isinstance(state["_source"], tuple):
            path, pooling, folder, name = state["_source"]
            vars(self)["_source"] = Source(path, Reading(pooling=pooling), folder, name, None)

    def __str__(self) -> str:
        return summarize(self.report)

    def __repr__(self) -> str:
        report = self.report
        return (
            f"<Result: {report['metric']['name']} drop {report['accuracy']['drop']:.2f}%, "
            f"{report['size']['smaller']:.2f}x smaller, {report['speed']['faster']:.2f}x as fast>"
        )
