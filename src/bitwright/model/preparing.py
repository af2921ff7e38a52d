"""Prepares each graph of a model, and finds the part of it that the teacher-forced pass runs."""

from collections.abc import Mapping
from dataclasses import replace

import onnx

from bitwright.graph import branches, protos
from bitwright.graph.load import Loaded
from bitwright.graph.passes.noise import draws_random_numbers, freeze
from bitwright.graph.prepare import Simplified, simplify
from bitwright.model.drivers.base import Role
from bitwright.model.model import Model
from bitwright.model.prepared import Prepared, PreparedGraph
from bitwright.records import Layer
from bitwright.support.errors import InputError
from bitwright.support.scratch import Scratch


def prepare_model(model: Model, scratch: Scratch, cached_steps: bool = False) -> Prepared:
    """Make a model's layers easy to find and to rewrite, without changing what it computes.

    Args:
        model: As it was loaded.
        scratch: Holds its large tensors.
        cached_steps: Whether a merged decoder is measured in its branch for cached steps, not its first.

    Raises:
        InputError: If it is quantized already, or has nothing to quantize.
    """
    graphs = []
    layers: list[Layer] = []
    products: list[Layer] = []
    spared: set[str] = set()
    halves = []
    for role, loaded in zip(model.driver.roles, model.graphs, strict=True):
        is_merged = branches.is_merged(loaded.proto)
        flat = branches.side_by_side(loaded.proto, scratch) if is_merged else loaded.proto
        simplified = simplify(flat, scratch)
        results = model.driver.results(role)
        graph = _graph(role, loaded, flat, simplified, results, cached_steps, scratch)

        graphs.append(graph)
        layers += _layers(graph, simplified)
        if not is_merged:  # each branch has products of its own, and only one branch is measured
            products += [product.within(role.name, role.prefix) for product in simplified.products]
        spared.update(role.prefix + weight for weight in simplified.spared)
        halves.append(simplified.half)

    if not layers:
        raise InputError(
            "The model has no float weights large enough to quantize, so it cannot be made smaller."
        )
    pinned = {layer.name: layer.pinned for layer in layers if layer.pinned}
    return Prepared(
        model,
        tuple(graphs),
        scratch,
        tuple(layers),
        all(halves),
        pinned,
        tuple(products),
        spared=frozenset(spared),
    )


def _graph(
    role: Role,
    loaded: Loaded,
    flat: onnx.ModelProto,
    simplified: Simplified,
    results: Mapping[str, str] | None,
    cached_steps: bool,
    scratch: Scratch,
) -> PreparedGraph:
    """`flat` is the user's graph with any branches side by side. `results` are the driver's."""
    original = loaded.proto
    branch = ""
    if branches.is_merged(original):
        branch = branches.CACHED if cached_steps else branches.FIRST

    if results is None and not branch:
        whole = None
        measured = simplified.proto
        reference = original
    else:
        names = results or {value.name: value.name for value in original.graph.output}
        ends = {role.prefix + branch + output: name for output, name in names.items()}
        whole = protos.prefixed(simplified.proto, role.prefix)
        measured = protos.leading_to(whole, ends)
        reference = original
        if results is not None:
            measured = protos.without_unread_inputs(measured)
            reference = protos.without_unread_inputs(
                protos.leading_to(protos.prefixed(flat, role.prefix), ends)
            )

    if draws_random_numbers(original):  # only the prepared graph's draws line up with a plan's
        reference = freeze(measured, scratch)
    return PreparedGraph(role, measured, whole, reference, original)


def _layers(graph: PreparedGraph, simplified: Simplified) -> list[Layer]:
    """A graph's layers under their names in the whole model."""
    role = graph.role
    made = {name for node in graph.proto.graph.node for name in node.output}
    in_loop: set[str] = set()
    if role.repeats:
        in_loop = _read_at_each_step(simplified.proto)

    layers = []
    for own in simplified.layers:
        layer = replace(own.within(role.name, role.prefix), repeats=own.weight in in_loop)
        layers.append(layer if graph.whole is None else _as_measured(layer, made))
    return layers


def _read_at_each_step(flat: onnx.ModelProto) -> set[str]:
    """The tensors that each step of a loop needs. A merged decoder's first step does not count."""
    outputs = [value.name for value in flat.graph.output]
    cached = [name for name in outputs if name.startswith(branches.CACHED)]
    return protos.needed(flat.graph, cached or outputs)


def _as_measured(layer: Layer, made: set[str]) -> Layer:
    """Set apart the layer's operators that the teacher-forced pass does not run, and so never observes."""
    seen = tuple(site for site in layer.sites if site.output in made)
    if layer.sites and not seen:
        return replace(layer, kind="constant", sites=(), lookups=(), window=None, conditional=True)
    unseen = tuple(site for site in layer.sites if site not in seen)
    return replace(layer, sites=seen, cached_sites=unseen)
