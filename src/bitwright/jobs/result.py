"""What `quantize` returns."""

import json
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx

from bitwright.bundles.hub_folder import check_folder, graph_files, write_folder
from bitwright.graph.save import data_file, save
from bitwright.jobs.pickled import restored, stored
from bitwright.jobs.protected import each_file
from bitwright.recipes.plan import Plan
from bitwright.report.html import render_html
from bitwright.report.summary import summarize
from bitwright.sources.resolve import Source
from bitwright.support.errors import InputError
from bitwright.support.files import PathLike, check_apart, check_outside, check_parent, check_writable
from bitwright.support.hub import repository_of

SUFFIXES = (".report.json", ".report.html", ".plan.json")


def wants_folder(source: Source, out: PathLike) -> bool:
    if (one := Path(out).suffix.lower() == ".onnx") and source.has_several_graphs:
        raise InputError(f"{source.name} has several graphs, so {out} cannot hold the result. Name a folder.")
    return not one and bool(source.folder or source.has_several_graphs)


def _read_plan(path: Path) -> Plan | None:
    with suppress(InputError):
        return Plan.load(path) if path.is_file() else None
    return None


def _check_inputs(outputs: Iterable[Path], model: Path, inputs: Iterable[PathLike]) -> None:
    """The one input that may be rewritten is the plan of the result that is being replaced."""
    own = Path(f"{model}.plan.json")
    check_apart((path for path in outputs if path != own or not _read_plan(own)), each_file(inputs))


def _replayed(source: Source, out: PathLike, inputs: Sequence[PathLike], plan: Plan | None) -> list[str]:
    """The name of the plan in the folder `out`, if this run replays it. Its edits then go into the result."""
    name = f"{graph_files(source)[-1].as_posix()}.plan.json"
    path = Path(out, name)
    stored = _read_plan(path)
    if stored is None:
        return []
    is_input = os.path.realpath(path) in map(os.path.realpath, inputs)
    is_followed = plan is not None and stored.layers.items() <= plan.layers.items()
    return [name] if is_input or is_followed else []


def check_output(
    source: Source, out: PathLike, inputs: Sequence[PathLike], needs_bytes: int, plan: Plan | None = None
) -> None:
    """Fail if a result cannot be saved as `out`, or if saving it would lose one of the user's files.

    Args:
        source: The float model.
        out: The result's file or folder.
        inputs: What the job uses.
        needs_bytes: About the size of the result.
        plan: The result's, once it is known.
    """
    if source.file is None and any(map(repository_of, Path(out).absolute().parents)):
        raise InputError(f"{out} lies in the hub's cache, which holds only downloads. Name another with -o.")
    if not wants_folder(source, out):
        beside = [Path(f"{Path(out)}{suffix}") for suffix in SUFFIXES]
        check_outside([out, *beside], inputs)
        check_writable(out, needs_bytes=needs_bytes)
        for path in beside:
            check_writable(path)
        check_apart([out, *beside])
        _check_inputs([Path(out), *beside, data_file(Path(out))], Path(out), inputs)
        return
    yet_to_come = [path for path in inputs if not Path(path).exists()]  # those that exist are named below
    check_outside([out], yet_to_come)
    check_folder(source, out, _replayed(source, out, inputs, plan))
    check_parent(out, needs_bytes)
    files = [path for path in Path(out).rglob("*") if not path.is_dir()]
    _check_inputs(files, Path(out, graph_files(source)[-1]), inputs)


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """A quantized model that kept its budget on held-out data. Printing it gives the summary."""

    __module__ = "bitwright"
    model: onnx.ModelProto
    plan: Plan
    report: dict[str, Any]
    _source: Source = field(kw_only=True)
    _inputs: tuple[PathLike, ...] = field(kw_only=True)
    _earlier: tuple[onnx.ModelProto, ...] = field(default=(), kw_only=True)
    """The graphs that run before `model`."""

    @property
    def graphs(self) -> dict[str, onnx.ModelProto]:
        """By file name: each graph of the model in the order that they run. The last is `model`."""
        models = [*self._earlier, self.model]
        return {path.name: x for path, x in zip(graph_files(self._source), models, strict=True)}

    def save(self, path: PathLike) -> Path:
        """Write the model, with PATH.report.json, PATH.report.html and PATH.plan.json, and return its path.

        For a model that was named by a hub id or a folder, a path that does not end in .onnx becomes a
        drop-in folder.
        """
        check_output(self._source, path, self._inputs, self.report["size"]["bytes"], self.plan)
        if wants_folder(self._source, path):
            return self._write_folder(Path(path))
        return self._write(Path(path))

    def _write_folder(self, out: Path) -> Path:
        def write(main: Path) -> None:
            for file, graph in zip(graph_files(self._source), self._earlier, strict=False):
                save(graph, main.with_name(file.name), {})
            self._write(main)

        replayed = _replayed(self._source, out, self._inputs, self.plan)
        return write_folder(self._source, out, write, replayed)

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

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_source": stored(self._source)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(restored(state))

    def __str__(self) -> str:
        return summarize(self.report)

    def __repr__(self) -> str:
        report = self.report
        return (
            f"<Result: {report['metric']['name']} drop {report['accuracy']['drop']:.2f}%, "
            f"{report['size']['smaller']:.2f}x smaller, {report['speed']['faster']:.2f}x as fast>"
        )
