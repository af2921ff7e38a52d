"""What a runtime needs to load a model."""

from collections.abc import Iterable

import onnx
import onnx_ir as ir

from bitwright.backends import Backend
from bitwright.records.findings import RuntimeNeeds

_STANDARD_DOMAINS = ("", "ai.onnx")


def runtime_needs(graphs: Iterable[onnx.ModelProto], backend: Backend) -> RuntimeNeeds:
    """Return the needs of whichever of a model's graphs takes the newest release of the back end."""
    graph = max(graphs, key=backend.oldest_version)
    opsets = ir.serde.deserialize_opset_import(graph.opset_import)
    opset = max(opsets.get(domain, 0) for domain in _STANDARD_DOMAINS)
    return RuntimeNeeds(backend.oldest_version(graph), opset, graph.ir_version)
