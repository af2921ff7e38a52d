"""Times whole models, and lists the nodes that they run."""

import json
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

from bitwright.graph import protos
from bitwright.records import Tensors
from bitwright.runtime.session import Session, brief, options
from bitwright.scratch import Scratch


@dataclass(frozen=True)
class Node:
    """One node as the runtime ran it."""

    op: str
    inputs: tuple[tuple[int, ...], ...]
    """Their shapes. Weights that were packed at load are left out."""
    values: int
    """In its first output."""
    seconds: float


def latencies(runs: Sequence[Callable[[], object]], seconds: float = 1.5) -> list[float]:
    """Each run's median time. They are taken in turn, so that a busy moment hits all alike."""
    times: list[list[float]] = []
    begun = time.perf_counter()
    while len(times) < 4 or (len(times) < 200 and time.perf_counter() - begun < seconds):
        times.append([])
        for run in runs:
            start = time.perf_counter()
            run()
            times[-1].append(time.perf_counter() - start)
    return [float(median) for median in np.median(times[1:], axis=0)]


def profile(
    model: onnx.ModelProto, inputs: Tensors, scratch: Scratch, runs: int = 1, portable: bool = True
) -> list[Node]:
    """By the runtime's own profiler, with each node's best time. `portable` leaves out changes of layout,
    which depend on the processor."""
    chosen = brief(1) if runs == 1 else options(1)
    chosen.enable_profiling, chosen.profile_file_prefix = True, str(scratch.new_path())
    if portable:
        chosen.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    tagged, tags = protos.tagged(model)  # the profiler writes names into its JSON unescaped
    session, found = Session.of(tagged, scratch, chosen=chosen), []
    for _ in range(runs):
        session({tags[name]: array for name, array in inputs.items() if name in tags})
    for event in json.loads(Path(session.inner.end_profiling()).read_bytes(), strict=False):
        if event.get("cat") == "Node" and event["name"].endswith("_kernel_time"):
            given, made = (
                [tuple(*x.values()) for x in event["args"].get(f"{side}_type_shape", ())]
                for side in ("input", "output")
            )
            found.append(
                Node(
                    event["args"]["op_name"],
                    tuple(given),
                    math.prod(made[0]) if made else 0,
                    event["dur"] * 1e-6,
                )
            )
    count = len(found) // runs
    return [min(found[place::count], key=lambda node: node.seconds) for place in range(count)]
