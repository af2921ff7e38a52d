"""Cuts a model into consecutive parts, so that a run can start in the middle and memory follows a part."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import onnx

from bitwright.backends.onnx_runtime.session import Session, unoptimized
from bitwright.graph import protos
from bitwright.graph.passes.noise import freeze
from bitwright.graph.prepare import Prepared
from bitwright.records import Layer

# Chosen by hand: a slice is about one transformer block, and 48 MB of weights at most.
_LAYERS = 7
_WEIGHTS = 12_000_000


@dataclass(frozen=True, eq=False)
class Slice:
    proto: onnx.ModelProto
    carried: frozenset[str]
    """The tensors that later slices read, and the model's outputs so far."""
    finished: frozenset[str]
    """Those of them that no later slice reads."""

    def holds(self, layer: Layer) -> bool:
        if layer.product:
            return layer.product.result in self.makes()
        return any(tensor.name == layer.weight for tensor in self.proto.graph.initializer)

    def makes(self) -> set[str]:
        return {name for node in self.proto.graph.node for name in node.output}


def exposing(model: onnx.ModelProto, names: Iterable[str]) -> onnx.ModelProto:
    """A copy with more outputs. This stops the runtime from fusing around them."""
    copy, present = protos.copy_of(model), {value.name for value in model.graph.output}
    copy.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names if name not in present)
    return copy


def cut(prepared: Prepared, at_every_layer: bool = False) -> list[Slice]:
    model = freeze(prepared.proto, prepared.scratch)
    graph = model.graph
    fixed = {tensor.name for tensor in graph.initializer} - {value.name for value in graph.input}
    constant, nodes = list[onnx.NodeProto](), list[onnx.NodeProto]()
    for node in graph.node:  # a slice computes its own constants
        is_constant = fixed.issuperset(protos.reads(node)) and node.op_type != "Multinomial"
        (constant if is_constant else nodes).append(node)
        fixed.update(node.output if is_constant else ())
    born = {value.name: -1 for value in graph.input}
    born |= {name: index for index, node in enumerate(nodes) for name in node.output if name}
    last = {name: index for index, node in enumerate(nodes) for name in protos.reads(node) if name in born}
    read_until = dict(last)
    last |= {value.name: len(nodes) for value in graph.output if value.name in born}
    types = {value.name: value for value in graph.input}
    slices, start = [], 0
    for stop in (*_cuts(prepared.layers, nodes, born, last, at_every_layer), len(nodes)):
        carried = [name for name, index in last.items() if born[name] < stop <= index]
        outputs = [name for name in carried if born[name] >= start]
        if stop == len(nodes):
            outputs += [value.name for value in graph.output if value.name in fixed]
        part = _part(model, nodes[start:stop], constant, types, outputs)
        found = _output_types(part, prepared) if stop < len(nodes) else {}
        if found is not None and outputs:
            types |= found
            kept = frozenset([*carried, *outputs])
            slices.append(Slice(part, kept, frozenset(n for n in kept if read_until.get(n, -1) < stop)))
            start = stop
    return slices


def _cuts(
    layers: Sequence[Layer],
    nodes: list[onnx.NodeProto],
    born: dict[str, int],
    last: dict[str, int],
    every: bool,
) -> list[int]:
    """Cut before a layer, where few tensors cross, and never inside what one kernel will compute."""
    sizes = {layer.weight: layer.size for layer in layers}
    sizes |= {site.output: layer.size for layer in layers for site in layer.sites}
    spans = [(born.get(site.output, 0), born.get(site.end, 0)) for layer in layers for site in layer.sites]
    inside = {index for first, final in spans for index in range(first + 1, final + 1)}
    cuts, window, weights = [], [], 0
    for index, node in enumerate(nodes):
        size = max(
            (
                sizes.get(name, 0)
                for name in (*node.input[:2], *node.output)
                if born.get(name, index) == index
            ),
            default=0,
        )
        if not size or index in inside or index == 0:
            continue
        if every:
            cuts.append(index)
            continue
        window.append(index)
        weights += size
        if len(window) > _LAYERS + 2 or (weights > _WEIGHTS and len(window) > 1):
            late = window[len(window) // 2 :]
            best = min(reversed(late), key=lambda at: sum(born[n] < at <= end for n, end in last.items()))
            cuts.append(best)
            window, weights = [at for at in window if at > best], size
    return cuts


def _part(
    model: onnx.ModelProto,
    nodes: list[onnx.NodeProto],
    constant: list[onnx.NodeProto],
    types: dict[str, onnx.ValueInfoProto],
    outputs: list[str],
) -> onnx.ModelProto:
    needed = {*outputs, *(name for node in nodes for name in protos.reads(node))}
    for node in reversed(constant):
        if needed.intersection(node.output):
            nodes = [node, *nodes]
            needed.update(protos.reads(node))
    made = {name for node in nodes for name in node.output}
    graph = onnx.helper.make_graph(
        nodes,
        "slice",
        [info for name, info in types.items() if name in needed and name not in made],
        [onnx.ValueInfoProto(name=name) for name in outputs],
        [tensor for tensor in model.graph.initializer if tensor.name in needed],
        value_info=[info for info in model.graph.value_info if info.name in made - set(outputs)],
    )
    return onnx.helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)


def _output_types(part: onnx.ModelProto, prepared: Prepared) -> dict[str, onnx.ValueInfoProto] | None:
    """The runtime's own view of what a part hands on; None if any of it is not a tensor."""
    if not part.graph.output:
        return None
    found = {}
    for value in Session.of(part, prepared.scratch, chosen=unoptimized(1)).inner.get_outputs():
        if not value.type.startswith("tensor("):
            return None
        kind = onnx.TensorProto.DataType.Value(value.type[7:-1].upper())
        shape = [None] * len(value.shape) or None  # the runtime shows a scalar and an unknown rank alike
        found[value.name] = onnx.helper.make_tensor_value_info(value.name, kind, shape)
    return found
