"""The process that `provider.py` starts. It writes each call's outputs, and then an answer in JSON."""

import importlib
import json
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort

Inputs = dict[str, np.ndarray]
Order = dict[str, Any]
"""What `Provider.run` asks for."""


def find_device(order: Order) -> tuple[ort.OrtEpDevice, dict[str, str]]:
    """Register the plug-in, and return its first device with the options for it."""
    module = importlib.import_module(order["module"])
    name = module.get_ep_name()
    ort.register_execution_provider_library(name, module.get_library_path())
    devices = [device for device in ort.get_ep_devices() if device.ep_name == name]
    if not devices:
        raise RuntimeError("it finds no device")
    libraries = {option: getattr(module, function)() for option, function in order["libraries"].items()}
    return devices[0], libraries


def named_lengths(graph: str, inputs: Inputs) -> dict[str, int]:
    """The length that these inputs give to each axis that the graph leaves free."""
    lengths = {}
    for value in onnx.load(graph, load_external_data=False).graph.input:
        if value.name in inputs:
            for axis, length in zip(value.type.tensor_type.shape.dim, inputs[value.name].shape, strict=False):
                if axis.dim_param:
                    lengths[axis.dim_param] = length
    return lengths


def open_session(
    graph: str, device: ort.OrtEpDevice, libraries: dict[str, str], lengths: dict[str, int]
) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    options.add_provider_for_devices([device], libraries)
    for name, length in lengths.items():
        options.add_free_dimension_override_by_name(name, length)
    return ort.InferenceSession(graph, options, enable_fallback=0)


def placement(session: ort.InferenceSession) -> dict[str, Counter[str]]:
    counts: dict[str, Counter[str]] = {"on_device": Counter(), "on_cpu": Counter()}
    for part in session.get_provider_graph_assignment_info():
        where = "on_cpu" if part.ep_name == "CPUExecutionProvider" else "on_device"
        counts[where].update(node.op_type for node in part.get_nodes())
    return counts


def answer(order: Order) -> dict[str, object]:
    action = "start"
    try:
        device, libraries = find_device(order)
        session = None
        compiled_for = None
        for input_file, output_file in zip(order["inputs"], order["outputs"], strict=True):
            inputs = dict(np.load(input_file))
            lengths = named_lengths(order["graph"], inputs) if order["fixes_shapes"] else {}
            if session is None or lengths != compiled_for:
                action = "load the model"
                session = open_session(order["graph"], device, libraries, lengths)
                compiled_for = lengths

            action = "run the model on this data"
            taken = [value.name for value in (*session.get_inputs(), *session.get_overridable_initializers())]
            feeds = {name: inputs[name] for name in taken if name in inputs}
            tensors = [value for value in session.get_outputs() if value.type.startswith("tensor")]
            names = [value.name for value in tensors if value.type != "tensor(string)"]
            np.savez(output_file, *session.run(names, feeds))
    except Exception as error:  # the runtime's errors share no base class
        return {"action": action, "error": str(error)}
    is_emulated = device.device.type == ort.OrtHardwareDeviceType.CPU
    return {"outputs": names, "is_emulated": is_emulated, **placement(session)}


def main() -> None:
    order = json.loads(sys.argv[1])
    Path(order["answer"]).write_text(json.dumps(answer(order)), "utf-8")


if __name__ == "__main__":
    main()
