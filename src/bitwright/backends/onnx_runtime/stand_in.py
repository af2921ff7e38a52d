"""ONNX Runtime's CPU kernels, standing in for a device that one of its plug-ins drives."""

from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from bitwright.backends.base import Mode, RunError, Session
from bitwright.backends.cost_model import Processor
from bitwright.backends.device import Device
from bitwright.backends.onnx_runtime.backend import OnnxRuntime
from bitwright.backends.onnx_runtime.session import OrtSession, session_options
from bitwright.backends.onnx_runtime.versions import NBITS_INT8_COMPUTE
from bitwright.graph import serialized, walk
from bitwright.graph.editor import MICROSOFT
from bitwright.graph.load import parse
from bitwright.support.errors import InputError
from bitwright.support.scratch import Scratch

_NBITS = "MatMulNBits"
_DATA_FOLDER = "session.model_external_initializers_file_folder_path"


@dataclass(frozen=True, kw_only=True)
class StandIn(OnnxRuntime):
    device: Device
    operators: tuple[str, ...]
    """Of those that our kernels write, the ones that the device runs."""

    def require(self, scratch: Scratch) -> None:
        self.device.require(scratch)

    def has(self, operator: str, domain: str) -> bool:
        return not operator or operator in self.operators

    def cost_model(self, processor: str | None = None) -> Processor:
        return self.device.processor

    def open(self, path: Path, mode: Mode = Mode.SERVING, threads: int | None = None) -> Session:
        """The CPU's fused integer kernels round and saturate in ways of their own, so none is used."""
        options = session_options(mode, threads)
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        quicker = _with_rounded_inputs(path) if self.has(_NBITS, MICROSOFT) else None
        if quicker is None:
            return OrtSession(path, options)
        options.add_session_config_entry(_DATA_FOLDER, str(path.parent))
        return OrtSession(quicker, options)


def _with_rounded_inputs(path: Path) -> bytes | None:
    """Let each MatMulNBits round its input to int8, or return None if the file has none.

    The device does not round, so this errs on the safe side. Without it, the CPU widens all of an 8-bit
    weight for each token, and writes two hundred times as slowly.
    """
    try:
        proto = parse(path)
    except InputError as error:
        raise RunError(str(error)) from error
    if _NBITS not in serialized.op_types(proto):
        return None
    model = serialized.editable(proto)
    for node in walk.all_nodes(model):
        if node.op_type == _NBITS:
            node.attributes["accuracy_level"] = ir.AttrInt64("accuracy_level", NBITS_INT8_COMPUTE)
    content: bytes = serialized.serialize(model).SerializeToString()
    return content
