"""Runs a saved model in stock ONNX Runtime, and measures its size, speed, load time and memory."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

BATCH_SIZE = 8
WARM_ROUNDS = 3  # untimed runs of each model, in which the runtime sets up its buffers
TIMED_ROUNDS = 22
FRESH_PROCESSES = 3  # for each model's load time and memory, of which the least counts

Arrays = dict[str, np.ndarray]


def session_options(threads: int) -> onnxruntime.SessionOptions:
    """Give the default options, without warnings. With 0 threads the runtime uses every core."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    return options


def open_session(model: Path, threads: int = 0) -> onnxruntime.InferenceSession:
    """Open a model on the CPU."""
    return onnxruntime.InferenceSession(model, session_options(threads), providers=["CPUExecutionProvider"])


def in_batches(samples: Arrays) -> Iterator[Arrays]:
    """Cut arrays of shape (samples, ...) into batches."""
    count = len(next(iter(samples.values())))
    for start in range(0, count, BATCH_SIZE):
        yield {name: array[start : start + BATCH_SIZE] for name, array in samples.items()}


def stored_bytes(model: Path) -> int:
    """Add up the sizes of a model's file and of its external data."""
    files = {model}
    for tensor in onnx.load(model, load_external_data=False).graph.initializer:
        for entry in tensor.external_data:
            if entry.key == "location":
                files.add(model.parent / entry.value)
    return sum(file.stat().st_size for file in files)


def median_latencies(models: Sequence[Path], batch: Arrays, rounds: int = TIMED_ROUNDS) -> list[float]:
    """Time each model on one thread, in seconds. They take turns, so that a busy host slows all alike."""
    sessions = [open_session(model, threads=1) for model in models]
    timings: list[list[float]] = [[] for _ in models]
    for _ in range(WARM_ROUNDS + rounds):
        for session, seconds in zip(sessions, timings, strict=True):
            start = time.perf_counter()
            session.run(None, batch)
            seconds.append(time.perf_counter() - start)
    return [float(np.median(seconds[WARM_ROUNDS:])) for seconds in timings]


def cold_start(model: Path, batch: Arrays) -> dict[str, float]:
    """Give the `load_seconds` and `peak_bytes` of a fresh process that opens the model and runs one batch."""
    with tempfile.TemporaryDirectory() as scratch:
        batch_file = Path(scratch, "batch.npz")
        np.savez(batch_file, **batch)
        command = [sys.executable, Path(__file__).with_name("cold_start.py"), model, batch_file]
        trials = [json.loads(subprocess.check_output(command)) for _ in range(FRESH_PROCESSES)]
    return {
        "load_seconds": min(trial["load_seconds"] for trial in trials),
        "peak_bytes": min(trial["peak_bytes"] for trial in trials),
    }
