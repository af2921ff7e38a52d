"""A device that ONNX Runtime reaches through a plug-in execution provider.

It runs in a process of its own, since drivers print to stdout, read the environment once, and may crash.
"""

import importlib.metadata
import json
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx_ir as ir

from bitwright.backends.arrays import save_tensors
from bitwright.backends.base import RunError
from bitwright.backends.cost_model import Processor
from bitwright.backends.device import Device, DeviceRun
from bitwright.backends.onnx_runtime.session import cause_of
from bitwright.records import Array, Tensors
from bitwright.support.errors import InputError
from bitwright.support.scratch import Scratch

_SCRIPT = Path(__file__).with_name("provider_script.py")


@dataclass(frozen=True)
class Provider(Device):
    name: str
    processor: Processor
    package: str
    """The distribution that holds the plug-in. Its module has the same name."""
    extra: str
    """Ours that installs it."""
    needs: str
    """A sentence on what else it takes to start."""
    floats: str = "float32"
    """The type that it must be able to compute in."""
    fixes_shapes: bool = False
    """Whether it compiles a graph for one shape of each input."""
    libraries: Mapping[str, str] = field(default_factory=dict)
    """Its options that name a library, each with the function of its module that gives the path."""
    environment: Mapping[str, str] = field(default_factory=dict)
    """Defaults for the variables that it reads."""

    @property
    def version(self) -> str:
        try:
            return importlib.metadata.version(self.package)
        except importlib.metadata.PackageNotFoundError as error:
            raise InputError(
                f"The result must be checked on {self.name}, and {self.package} is not installed. "
                f"Run pip install 'bitwright[{self.extra}]'."
            ) from error

    def require(self, scratch: Scratch) -> None:
        values = np.ones(4, self.floats)
        path = scratch.new_path(".onnx")
        ir.save(_one_node(values), path)
        try:
            self.run(path, [{"x": values}], scratch)
        except RunError as error:
            raise InputError(f"{self.name} cannot be started here. {self.needs} ({error})") from error

    def run(self, path: Path, calls: Sequence[Tensors], scratch: Scratch) -> DeviceRun:
        title = f"{self.name} ({self.package} {self.version})"
        answer_file = scratch.new_path(".json")
        output_files = [scratch.new_path(".npz") for _ in calls]
        order = {
            "module": self.package.replace("-", "_"),
            "libraries": self.libraries,
            "fixes_shapes": self.fixes_shapes,
            "graph": str(path.absolute()),
            "inputs": [save_tensors(inputs, scratch) for inputs in calls],
            "outputs": [str(file) for file in output_files],
            "answer": str(answer_file),
        }
        command = [sys.executable, "-P", str(_SCRIPT), json.dumps(order)]
        environment = {**self.environment, **os.environ}
        process = subprocess.run(command, env=environment, capture_output=True, check=False)
        if not answer_file.exists():
            last_words = cause_of("".join(process.stderr.decode(errors="replace").splitlines()[-1:]))
            raise RunError(f"{title} died on the model, with the code {process.returncode}. {last_words}")

        answer = json.loads(answer_file.read_text("utf-8"))
        if "error" in answer:
            raise RunError(f"{title} cannot {answer['action']}: {cause_of(answer['error'])}")
        outputs = [_read_outputs(file, answer["outputs"]) for file in output_files]
        return DeviceRun(outputs, answer["on_device"], answer["on_cpu"], answer["is_emulated"])


def _one_node(values: Array) -> ir.Model:
    """A Relu of an input `x` that is like these values."""
    kind = ir.DataType.from_numpy(values.dtype)
    given = ir.val("x", kind, values.shape)
    result = ir.val("y", kind, values.shape)
    node = ir.node("Relu", [given], outputs=[result])
    return ir.Model(
        ir.Graph([given], [result], nodes=[node], opset_imports={"": 13}, name="one"), ir_version=7
    )


def _read_outputs(file: Path, names: Sequence[str]) -> Tensors:
    with np.load(file) as archive:
        return {name: archive[f"arr_{place}"] for place, name in enumerate(names)}
