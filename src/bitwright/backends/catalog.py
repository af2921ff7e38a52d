"""Every back end."""

from bitwright.backends.onnx_runtime.backend import OnnxRuntime

CPU = OnnxRuntime("ONNX Runtime")
STANDARD = OnnxRuntime("standard ONNX", is_portable=True)
"""For any runtime. ONNX Runtime stands in for them, and is held to the standard operators."""
WASM = OnnxRuntime("onnxruntime-web", slow_operators=("MatMulNBits",), processor="wasm")
"""The CPU's kernels compiled to WebAssembly, for which the native ones stand in."""

BACKENDS = (CPU, STANDARD, WASM)
REFERENCE = CPU
"""Runs the float model and the probes, whatever the target."""
