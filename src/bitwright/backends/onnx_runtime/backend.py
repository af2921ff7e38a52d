"""ONNX Runtime on the CPU, as a back end."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnxruntime as ort

from bitwright.backends.base import Backend, Footprint, Mode, Node, OutputShapes, Session, Version
from bitwright.backends.cost_model import Processor, processor_class
from bitwright.backends.footprint import measure_footprint
from bitwright.backends.onnx_runtime.profile import profile
from bitwright.backends.onnx_runtime.session import OrtSession, session_options
from bitwright.backends.onnx_runtime.versions import oldest_runtime
from bitwright.records import Tensors
from bitwright.support.scratch import Scratch


@dataclass(frozen=True)
class OnnxRuntime(Backend):
    name: str
    is_portable: bool = False
    slow_operators: tuple[str, ...] = ()
    """Those that it has, but that take longer than float compute."""
    processor: str | None = None
    """The class that it runs on, if that is not this machine's."""

    @property
    def version(self) -> str:
        return str(ort.__version__)

    def has(self, operator: str, domain: str) -> bool:
        if domain and self.is_portable:
            return False
        return operator not in self.slow_operators

    def cost_model(self, processor: str | None = None) -> Processor:
        return processor_class(processor or self.processor)

    def oldest_version(self, model: onnx.ModelProto) -> Version:
        return oldest_runtime(model)

    def open(self, path: Path, mode: Mode = Mode.SERVING, threads: int | None = None) -> Session:
        return OrtSession(path, session_options(mode, threads))

    def profile(self, model: onnx.ModelProto, inputs: Tensors, scratch: Scratch) -> list[Node]:
        return profile(model, inputs, scratch)

    def footprint(
        self, graphs: Sequence[tuple[Path, Tensors]], scratch: Scratch, odd_inputs: Sequence[Tensors] = ()
    ) -> tuple[Footprint, list[OutputShapes | None]]:
        return measure_footprint("onnxruntime", graphs, scratch, odd_inputs)
