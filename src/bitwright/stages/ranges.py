"""Finds the range of every float tensor, for a target that holds them all in a narrow type."""

import math
from collections.abc import Sequence
from dataclasses import replace

import onnx

from bitwright import tuning
from bitwright.backends import REFERENCE, Mode
from bitwright.data.batches import half_padded
from bitwright.data.stress.base import Use
from bitwright.graph import walk
from bitwright.graph.editor import Editor
from bitwright.graph.parts import exposing
from bitwright.graph.passes.masks import SHALLOWEST_MASK, with_masks_at
from bitwright.model.agreement import disagreement
from bitwright.model.prepared import Prepared, PreparedGraph
from bitwright.model.stress import InputSet, StressSource
from bitwright.model.workload import Workload
from bitwright.recipes.smoothed import Ranges, Smoothed
from bitwright.records import Array, Batch, Settings
from bitwright.support.cache import Cache
from bitwright.support.events import assume, step

# What the names of the outputs that are added begin with.
_LOW = "least of "
_HIGH = "greatest of "
_DEPTHS = tuple(2**power for power in range(4, 12))  # that masks are tried at
_BATCHES_FOR_MASKS = 16  # of each kind


@step("find the ranges")
def with_ranges(
    smoothed: Smoothed,
    batches: Sequence[Batch],
    workload: Workload,
    stress: StressSource,
    settings: Settings,
    cache: Cache,
) -> Smoothed:
    """Make the masks as shallow as they can be, and then observe each tensor's extremes.

    Args:
        smoothed: The float model.
        batches: To calibrate on.
        workload: Says how many of them the effort pays for.
        stress: Adds the inputs that they lack.
        settings: With the effort.
        cache: Keeps the ranges between jobs.
    """
    allowance = tuning.RANGES_SHARE * settings.work.calibration
    seen = workload.affordable(batches, allowance)
    # Where no sample is padded, the ranges would have no room for a mask, and it would mask nothing.
    padded = list(filter(None, map(half_padded, seen[:_BATCHES_FOR_MASKS])))
    input_sets = [InputSet("", own, stress.driver) for own in (seen, padded)]
    input_sets += stress.derive(seen, Use.CALIBRATION, allowance)
    prepared = _with_shallow_masks(smoothed.prepared, input_sets)
    ranges = cache.kept("every range", lambda: _observe(prepared, input_sets))
    return replace(smoothed, prepared=prepared, ranges=ranges)


def _with_shallow_masks(prepared: Prepared, input_sets: Sequence[InputSet]) -> Prepared:
    """Take twice the least depth at which the outputs are those of a deep mask.

    The model's own mask would not do to compare with: where a whole row is masked, it swallows the scores.
    """
    deep = _masked_at(prepared, SHALLOWEST_MASK / 2)
    if deep is prepared:
        return prepared
    calls = [batch.inputs for inputs in input_sets for batch in inputs.batches[:_BATCHES_FOR_MASKS]]
    run_deep = deep.open([graph.proto for graph in deep.graphs], Mode.BRIEF)
    for depth in _DEPTHS:
        shallow = _masked_at(prepared, depth)
        run = shallow.open([graph.proto for graph in shallow.graphs], Mode.BRIEF)
        if not any(disagreement(run_deep(inputs), run(inputs), half=False) for inputs in calls):
            assume("masks", f"-{2 * depth}, which is twice as deep as changes nothing on the samples")
            return _masked_at(prepared, 2 * depth)
    return deep


def _masked_at(prepared: Prepared, depth: float) -> Prepared:
    """The same object, if the model has no masks."""
    graphs = []
    for graph in prepared.graphs:
        proto = with_masks_at(graph.proto, depth, prepared.scratch)
        whole = graph.whole and with_masks_at(graph.whole, depth, prepared.scratch)
        graphs.append(replace(graph, proto=proto, whole=whole or graph.whole) if proto else graph)
    if graphs == list(prepared.graphs):
        return prepared
    return replace(prepared, graphs=tuple(graphs))


def _observe(prepared: Prepared, input_sets: Sequence[InputSet]) -> Ranges:
    """A tensor that was ever not finite, or was always empty, gets no range."""
    run = prepared.open([_with_extremes(prepared, graph) for graph in prepared.graphs], Mode.AS_WRITTEN)
    lows: dict[str, float] = {}
    highs: dict[str, float] = {}
    for inputs in input_sets:
        for _, outputs in inputs.driver.run_batches(run, inputs.batches):
            for name in (name.removeprefix(_LOW) for name in outputs if name.startswith(_LOW)):
                lows[name] = min(lows.get(name, math.inf), _number(outputs[_LOW + name], -math.inf))
                highs[name] = max(highs.get(name, -math.inf), _number(outputs[_HIGH + name], math.inf))
    return {name: (low, highs[name]) for name, low in lows.items() if math.isfinite(highs[name] - low)}


def _number(scalar: Array, for_nan: float) -> float:
    return for_nan if math.isnan(scalar) else float(scalar)


def _with_extremes(prepared: Prepared, graph: PreparedGraph) -> onnx.ModelProto:
    """Each tensor is reduced right after the node that makes it, so that it can be freed."""
    editor = Editor(graph.proto, prepared.scratch)
    for name in _float_tensors(prepared, graph):
        value = editor.values[name]
        for prefix, reduction in ((_LOW, "ReduceMin"), (_HIGH, "ReduceMax")):
            node = editor.node(reduction, [value], 1, "", keepdims=0)
            node.outputs[0].name = prefix + name
            editor.graph.outputs.append(node.outputs[0])
            producer = value.producer()
            if producer is not None:
                editor.graph.insert_after(producer, node)
    return editor.finish()


def _float_tensors(prepared: Prepared, graph: PreparedGraph) -> list[str]:
    """The graph's float32 inputs and results. Few graphs state their types, so the runtime is asked."""
    made = [name for node in graph.view.graph for name in walk.names(node.outputs)]
    session = REFERENCE.load(exposing(graph.proto, made), prepared.scratch, Mode.AS_WRITTEN)
    ports = {**session.inputs, **session.outputs}
    return [name for name, port in ports.items() if port.element_type == onnx.TensorProto.FLOAT]
