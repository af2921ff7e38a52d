"""Finds the sizes of the layers' inputs, and from those the work of a batch."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx

from bitwright import tuning
from bitwright.backends import Mode
from bitwright.calibration.rows import most_rows
from bitwright.graph.editor import Editor
from bitwright.graph.passes.fusions import unmasked_shares
from bitwright.metrics import Metric
from bitwright.model.agreement import disagreement
from bitwright.model.drivers.base import Call
from bitwright.model.prepared import Prepared, PreparedGraph
from bitwright.model.scenario import Shapes
from bitwright.model.workload import Example, Workload
from bitwright.records import Batch, Layer, Tensors
from bitwright.support.errors import InputError

_USUAL_POSITIONS = 256  # guessed for a model none of whose layers' inputs can be seen
_LEAST_WORK = 1e6
# What the names of the outputs that are added begin with.
_SHAPE = "shape of "
_SHARE = "unmasked share of "


@dataclass(frozen=True, eq=False)
class Sizes:
    workload: Workload
    shapes: Shapes
    """In the call that is timed."""
    masked: frozenset[str]
    """The outputs of each Softmax whose scores the data largely masks."""


def measure_sizes(prepared: Prepared, example: Example, call: Call, metric: Metric) -> Sizes:
    """Run the prepared model on the example and on the call that is timed.

    Raises:
        InputError: If it does not give the example's outputs, as an unstable or random model does not.
    """
    finds_masks = bool(prepared.products) and prepared.is_one_plain_graph and not call.is_cached_step
    run = prepared.open([_with_sizes(prepared, graph, finds_masks) for graph in prepared.graphs], Mode.BRIEF)

    outputs = run(example.batch.inputs)
    change = disagreement(example.outputs, outputs, prepared.half)
    if change:
        raise InputError(
            f"{change} before anything was quantized, so no drop can be measured. The model is unstable or "
            "random (Dropout in training mode?): export it for inference."
        )
    shapes = _shapes_in(outputs)
    positions = {layer.name: _positions(layer, shapes) for layer in prepared.layers if layer.sites}
    workload = Workload(
        _work(prepared, shapes, positions),
        example.batch.size,
        _tokens(example, metric) if metric.per_token else None,
        _ample_batches(prepared, example.batch, positions),
    )
    return Sizes(workload, _shapes_in(run(call.traced or call.inputs)), _masked_in(outputs))


def _sized_tensors(prepared: Prepared) -> list[str]:
    """The output of a convolution and the input of a product give their sizes, and keep fusions whole."""
    names: list[str] = []
    for layer in (*prepared.layers, *prepared.products):
        names += layer.inputs
        if layer.kind == "conv":
            names.append(layer.sites[0].end)
        if layer.kind == "table":
            names += [site.input for site in layer.lookups]
        if layer.product:
            names += [layer.product.left, layer.product.right, layer.product.result]
    return list(dict.fromkeys(names))


def _with_sizes(prepared: Prepared, graph: PreparedGraph, finds_masks: bool) -> onnx.ModelProto:
    editor = Editor(graph.proto, prepared.scratch)
    names = [name for name in _sized_tensors(prepared) if name in editor.values]
    added = {_SHAPE + name: editor.op("Shape", editor.values[name]) for name in names}
    if finds_masks:
        added |= {_SHARE + name: share for name, share in unmasked_shares(editor).items()}
    for name, value in added.items():
        value.name = name
        editor.graph.outputs.append(value)
    return editor.finish()


def _shapes_in(outputs: Tensors) -> Shapes:
    names = [name for name in outputs if name.startswith(_SHAPE)]
    return {name.removeprefix(_SHAPE): tuple(outputs[name].tolist()) for name in names}


def _masked_in(outputs: Tensors) -> frozenset[str]:
    masked = set()
    for name, share in outputs.items():
        if name.startswith(_SHARE) and share.dtype == np.float32 and share < tuning.WORTH_A_FLOOR:
            masked.add(name.removeprefix(_SHARE))
    return frozenset(masked)


def _positions(layer: Layer, shapes: Shapes) -> float:
    """The rows of input that a layer gets in one run."""
    if layer.kind == "conv":
        return sum(math.prod(shapes.get(site.end, ())) / layer.columns for site in layer.sites)
    return sum(math.prod(shapes.get(site.input, ())) / layer.rows for site in layer.sites)


def _tokens(example: Example, metric: Metric) -> int:
    if example.batch.mask is not None:
        return max(int(example.batch.mask.sum()), 1)
    logits = example.outputs[metric.outputs[0]]
    return int(logits.size // logits.shape[-1])


def _ample_batches(prepared: Prepared, batch: Batch, positions: Mapping[str, float]) -> int | None:
    """The batches that give the Hessians of most weights enough rows."""
    layers = [layer for layer in prepared.layers if positions.get(layer.name)]
    if not layers:
        return None
    unpadded_share = 1 if batch.mask is None else max(batch.mask.mean(), 0.01)
    needed = []
    for layer in layers:
        rows = min(tuning.AMPLE_ROWS * layer.rows, most_rows(layer))
        needed.append(rows / (unpadded_share * positions[layer.name]))
    sizes = [layer.size for layer in layers]
    for_hessians = np.quantile(needed, tuning.AMPLE_WEIGHTS, weights=sizes, method="inverted_cdf")
    return math.ceil(max(for_hessians, tuning.AMPLE_SAMPLES / batch.size))


def _work(prepared: Prepared, shapes: Shapes, positions: Mapping[str, float]) -> float:
    """Billions of multiply-adds in one run. Layers that are only stored are guessed from the others."""
    usual = float(np.median(list(positions.values()))) if positions else _USUAL_POSITIONS
    products = 0.0
    for layer in prepared.layers:
        if layer.kind != "table":
            products += layer.size * max(positions.get(layer.name, usual), tuning.WORK_PER_WEIGHT)
    activations = sum(map(math.prod, shapes.values()))
    return max(products + tuning.WORK_PER_ACTIVATION * activations, _LEAST_WORK) / 1e9
