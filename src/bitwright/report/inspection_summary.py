"""The text that `inspect` prints."""

from collections.abc import Sequence

from bitwright.records.wording.units import size
from bitwright.records.wording.verdict import some
from bitwright.report.text import labelled, listed, table
from bitwright.report.types import InspectedLayer, InspectedRuntime, Inspection, KernelCount, Port

_COMPUTE_KINDS = ("integer", "float", "lookup", "conversion", "other")
_MOST_PORTS = 8  # that are all listed
_PORTS_OF_LONG_LIST = 6  # that are listed where there are more


def summarize_inspection(inspection: Inspection) -> str:
    """Lay out a table of a model's layers, and sum up the rest in labelled lines."""
    types = [f"{size(nbytes)} {name}" for name, nbytes in inspection["bytes_by_type"].items()]
    lines = [
        ("Model", _model(inspection)),
        *listed("Inputs", _ports(inspection["inputs"])),
        *listed("Outputs", _ports(inspection["outputs"])),
        ("Types", ", ".join(types) or "none"),
        ("Runtime", _runtime(inspection["runtime"])),
        *listed("Kernels", _kernels(inspection["kernels"])),
        *listed("Note", _notes(inspection)),
    ]
    if not inspection["layers"]:
        return labelled(lines)
    layers = table(["layer", "op", "weights", "size", "kernel"], map(_layer_row, inspection["layers"]))
    return f"{layers}\n\n{labelled(lines)}"


def _model(inspection: Inspection) -> str:
    model = inspection["model"]
    stored = size(model["bytes"])
    if model["files"] > 1:
        stored += f" in {model['files']} files"
    if model["by_bitwright"]:
        state = "quantized by bitwright"
    elif model["quantized"]:
        state = "quantized"
    else:
        state = "not quantized"
    return f"{model['name']}: {stored}, {len(inspection['layers']):,} layers, {state}"


def _shape(axes: Sequence[int | str | None] | None) -> str:
    if axes is None:
        return "of any shape"
    lengths = ["?" if axis is None else str(axis) for axis in axes]
    return f"[{', '.join(lengths)}]"


def _ports(ports: Sequence[Port]) -> list[str]:
    lines = [f"{port['name']}: {port['type']} {_shape(port['shape'])}" for port in ports]
    if len(lines) <= _MOST_PORTS:
        return lines
    return [*lines[:_PORTS_OF_LONG_LIST], f"and {len(lines) - _PORTS_OF_LONG_LIST} more"]


def _runtime(runtime: InspectedRuntime) -> str:
    versions = f"opset {runtime['opset']}, IR {runtime['ir_version']}"
    if not runtime["oldest"]:
        return versions
    return f"ONNX Runtime {runtime['oldest']} or later; {versions}"


def _kernels(kernels: Sequence[KernelCount]) -> list[str]:
    lines = []
    for compute in _COMPUTE_KINDS:
        counts = [f"{kernel['count']} {kernel['op']}" for kernel in kernels if kernel["compute"] == compute]
        if counts:
            lines.append(f"{compute}: {', '.join(counts)}")
    return lines


def _notes(inspection: Inspection) -> list[str]:
    notes = list(inspection["warnings"])
    in_float = inspection["quantized_in_float"]
    if in_float:
        notes.append(f"Quantized but run in float, so smaller and no faster: {some(in_float)}.")
    if any(kernel["op"] == "ConvInteger" for kernel in inspection["kernels"]):
        notes.append("ConvInteger is usually slower than a float Conv; QLinearConv is the fast kernel.")
    return notes


def _layer_row(layer: InspectedLayer) -> list[str]:
    weights = f"{layer['type']} {_shape(layer['shape'])}"
    kernel = f"{layer['kernel']} ({layer['compute']})" if layer["kernel"] else "not traced"
    return [layer["name"], layer["op"], weights, size(layer["bytes"]), kernel]
