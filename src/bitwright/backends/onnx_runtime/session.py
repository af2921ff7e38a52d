"""Runs a graph in ONNX Runtime."""

import re
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

from bitwright.backends.base import Mode, Port, RunError, Session
from bitwright.records import Array, Tensors
from bitwright.support.scratch import Scratch
from bitwright.support.threads import CORES, WORKERS

_FATAL_ONLY = 4  # the level of its log. It raises what it would print
_PREAMBLE = re.compile(r"^\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from \S+ failed: ?")
_LONGEST_MESSAGE = 600
_TENSOR_TYPE = re.compile(r"tensor\((\w+)\)")


def session_options(mode: Mode, threads: int | None = None) -> ort.SessionOptions:
    """The runtime's settings for a mode. Sessions that run side by side share the cores."""
    runs_alone = mode in (Mode.BRIEF, Mode.AS_WRITTEN)
    usual_threads = CORES if runs_alone else CORES // WORKERS
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads or usual_threads
    options.log_severity_level = _FATAL_ONLY
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if mode is not Mode.SERVING:
        # Weights that are not packed are mapped and not read, and sessions share them.
        options.add_session_config_entry("session.disable_prepacking", "1")
    if mode in (Mode.PROBE, Mode.AS_WRITTEN):
        options.enable_cpu_mem_arena = False
    if mode is Mode.AS_WRITTEN:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        # In the file's own order, a tensor can be freed as soon as the node after it has looked at it.
        options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
    return options


class OrtSession(Session):
    def __init__(self, model: Path | bytes, options: ort.SessionOptions) -> None:
        source = model if isinstance(model, bytes) else str(model)
        try:
            self._session = ort.InferenceSession(
                source, options, providers=["CPUExecutionProvider"], enable_fallback=0
            )
            outputs = self._session.get_outputs()
            self.inputs = {value.name: _port(value) for value in self._session.get_inputs()}
            self.outputs = {value.name: _port(value) for value in outputs}
            self._optional = {value.name for value in self._session.get_overridable_initializers()}
            self._fetched = [value.name for value in outputs if value.type.startswith(("tensor", "seq"))]
        except Exception as error:  # the runtime's errors share no base class
            raise _refusal("load the model", error) from error

    @classmethod
    def of(cls, model: onnx.ModelProto, scratch: Scratch, options: ort.SessionOptions) -> "OrtSession":
        """Load a graph from memory, with settings that no mode has."""
        path = scratch.new_path(".onnx")
        path.write_bytes(model.SerializeToString())
        try:
            return cls(path, options)
        finally:
            path.unlink()

    def __call__(self, tensors: Tensors) -> dict[str, Array]:
        names = [*self.inputs, *self._optional.intersection(tensors)]
        feeds = {name: tensors[name] for name in names}
        try:
            values = self._session.run(self._fetched, feeds)
        except Exception as error:
            raise _refusal("run the model on this data", error) from error
        outputs = {}
        for name, value in zip(self._fetched, values, strict=True):
            outputs[name] = _as_one_array(value) if isinstance(value, list) else value
        return outputs

    def end_profiling(self) -> Path:
        """Close the profiler's log, and return its path."""
        return Path(self._session.end_profiling())


def _port(value: ort.NodeArg) -> Port:
    tensor = _TENSOR_TYPE.fullmatch(value.type)
    if tensor is None:
        return Port(None, ())
    return Port(onnx.TensorProto.DataType.Value(tensor[1].upper()), tuple(value.shape))


def cause_of(message: str) -> str:
    """Cut one of the runtime's error messages down to its cause, on one line."""
    words = _PREAMBLE.sub("", message).split()
    return " ".join(words)[:_LONGEST_MESSAGE]


def _refusal(action: str, error: Exception) -> RunError:
    return RunError(f"ONNX Runtime {ort.__version__} cannot {action}: {cause_of(str(error))}")


def _as_one_array(items: list[Array] | list[dict[int | str, float]]) -> Array:
    """Join a sequence: its maps become rows, and its tensors go end to end."""
    tensors = [item for item in items if not isinstance(item, dict)]
    if not tensors:
        maps = [item for item in items if isinstance(item, dict)]
        return np.array([[row[key] for key in sorted(row)] for row in maps], np.float32)
    can_stack = all(item.ndim and item.shape[1:] == tensors[0].shape[1:] for item in tensors)
    return np.asarray(np.concatenate(tensors, axis=0 if can_stack else None))
