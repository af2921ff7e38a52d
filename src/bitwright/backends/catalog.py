"""Every back end."""

from bitwright.backends.onnx_runtime import devices
from bitwright.backends.onnx_runtime.backend import OnnxRuntime
from bitwright.backends.onnx_runtime.stand_in import StandIn
from bitwright.backends.openvino.backend import OpenVino

CPU = OnnxRuntime("ONNX Runtime")
STANDARD = OnnxRuntime("standard ONNX", is_portable=True)
"""For any runtime. ONNX Runtime stands in for them, and is held to the standard operators."""
WASM = OnnxRuntime("onnxruntime-web", slow_operators=("MatMulNBits",), processor="wasm")
"""The CPU's kernels compiled to WebAssembly, for which the native ones stand in."""
OPENVINO = OpenVino()
WEBGPU = StandIn("WebGPU", device=devices.WEBGPU, operators=("MatMulNBits",))
WEBGPU_HALF = StandIn("WebGPU in float16", device=devices.WEBGPU_HALF, operators=("MatMulNBits",))
QNN = StandIn("QNN", is_portable=True, device=devices.QNN, operators=("QDQ",))

BACKENDS = (CPU, STANDARD, WASM, OPENVINO, WEBGPU, WEBGPU_HALF, QNN)
REFERENCE = CPU
"""Runs the float model and the probes, whatever the target."""
