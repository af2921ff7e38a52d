"""Says what a model holds, and how the runtime will run it."""

from bitwright.backends import REFERENCE
from bitwright.jobs.inputs import load_one_graph, workspace
from bitwright.jobs.keywords import ModelLike
from bitwright.records import DataOptions
from bitwright.report.layout.inspection import inspection
from bitwright.report.types import Inspection
from bitwright.sources.resolve import resolve_model
from bitwright.stages.assess.runtime import runtime_needs
from bitwright.stages.inspection import list_contents
from bitwright.support.events import Progress


def inspect(model: ModelLike, *, progress: Progress | None = None) -> Inspection:
    """List a model's layers, types and bytes, and the kernels that ONNX Runtime picks on this processor.

    Args:
        model: An ONNX file or ModelProto, a model folder or a hub id. It has one graph, which is float or
            was quantized by any tool.
        progress: As for `quantize`.

    Returns:
        The listing. If the runtime or `quantize` would refuse the model, its `warnings` say why.

    Raises:
        InputError: If the model cannot be found or read, or has several graphs.
    """
    with workspace(progress) as scratch, resolve_model(model, None, DataOptions()) as source:
        loaded = load_one_graph(source, "inspect", scratch)
        contents = list_contents(loaded, scratch)
        (graph,) = loaded.graphs
        return inspection(source.name, graph, contents, runtime_needs([graph.proto], REFERENCE))
