"""What `quantize` returns."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import onnx

from bitwright.bundles.base import Bundle, Contents, attachment_path
from bitwright.bundles.catalog import bundle_for
from bitwright.jobs import pickled
from bitwright.jobs.protected import each_file
from bitwright.recipes.plan import Plan
from bitwright.report.html import render_html
from bitwright.report.summary import summarize
from bitwright.report.types import Report
from bitwright.sources.source import Source
from bitwright.support.errors import InputError
from bitwright.support.files import PathLike, check_apart
from bitwright.support.hub import repository_of

_JSON_REPORT = ".report.json"
_HTML_REPORT = ".report.html"
_PLAN = ".plan.json"
_SUFFIXES = (_JSON_REPORT, _HTML_REPORT, _PLAN)


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """A quantized model that kept its budget on held-out data. Printing it gives the summary."""

    __module__ = "bitwright"
    model: onnx.ModelProto
    """The quantized graph. Of a model with several, this is the last, and `graphs` has them all."""
    plan: Plan
    """Each layer's recipe, with the settings that replay it."""
    report: Report
    """All that was measured, as it is saved in JSON."""
    _source: Source = field(kw_only=True)
    _inputs: tuple[PathLike, ...] = field(kw_only=True)
    """The files that the job read, which `save` never replaces."""
    _earlier: tuple[onnx.ModelProto, ...] = field(default=(), kw_only=True)
    """The graphs that run before `model`."""

    @property
    def graphs(self) -> dict[str, onnx.ModelProto]:
        """Each graph of the model by its file's name, in the order that they run. The last is `model`."""
        return dict(zip(self._source.graph_names, [*self._earlier, self.model], strict=True))

    def save(self, path: PathLike) -> Path:
        """Write the model, with MODEL.report.json, MODEL.report.html and MODEL.plan.json beside it.

        Args:
            path: An .onnx file. For a model that was named by a hub id or a folder, or that has several
                graphs, any other path becomes a drop-in folder.

        Returns:
            The path of `model`'s file.

        Raises:
            InputError: If saving would lose a file of the user's, or several graphs are to go in one file.
            OutputError: If the place cannot be written.
        """
        bundle = check_output(self._source, path, self._inputs, self.report["size"]["bytes"], self.plan)
        texts = {
            _JSON_REPORT: json.dumps(self.report, indent=1),
            _HTML_REPORT: render_html(self.report),
            _PLAN: json.dumps(self.plan.to_dict(), indent=1),
        }
        attachments = {suffix: f"{text}\n".encode(errors="replace") for suffix, text in texts.items()}
        contents = Contents(list(self.graphs.values()), attachments, self.report)
        bundle.write(contents, _replayed_plan(bundle, self._inputs, self.plan))
        return bundle.graph_paths[-1]

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_source": pickled.stored_source(self._source)}

    def __setstate__(self, state: pickled.State) -> None:
        vars(self).update(pickled.restored_attributes(state))

    def __str__(self) -> str:
        return summarize(self.report)

    def __repr__(self) -> str:
        report = self.report
        faster = report["speed"]["faster"]
        speed = "not timed" if faster is None else f"{faster:.2f}x as fast"
        return (
            f"<Result: {report['metric']['name']} drop {report['accuracy']['drop']:.2f}%, "
            f"{report['size']['smaller']:.2f}x smaller, {speed}>"
        )


def check_output(
    source: Source, out: PathLike, inputs: Sequence[PathLike], needs_bytes: int, plan: Plan | None = None
) -> Bundle:
    """Check that a result can be saved as `out` without losing any of the user's files.

    Args:
        source: The float model.
        out: The result's file or folder.
        inputs: What the job uses.
        needs_bytes: About the size of the result.
        plan: The result's, once it is known.

    Returns:
        The bundle that will be written there.

    Raises:
        InputError: If a file would be lost, or the place does not suit the model.
        OutputError: If the place cannot be written.
    """
    is_in_hub_cache = any(repository_of(folder) for folder in Path(out).absolute().parents)
    if is_in_hub_cache and source.file is None:
        raise InputError(f"{out} lies in the hub's cache, which holds only downloads. Name another with -o.")
    bundle = bundle_for(source, out, _SUFFIXES)
    bundle.check(needs_bytes, inputs, _replayed_plan(bundle, inputs, plan))
    at_risk = bundle.files_at_risk()
    if _earlier_plan(bundle) is not None:  # the one input that may be rewritten
        at_risk = [path for path in at_risk if path != _plan_path(bundle)]
    check_apart(at_risk, each_file(inputs))
    return bundle


def _plan_path(bundle: Bundle) -> Path:
    return attachment_path(bundle.graph_paths[-1], _PLAN)


def _earlier_plan(bundle: Bundle) -> Plan | None:
    """The plan of the result that is being replaced, if there is one."""
    path = _plan_path(bundle)
    if not os.path.isfile(path):  # noqa: PTH113 - Path.is_file raises on a name that is too long
        return None
    try:
        return Plan.load(path)
    except InputError:
        return None


def _replayed_plan(bundle: Bundle, inputs: Sequence[PathLike], plan: Plan | None) -> list[Path]:
    """The file of the earlier result's plan, if this run replays it. Its edits then go into the result."""
    earlier = _earlier_plan(bundle)
    if earlier is None:
        return []
    path = _plan_path(bundle)
    is_input = os.path.realpath(path) in map(os.path.realpath, inputs)
    is_followed = plan is not None and earlier.layers.items() <= plan.layers.items()
    return [path] if is_input or is_followed else []
