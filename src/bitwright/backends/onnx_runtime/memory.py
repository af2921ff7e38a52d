"""What loading a model costs, and giving this process's freed memory back."""

import ctypes
import gc
import json
import logging
import subprocess
import sys
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bitwright.backends.timing import Node
from bitwright.records import Tensors
from bitwright.support.scratch import Scratch

_SESSION_BYTES, _LIVE_TENSORS = 12_000_000, 4  # fitted to the peaks in benchmarks/models.py
_WORTH_RELEASING = 50_000_000  # bytes of weights: with fewer, collecting takes longer than it is worth
# A fresh process, so that nothing else is counted, and a kernel that dies takes no job with it.
_SCRIPT = """
import ctypes, json, sys, time, numpy, onnxruntime, psutil
options, own = onnxruntime.SessionOptions(), psutil.Process()
graphs, trials = json.loads(sys.argv[1])
feeds = [dict(numpy.load(file)) for _, file in graphs]
options.intra_op_num_threads, options.log_severity_level = 1, 4
before, start = own.memory_info().rss, time.perf_counter()
sessions = [onnxruntime.InferenceSession(x, options, ["CPUExecutionProvider"]) for x, _ in graphs]
seconds, held, trimmed = time.perf_counter() - start, own.memory_info().rss, None
def run(session, inputs):
    taken = {x.name: inputs[x.name] for x in session.get_inputs()}
    return session.run(None, {n: x.astype(object) if x.dtype.kind == "U" else x for n, x in taken.items()})
for session, inputs in zip(sessions, feeds):
    run(session, inputs)
if sys.platform == "linux":  # where getrusage would count the parent's peak too
    peak = next(1024 * int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmHWM"))
    if hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)
        trimmed = min(own.memory_info().rss, held)
else:
    peak = getattr(own.memory_info(), "peak_wset", 0) or __import__("resource").getrusage(0).ru_maxrss
print(json.dumps([seconds, *(x and max(x - before, 0) for x in (held, trimmed, peak))]), flush=True)
for file in trials:
    try:
        shapes = [getattr(x, "shape", None) for x in run(sessions[0], dict(numpy.load(file)))]
    except Exception:
        shapes = None
    print(json.dumps(shapes), flush=True)
"""
_FIGURES = ("load_seconds", "memory_bytes", "trimmed_bytes", "peak_bytes")


def _saved(inputs: Tensors, scratch: Scratch) -> Path:
    arrays: dict[str, Any] = {name: x.astype(str) if x.dtype == object else x for name, x in inputs.items()}
    with zipfile.ZipFile(file := scratch.new_path(".npz"), "w") as archive:  # savez reserves some names
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)
    return file


def footprint(
    graphs: Sequence[tuple[Path, Tensors]], scratch: Scratch, trials: Sequence[Tensors] = ()
) -> tuple[dict[str, float | None], list[Any]]:
    """Load a model in a fresh process, run each of its graphs once, and then the first on the `trials`.

    Returns:
        The seconds to load, the resident bytes that it adds, those left once glibc returns what is free, and
        the peak. And for each trial its outputs' shapes, or None if it failed.
    """
    files = [(str(path), str(_saved(inputs, scratch))) for path, inputs in graphs]
    task = json.dumps([files, [str(_saved(inputs, scratch)) for inputs in trials]])
    try:
        done = subprocess.run([sys.executable, "-P", "-c", _SCRIPT, task], capture_output=True, check=False)
        figures, *shapes = (
            json.loads(line) for line in done.stdout.splitlines() if line.startswith((b"[", b"null"))
        )
    except (OSError, ValueError) as error:
        logging.getLogger(__name__).info("Loading %s was not measured: %s", graphs[0][0].name, error)
        return dict.fromkeys(_FIGURES), []
    return dict(zip(_FIGURES, figures, strict=True)), shapes + [None] * (len(trials) - len(shapes))


def release_memory(scratch: Scratch) -> None:
    """Edited graphs are cycles that hold their weights, and glibc keeps what each thread has freed."""
    if scratch.tensor_bytes > _WORTH_RELEASING:
        gc.collect()
        if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
            trim(0)


def activation_bytes(nodes: Sequence[Node]) -> int:
    """About what a session needs beside its weights: its own upkeep, and a few of its largest tensors."""
    return _SESSION_BYTES + 4 * _LIVE_TENSORS * max((node.values for node in nodes), default=0)
