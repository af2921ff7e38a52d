"""Exports PyTorch and transformers models to ONNX, and checks the export against the model."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import onnx_ir

from bitwright.data.libraries import INSTALL, installed, quietly
from bitwright.data.roles import is_cache, quoted
from bitwright.graph.analysis.names import SCOPES
from bitwright.records import DataOptions
from bitwright.sources.export.check import WAY_OUT, ExportCheck, Graph
from bitwright.sources.export.specs import ExportSpec, module_spec, tensors_for, transformers_spec
from bitwright.sources.export.trials import Ranges
from bitwright.support.errors import InputError
from bitwright.support.events import assume, step

LARGE_BYTES = 1_800_000_000  # near protobuf's limit of 2 GB, weights go to a file of their own
_OPSET = 18  # the one that torch's exporter translates to
_check: ContextVar[ExportCheck] = ContextVar("export_check")


def require_torch(name: str, packages: tuple[str, ...] = ("torch", "transformers", "onnxscript")) -> None:
    if not installed(*packages):
        raise InputError(f"{name} is not in ONNX form. To export it: {INSTALL}.")


def _traced_ranges(program: Any) -> Ranges:
    """A branch on an axis's size narrows the range that the exporter records for it."""
    recorded = {str(symbol): bounds for symbol, bounds in program.exported_program.range_constraints.items()}
    ranges: dict[tuple[str, int], tuple[int, float]] = {}
    for value in program.model.graph.inputs:
        for position, size in enumerate(value.shape):
            if isinstance(size, int):
                continue
            bounds = recorded.get(str(size.value))
            least = int(bounds.lower) if bounds and bounds.lower.is_Integer else 0
            greatest = int(bounds.upper) if bounds and bounds.upper.is_Integer else math.inf
            ranges[value.name, position] = (least, greatest)
    return ranges


def _export(model: Any, spec: ExportSpec, outputs: list[str], path: Path) -> Graph:
    import torch

    def forward(self: Any, *inputs: Any) -> Any:
        return tuple(spec.call(self.model, dict(zip(spec.example, inputs, strict=True))).values())

    wrapper = type("Exported", (torch.nn.Module,), {"forward": forward})()
    wrapper.model, example = model, tensors_for(model, spec.example)
    program = torch.onnx.export(
        wrapper.eval(),
        tuple(example.values()),
        input_names=list(example),
        output_names=outputs,
        dynamic_shapes=(tuple(dict.fromkeys(spec.axes[key], torch.export.Dim.AUTO) for key in example),),
        opset_version=_OPSET,
        dynamo=True,
        verbose=False,
    )
    ranges = _traced_ranges(program)
    _tidy(program.model, spec)
    program.save(path, external_data=sum(weight.nbytes for weight in model.parameters()) > LARGE_BYTES)
    return Graph(path, spec, ranges)


@contextmanager
def checking(model: Any, data_options: DataOptions) -> Iterator[ExportCheck]:
    """Every graph that is exported in this block is checked against the model, which is left as it was."""
    check = ExportCheck(model, data_options)
    token = _check.set(check)
    try:
        yield check
    finally:
        _check.reset(token)
        check.restore_model()
    if check.tokens_checked:
        assume("export check", f"it agrees with PyTorch on texts of up to {check.tokens_checked:,} tokens")


@contextmanager
def exporting(model: Any) -> Iterator[None]:
    """With the model in evaluation mode, as it was afterwards."""
    require_torch(name := type(model).__name__, ("torch", "onnxscript"))
    import torch

    with step("Exporting to ONNX"), quietly(f"Cannot export {name}", WAY_OUT) as restore, torch.no_grad():
        for module in model.modules():
            restore.callback(setattr, module, "training", module.training)
        model.eval()
        yield


def write_graph(model: Any, spec: ExportSpec, path: Path, lacking: Sequence[str]) -> list[str]:
    """Export one graph and check it, within `checking`. Returns the outputs' names.

    `lacking` names weights that are NaN, for want of a value. That is no fault if no output needs them.
    """
    results = spec.call(model, tensors_for(model, spec.example))
    if lacking and any(tensor.isnan().any() for tensor in results.values()):
        raise InputError(
            f"The checkpoint lacks weights that {type(model).__name__} needs, or has them in another shape "
            f"({quoted(lacking, 4)}), so they would be random. Check `architectures` in its config.json, "
            "or save the trained model again."
        )
    graph = _export(model, spec, list(results), path)
    _check.get().on_shapes(graph)
    return list(results)


def export_module(
    model: Any, data: Any, data_options: DataOptions, path: Path, lacking: Sequence[str] = ()
) -> Any:
    """Write the model to `path`. Returns the data, whole again if an example was drawn from it."""
    with exporting(model):
        spec = transformers_spec(model, data_options)
        if spec is None:
            spec, data = module_spec(model, data, data_options)
        outputs = write_graph(model, spec, path, lacking)
    kept = [name for name in outputs if not is_cache(name)]
    assume("export", f"{type(model).__name__}, with the outputs {quoted(kept)}")
    return data


def _tidy(model: Any, spec: ExportSpec) -> None:
    """Name the free axes, and drop the stack traces, which are bulky and hold local paths."""
    names: dict[str, str] = {}
    for value in model.graph.inputs:
        for axis, name in spec.axes[value.name].items():
            if not isinstance(value.shape[axis], int):
                names.setdefault(str(value.shape[axis].value), name)
    for value in model.graph.outputs:
        if value.name.startswith("present.") and value.shape is not None:
            names.setdefault(str(value.shape[2]), "total_sequence_length")
    model.graph.metadata_props.clear()
    values = [*model.graph.inputs, *model.graph.initializers.values()]
    for node in onnx_ir.traversal.RecursiveGraphIterator(model.graph):
        for key in node.metadata_props.keys() - {SCOPES}:
            del node.metadata_props[key]
        values.extend(node.outputs)
    for value in values:
        value.metadata_props.clear()
        if value.shape is not None:
            sizes = [d if isinstance(d, int) else names.get(d.value, d.value) for d in value.shape]
            value.shape = onnx_ir.Shape(sizes)
