"""Runs a graph in OpenVINO."""

import importlib
import sys
import threading
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from types import ModuleType

import onnx_ir as ir

from bitwright.backends.base import Port, RunError, Session
from bitwright.graph import serialized
from bitwright.graph.editor import name_of
from bitwright.graph.load import parse
from bitwright.records import Array, Tensors
from bitwright.support.errors import InputError

PRECISION = {"INFERENCE_PRECISION_HINT": "f32"}
"""Left to itself, OpenVINO computes in 16-bit floats on some processors, and so differs between them."""
_LONGEST_MESSAGE = 600


@cache
def openvino() -> ModuleType:
    """Import the runtime without its telemetry, which would report the import to its maker.

    Raises:
        InputError: If it is not installed.
    """
    with_telemetry = "openvino_telemetry" in sys.modules
    if not with_telemetry:
        sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # so that importing it fails
    try:
        return importlib.import_module("openvino")
    except ImportError as error:
        raise InputError(
            f"The result must be checked in OpenVINO, which cannot be imported ({error}). "
            "Run pip install 'bitwright[openvino]'."
        ) from error
    finally:
        if not with_telemetry:
            del sys.modules["openvino_telemetry"]


def release() -> str:
    """Return the installed release, without the number of its build."""
    return str(openvino().get_version()).partition("-")[0]


class OpenVinoSession(Session):
    def __init__(self, path: Path, threads: int) -> None:
        core = openvino().Core()
        try:
            model = core.read_model(path)
            compiled = core.compile_model(model, "CPU", {"INFERENCE_NUM_THREADS": threads, **PRECISION})
            self._request = compiled.create_infer_request()
        except RuntimeError as error:
            raise _refusal("load the model", error) from error
        self._one_at_a_time = threading.Lock()  # a request holds the tensors of one run

        # OpenVINO gives a tensor several names, and its axes none, so the ports are read from the file.
        graph = serialized.view(parse(path)).graph
        self.inputs = _ports(value for value in graph.inputs if not value.is_initializer())
        self.outputs = _ports(graph.outputs)
        self._fed = [name for port in compiled.inputs for name in port.get_names() if name in self.inputs]

    def __call__(self, tensors: Tensors) -> dict[str, Array]:
        feeds = {name: tensors[name] for name in self._fed}
        for name, array in feeds.items():
            _check_shape(name, array, self.inputs[name])
        try:
            with self._one_at_a_time:
                results = self._request.infer(feeds)
        except RuntimeError as error:
            raise _refusal("run the model on this data", error) from error
        return dict(zip(self.outputs, results.to_tuple(), strict=True))


def _check_shape(name: str, array: Array, port: Port) -> None:
    """The runtime itself runs on some shapes that the graph rules out."""
    for length, declared in zip(array.shape, port.shape, strict=False):
        if isinstance(declared, int) and 0 < declared != length:
            raise RunError(
                f"The input {name!r} has the shape {array.shape}, and the model takes {port.shape}."
            )


def _ports(values: Iterable[ir.Value]) -> dict[str, Port]:
    ports = {}
    for value in values:
        element_type = None if value.dtype is None else int(value.dtype)
        shape = tuple(axis if isinstance(axis, int) else axis.value for axis in value.shape or ())
        ports[name_of(value)] = Port(element_type, shape)
    return ports


def _refusal(action: str, error: Exception) -> RunError:
    """Its messages begin with the places in its source that the error passed through."""
    lines = [line for line in str(error).splitlines() if not line.startswith("Exception from")]
    cause = " ".join(" ".join(lines).split())[:_LONGEST_MESSAGE]
    return RunError(f"OpenVINO {release()} cannot {action}: {cause}")
