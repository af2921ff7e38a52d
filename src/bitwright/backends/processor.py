"""The processor that timings were taken on."""

import platform
from pathlib import Path


def processor() -> dict[str, str | bool | None]:
    """The processor's name, and whether it has int8 dot-product instructions (None if that is unknown)."""
    try:
        lines = Path("/proc/cpuinfo").read_text("utf-8", "replace").splitlines()
    except OSError:
        lines = []
    facts = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    flags = (facts.get("flags") or facts.get("Features") or "").split()
    return {
        "name": facts.get("model name") or platform.processor() or platform.machine(),
        "dot_product": bool({"avx512_vnni", "avx_vnni", "asimddp"}.intersection(flags)) if flags else None,
    }
