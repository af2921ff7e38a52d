"""How long kernels take, for a few classes of processor. The search goes by this, and never by the clock."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from bitwright.backends.processor import host
from bitwright.support.errors import InputError

Work = Mapping[str, float]
"""Counts of the things that `Processor.nanoseconds` prices."""
TIMED = "timed by bitwright tune"
"""The `source` of the costs that come from a user's file."""


@dataclass(frozen=True)
class Processor:
    """A class of processor, with what each kind of work costs on it."""

    name: str
    source: str
    """Where the figures come from."""
    nanoseconds: Mapping[str, float]
    """For one unit of each kind of work, on one thread."""

    def seconds(self, work: Work, threads: int = 1) -> float:
        """Estimate the time of some work that so many threads share.

        Weights arrive from memory while the arithmetic goes on, so the slower of the two counts.
        """
        times = {kind: count * self.nanoseconds[kind] * 1e-9 for kind, count in work.items()}
        waiting = times.pop("byte", 0.0)
        calls = times.pop("call", 0.0)
        arithmetic = sum(times.values())
        return max(arithmetic, waiting) / threads + calls


# One thread's nanoseconds for a multiply-add, for an element, a byte from memory or a call of a node.
# Fitted by benchmarks/cost_model.py on a Skylake Xeon at 2 GHz.
_AVX512 = {
    "float product": 0.0424,
    "int8 product": 0.0239,
    "nbits product": 0.0794,
    "batched product": 0.0484,
    "float conv": 0.0304,
    "int8 conv": 0.0155,
    "float depthwise": 0.172,
    "int8 depthwise": 0.162,
    "float step": 0.462,
    "int8 step": 0.232,
    "patch": 0.0773,
    "pass": 0.993,
    "quantize": 0.364,
    "rescale": 1.02,
    "move": 0.869,
    "norm": 2.74,
    "exp": 2.16,
    "softmax": 1.44,
    "index": 19.9,
    "byte": 0.178,
    "call": 3190.0,
}
# The same on an AMD Zen 3.
_AVX2 = {
    "float product": 0.0232,
    "int8 product": 0.0106,
    "nbits product": 0.0348,
    "batched product": 0.0173,
    "float conv": 0.0219,
    "int8 conv": 0.0101,
    "float depthwise": 0.0514,
    "int8 depthwise": 0.048,
    "float step": 0.206,
    "int8 step": 0.0727,
    "patch": 0.0543,
    "pass": 0.22,
    "quantize": 0.852,
    "rescale": 0.265,
    "move": 0.189,
    "norm": 0.777,
    "exp": 1.15,
    "softmax": 0.54,
    "index": 9.22,
    "byte": 0.0557,
    "call": 751.0,
}
# The same on an AMD Zen 4, which has VNNI.
_VNNI = {
    "float product": 0.0217,
    "int8 product": 0.00592,
    "nbits product": 0.0187,
    "batched product": 0.0242,
    "float conv": 0.0194,
    "int8 conv": 0.00485,
    "float depthwise": 0.0402,
    "int8 depthwise": 0.0239,
    "float step": 0.143,
    "int8 step": 0.0538,
    "patch": 0.0192,
    "pass": 0.249,
    "quantize": 0.0946,
    "rescale": 0.263,
    "move": 0.256,
    "norm": 0.576,
    "exp": 0.655,
    "softmax": 0.36,
    "index": 8.15,
    "byte": 0.0854,
    "call": 999.0,
}
# The same on a Xeon with AMX, whose tiles the runtime uses for int8 products.
_AMX = {
    "float product": 0.0258,
    "int8 product": 0.00474,
    "nbits product": 0.028,
    "batched product": 0.0123,
    "float conv": 0.0182,
    "int8 conv": 0.00436,
    "float depthwise": 0.0732,
    "int8 depthwise": 0.0377,
    "float step": 0.18,
    "int8 step": 0.0987,
    "patch": 0.0281,
    "pass": 0.461,
    "quantize": 0.562,
    "rescale": 0.455,
    "move": 0.502,
    "norm": 1.87,
    "exp": 1.62,
    "softmax": 0.568,
    "index": 6.89,
    "byte": 0.122,
    "call": 786.0,
}
# The same in onnxruntime-web, on that Xeon.
_WASM = {
    "float product": 0.0898,
    "int8 product": 0.0372,
    "nbits product": 0.125,
    "batched product": 0.0546,
    "float conv": 0.0967,
    "int8 conv": 0.0543,
    "float depthwise": 0.457,
    "int8 depthwise": 1.78,
    "float step": 0.383,
    "int8 step": 0.552,
    "patch": 0.0588,
    "pass": 0.584,
    "quantize": 0.414,
    "rescale": 1.3,
    "move": 0.355,
    "norm": 7.52,
    "exp": 6.3,
    "softmax": 3.37,
    "index": 10.2,
    "byte": 0.386,
    "call": 1030.0,
}
# The multiple of float's speed that int8 products have with dot-product instructions. Arm publishes
# four times float's peak, of which a kernel is taken to reach four fifths.
_DOT_PRODUCT_SPEEDUP = 3.25
_DOT_PRODUCT_FACTOR = _AVX512["float product"] / _DOT_PRODUCT_SPEEDUP / _AVX512["int8 product"]
_INTEGER_PRODUCTS = ("int8 product", "int8 conv", "nbits product")
_SCALED = _AVX512 | {kind: _AVX512[kind] * _DOT_PRODUCT_FACTOR for kind in _INTEGER_PRODUCTS}
PROCESSORS = (
    Processor("avx2", "measured", _AVX2),
    Processor("avx512", "measured", _AVX512),
    Processor("vnni", "measured", _VNNI),
    Processor("amx", "measured", _AMX),
    Processor("wasm", "measured", _WASM),
    Processor("arm", "scaled from published figures", _SCALED),
)


def processor_class(name: str | None = None) -> Processor:
    """Look up a class of processor, by default this machine's.

    Raises:
        InputError: If there is none of that name.
    """
    wanted = name or host().cost_class
    for processor in PROCESSORS:
        if processor.name == wanted:
            return processor
    names = ", ".join(processor.name for processor in PROCESSORS)
    raise InputError(f"tune_for is {name!r}. Use one of: {names}.")


def total(parts: Iterable[Work]) -> Work:
    """Add up several pieces of work, kind by kind."""
    counts: dict[str, float] = {}
    for part in parts:
        for kind, count in part.items():
            counts[kind] = counts.get(kind, 0) + count
    return counts
