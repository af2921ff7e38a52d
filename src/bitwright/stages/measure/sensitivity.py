"""What each layer's rounding costs, from runs of the model with that layer alone disturbed."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from bitwright.graph import protos
from bitwright.metrics import Metric
from bitwright.model.slices import Slice, cut
from bitwright.recipes.catalog import FLOAT, IN_FLOAT, Recipe
from bitwright.recipes.encoder import Encoder
from bitwright.recipes.kernels.base import Kernel
from bitwright.recipes.rewrite import rewrite
from bitwright.records import Array, Batch, Layer
from bitwright.stages.measure.propagation import Change, Propagator, Reach
from bitwright.support.cluster import world
from bitwright.support.events import track
from bitwright.support.threads import in_parallel

_WIDE = IN_FLOAT[8]
_FASTEST_WITHIN = 8
"""Set by hand: a layer is probed on its fastest kernel, unless that rounds so much worse than its finest."""
_CLIPS = 2  # set by hand: 8-bit activations seldom lose so many times what 4-bit weights do, unless they clip
_LARGE = 0.1  # a layer with this share of the weights is worth following to the end
_MIXED, _FOLLOWED = 2, 4  # slices until a layer's error is measured, and from there until a slice's is


@dataclass(frozen=True)
class Losses:
    probed: Recipe
    loss: float
    by_recipe: Mapping[Recipe, float]


@dataclass(frozen=True)
class _Errors:
    """In a layer's own output, estimated without running the model."""

    by_kernel: Mapping[Kernel, float]
    by_weights: Mapping[Recipe, float]
    probed: Recipe
    stored: Recipe
    """The recipe whose weights are probed: of 4 bits, if those are offered."""


def _probeable(menu: Sequence[Recipe]) -> list[Recipe]:
    """A rotated input loses little, and its loss is scaled from another kernel's."""
    return [recipe for recipe in menu if recipe.on_grid and recipe.bits == 8 and not recipe.kernel.rotates]


def _errors(layer: Layer, menu: Sequence[Recipe], encoder: Encoder) -> _Errors:
    if layer.product:
        return _Errors({menu[-1].kernel: 1.0}, dict.fromkeys(menu, 0.0), menu[-1], menu[-1])
    by_kernel = {
        kernel: kernel.activation_error(layer, encoder.smoothed) for kernel in {r.kernel for r in menu}
    }
    by_weights = encoder.weight_errors(layer, [*menu, _WIDE])
    integer = _probeable(menu) or [_WIDE]
    probed = integer[
        -1 if by_kernel[integer[0].kernel] > _FASTEST_WITHIN * by_kernel[integer[-1].kernel] else 0
    ]
    narrow = (recipe for recipe in menu if recipe.bits == 4 and recipe.kernel == probed.kernel)
    return _Errors(by_kernel, by_weights, probed, next(narrow, probed))


def _disturbed(layers: Mapping[Layer, _Errors], encoder: Encoder) -> Change:
    """Float compute on rounded weights. Several layers' errors are turned down, to be as loud as one's."""

    def weights(layer: Layer) -> Array:
        exact = encoder.smoothed.prepared.matrix(layer)
        rounded = encoder.encode(layer, layers[layer].stored).restore()
        loud = exact + (rounded - exact) / np.float32(len(layers) ** 0.5)
        return layer.from_matrix(loud).astype(f"f{layer.itemsize}", copy=False)

    def change(part: Slice) -> onnx.ModelProto | None:
        if not (held := {layer.weight: layer for layer in layers if part.holds(layer)}):
            return None
        model = protos.copy_of(part.proto)
        for tensor in model.graph.initializer:
            if tensor.name in held:
                protos.embed(tensor, weights(held[tensor.name]).tobytes())
        return model

    return change


def _on_kernel(layer: Layer, recipe: Recipe, encoder: Encoder) -> Change:
    choices = {each.name: recipe for each in (layer, *recipe.kernel.partners(layer, encoder.smoothed))}
    return lambda part: rewrite(part.proto, choices, encoder, alone=True) if part.holds(layer) else None


