"""Cuts a model into consecutive slices, so that a run can start in the middle and memory follows a slice."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import onnx
import onnx_ir as ir

from bitwright import tuning
from bitwright.backends import REFERENCE, Mode
from bitwright.graph import serialized, walk
from bitwright.graph.editor import Value, name_of
from bitwright.graph.passes.noise import freeze
from bitwright.model.prepared import Prepared, PreparedGraph
from bitwright.records import Layer, Tensors
from bitwright.support.scratch import Scratch

_LOOK_AHEAD = 2  # layers past a block's, among which the narrowest cut is sought too
_BEFORE_ALL = -1  # the place of the node that makes an input


@dataclass(frozen=True, eq=False)
class Slice:
    """Consecutive nodes of one graph."""

    proto: onnx.ModelProto
    made: frozenset[str]
    """The results of its nodes."""
    weights: frozenset[str]
    """Its initializers."""
    carried: frozenset[str]
    """The tensors that later slices read, and the model's outputs so far."""
    finished: frozenset[str]
    """Those of them that no later slice reads."""
    feeds: Callable[[Tensors], Tensors] | None = None
    """Makes its graph's inputs, if it is that graph's first."""

    def with_feeds(self, tensors: Tensors) -> Tensors:
        """All that it reads, given what the slice before it carried, or a batch's inputs if there is none."""
        if self.feeds is None:
            return tensors
        return {**tensors, **self.feeds(tensors)}

    def holds(self, layer: Layer) -> bool:
        if layer.product:
            return layer.product.result in self.made
        return layer.weight in self.weights

    def makes(self) -> set[str]:
        return set(self.made)

    def takes(self) -> set[str]:
        return set(serialized.input_names(self.proto))


def cut(prepared: Prepared, at_every_layer: bool = False) -> list[Slice]:
    """Slice the teacher-forced pass, graph by graph.

    Args:
        prepared: The model.
        at_every_layer: Whether each layer starts a slice. Otherwise a slice has several.
    """
    slices = []
    for_later_graphs = {spec.name for spec in prepared.model.signature.inputs}
    for graph in prepared.graphs:
        model = _with_fixed_noise(graph, prepared.scratch)
        own = _cut_graph(model, prepared.layers_of(graph), at_every_layer, prepared.scratch)
        if graph is not prepared.graphs[-1]:
            own = [_handing_on(part, for_later_graphs) for part in own]
            for_later_graphs = for_later_graphs.union(walk.names(model.graph.outputs))
        slices += [replace(own[0], feeds=partial(prepared.feeds, graph)), *own[1:]]
    return slices


def _with_fixed_noise(graph: PreparedGraph, scratch: Scratch) -> ir.Model:
    frozen = freeze(graph.proto, scratch)
    if frozen is graph.proto:
        return graph.view
    return serialized.view(frozen)


def _handing_on(part: Slice, names: Iterable[str]) -> Slice:
    """For a graph that others follow. They may read its results, and all that it could read."""
    return replace(part, carried=part.carried.union(names), finished=frozenset())


@dataclass(frozen=True)
class _Flow:
    """A graph's nodes that depend on its inputs, with the places at which tensors are made and last read."""

    nodes: list[ir.Node]
    constant_nodes: list[ir.Node]
    """Each slice computes its own constants."""
    constant_outputs: list[str]
    reads: Mapping[ir.Node, list[str]]
    made_at: Mapping[str, int]
    last_read_at: Mapping[str, int]
    needed_until: Mapping[str, int]
    """The same, but that an output is needed to the end."""

    def crossing(self, place: int) -> list[str]:
        """The tensors that a cut before the node at this place would have to carry."""
        return [name for name, until in self.needed_until.items() if self.made_at[name] < place <= until]


def _flow_of(graph: ir.Graph) -> _Flow:
    inputs = walk.names(graph.inputs)
    outputs = walk.names(graph.outputs)
    reads = {node: walk.names(walk.reads(node)) for node in graph}
    constants = set(graph.initializers).difference(inputs)
    nodes = []
    constant_nodes = []
    for node in graph:
        if constants.issuperset(reads[node]) and node.op_type != "Multinomial":
            constant_nodes.append(node)
            constants.update(walk.names(node.outputs))
        else:
            nodes.append(node)

    made_at = dict.fromkeys(inputs, _BEFORE_ALL)
    for place, node in enumerate(nodes):
        made_at |= dict.fromkeys(walk.names(node.outputs), place)
    last_read_at: dict[str, int] = {}
    for place, node in enumerate(nodes):
        last_read_at |= {name: place for name in reads[node] if name in made_at}
    needed_until = last_read_at | {name: len(nodes) for name in outputs if name in made_at}
    constant_outputs = [name for name in outputs if name in constants]
    return _Flow(nodes, constant_nodes, constant_outputs, reads, made_at, last_read_at, needed_until)


