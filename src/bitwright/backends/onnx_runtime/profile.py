"""Lists the nodes that ONNX Runtime runs, by its own profiler."""

import json
import math

import onnx
import onnxruntime as ort

from bitwright.backends.base import Mode, Node, Shape
from bitwright.backends.onnx_runtime.session import OrtSession, session_options
from bitwright.graph import parts, serialized
from bitwright.records import Tensors
from bitwright.support.scratch import Scratch


def profile(
    model: onnx.ModelProto, inputs: Tensors, scratch: Scratch, runs: int = 1, portable: bool = True
) -> list[Node]:
    """Run a graph on one thread, and list its nodes.

    Args:
        model: The graph.
        inputs: What to run it on.
        scratch: Holds its large tensors, and takes the profiler's log.
        runs: Each node gets its best time of so many.
        portable: Whether to leave out the changes of layout, which depend on the processor.
    """
    options = session_options(Mode.BRIEF if runs == 1 else Mode.SERVING, threads=1)
    options.enable_profiling = True
    options.profile_file_prefix = str(scratch.new_path())
    if portable:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED

    tagged, tags = _tagged(model)
    session = OrtSession.of(tagged, scratch, options)
    feeds = {tags[name]: array for name, array in inputs.items() if name in tags}
    for _ in range(runs):
        session(feeds)

    nodes = []
    for event in json.loads(session.end_profiling().read_bytes(), strict=False):
        if event.get("cat") != "Node" or not event["name"].endswith("_kernel_time"):
            continue
        details = event["args"]
        input_shapes = _shapes(details.get("input_type_shape", []))
        output_shapes = _shapes(details.get("output_type_shape", []))
        values = math.prod(output_shapes[0]) if output_shapes else 0
        nodes.append(Node(details["op_name"], input_shapes, values, seconds=event["dur"] * 1e-6))

    per_run = len(nodes) // runs
    return [min(nodes[place::per_run], key=lambda node: node.seconds) for place in range(per_run)]


def _tagged(proto: onnx.ModelProto) -> tuple[onnx.ModelProto, dict[str, str]]:
    """The profiler writes names into its JSON unescaped, so it gets a copy with plain ones."""
    model = serialized.editable(proto)
    tags = parts.tag_names(model.graph)
    return serialized.serialize(model), tags


def _shapes(logged: list[dict[str, list[int]]]) -> tuple[Shape, ...]:
    """The log has each tensor as a map from its type to its shape."""
    return tuple(tuple(*tensor.values()) for tensor in logged)
