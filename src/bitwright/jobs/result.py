"""What `quantize` returns."""

import json
import shutil
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx

from bitwright.errors import InputError
from bitwright.files import PathLike, atomic_write, check_apart, check_writable, keep_access
from bitwright.graph.save import data_file, pointing_at, save
from bitwright.jobs.protected import each_file
from bitwright.models.output_folder import check_folder, graph_files, in_browser, write_folder
from bitwright.models.sources import Source
from bitwright.recipes.plan import Plan
from bitwright.records import Reading
from bitwright.records.generation import ENCODER
from bitwright.report.html import render_html
from bitwright.report.summary import summarize

SUFFIXES = (".report.json", ".report.html", ".plan.json")


def wants_folder(source: Source, out: PathLike) -> bool:
    if (one := Path(out).suffix.lower() == ".onnx") and source.decoders:
        raise InputError(f"{source.name} has several graphs, so {out} cannot hold the result. Name a folder.")
    return not one and bool(source.folder or source.decoders)


def _is_plan(path: Path) -> bool:
    with suppress(InputError):
        return path.is_file() and Plan.load(path) is not None
    return False


def _check_inputs(outputs: Iterable[Path], model: Path, inputs: Iterable[PathLike]) -> None:
    """The one input that may be rewritten is the plan of the result that is being replaced."""
    own = Path(f"{model}.plan.json")
    check_apart((path for path in outputs if path != own or not _is_plan(own)), each_file(inputs))


def check_output(source: Source, out: PathLike, inputs: tuple[PathLike, ...], needs_bytes: int) -> None:
    if wants_folder(source, out):
        check_folder(source, out)
        files = [path for path in Path(out).rglob("*") if path.is_symlink() or not path.is_dir()]
        if odd := next((path for path in files if path.is_symlink() or not path.is_file()), None):
            raise InputError(f"{odd} is a link, a pipe or a device. Remove it, or choose another folder.")
        _check_inputs(files, Path(out, graph_files(source)[-1]), inputs)
        return
    check_writable(out, needs_bytes=needs_bytes)
    beside = [Path(f"{Path(out)}{suffix}") for suffix in SUFFIXES]
    for path in beside:
        check_writable(path)
    check_apart([out, *beside])
    _check_inputs([Path(out), *beside, data_file(Path(out))], Path(out), inputs)


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """A quantized model that kept its budget on held-out data. Printing it gives the summary."""

    __module__ = "bitwright"
    model: onnx.ModelProto
    plan: Plan
    report: dict[str, Any]
    _source: Source = field(kw_only=True)
    _inputs: tuple[PathLike, ...] = field(kw_only=True)
    _encoder: onnx.ModelProto | None = field(default=None, kw_only=True)

    @property
    def graphs(self) -> dict[str, onnx.ModelProto]:
        """By file name: the model, or an encoder and its decoder, which is then `model`."""
        models = [self.model] if self._encoder is None else [self._encoder, self.model]
        return {path.name: x for path, x in zip(graph_files(self._source), models, strict=True)}

    def save(self, path: PathLike) -> Path:
        """Write the model, with PATH.report.json, PATH.report.html and PATH.plan.json, and return its path.

        For a model that was named by a hub id or a folder, a path that does not end in .onnx becomes a
        drop-in folder.
        """
        check_output(self._source, path, self._inputs, self.report["size"]["bytes"])
        if wants_folder(self._source, path):
            return self._write_folder(Path(path))
        return self._write(Path(path))

    def _write_folder(self, out: Path) -> Path:
        """A loader asks for the data file that is named after the model, so each name gets its own."""

        def write(main: Path) -> None:
            if self._encoder is not None:
                save(self._encoder, main.with_stem(ENCODER), {})
            self._write(main)
            for path in map(main.with_name, self.graphs):
                if data_file(path).exists():
                    shutil.copyfile(data_file(path), data_file(in_browser(path)))

        earlier = {path: path.stat() for path in (*out.rglob("*"), out) if path.exists()}
        model = write_folder(self._source, out, write)
        for graph in map(model.with_name, self.graphs):
            if (data := data_file(twin := in_browser(graph))).exists():
                with atomic_write(twin) as file:
                    file.write(pointing_at(onnx.load(graph, load_external_data=False), data))
        for path, status in earlier.items():
            keep_access(path, status)
        return model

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
        save(self.model, path, beside)
        return path

    def __getstate__(self) -> dict[str, Any]:
        """Plain values only, so that a pickle names no private class."""
        source = self._source
        pair = (source.decoders, source.reading.model_config, source.reading.generation_config) * bool(
            source.decoders
        )
        return vars(self) | {
            "_source": (source.onnx, source.reading.pooling, source.folder, source.name, *pair)
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if isinstance(state["_source"], tuple):
            path, pooling, folder, name, *pair = state["_source"]
            decoders, config, generation = pair or ((), None, None)
            reading = Reading(pooling=pooling, model_config=config, generation_config=generation)
            vars(self)["_source"] = Source(path, reading, folder, name, None, decoders=decoders)

    def __str__(self) -> str:
        return summarize(self.report)

    def __repr__(self) -> str:
        report = self.report
        return (
            f"<Result: {report['metric']['name']} drop {report['accuracy']['drop']:.2f}%, "
            f"{report['size']['smaller']:.2f}x smaller, {report['speed']['faster']:.2f}x as fast>"
        )
