"""Says what a model holds, and how the runtime will run it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from onnx_ir.serde import SerdeError

from bitwright.backends import REFERENCE, RunError
from bitwright.backends.onnx_runtime.kernels import Kernels
from bitwright.graph import protos
from bitwright.graph.analysis.weighted import Weighted, find_weighted, join_tables, type_name
from bitwright.graph.load import Loaded, load
from bitwright.graph.prepare import MARK, is_quantized
from bitwright.graph.tensors import tensor_bytes
from bitwright.jobs.inputs import workspace
from bitwright.model.drivers.base import Driver
from bitwright.model.model import Model
from bitwright.model.preparing import prepare_model
from bitwright.records import DataOptions, TensorSpec
from bitwright.report.contents import Data, heading, jsonable, processor, versions
from bitwright.sources.resolve import resolve_model
from bitwright.support.errors import InputError
from bitwright.support.events import Progress
from bitwright.support.scratch import Scratch


def inspect(model: Any, *, progress: Progress | None = None) -> dict[str, Any]:
    """A model's layers, types and bytes, and the kernels that ONNX Runtime picks for it on this processor.

    `model` is an ONNX file or ModelProto, a model folder or a hub id, float or quantized by any tool.
    """
    with workspace(progress) as scratch, resolve_model(model, None, DataOptions()) as source:
        loaded = load(source.alone("inspect"), scratch)
        proto, notes = loaded.proto, []
        try:
            kernels = Kernels(proto, scratch)
        except RunError as error:
            kernels = None
            notes.append(f"The kernels are not known. {error}")
        quantized, weighted = is_quantized(proto), find_weighted(proto)
        layers = _stored_layers(weighted, kernels)
        if kernels and not quantized:
            try:
                layers = _plan_layers(loaded, scratch, weighted, kernels)
            except InputError as error:
                notes.append(f"`quantize` would refuse it. {error}")
            except SerdeError as error:
                raise InputError(
                    f"{source.graphs[0]} is corrupt: its graph cannot be read. Export it again."
                ) from error
    types: Counter[str] = Counter()
    for tensor in protos.all_tensors(proto):
        types[type_name(tensor)] += tensor_bytes(tensor)
    totals = kernels.totals.most_common() if kernels else []
    tools = {"inspected_with": REFERENCE.version, "processor": processor()}
    found = heading("inspection") | {
        "model": {
            "name": source.name,
            "bytes": loaded.nbytes,
            "files": len(loaded.files),
            "producer": _text(proto.producer_name),
            "quantized": quantized,
            "by_bitwright": any(entry.key == MARK for entry in proto.metadata_props),
        },
        "inputs": [_spec(spec) for spec in loaded.signature.inputs],
        "outputs": [_spec(spec) for spec in loaded.signature.outputs],
        "runtime": versions(proto, REFERENCE) | ({} if kernels else {"oldest": None}) | tools,
        "bytes_by_type": dict(types.most_common()),
        "layers": layers,
        "kernels": [asdict(kernel) | {"count": count} for kernel, count in totals],
        "quantized_in_float": [r["name"] for r in layers if r["quantized"] and r["compute"] == "float"],
        "warnings": notes,
    }
    return dict(jsonable(found))


def _text(value: Any) -> Any:
    """Protobuf hands over a string that is not UTF-8 as bytes."""
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _spec(spec: TensorSpec) -> Data:
    return {
        "name": _text(spec.name),
        "type": "string" if spec.dtype.kind == "O" else spec.dtype.name,
        "shape": None if spec.shape is None else [_text(axis) for axis in spec.shape],
    }


def _run_by(entry: Weighted | None, kernels: Kernels | None) -> Data:
    kernel = kernels.of(entry) if kernels and entry else None
    return {"kernel": kernel and kernel.op, "compute": kernel and kernel.compute}


def _stored_layers(weighted: list[Weighted], kernels: Kernels | None) -> list[Data]:
    """Layers as the file has them. A tensor that several read counts for the first."""
    rows, counted = [], set[str]()
    for entry in join_tables(weighted):
        own = [tensor for name, tensor in entry.tensors.items() if name not in counted]
        counted.update(entry.tensors)
        row = {
            "name": entry.node.name or entry.operands[0],
            "op": entry.node.op_type,
            "shape": list(entry.main.dims),
            "type": type_name(entry.main),
            "bytes": sum(map(tensor_bytes, own)),
            "quantized": entry.quantized,
        }
        rows.append(row | _run_by(entry, kernels))
    return rows


def _plan_layers(
    loaded: Loaded, scratch: Scratch, weighted: Sequence[Weighted], kernels: Kernels
) -> list[Data]:
    """Layers as `quantize` finds them, each with the kernel that runs it in the user's own file."""
    prepared, rows = prepare_model(Model((loaded,), Driver((loaded,), DataOptions())), scratch), []
    nodes = {entry.node.name: entry for entry in weighted}
    tensors = {name: e for e in reversed(weighted) for name in (*e.node.output, *e.operands, *e.tensors)}
    for layer in prepared.layers:
        names = [layer.weight, *(name for site in layer.sites for name in (site.output, site.end))]
        entry = nodes.get(layer.aliases[0]) or next(
            (tensors[name] for name in names if name in tensors), None
        )
        itemsize = 2 if prepared.half else layer.itemsize
        row = {
            "name": layer.name,
            "op": layer.op,
            "shape": layer.shape,
            "type": type_name(entry.main) if entry else f"float{8 * itemsize}",
            "bytes": layer.size * itemsize,
            "quantized": False,
        }
        rows.append(row | _run_by(entry, kernels))
    return rows
