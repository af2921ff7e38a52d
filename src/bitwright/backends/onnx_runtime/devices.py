"""The GPUs and NPUs that ONNX Runtime has plug-ins for."""

from collections.abc import Mapping
from dataclasses import replace

from bitwright.backends.cost_model import Processor, processor_class
from bitwright.backends.onnx_runtime.provider import Provider


def _ranking(name: str, changes: Mapping[str, float]) -> Processor:
    """No device was timed, so these are a CPU's costs, with the ratios that are known to differ."""
    return Processor(name, "set by hand, and only used to rank plans", {**_CPU, **changes})


_CPU = processor_class("avx2").nanoseconds
# A GPU widens packed weights as it multiplies, and then computes in float.
_GPU = _ranking("gpu", {"nbits product": _CPU["float product"], "quantize": 0})
# An NPU is built for integers. Floats are taken to cost it twice what 16-bit activations do.
_NPU = _ranking(
    "npu",
    {
        "float product": 4 * _CPU["int8 product"],
        "float conv": 4 * _CPU["int8 conv"],
        "float depthwise": 4 * _CPU["int8 conv"],
    },
)

WEBGPU = Provider(
    name="WebGPU",
    processor=_GPU,
    package="onnxruntime-ep-webgpu",
    extra="webgpu",
    needs=(
        "On Linux it takes Vulkan's loader (libvulkan1) and a driver: a GPU's, or one in software such as "
        "Chromium's, named by VK_ICD_FILENAMES=/usr/lib/chromium/vk_swiftshader_icd.json."
    ),
    environment={"ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER": "1"},
)
WEBGPU_HALF = replace(
    WEBGPU,
    floats="float16",
    needs=(
        "It takes a device with the feature shader-f16. In software, the Vulkan driver of a recent Mesa "
        "(lavapipe) has that, and Chromium's does not. --target webgpu needs no such feature."
    ),
)
QNN = Provider(
    name="QNN",
    processor=_NPU,
    package="onnxruntime-qnn",
    extra="qnn",
    needs="It takes a Qualcomm NPU, or x86 Linux, on which the package simulates one.",
    fixes_shapes=True,
    libraries={"backend_path": "get_qnn_htp_path"},
)
