"""Runs the model with one layer quantized, starting from the float activations before that layer."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from bitwright.cluster import world
from bitwright.events import report
from bitwright.metrics import Metric, Reference
from bitwright.recipes.catalog import FLOAT, IN_FLOAT, Recipe
from bitwright.recipes.encoder import Encoder
from bitwright.recipes.rewrite import rewrite
from bitwright.records import Batch, Layer, Tensors
from bitwright.runtime.session import RunError, Session
from bitwright.runtime.slices import Slice, cut
from bitwright.threads import in_parallel

_WIDE, _NARROW = IN_FLOAT[8], IN_FLOAT[4]
_FASTEST_WITHIN = 8
"""Set by hand: a layer is probed on its fastest kernel, unless that rounds so much worse than its finest."""


@dataclass(frozen=True)
class Losses:
    probed: Recipe
    loss: float
    by_recipe: Mapping[Recipe, float]


def _losses(
    layer: Layer, menu: Sequence[Recipe], encoder: Encoder, probe: Callable[[Recipe], float]
) -> Losses:
    """Rounded weights and rounded activations harm the output in different ways, so each gets a run.

    A run gives the gain from the layer's local error to the model's loss, and the other recipes scale by it.
    """
    by_kernel = {
        kernel: kernel.activation_error(layer, encoder.smoothed) for kernel in {r.kernel for r in menu}
    }
    by_weights = encoder.weight_errors(layer, [*menu, _WIDE, _NARROW])
    integer = [recipe.loaded for recipe in menu if recipe.on_grid] or [_WIDE]
    coarse = by_kernel[integer[0].kernel] > _FASTEST_WITHIN * by_kernel[integer[-1].kernel]
    probed = integer[-1 if coarse else 0]
    stored = _NARROW if any(recipe.bits < 8 for recipe in menu) else _WIDE
    stored_loss = probe(stored)
    gain = stored_loss / by_weights[stored] if by_weights[stored] else 0.0
    loss = stored_loss if probed == stored else probe(probed)
    if not math.isfinite(gain) and math.isfinite(loss):  # 4 bits break the model outright, and 8 do not
        gain = loss / by_weights[probed] if by_weights[probed] else 0.0
        by_weights = {r: error if r.bits >= 8 else math.inf for r, error in by_weights.items()}
    # What the activations alone cost. The floor covers a probe that came out low by chance.
    rounding = max(loss - gain * by_weights[probed], loss / 4) if math.isfinite(gain) else math.inf
    estimates, unit = {FLOAT: 0.0}, by_kernel[probed.kernel]
    for recipe in menu:
        estimate = gain * by_weights[recipe] if by_weights[recipe] else 0.0
        if recipe.integer:
            estimate += rounding * (by_kernel[recipe.kernel] / unit if unit else 1)
        # No change at all at 4 bits means that the data did not reach the layer, not that it is harmless.
        untested = recipe.bits < 8 and stored_loss == 0
        if math.isfinite(estimate) and not untested:
            estimates[recipe] = estimate
    return Losses(probed, loss, estimates)


Tail = Sequence[tuple[Slice, Session]]
"""The slices from some point to the end of the model."""


def _run(tail: Tail, tensors: Tensors) -> Tensors:
    for part, session in tail:
        tensors = {name: x for name, x in {**tensors, **session(tensors)}.items() if name in part.carried}
    return tensors


@dataclass(frozen=True, eq=False)
class _Probe:
    batch: Batch
    reference: Reference
    tensors: Tensors
    """Its float activations where the tail starts."""


def _loss(
    tail: Tail, probes: Sequence[_Probe], metric: Metric, encoder: Encoder, layer: Layer, recipe: Recipe
) -> float:
    """Errors at 8 bits are spread evenly, so half of the probes will do for them."""
    probes = probes if recipe.bits < 8 else probes[: -(-len(probes) // 2)]
    together = [layer, *recipe.kernel.partners(layer, encoder.smoothed)]

    def changed(part: Slice) -> Session:
        model = rewrite(part.proto, {each.name: recipe for each in together}, encoder, alone=True)
        return Session.of(model, encoder.smoothed.prepared.scratch)

    try:
        tail = [(part, changed(part) if part.holds(layer) else session) for part, session in tail]
        total = sum(x.batch.size * metric.loss(x.batch, x.reference, _run(tail, x.tensors)) for x in probes)
    except RunError:  # the float model ran, so it is this recipe that the runtime cannot do here
        return math.inf
    return total / len(together) / sum(probe.batch.size for probe in probes)


def measure_losses(
    encoder: Encoder, metric: Metric, batches: Sequence[Batch], menus: Mapping[str, Sequence[Recipe]]
) -> dict[str, Losses]:
    """Ranks share out the layers."""
    prepared, cluster = encoder.smoothed.prepared, world()
    mine = [layer for layer in prepared.layers if len(menus[layer.name]) > 1][cluster.rank :: cluster.size]
    tail = [(part, Session.of(part.proto, prepared.scratch)) for part in cut(prepared)]
    # The slices' own answers are the baseline, so that float rounding between graphs is not counted.
    probes = list(
        in_parallel(lambda b: _Probe(b, metric.reference(b, _run(tail, b.inputs)), b.inputs), batches)
    )
    found: dict[str, Losses] = {}

    def measure(layer: Layer) -> Losses:
        return _losses(
            layer, menus[layer.name], encoder, partial(_loss, tail, probes, metric, encoder, layer)
        )

    report("measure sensitivity", 0, len(mine))
    while tail and len(found) < len(mine):
        here = [layer for layer in mine if layer.name not in found and tail[0][0].holds(layer)]
        for layer, losses in zip(here, in_parallel(measure, here), strict=True):
            found[layer.name] = losses
            report("measure sensitivity", len(found), len(mine))
        probes = list(in_parallel(lambda x: replace(x, tensors=_run(tail[:1], x.tensors)), probes))
        del tail[0]
    return {name: losses for rank in cluster.allgather(found) for name, losses in rank.items()}
