"""Exports PyTorch and transformers models to ONNX, and checks the export against the model."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir
import onnxruntime

from bitwright.data.libraries import INSTALL, installed, quietly
from bitwright.data.roles import is_cache, quoted
from bitwright.errors import InputError
from bitwright.events import assume, step
from bitwright.graph.names import SCOPES
from bitwright.models.export_specs import ExportSpec, module_spec, tensors_for, transformers_spec
from bitwright.records import Reading

LARGE_BYTES = 1_800_000_000  # near protobuf's limit of 2 GB, weights go to a file of their own
_OPSET = 18  # the one that torch's exporter translates to
_TOLERANCE = 0.01  # of an output's norm. By hand: far above rounding, and below a frozen branch


def require_torch(name: str, packages: tuple[str, ...] = ("torch", "transformers", "onnxscript")) -> None:
    if not installed(*packages):
        raise InputError(f"{name} is not in ONNX form. To export it: {INSTALL}.")


def _check(model: Any, spec: ExportSpec, path: Path) -> None:
    """An exporter can freeze a shape or a branch without a word, so other shapes are tried too."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    for trial in (spec.example, *spec.trials):
        shapes = {each.name: each.shape for each in session.get_inputs()}
        sizes = (pair for name in shapes for pair in zip(shapes[name], trial[name].shape, strict=True))
        if any(isinstance(declared, int) and declared != size for declared, size in sizes):
            logging.getLogger(__name__).info("The export fixed an axis that was left free: %s", shapes)
            continue
        found = session.run(None, {name: trial[name] for name in shapes})
        results = spec.call(model, tensors_for(model, trial))
        for (name, tensor), array in zip(results.items(), found, strict=True):
            wanted = np.nan_to_num(tensor.cpu().numpy().astype(np.float64), posinf=0, neginf=0)
            got = np.nan_to_num(array.astype(np.float64), posinf=0, neginf=0)
            allowed = _TOLERANCE * np.linalg.norm(wanted) + 1e-6
            if got.shape != wanted.shape or np.linalg.norm(got - wanted) > allowed:
                raise ValueError(f"the exported model computes another {name!r}")


def _export(model: Any, spec: ExportSpec, outputs: list[str], path: Path) -> None:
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
    _tidy(program.model, spec)
    program.save(path, external_data=sum(weight.nbytes for weight in model.parameters()) > LARGE_BYTES)


@contextmanager
def exporting(model: Any) -> Iterator[None]:
    """With the model in evaluation mode, as it was afterwards."""
    require_torch(name := type(model).__name__, ("torch", "onnxscript"))
    import torch

    way_out = "Export it to ONNX yourself, and give that file."
    with step("Exporting to ONNX"), quietly(f"Cannot export {name}", way_out) as restore, torch.no_grad():
        for module in model.modules():
            restore.callback(setattr, module, "training", module.training)
        model.eval()
        yield


def write_graph(model: Any, spec: ExportSpec, path: Path, lacking: Sequence[str]) -> list[str]:
    """Returns the outputs' names.

    `lacking` names weights that are NaN, for want of a value. That is no fault if no output needs them.
    """
    results = spec.call(model, tensors_for(model, spec.example))
    if lacking and any(tensor.isnan().any() for tensor in results.values()):
        raise InputError(
            f"The checkpoint lacks weights that {type(model).__name__} needs, or has them in another shape "
            f"({quoted(lacking, 4)}), so they would be random. Check `architectures` in its config.json, "
            "or save the trained model again."
        )
    _export(model, spec, list(results), path)
    _check(model, spec, path)
    return list(results)


def export_module(model: Any, data: Any, reading: Reading, path: Path, lacking: Sequence[str] = ()) -> Any:
    """Write the model to `path`. Returns the data, whole again if an example was drawn from it."""
    with exporting(model):
        spec = transformers_spec(model, reading)
        if spec is None:
            spec, data = module_spec(model, data, reading)
        outputs = write_graph(model, spec, path, lacking)
    assume(
        "export", f"{type(model).__name__}, with the outputs {quoted(x for x in outputs if not is_cache(x))}"
    )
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
