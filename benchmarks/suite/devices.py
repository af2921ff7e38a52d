"""Opens a saved model in OpenVINO, or on a device that a plug-in of ONNX Runtime drives."""

import importlib
import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime

from suite.runtime import Arrays, open_session, session_options

Run = Callable[[Arrays], np.ndarray]
"""From one sample's inputs to the model's first output."""


def in_openvino(model: Path, sample: Arrays) -> Run:
    """Compile a model for the shapes of this sample, in float32 and on one thread."""
    import openvino

    core = openvino.Core()
    loaded = core.read_model(model)
    loaded.reshape({name: array.shape for name, array in sample.items()})
    compiled = core.compile_model(
        loaded, "CPU", {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32"}
    )
    return lambda inputs: compiled(inputs)[0]


def on_device(target: str, model: Path, sample: Arrays) -> tuple[Run, int]:
    """Load a model for the shapes of this sample on `qnn`, or else on WebGPU.

    Returns:
        The model, and how many of its nodes are left to the CPU.
    """
    os.environ.setdefault("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER", "1")
    plug_in = importlib.import_module("onnxruntime_qnn" if target == "qnn" else "onnxruntime_ep_webgpu")
    settings = {"backend_path": plug_in.get_qnn_htp_path()} if target == "qnn" else {}
    if not _devices(plug_in.get_ep_name()):
        onnxruntime.register_execution_provider_library(plug_in.get_ep_name(), plug_in.get_library_path())

    options = session_options(threads=0)
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    options.add_provider_for_devices(_devices(plug_in.get_ep_name())[:1], settings)
    for declared in open_session(model).get_inputs():
        for axis, length in zip(declared.shape, sample[declared.name].shape, strict=True):
            if isinstance(axis, str):
                options.add_free_dimension_override_by_name(axis, length)
    session = onnxruntime.InferenceSession(model, options, enable_fallback=0)

    parts = session.get_provider_graph_assignment_info()
    left = sum(len(part.get_nodes()) for part in parts if part.ep_name == "CPUExecutionProvider")
    return lambda inputs: session.run(None, inputs)[0], left


def _devices(provider: str) -> list[onnxruntime.OrtEpDevice]:
    return [device for device in onnxruntime.get_ep_devices() if device.ep_name == provider]
