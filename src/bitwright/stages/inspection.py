"""Lists what a graph holds, and the kernel that the runtime picks for each layer."""

from collections import Counter
from collections.abc import Mapping, Sequence

import onnx
from onnx_ir.serde import SerdeError

from bitwright.backends import RunError
from bitwright.backends.onnx_runtime.kernels import Kernels
from bitwright.graph import serialized
from bitwright.graph.analysis.weighted import Weighted, find_weighted, join_tables, type_name
from bitwright.graph.prepare import MARK, is_quantized
from bitwright.graph.tensors import tensor_bytes
from bitwright.model.model import Model
from bitwright.model.preparing import prepare_model
from bitwright.records import Layer
from bitwright.records.findings import Kernel, ModelContents, StoredLayer
from bitwright.support.errors import InputError
from bitwright.support.scratch import Scratch

_HALF_BYTES = 2


def list_contents(model: Model, scratch: Scratch) -> ModelContents:
    """Look into a model, float or quantized by any tool. One that the runtime refuses is listed too.

    Args:
        model: It has one graph.
        scratch: Holds its large tensors.

    Raises:
        InputError: If the graph is corrupt.
    """
    (graph,) = model.graphs
    proto = graph.proto
    kernels = None
    load_error = None
    try:
        kernels = Kernels(proto, scratch)
    except RunError as error:
        load_error = str(error)

    quantized = is_quantized(proto)
    weighted = find_weighted(proto)
    layers = _layers_as_stored(weighted, kernels)
    quantize_error = None
    if kernels and not quantized:
        try:
            layers = _layers_as_planned(model, scratch, weighted, kernels)
        except InputError as error:
            quantize_error = str(error)
        except SerdeError as error:
            raise InputError(
                f"{graph.files[0]} is corrupt: its graph cannot be read. Export it again."
            ) from error

    return ModelContents(
        is_quantized=quantized,
        is_by_bitwright=MARK in serialized.metadata(proto),
        bytes_by_type=_bytes_by_type(proto),
        layers=tuple(layers),
        quantized_in_float=tuple(layer.name for layer in layers if _is_quantized_in_float(layer)),
        kernel_counts=_kernel_counts(kernels),
        load_error=load_error,
        quantize_error=quantize_error,
    )


def _bytes_by_type(proto: onnx.ModelProto) -> dict[str, int]:
    totals: Counter[str] = Counter()
    for tensor in serialized.all_tensors(proto):
        totals[type_name(tensor)] += tensor_bytes(tensor)
    return dict(totals.most_common())


def _kernel_counts(kernels: Kernels | None) -> dict[Kernel, int]:
    if kernels is None:
        return {}
    return {Kernel(kernel.op, kernel.domain, kernel.compute): n for kernel, n in kernels.totals.most_common()}


def _kernel_of(reader: Weighted | None, kernels: Kernels | None) -> Kernel | None:
    if reader is None or kernels is None:
        return None
    kernel = kernels.of(reader)
    if kernel is None:
        return None
    return Kernel(kernel.op, kernel.domain, kernel.compute)


def _is_quantized_in_float(layer: StoredLayer) -> bool:
    return layer.is_quantized and layer.kernel is not None and layer.kernel.compute == "float"


def _layers_as_stored(weighted: list[Weighted], kernels: Kernels | None) -> list[StoredLayer]:
    """The nodes that read weights. A tensor that several of them read counts for the first."""
    layers = []
    counted: set[str] = set()
    for reader in join_tables(weighted):
        new_tensors = [tensor for name, tensor in reader.tensors.items() if name not in counted]
        counted.update(reader.tensors)
        layer = StoredLayer(
            name=reader.node.name or reader.operands[0],
            op=reader.node.op_type,
            shape=tuple(reader.main.dims),
            element_type=type_name(reader.main),
            nbytes=sum(map(tensor_bytes, new_tensors)),
            is_quantized=reader.quantized,
            kernel=_kernel_of(reader, kernels),
        )
        layers.append(layer)
    return layers


def _layers_as_planned(
    model: Model, scratch: Scratch, weighted: Sequence[Weighted], kernels: Kernels
) -> list[StoredLayer]:
    """The layers as `quantize` finds them, each with the kernel that runs it in the user's own file."""
    prepared = prepare_model(model, scratch)
    by_node = {reader.node.name: reader for reader in weighted}
    by_tensor: dict[str, Weighted] = {}
    for candidate in weighted:
        for name in (*candidate.node.output, *candidate.operands, *candidate.tensors):
            by_tensor.setdefault(name, candidate)

    layers = []
    for layer in prepared.layers:
        reader = by_node.get(layer.aliases[0]) or _reader_by_tensors(layer, by_tensor)
        itemsize = _HALF_BYTES if prepared.half else layer.itemsize
        stored = StoredLayer(
            name=layer.name,
            op=layer.op,
            shape=layer.shape,
            element_type=type_name(reader.main) if reader else f"float{8 * itemsize}",
            nbytes=layer.size * itemsize,
            is_quantized=False,
            kernel=_kernel_of(reader, kernels),
        )
        layers.append(stored)
    return layers


def _reader_by_tensors(layer: Layer, by_tensor: Mapping[str, Weighted]) -> Weighted | None:
    """Find a layer's node in the user's file by its weight or its outputs, where its name does not tell."""
    names = [layer.weight]
    for site in layer.sites:
        names += [site.output, site.end]
    return next((by_tensor[name] for name in names if name in by_tensor), None)
