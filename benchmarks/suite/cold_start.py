"""Opens a model on one thread, runs one batch, and prints the load time and the memory that this took.

    python cold_start.py MODEL.onnx BATCH.npz

It reads its memory from /proc, so it needs Linux. It imports only what any program that runs a model would.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import onnxruntime


def memory_bytes(field: str) -> int:
    """Read a figure of this process: VmRSS for its resident memory, or VmHWM for the peak of that."""
    status = Path("/proc/self/status").read_text()
    kibibytes = status.partition(f"{field}:")[2].split()[0]
    return 1024 * int(kibibytes)


def main(model: str, batch_file: str) -> None:
    batch = dict(np.load(batch_file))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3

    idle_bytes = memory_bytes("VmRSS")
    start = time.perf_counter()
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    load_seconds = time.perf_counter() - start
    session.run(None, batch)
    peak_bytes = memory_bytes("VmHWM") - idle_bytes
    print(json.dumps({"load_seconds": load_seconds, "peak_bytes": peak_bytes}))


if __name__ == "__main__":
    main(*sys.argv[1:])
