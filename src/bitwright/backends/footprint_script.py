"""The process that `footprint.py` starts. It imports nothing of bitwright's, which would count as memory.

It prints one line of JSON with the figures, and then one for each of the odd inputs.
"""

import ctypes
import json
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import psutil

Inputs = dict[str, np.ndarray]
Run = Callable[[Inputs], list[object]]
Load = Callable[[str], Run]


def in_onnxruntime() -> Load:
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4

    def run(session: ort.InferenceSession, inputs: Inputs) -> list[object]:
        feeds = {}
        for value in session.get_inputs():
            array = inputs[value.name]
            feeds[value.name] = array.astype(object) if array.dtype.kind == "U" else array
        return list(session.run(None, feeds))

    return lambda path: partial(run, ort.InferenceSession(path, options, ["CPUExecutionProvider"]))


def in_openvino() -> Load:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # or it reports the import
    import openvino

    core = openvino.Core()
    settings = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32"}

    def run(compiled: openvino.CompiledModel, inputs: Inputs) -> list[object]:
        names = [name for port in compiled.inputs for name in port.get_names() if name in inputs]
        return list(compiled({name: inputs[name] for name in names}).to_tuple())

    return lambda path: partial(run, core.compile_model(path, "CPU", settings))


LOADERS = {"onnxruntime": in_onnxruntime, "openvino": in_openvino}


def resident_bytes() -> int:
    return int(psutil.Process().memory_info().rss)


def peak_bytes() -> int:
    if sys.platform == "linux":  # where getrusage would count the parent's peak too
        lines = Path("/proc/self/status").read_text().splitlines()
        return next(1024 * int(line.split()[1]) for line in lines if line.startswith("VmHWM"))
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def trim_memory() -> bool:
    """Have glibc return its free memory. False where there is no glibc."""
    if sys.platform != "linux":
        return False
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "malloc_trim"):
        return False
    libc.malloc_trim(0)
    return True


def main() -> None:
    order = json.loads(sys.argv[1])
    feeds = [dict(np.load(file)) for file in order["inputs"]]
    load = LOADERS[order["package"]]()

    before = resident_bytes()
    start = time.perf_counter()
    sessions = [load(path) for path in order["graphs"]]
    seconds = time.perf_counter() - start
    held = max(resident_bytes() - before, 0)

    for session, inputs in zip(sessions, feeds, strict=True):
        session(inputs)
    peak = max(peak_bytes() - before, 0)
    trimmed = None
    if trim_memory():
        trimmed = min(max(resident_bytes() - before, 0), held)
    print(json.dumps([seconds, held, trimmed, peak]), flush=True)

    for file in order["odd_inputs"]:
        try:
            outputs = sessions[0](dict(np.load(file)))
        except Exception:  # the runtime's errors share no base class
            print("null", flush=True)
        else:
            print(json.dumps([getattr(output, "shape", None) for output in outputs]), flush=True)


if __name__ == "__main__":
    main()
