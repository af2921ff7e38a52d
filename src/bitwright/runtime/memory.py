"""What loading a model costs, and giving this process's freed memory back."""

import ctypes
import gc
import json
import logging
import subprocess
import sys
from pathlib import Path

from bitwright.scratch import Scratch

_WORTH_RELEASING = 50_000_000  # bytes of weights: with fewer, collecting takes longer than it is worth
# A fresh process, so that nothing else is counted.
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
    except (OSError, subprocess.CalledProcessError, ValueError, IndexError) as error:
        logging.getLogger(__name__).info("Loading %s was not measured: %s", path.name, error)
        seconds = memory = trimmed = None
    return {"load_seconds": seconds, "memory_bytes": memory, "trimmed_bytes": trimmed}


def release_memory(scratch: Scratch) -> None:
    """Edited graphs are cycles that hold their weights, and glibc keeps what each thread has freed."""
    if scratch.tensor_bytes > _WORTH_RELEASING:
        gc.collect()
        if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
            trim(0)
