"""Times whole models, their nodes, and the memory that feeds them."""

import json
import time
import timeit
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np
import onnx

from bitwright.graph import protos
from bitwright.records import Tensors
from bitwright.runtime.session import RunError, Session, options
from bitwright.scratch import Scratch

K = TypeVar("K")
LEAST_SECONDS = 5e-7  # the profiler counts whole microseconds
_RUNS = 9
_CACHE_BYTES = 32 << 20  # a common size for the last level of a processor's cache


def latencies(runs: Sequence[Callable[[], object]], seconds: float = 3.0) -> list[float]:
    """Each run's median time. They are taken in turn, so that a busy moment hits all alike."""
    times: list[list[float]] = []
    begun = time.perf_counter()
    while len(times) < 6 or (len(times) < 200 and time.perf_counter() - begun < seconds):
        times.append([])
        for run in runs:
            start = time.perf_counter()
            run()
            times[-1].append(time.perf_counter() - start)
    return [float(median) for median in np.median(times[1:], axis=0)]


def profile(
    models: Mapping[K, onnx.ModelProto], inputs: Tensors, scratch: Scratch, threads: int
) -> dict[K, list[tuple[str, float]]]:
    """For each model that the runtime loads, each node's operator and best time, by its own profiler."""
    sessions = {}
    for key, model in models.items():
        chosen = options(threads)
        chosen.enable_profiling, chosen.profile_file_prefix = True, str(scratch.new_path())
        tagged, tags = protos.tagged(model)  # the profiler writes names into its JSON unescaped
        try:
            session = Session.of(tagged, scratch, chosen=chosen)
        except RunError:
            continue
        sessions[key] = session, {tags[name]: array for name, array in inputs.items() if name in tags}
    for _ in range(_RUNS):
        for session, feed in sessions.values():
            session(feed)
    return {key: _node_times(session) for key, (session, _) in sessions.items()}


def _node_times(session: Session) -> list[tuple[str, float]]:
    runs = defaultdict(list)
    for event in json.loads(Path(session.inner.end_profiling()).read_bytes(), strict=False):
        if event.get("cat") == "Node" and event["name"].endswith("_kernel_time"):
            runs[event["name"], event["args"]["op_name"]].append(event["dur"] * 1e-6)
    return [(op, max(min(times), LEAST_SECONDS)) for (_, op), times in runs.items()]


def seconds_per_byte(nbytes: int) -> float:
    """How long weights take to arrive from memory: no time at all, if so many fit the processor's cache."""
    if nbytes < _CACHE_BYTES:
        return 0.0
    weights = np.ones(min(nbytes, 4 * _CACHE_BYTES) // 4, np.float32)
    return min(timeit.repeat(weights.max, number=1, repeat=3)) / weights.nbytes
