"""How long kernels take, for a few classes of processor. The search goes by this, and never by the clock."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from llvmlite import binding

from bitwright.errors import InputError

Work = Mapping[str, float]
"""Counts of the things that `Processor.nanoseconds` prices."""


@dataclass(frozen=True)
class Processor:
    name: str
    source: str
    """Where the figures come from."""
    nanoseconds: Mapping[str, float]

    def seconds(self, work: Work, threads: int = 1) -> float:
        """Weights arrive from memory while the arithmetic goes on, so the slower of the two counts."""
        times = {kind: count * self.nanoseconds[kind] * 1e-9 for kind, count in work.items()}
        waiting, calls = times.pop("byte", 0.0), times.pop("call", 0.0)
        return max(sum(times.values()), waiting) / threads + calls


# One thread's nanoseconds for a multiply-add, for an element, a byte from memory or a call of a node.
_AVX512 = {
    "float product": 0.0352,
    "int8 product": 0.0215,
    "nbits product": 0.04,
    "batched product": 0.06,
    "float conv": 0.03,
    "int8 conv": 0.022,
    "float depthwise": 0.2,
    "int8 depthwise": 0.15,
    "float step": 0.18,
    "int8 step": 0.055,
    "patch": 0.3,
    "pass": 0.9,
    "quantize": 0.5,
    "rescale": 0.4,
    "move": 1.7,
    "norm": 1.8,
    "exp": 2.0,
    "softmax": 6.0,
    "index": 20.0,
    "byte": 0.12,
    "call": 3000.0,
}


def _scaled(int8_gain: float) -> dict[str, float]:
    """The measured figures, with int8 products so many times as fast as float ones."""
    change = _AVX512["float product"] / int8_gain / _AVX512["int8 product"]
    return _AVX512 | {kind: _AVX512[kind] * change for kind in ("int8 product", "int8 conv", "nbits product")}


PROCESSORS = (
    Processor("avx2", "scaled from published figures", _scaled(1.9)),
    Processor("avx512", "measured", _AVX512),
    Processor("vnni", "scaled from published figures", _scaled(3.25)),
    Processor("arm", "scaled from published figures", _scaled(3.25)),
)
_FEATURES = {"avx512vnni": "vnni", "avxvnni": "vnni", "avx512bw": "avx512", "neon": "arm"}


def processor_class(name: str | None = None) -> Processor:
    """By default, this machine's."""
    if name is None:
        features = binding.get_host_cpu_features()
        name = next((kind for feature, kind in _FEATURES.items() if features.get(feature)), "avx2")
    for processor in PROCESSORS:
        if processor.name == name:
            return processor
    raise InputError(f"tune_for is {name!r}. Use one of: {', '.join(each.name for each in PROCESSORS)}.")


def total(parts: Iterable[Work]) -> Work:
    found: dict[str, float] = {}
    for part in parts:
        for kind, count in part.items():
            found[kind] = found.get(kind, 0) + count
    return found
