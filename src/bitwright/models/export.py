"""Exports PyTorch and transformers models to ONNX, and checks the export against the model."""

import importlib.util
import inspect
import logging
import os
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir
import onnxruntime

from bitwright.errors import BitwrightError, InputError
from bitwright.events import report
from bitwright.hub import read_config
from bitwright.models.export_specs import ExportSpec, module_spec, transformers_spec
from bitwright.records import Reading

LARGE_BYTES = 1_800_000_000  # near protobuf's limit of 2 GB, weights go to a file of their own
_OPSET = 18  # the one that torch's exporter translates to
_TOLERANCE = 0.01  # of an output's norm. By hand: far above rounding, and below a frozen branch
_CHATTY = ("torch", "onnxscript", "onnx_ir", "transformers")
_ONE_AT_A_TIME = threading.Lock()  # torch traces through global state


def require_torch(name: str, packages: tuple[str, ...] = ("torch", "transformers", "onnxscript")) -> None:
    if not all(importlib.util.find_spec(package) for package in packages):
        raise InputError(f"{name} is not in ONNX form. To export it: pip install 'bitwright[torch]'.")


@contextmanager
def _quietly(failure: str) -> Iterator[ExitStack]:
    """The exporter's libraries log and warn a great deal, and raise whatever the model's code raises.

    Only they are hushed, so that other threads lose nothing. The stack puts back what the block changes.
    """
    try:
        with _ONE_AT_A_TIME, ExitStack() as restore, warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="|".join(_CHATTY))
            warnings.simplefilter("ignore", FutureWarning)  # torch's are put down to Python's own modules
            for name in [*_CHATTY, *logging.root.manager.loggerDict]:  # torch gives many their own level
                if name.partition(".")[0] in _CHATTY:
                    logger = logging.getLogger(name)
                    restore.callback(logger.setLevel, logger.level)
                    logger.setLevel(logging.CRITICAL)
            yield restore
    except BitwrightError:
        raise
    except Exception as error:
        cause: BaseException = error.__cause__ or error
        reason = " ".join(str(cause).split())[:300]
        raise InputError(
            f"{failure} ({type(cause).__name__}: {reason}). Export it to ONNX yourself, and give that file."
        ) from error


def load_pretrained(folder: Path, name: str) -> Any:
    """Only transformers' own classes and safetensors weights, so that nothing in the folder is run."""
    config = read_config(folder / "config.json")
    import torch
    import transformers

    with _quietly(f"Cannot load {name}") as restore:
        if transformers.logging.is_progress_bar_enabled():
            transformers.logging.disable_progress_bar()
            restore.callback(transformers.logging.enable_progress_bar)
        if "auto_map" in config and config.get("model_type") not in transformers.CONFIG_MAPPING:
            raise InputError(f"{name} needs its own code, which is never run. Export it to ONNX yourself.")
        kind: Any = getattr(transformers, str((config.get("architectures") or ["AutoModel"])[0]), None)
        if "pretrained_cfg" in config:
            kind = transformers.AutoModelForImageClassification
        elif not (inspect.isclass(kind) and issubclass(kind, transformers.PreTrainedModel)) or (
            (folder / "modules.json").is_file() and "Classification" not in kind.__name__
        ):
            logging.getLogger(__name__).info("Exporting %s without a head, as AutoModel.", name)
            kind = transformers.AutoModel
        settings = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        # Given as arguments, these overrule a config that asks for a kernel from the hub.
        options = {"use_safetensors": True, "trust_remote_code": False, "attn_implementation": "eager"}
        return kind.from_pretrained(os.fspath(folder), config=settings, **options).to(torch.float32)


def _tensors(model: Any, arrays: Mapping[str, Any]) -> dict[str, Any]:
    import torch

    device = next((weight.device for weight in model.parameters()), "cpu")
    return {name: torch.from_numpy(np.array(array)).to(device) for name, array in arrays.items()}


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
        results = spec.call(model, _tensors(model, trial))
        for (name, tensor), array in zip(results.items(), found, strict=True):
            wanted = np.nan_to_num(tensor.cpu().numpy().astype(np.float64), posinf=0, neginf=0)
            got = np.nan_to_num(array.astype(np.float64), posinf=0, neginf=0)
            allowed = _TOLERANCE * np.linalg.norm(wanted) + 1e-6
            if got.shape != wanted.shape or np.linalg.norm(got - wanted) > allowed:
                raise ValueError(f"the exported model computes another {name!r}")


def _export(model: Any, spec: ExportSpec, path: Path) -> None:
    import torch

    def forward(self: Any, *inputs: Any) -> Any:
        return tuple(spec.call(self.model, dict(zip(spec.example, inputs, strict=True))).values())

    wrapper = type("Exported", (torch.nn.Module,), {"forward": forward})()
    wrapper.model, example = model, _tensors(model, spec.example)
    program = torch.onnx.export(
        wrapper.eval(),
        tuple(example.values()),
        input_names=list(example),
        output_names=list(spec.call(model, example)),
        dynamic_shapes=(tuple(dict.fromkeys(spec.axes[key], torch.export.Dim.AUTO) for key in example),),
        opset_version=_OPSET,
        dynamo=True,
        verbose=False,
    )
    _tidy(program.model, spec)
    program.save(path, external_data=sum(weight.nbytes for weight in model.parameters()) > LARGE_BYTES)


def export_module(model: Any, data: Any, reading: Reading, path: Path) -> Any:
    """Write the model to `path`. Returns the data, whole again if an example was drawn from it."""
    name = type(model).__name__
    require_torch(name, ("torch", "onnxscript"))
    import torch

    report("Exporting to ONNX", 0, 1)
    with _quietly(f"Cannot export {name}") as restore, torch.no_grad():
        for module in model.modules():
            restore.callback(setattr, module, "training", module.training)
        spec = transformers_spec(model, reading)
        if spec is None:
            spec, data = module_spec(model, data, reading)
        _export(model, spec, path)
        _check(model, spec, path)
    report("Exporting to ONNX", 1, 1)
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
        node.metadata_props.clear()
        values.extend(node.outputs)
    for value in values:
        value.metadata_props.clear()
        if value.shape is not None:
            sizes = [d if isinstance(d, int) else names.get(d.value, d.value) for d in value.shape]
            value.shape = onnx_ir.Shape(sizes)
