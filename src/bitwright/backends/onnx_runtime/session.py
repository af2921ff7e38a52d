"""Runs models in ONNX Runtime."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort

from bitwright.records import Array, Tensors
from bitwright.support.errors import InputError
from bitwright.support.scratch import Scratch
from bitwright.support.threads import CORES, WORKERS


class RunError(InputError):
    """The runtime refused a model or its inputs."""


def _refusal(what: str, error: Exception) -> RunError:
    text = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from \S+ failed: ?", "", str(error))
    return RunError(f"ONNX Runtime {ort.__version__} cannot {what}: {' '.join(text.split())[:600]}")


def options(threads: int) -> ort.SessionOptions:
    chosen = ort.SessionOptions()
    chosen.intra_op_num_threads, chosen.log_severity_level = threads, 4
    chosen.add_session_config_entry("session.force_spinning_stop", "1")
    return chosen


def brief(threads: int = CORES) -> ort.SessionOptions:
    """Options for a few runs. Unpacked, weights are mapped and not read, and sessions share them."""
    chosen = options(threads)
    chosen.add_session_config_entry("session.disable_prepacking", "1")
    return chosen


def unoptimized(threads: int) -> ort.SessionOptions:
    """Options to run a graph as its file spells it out."""
    chosen = brief(threads)
    chosen.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return chosen


def _joined(items: list[Any]) -> Array:
    """A sequence as one array: maps as its rows, and tensors end to end."""
    if not items or isinstance(items[0], dict):
        return np.array([[item[key] for key in sorted(item)] for item in items], np.float32)
    alike = all(item.ndim and item.shape[1:] == items[0].shape[1:] for item in items)
    return np.asarray(np.concatenate(items, axis=0 if alike else None))


class Session:
    """A loaded model. It is fed the inputs that it has, out of those offered."""

    def __init__(self, path: Path, threads: int = 0, chosen: ort.SessionOptions | None = None) -> None:
        chosen = chosen or options(threads or CORES // WORKERS)
        try:
            self.inner = ort.InferenceSession(
                str(path), chosen, providers=["CPUExecutionProvider"], enable_fallback=0
            )
            self.inputs = [value.name for value in self.inner.get_inputs()]
            self._optional = {value.name for value in self.inner.get_overridable_initializers()}
            self.outputs = [x.name for x in self.inner.get_outputs() if x.type.startswith(("tensor", "seq"))]
        except Exception as error:  # the runtime's errors share no base class
            raise _refusal("load the model", error) from error

    @classmethod
    def of(
        cls,
        model: onnx.ModelProto,
        scratch: Scratch,
        threads: int = 0,
        chosen: ort.SessionOptions | None = None,
    ) -> "Session":
        path = scratch.new_path(".onnx")
        path.write_bytes(model.SerializeToString())
        try:
            return cls(path, threads, chosen)
        finally:
            path.unlink()

    def __call__(self, tensors: Tensors) -> dict[str, Array]:
        feed = {name: tensors[name] for name in self.inputs}
        feed |= {name: tensors[name] for name in self._optional.intersection(tensors)}
        try:
            found = self.inner.run(self.outputs, feed)
        except Exception as error:
            raise _refusal("run the model on this data", error) from error
        return {
            name: _joined(x) if isinstance(x, list) else x
            for name, x in zip(self.outputs, found, strict=True)
        }