def _losses(
    menu: Sequence[Recipe], errors: _Errors, stored_loss: float, run: Mapping[Recipe, float]
) -> Losses:
    """Rounded weights and rounded activations harm the output in different ways, so each got a run.

    A run gives the gain from the layer's local error to the model's loss, and the other recipes scale by it.
    """
    best, by_weights = min(run, key=run.__getitem__), errors.by_weights
    probed = best if run[errors.probed] > _FASTEST_WITHIN * run[best] else errors.probed
    loss, unit = run[probed], errors.by_kernel[probed.kernel]
    gain = stored_loss / by_weights[errors.stored] if by_weights[errors.stored] else 0.0
    if not math.isfinite(gain) and math.isfinite(loss):  # 4 bits break the model outright, and 8 do not
        gain = loss / by_weights[probed] if by_weights[probed] else 0.0
        by_weights = {r: error if r.bits >= 8 else math.inf for r, error in by_weights.items()}
    # What the activations alone cost. The floor covers a probe that came out low by chance.
    rounding = {
        r.kernel: max(found - gain * by_weights[r], found / 4) if math.isfinite(gain) else math.inf
        for r, found in run.items()
    }
    estimates = {FLOAT: 0.0}
    for recipe in menu:
        estimate = gain * by_weights[recipe] if by_weights[recipe] else 0.0
        if recipe.integer:
            scaled = rounding[probed.kernel] * (errors.by_kernel[recipe.kernel] / unit if unit else 1)
            estimate += rounding.get(recipe.kernel, scaled)
        # No change at all at 4 bits means that the data did not reach the layer, not that it is harmless.
        untested = recipe.bits < 8 and stored_loss == 0
        if math.isfinite(estimate) and not untested:
            estimates[recipe] = estimate
    return Losses(probed, loss, estimates)


def _to_loss(gains: Sequence[Sequence[Reach]], end: int) -> Callable[[Reach], float]:
    """From errors followed from one cut to a later one. Each cut's gain comes from those after it."""
    known = {end: 1.0}

    def loss(reach: Reach) -> float:
        return (
            reach.size
            and reach.size
            * known[min(known, key=lambda cut: ((cut == end) != (reach.cut == end), abs(cut - reach.cut)))]
        )

    for near, far in sorted(gains, key=lambda pair: -pair[0].cut):
        if 0 < near.size < math.inf and 0 < loss(far) < math.inf:
            known.setdefault(near.cut, loss(far) / near.size)
    return loss


def measure_losses(
    encoder: Encoder,
    metric: Metric,
    batches: Sequence[Batch],
    menus: Mapping[str, Sequence[Recipe]],
    whole: bool,
) -> dict[str, Losses]:
    """With `whole`, every run goes on to the end. Ranks share out the slices."""
    prepared, cluster = encoder.smoothed.prepared, world()
    runner = Propagator(slices := cut(prepared), batches, metric, prepared.scratch)
    first = {
        x: next((n for n, part in enumerate(slices) if part.holds(x)), -1)
        for x in prepared.layers
        if menus[x.name][1:]
    }
    mine = [layer for layer, start in first.items() if start >= 0 and start % cluster.size == cluster.rank]
    total = sum(layer.size for layer in prepared.layers)
    mixed, count = len(slices) if whole else _MIXED, len(batches)

    def probe(layer: Layer) -> tuple[_Errors, Reach, dict[Recipe, Reach]]:
        """Errors at 8 bits are spread evenly, so half of the batches will do for them."""
        errors, start = _errors(layer, menus[layer.name], encoder), first[layer]
        stops = [len(slices) if layer.size > _LARGE * total else start + mixed]
        stored = Reach(len(slices), 0.0)
        if layer.size:
            (stored,) = runner.follow(_disturbed({layer: errors}, encoder), start, stops, 1, count)
        if not errors.probed.integer and math.isfinite(stored.size):
            share = errors.by_weights[errors.probed] / (errors.by_weights[errors.stored] or 1)
            return errors, stored, {errors.probed: Reach(stored.cut, stored.size * share)}

        def on_kernel(recipe: Recipe) -> Reach:
            (found,) = runner.follow(_on_kernel(layer, recipe, encoder), start, stops, 1, -(-count // 2))
            sharing = 1 + len(recipe.kernel.partners(layer, encoder.smoothed))
            return Reach(found.cut, found.size / sharing)

        run = {errors.probed: (reach := on_kernel(errors.probed))}
        # Clipping is missed by the estimates from calibration's samples, and says nothing of other kernels.
        if errors.stored.bits < 8 and reach.cut == stored.cut and reach.size > _CLIPS * stored.size:
            run |= {r: on_kernel(r) for r in _probeable(menus[layer.name]) if r not in run}
        return errors, stored, run

    def gain(start: int) -> list[Reach]:
        layers = {
            x: errors
            for x, (errors, stored, _) in probes.items()
            if first[x] == start and stored.cut < len(slices)
        }
        stops = [start + mixed, start + mixed + _FOLLOWED]
        return (
            runner.follow(_disturbed(layers, encoder), start, stops, min(count, 2), count) if layers else []
        )

    probes = dict(zip(mine, track(in_parallel(probe, mine), "measure sensitivity", len(mine)), strict=True))
    gains = list(filter(None, track(in_parallel(gain, range(len(slices))), "follow errors on", len(slices))))
    ranks = cluster.allgather((probes, gains))
    loss = _to_loss([pair for _, gains in ranks for pair in gains], len(slices))
    return {
        layer.name: _losses(menus[layer.name], errors, loss(stored), {r: loss(x) for r, x in found.items()})
        for probes, _ in ranks
        for layer, (errors, stored, found) in probes.items()
    }
