"""Exports PyTorch and transformers models to ONNX, and checks the export against the model."""

import importlib.util
import inspect
import io
import logging
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np

from bitwright.errors import BitwrightError, InputError
from bitwright.hub import read_config
from bitwright.models.export_plans import Plan, module_plan, transformers_plan
from bitwright.records.progress import Progress
from bitwright.records.reading import Reading

LARGE_BYTES = 1_800_000_000
"""Near protobuf's limit of 2 GB, weights go to a file of their own."""
_OPSET = 18


def require_torch(name: str, packages: tuple[str, ...] = ("torch", "transformers", "onnxscript")) -> None:
    if not all(importlib.util.find_spec(package) for package in packages):
        raise InputError(
            f"{name} is not in ONNX form, and exporting it needs: pip install 'bitwright[torch]'."
        )


@contextmanager
def _quietly(failure: str) -> Iterator[None]:
    """The exporter prints, logs and warns a great deal, and raises whatever the model's code raises."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            redirect_stdout(io.StringIO()),
            redirect_stderr(io.StringIO()),
        ):
            yield
    except BitwrightError:
        raise
    except Exception as error:
        cause: BaseException = error.__cause__ or error
        reason = " ".join(str(cause).split())[:300]
        raise InputError(
            f"{failure} ({type(cause).__name__}: {reason}). Export it to ONNX yourself, and give that file."
        ) from error
    finally:
        logging.disable(before)


def load_pretrained(folder: Path, name: str) -> Any:
    """Only transformers' own classes and safetensors weights, so that nothing in the folder is run."""
    config = read_config(folder / "config.json")
    with _quietly(f"Cannot load {name}"):
        import torch
        import transformers

        if "auto_map" in config and config.get("model_type") not in transformers.CONFIG_MAPPING:
            raise InputError(f"{name} needs its own code, which is never run. Export it to ONNX yourself.")
        kind: Any = getattr(transformers, str((config.get("architectures") or ["AutoModel"])[0]), None)
        if "pretrained_cfg" in config:
            kind = transformers.AutoModelForImageClassification
        elif not (inspect.isclass(kind) and issubclass(kind, transformers.PreTrainedModel)) or (
            (folder / "modules.json").is_file() and "Classification" not in kind.__name__
        ):
            kind = transformers.AutoModel
        settings = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        # Given as arguments, these overrule a config that asks for a kernel from the hub.
        options = {"use_safetensors": True, "trust_remote_code": False, "attn_implementation": "eager"}
        loader: Any = kind
        return loader.from_pretrained(os.fspath(folder), config=settings, **options).to(torch.float32)


def _wrapped(model: Any, plan: Plan) -> Any:
    import torch

    def forward(self: Any, *inputs: Any) -> Any:
        return tuple(plan.call(self.model, dict(zip(plan.example, inputs, strict=True))).values())

    wrapper = type("Exported", (torch.nn.Module,), {"forward": forward})()
    wrapper.model = model
    return wrapper.eval()


def _tensors(model: Any, arrays: Mapping[str, Any]) -> dict[str, Any]:
    import torch

    device = next((weight.device for weight in model.parameters()), "cpu")
    return {name: torch.from_numpy(np.array(array)).to(device) for name, array in arrays.items()}


def _check(model: Any, plan: Plan, path: Path) -> None:
    """An exporter can freeze a shape or a branch without a word, so other shapes are tried too."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    for trial in (plan.example, *plan.trials):
        shapes = {spec.name: spec.shape for spec in session.get_inputs()}
        sizes = (
            pair for name, shape in shapes.items() for pair in zip(shape, trial[name].shape, strict=True)
        )
        if any(isinstance(declared, int) and declared != size for declared, size in sizes):
            continue
        found = session.run(None, {name: trial[name] for name in shapes})
        for (name, tensor), array in zip(
            plan.call(model, _tensors(model, trial)).items(), found, strict=True
        ):
            wanted = np.nan_to_num(tensor.cpu().numpy().astype(np.float64), posinf=0, neginf=0)
            got = np.nan_to_num(array.astype(np.float64), posinf=0, neginf=0)
            if (
                got.shape != wanted.shape
                or np.linalg.norm(got - wanted) > 0.01 * np.linalg.norm(wanted) + 1e-6
            ):
                raise ValueError(f"the exported model computes another {name!r}")


def export_module(model: Any, data: Any, reading: Reading, path: Path, progress: Progress) -> Any:
    """Write the model to `path`. Returns the data, whole again if an example was drawn from it."""
    name = type(model).__name__
    require_torch(name, ("torch", "onnxscript"))
    import torch

    progress("Exporting to ONNX", 0, 1)
    modes = [(module, module.training) for module in model.modules()]
    try:
        with _quietly(f"Cannot export {name}"), torch.no_grad():
            plan = transformers_plan(model, reading)
            if plan is None:
                plan, data = module_plan(model, data, reading)
            wrapper, example = _wrapped(model, plan), _tensors(model, plan.example)
            names = list(plan.call(model, example))
            axes = tuple(dict.fromkeys(plan.axes[key], torch.export.Dim.AUTO) for key in example)
            program = torch.onnx.export(
                wrapper,
                tuple(example.values()),
                input_names=list(example),
                output_names=names,
                dynamic_shapes=(axes,),
                opset_version=_OPSET,
                dynamo=True,
                verbose=False,
            )
            _tidy(program.model, plan)
            size = sum(weight.numel() * weight.element_size() for weight in model.parameters())
            program.save(path, external_data=size > LARGE_BYTES)
            del program
            _check(model, plan, path)
    finally:
        for module, training in modes:
            module.training = training
    progress("Exporting to ONNX", 1, 1)
    return data


def _tidy(model: Any, plan: Plan) -> None:
    """Name the free axes, and drop the stack traces, which are bulky and hold paths of this machine."""
    import onnx_ir

    names: dict[str, str] = {}
    for value in model.graph.inputs:
        for axis, name in plan.axes[value.name].items():
            if not isinstance(value.shape[axis], int):
                names.setdefault(str(value.shape[axis].value), name)
    for value in model.graph.outputs:
        if value.name.startswith("present.") and value.shape is not None:
            names.setdefault(str(value.shape[2]), "total_sequence_length")
    model.graph.metadata_props.clear()
    values = [*model.graph.inputs, *model.graph.initializers.values()]
    for node in onnx_ir.traversal.RecursiveGraphIterator(model.graph):
        node.metadata_props.clear()
        values.extend(node.outputs)
    for value in values:
        value.metadata_props.clear()
        if value.shape is not None:
            value.shape = onnx_ir.Shape(
                [d if isinstance(d, int) else names.get(d.value, d.value) for d in value.shape]
            )
