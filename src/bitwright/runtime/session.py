"""Runs models in ONNX Runtime."""

import re
from pathlib import Path

import onnx
import onnxruntime as ort

from bitwright.errors import InputError
from bitwright.records import Array, Tensors
from bitwright.scratch import Scratch
from bitwright.threads import CORES, WORKERS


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


def unoptimized(threads: int) -> ort.SessionOptions:
    """Options to run a graph as its file spells it out."""
    chosen = options(threads)
    chosen.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    chosen.add_session_config_entry("session.disable_prepacking", "1")
    return chosen


class Session:
    """A loaded model. It is fed the inputs that it has, out of those offered."""

    def __init__(self, path: Path, threads: int = 0, chosen: ort.SessionOptions | None = None) -> None:
        chosen = chosen or options(threads or CORES // WORKERS)
        try:
            self.inner = ort.InferenceSession(
                str(path), chosen, providers=["CPUExecutionProvider"], enable_fallback=0
            )
            self.inputs = [value.name for value in self.inner.get_inputs()]
            self.outputs = [
                value.name for value in self.inner.get_outputs() if value.type.startswith("tensor")
            ]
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
        try:
            return dict(zip(self.outputs, self.inner.run(self.outputs, feed), strict=True))
        except Exception as error:
            raise _refusal("run the model on this data", error) from error
