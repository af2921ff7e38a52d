"""OpenVINO on the CPU, as a back end."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx

from bitwright.backends.base import Backend, Footprint, Mode, Node, OutputShapes, Session, Version
from bitwright.backends.cost_model import Processor, processor_class
from bitwright.backends.footprint import measure_footprint
from bitwright.backends.onnx_runtime.profile import profile
from bitwright.backends.onnx_runtime.versions import oldest_runtime
from bitwright.backends.openvino.session import OpenVinoSession, openvino, release
from bitwright.records import Tensors
from bitwright.support.scratch import Scratch
from bitwright.support.threads import CORES


@dataclass(frozen=True)
class OpenVino(Backend):
    """It runs and times the files. Their work is counted from ONNX Runtime's nodes, which are much alike."""

    name: str = "OpenVINO"
    is_portable: bool = True
    runtime: str = "OpenVINO"

    @property
    def version(self) -> str:
        return release()

    def require(self, scratch: Scratch) -> None:
        openvino()

    def has(self, operator: str, domain: str) -> bool:
        return not domain

    def cost_model(self, processor: str | None = None) -> Processor:
        return processor_class(processor)

    def oldest_version(self, model: onnx.ModelProto) -> Version:
        return oldest_runtime(model)

    def open(self, path: Path, mode: Mode = Mode.SERVING, threads: int | None = None) -> Session:
        """A session takes one run at a time, so each run may have all cores."""
        return OpenVinoSession(path, threads or CORES)

    def profile(self, model: onnx.ModelProto, inputs: Tensors, scratch: Scratch) -> list[Node]:
        return profile(model, inputs, scratch)

    def footprint(
        self, graphs: Sequence[tuple[Path, Tensors]], scratch: Scratch, odd_inputs: Sequence[Tensors] = ()
    ) -> tuple[Footprint, list[OutputShapes | None]]:
        return measure_footprint("openvino", graphs, scratch, odd_inputs)
