"""What `inspect` returns."""

from typing import TypeVar

from bitwright.backends import REFERENCE
from bitwright.graph.load import Loaded
from bitwright.records import TensorSpec
from bitwright.records.findings import ModelContents, RuntimeNeeds, StoredLayer
from bitwright.report import types
from bitwright.report.layout import common

T = TypeVar("T")


def inspection(name: str, graph: Loaded, contents: ModelContents, needs: RuntimeNeeds) -> types.Inspection:
    """Lay out an inspection.

    Args:
        name: The model's.
        graph: Its one graph.
        contents: What that holds.
        needs: What a runtime needs to load it.
    """
    runtime: types.InspectedRuntime = {
        **common.runtime_needs(needs),
        "inspected_with": REFERENCE.version,
        "processor": common.processor(),
    }
    warnings = []
    if contents.load_error is not None:
        runtime["oldest"] = None
        warnings.append(f"The kernels are not known. {contents.load_error}")
    if contents.quantize_error is not None:
        warnings.append(f"`quantize` would refuse it. {contents.quantize_error}")

    content: types.Inspection = {
        **common.heading("inspection"),
        "model": {
            "name": name,
            "bytes": graph.nbytes,
            "files": len(graph.files),
            "producer": _decoded(graph.proto.producer_name),
            "quantized": contents.is_quantized,
            "by_bitwright": contents.is_by_bitwright,
        },
        "inputs": [_port(spec) for spec in graph.signature.inputs],
        "outputs": [_port(spec) for spec in graph.signature.outputs],
        "runtime": runtime,
        "bytes_by_type": dict(contents.bytes_by_type),
        "layers": [_layer(layer) for layer in contents.layers],
        "kernels": [
            {"op": kernel.op, "domain": kernel.domain, "compute": kernel.compute, "count": count}
            for kernel, count in contents.kernel_counts.items()
        ],
        "quantized_in_float": list(contents.quantized_in_float),
        "warnings": warnings,
    }
    return common.jsonable(content)


def _decoded(value: T) -> T | str:
    """Protobuf hands over a string that is not UTF-8 as bytes."""
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _port(spec: TensorSpec) -> types.Port:
    element_type = "string" if spec.dtype.kind == "O" else spec.dtype.name
    shape = None
    if spec.shape is not None:
        shape = [_decoded(axis) for axis in spec.shape]
    return {"name": _decoded(spec.name), "type": element_type, "shape": shape}


def _layer(layer: StoredLayer) -> types.InspectedLayer:
    kernel = layer.kernel
    return {
        "name": layer.name,
        "op": layer.op,
        "shape": list(layer.shape),
        "type": layer.element_type,
        "bytes": layer.nbytes,
        "quantized": layer.is_quantized,
        "kernel": kernel.op if kernel else None,
        "compute": kernel.compute if kernel else None,
    }
