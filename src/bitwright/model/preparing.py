"""Prepares each graph of a model, and finds the part of it that the teacher-forced pass runs."""

from collections.abc import Mapping
from dataclasses import replace

import onnx
import onnx_ir as ir

from bitwright.graph import branches, parts, serialized, walk
from bitwright.graph.editor import name_of
from bitwright.graph.load import Loaded
from bitwright.graph.passes.noise import draws_random_numbers, freeze
from bitwright.graph.prepare import Simplified, simplify
from bitwright.model.drivers.base import Driver, Role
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
        simplified = simplify(flat, scratch, model.driver.gives_durations)
        branch = ""
        if is_merged:
            branch = branches.CACHED if cached_steps else branches.FIRST
        graph = _graph(model.driver, role, loaded, flat, simplified, branch, scratch)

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
    driver: Driver,
    role: Role,
    loaded: Loaded,
    flat: onnx.ModelProto,
    simplified: Simplified,
    branch: str,
    scratch: Scratch,
) -> PreparedGraph:
    """`flat` is the user's graph with any branches side by side, and `branch` the measured one's prefix."""
    results = driver.results(role)
    original = loaded.proto
    whole = None
    measured = simplified.proto
    reference = original
    if results is not None or branch:
        names = results or {name: name for name in serialized.output_names(original)}
        ends = {role.prefix + branch + output: name for output, name in names.items()}
        model = _prefixed(simplified.proto, role)
        whole = serialized.serialize(model)
        measured = _forced_pass(model, ends, driver, role, scratch)
        if results is not None:
            reference = _forced_pass(_prefixed(flat, role), ends, driver, role, scratch)

    if draws_random_numbers(original):  # only the prepared graph's draws line up with a plan's
        reference = freeze(measured, scratch)
    return PreparedGraph(role, measured, whole, reference, original, is_merged=bool(branch))


def _prefixed(proto: onnx.ModelProto, role: Role) -> ir.Model:
    model = serialized.editable(proto)
    parts.rename(model.graph, lambda name: role.prefix + name)
    return model


def _forced_pass(
    model: ir.Model, ends: Mapping[str, str], driver: Driver, role: Role, scratch: Scratch
) -> onnx.ModelProto:
    """Cut the model down to the outputs in `ends`, under the names that they map to."""
    parts.keep_outputs(model.graph, ends)
    if driver.results(role) is not None:
        driver.adapt_forced_pass(role, model, scratch)
        parts.drop_unread_inputs(model.graph)
    return serialized.serialize(model)


def _layers(graph: PreparedGraph, simplified: Simplified) -> list[Layer]:
    """A graph's layers under their names in the whole model."""
    role = graph.role
    in_loop: set[str] = set()
    if role.repeats:
        in_loop = _read_at_each_step(serialized.view(simplified.proto).graph)
    layers = []
    for layer in simplified.layers:
        layers.append(replace(layer.within(role.name, role.prefix), repeats=layer.weight in in_loop))
    if graph.whole is None:
        return layers

    made = walk.made_by(graph.view.graph)
    return [_as_measured(layer, made) for layer in layers]


def _read_at_each_step(flat: ir.Graph) -> set[str]:
    """The tensors that each step of a loop needs. A merged decoder's first step does not count."""
    cached = [value for value in flat.outputs if name_of(value).startswith(branches.CACHED)]
    return set(walk.names(walk.needed(cached or flat.outputs)))


def _as_measured(layer: Layer, made: set[str]) -> Layer:
    """Set apart the layer's operators that the teacher-forced pass does not run, and so never observes."""
    seen = tuple(site for site in layer.sites if site.output in made)
    if layer.sites and not seen:
        return replace(layer, kind="constant", sites=(), lookups=(), window=None, conditional=True)
    unseen = tuple(site for site in layer.sites if site not in seen)
    return replace(layer, sites=seen, cached_sites=unseen)
