"""What loading a model costs, measured in a fresh process so that nothing else is counted."""

import json
import platform
import subprocess
import sys
from pathlib import Path

_SCRIPT = """
import ctypes, json, sys, time, onnxruntime, psutil
options = onnxruntime.SessionOptions()
options.intra_op_num_threads, options.log_severity_level = 1, 4
before, start = psutil.Process().memory_info().rss, time.perf_counter()
session = onnxruntime.InferenceSession(sys.argv[1], options, providers=["CPUExecutionProvider"])
seconds = time.perf_counter() - start
held, trimmed = max(psutil.Process().memory_info().rss - before, 0), None
if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
    libc.malloc_trim(0)
    trimmed = max(psutil.Process().memory_info().rss - before, 0)
print(json.dumps([seconds, held, trimmed]))
"""


def footprint(path: Path) -> dict[str, float | None]:
    """Seconds to load, the resident bytes that it adds, and those left once glibc returns what is free."""
    try:
        done = subprocess.run([sys.executable, "-P", "-c", _SCRIPT, path], capture_output=True, check=True)
        seconds, memory, trimmed = json.loads(done.stdout.splitlines()[-1])
    except (OSError, subprocess.CalledProcessError, ValueError, IndexError):
        seconds = memory = trimmed = None
    return {"load_seconds": seconds, "memory_bytes": memory, "trimmed_bytes": trimmed}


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
