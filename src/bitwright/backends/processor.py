"""The processor that this process runs on."""

import platform
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from llvmlite import binding

# From the features that LLVM detects to classes of the cost model. The first that a processor has counts.
_CLASSES = {"amx-int8": "amx", "avx512vnni": "vnni", "avxvnni": "vnni", "avx512bw": "avx512", "neon": "arm"}
_DOT_PRODUCTS = ("avx512vnni", "avxvnni", "dotprod")


@dataclass(frozen=True)
class Host:
    name: str
    cost_class: str
    dot_product: bool | None
    """Whether it has int8 dot-product instructions; None if its features are not known."""


@cache
def host() -> Host:
    """Detect this machine's processor."""
    features = binding.get_host_cpu_features()
    classes = [name for feature, name in _CLASSES.items() if features.get(feature)]
    dot_product = any(features.get(feature) for feature in _DOT_PRODUCTS) if features else None
    return Host(_model_name(), classes[0] if classes else "avx2", dot_product)


def _model_name() -> str:
    """On Linux, `platform` knows only the architecture."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text("utf-8", "replace").splitlines() if info.exists() else []
    for line in lines:
        key, _, value = line.partition(":")
        if key.strip() == "model name":
            return value.strip()
    return platform.processor() or platform.machine()
