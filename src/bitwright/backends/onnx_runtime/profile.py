"""Times whole models, and lists the nodes that they run."""

import json
import math
from pathlib import Path

import onnx
import onnxruntime as ort

from bitwright.backends.onnx_runtime.session import Session, brief, options
from bitwright.backends.timing import Node
from bitwright.graph import protos
from bitwright.records import Tensors
from bitwright.support.scratch import Scratch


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