def _cut_graph(
    model: ir.Model, layers: Sequence[Layer], at_every_layer: bool, scratch: Scratch
) -> list[Slice]:
    flow = _flow_of(model.graph)
    layer_starts = _layer_starts(flow, layers)
    cuts = list(layer_starts) if at_every_layer else _narrow_cuts(flow, layer_starts)
    end = len(flow.nodes)
    available = list(model.graph.inputs)
    slices = []
    start = 0
    for stop in (*cuts, end):
        carried = flow.crossing(stop)
        outputs = [name for name in carried if flow.made_at[name] >= start]
        if stop == end:
            outputs += flow.constant_outputs
        if not outputs:
            continue
        part = _part(model.graph, flow, flow.nodes[start:stop], available, outputs)
        proto = serialized.serialize_part(part, model)
        handed_on = _typed_outputs(proto, scratch) if stop < end else []
        if handed_on is None:
            continue
        available += handed_on
        kept = frozenset([*carried, *outputs])
        finished = frozenset(name for name in kept if flow.last_read_at.get(name, _BEFORE_ALL) < stop)
        made = frozenset(walk.made_by(part))
        slices.append(Slice(proto, made, frozenset(part.initializers), kept, finished))
        start = stop
    return slices


def _layer_starts(flow: _Flow, layers: Sequence[Layer]) -> dict[int, int]:
    """The places before which a cut may go, each with the size of the layer that starts there."""
    sizes = {layer.weight: layer.size for layer in layers}
    inside_kernels: set[int] = set()  # what one kernel will compute must stay in one slice
    for layer in layers:
        for site in layer.sites:
            sizes[site.output] = layer.size
            first = flow.made_at.get(site.output, 0)
            last = flow.made_at.get(site.end, 0)
            inside_kernels.update(range(first + 1, last + 1))

    starts = {}
    for place, node in enumerate(flow.nodes):
        touched = walk.names([*node.inputs[:2], *node.outputs])
        names = [name for name in touched if flow.made_at.get(name, place) == place]
        size = max((sizes.get(name, 0) for name in names), default=0)
        if size and place and place not in inside_kernels:
            starts[place] = size
    return starts


def _narrow_cuts(flow: _Flow, layer_starts: Mapping[int, int]) -> list[int]:
    """Once a slice has enough layers or weights, cut in its later half, where the fewest tensors cross."""
    cuts = []
    places: list[int] = []
    weights = 0
    for place, size in layer_starts.items():
        places.append(place)
        weights += size
        is_long = len(places) > tuning.LAYERS_PER_SLICE + _LOOK_AHEAD
        is_heavy = weights > tuning.WEIGHTS_PER_SLICE and len(places) > 1
        if is_long or is_heavy:
            later_half = places[len(places) // 2 :]
            narrowest = min(reversed(later_half), key=lambda at: len(flow.crossing(at)))
            cuts.append(narrowest)
            places = [at for at in places if at > narrowest]
            weights = size
    return cuts


def _part(
    graph: ir.Graph, flow: _Flow, nodes: list[ir.Node], available: Sequence[Value], outputs: Sequence[str]
) -> ir.GraphView:
    """These nodes, with the constants that they need, and as inputs what they read of the `available`."""
    needed = set(outputs)
    for node in nodes:
        needed.update(flow.reads[node])
    for node in reversed(flow.constant_nodes):
        if not needed.isdisjoint(walk.names(node.outputs)):
            nodes = [node, *nodes]
            needed.update(flow.reads[node])
    return ir.GraphView(
        inputs=[value for value in available if name_of(value) in needed],
        outputs=[Value(name=name) for name in outputs],  # the runtime infers their types
        nodes=nodes,
        initializers=[value for name, value in graph.initializers.items() if name in needed],
        name="slice",
    )


def _typed_outputs(proto: onnx.ModelProto, scratch: Scratch) -> list[Value] | None:
    """The runtime's own view of what a slice hands on; None if any of it is not a tensor."""
    session = REFERENCE.load(proto, scratch, Mode.AS_WRITTEN, threads=1)
    values = []
    for name, port in session.outputs.items():
        if port.element_type is None:
            return None
        value = Value(name=name, type=ir.TensorType(ir.DataType(port.element_type)))
        if port.shape:  # the runtime shows a scalar and an unknown rank alike
            value.shape = ir.Shape([None] * len(port.shape))
        values.append(value)
    return values
