"""Prepares a model that is not one plain graph: a merged decoder, alone or with its encoder.

The stages measure one plain graph: the encoder joined to the decoder's first step. A layer's operators in the
other branch are its twins, which get the recipe that it gets.
"""

from collections.abc import Sequence
from dataclasses import replace

import onnx

from bitwright.graph import branches, joining, protos
from bitwright.graph import prepare as passes
from bitwright.graph.load import Loaded
from bitwright.graph.prepare import Part, Prepared
from bitwright.records import Layer
from bitwright.records.generation import DECODER, ENCODER
from bitwright.support.scratch import Scratch


def _flat(loaded: Loaded, scratch: Scratch) -> Prepared:
    merged = branches.is_merged(loaded.proto)
    return passes.prepare(
        replace(loaded, proto=branches.side_by_side(loaded.proto, scratch)) if merged else loaded, scratch
    )


def _as_seen(layers: Sequence[Layer], proto: onnx.ModelProto) -> tuple[Layer, ...]:
    made = {name for node in proto.graph.node for name in node.output}

    def seen(layer: Layer) -> Layer:
        sites = tuple(site for site in layer.sites if site.output in made)
        if layer.sites and not sites:
            return replace(layer, kind="constant", sites=(), lookups=(), window=None, conditional=True)
        return replace(
            layer, sites=sites, cached_sites=tuple(site for site in layer.sites if site not in sites)
        )

    return tuple(map(seen, layers))


def _pair(loaded: Loaded, scratch: Scratch) -> Prepared:
    parts, layers, flats = (
        list[Part](),
        list[Layer](),
        {x: _flat(loaded.graphs[x], scratch) for x in loaded.graphs},
    )
    for name, flat in flats.items():
        parts.append(
            Part(
                name,
                joining.prefixed(flat.proto, prefix := joining.PREFIXES[name]),
                loaded.graphs[name],
                prefix,
            )
        )
        cached = protos.needed(flat.proto.graph, [f"{branches.CACHED}logits"])
        layers += [replace(x.within(name, prefix), repeats=x.weight in cached) for x in flat.layers]
    proto = joining.joined(*(part.proto for part in parts))
    pinned = {layer.name: layer.pinned for layer in layers if layer.pinned}
    products = tuple(layer.within(ENCODER, parts[0].prefix) for layer in flats[ENCODER].products)
    half = flats[DECODER].half
    return Prepared(
        proto, scratch, _as_seen(layers, proto), half, loaded, loaded.proto, pinned, products, tuple(parts)
    )


def prepare(loaded: Loaded, scratch: Scratch, cached: bool = False) -> Prepared:
    """Any model. `cached` says that the data is of a lone merged decoder's cached steps."""
    if loaded.graphs:
        return _pair(loaded, scratch)
    flat = _flat(loaded, scratch)
    if not branches.is_merged(loaded.proto):
        return flat
    prefix = branches.CACHED if cached else branches.FIRST
    proto = joining.leading_to(flat.proto, {prefix + x.name: x.name for x in loaded.proto.graph.output})
    layers, parts = _as_seen(flat.layers, proto), (Part("", flat.proto, loaded, ""),)
    return replace(
        flat, proto=proto, layers=layers, original=loaded, reference=loaded.proto, products=(), parts=parts
    )


def current(part: Part, prepared: Prepared) -> onnx.ModelProto:
    """The part, with the weights as the stages have left them."""
    model, now = protos.copy_of(part.proto), {x.name: x for x in prepared.proto.graph.initializer}
    for tensor in model.graph.initializer:
        tensor.CopyFrom(now.get(tensor.name, tensor))
    return model


def as_given(part: Part, edited: onnx.ModelProto) -> onnx.ModelProto:
    """With the inputs, outputs and branches of the user's file."""
    ends = {x.name: x.name.removeprefix(part.prefix) for x in (*edited.graph.input, *edited.graph.output)}
    model = protos.with_graph(edited, protos.renamed(edited.graph, lambda name: ends.get(name, name)))
    given = part.original.proto
    return branches.in_branches(model, given.graph.output) if branches.is_merged(given) else model
