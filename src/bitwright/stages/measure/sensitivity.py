"""What each layer's rounding costs, from runs of the model with that layer alone disturbed."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import onnx
import onnx_ir as ir

from bitwright import tuning
from bitwright.graph import serialized
from bitwright.graph.tensors import store_tensor
from bitwright.metrics import Metric
from bitwright.model.slices import Slice, cut
from bitwright.recipes.catalog import Recipe
from bitwright.recipes.rewrite import rewrite
from bitwright.recipes.rounding import Rounding
from bitwright.recipes.smoothed import Smoothed
from bitwright.recipes.targets import Target
from bitwright.records import Array, Layer
from bitwright.stages.measure.offers import Offers
from bitwright.stages.measure.probes import Probes
from bitwright.stages.measure.propagation import Change, Propagator, Reach
from bitwright.stages.measure.scaling import LocalErrors, Losses, kernel_probes, local_errors, scale_losses
from bitwright.support.cluster import world
from bitwright.support.events import track
from bitwright.support.threads import in_parallel

# A larger layer's disturbed weights go to the scratch store, since loading copies embedded ones thrice over.
_MOST_EMBEDDED_WEIGHTS = 20_000_000


@dataclass(frozen=True)
class _Probed:
    """What one layer's runs showed."""

    errors: LocalErrors
    of_weights: Reach
    of_kernels: Mapping[Recipe, Reach]


def measure_losses(
    rounding: Rounding, smoothed: Smoothed, target: Target, metric: Metric, probes: Probes, offers: Offers
) -> dict[str, Losses]:
    """Probe each layer that has a choice. Ranks share out the slices, and all get the result.

    Returns:
        By layer name, the metric's smooth loss under each of its recipes.
    """
    prepared = smoothed.prepared
    cluster = world()
    slices = cut(prepared)
    runner = Propagator(slices, probes.batches, metric, prepared.scratch)
    prober = _Prober(runner, rounding, smoothed, target, probes)

    starts = {}
    for layer in prepared.layers:
        holders = (place for place, part in enumerate(slices) if part.holds(layer))
        start = next(holders, None)
        if start is not None and len(offers[layer.name]) > 1 and start % cluster.size == cluster.rank:
            starts[layer] = start

    results = in_parallel(lambda layer: prober.probe(layer, offers[layer.name], starts[layer]), starts)
    own_probes = dict(zip(starts, track(results, "measure sensitivity", len(starts)), strict=True))

    def gain_from(start: int) -> list[Reach]:
        return prober.gain({layer: own_probes[layer] for layer in starts if starts[layer] == start}, start)

    followed = track(in_parallel(gain_from, range(len(slices))), "follow errors on", len(slices))
    own_gains = [reaches for reaches in followed if reaches]

    all_probes: dict[Layer, _Probed] = {}
    all_gains: list[list[Reach]] = []
    for rank_probes, rank_gains in cluster.allgather((own_probes, own_gains)):
        all_probes |= rank_probes
        all_gains += rank_gains
    loss_of = _loss_from_error(all_gains, runner.end)
    losses = {}
    for layer, probed in all_probes.items():
        kernel_losses = {recipe: loss_of(reach) for recipe, reach in probed.of_kernels.items()}
        losses[layer.name] = scale_losses(
            offers[layer.name], probed.errors, loss_of(probed.of_weights), kernel_losses
        )
    return losses


@dataclass(frozen=True, eq=False)
class _Prober:
    runner: Propagator
    rounding: Rounding
    smoothed: Smoothed
    target: Target
    probes: Probes

    @property
    def batches(self) -> int:
        return len(self.probes.batches)

    @property
    def _slices_to_mix(self) -> int:
        return self.runner.end if self.probes.run_to_end else tuning.SLICES_TO_MIX

    @property
    def _slices_to_follow(self) -> int:
        whole_runs = self.runner.end / 2  # from each slice to the end is half of the model, on average
        return self.runner.end if whole_runs < self.probes.whole_runs else tuning.SLICES_TO_FOLLOW

    def probe(self, layer: Layer, recipes: Sequence[Recipe], start: int) -> _Probed:
        """Run a layer with narrow weights, and with 8-bit activations. `start` is its first slice."""
        errors = local_errors(layer, recipes, self.rounding, self.smoothed)
        is_large = layer.size > tuning.LARGE_LAYER_SHARE * sum(
            each.size for each in self.smoothed.prepared.layers
        )
        stop = self.runner.end if is_large else start + self._slices_to_mix

        of_weights = Reach(self.runner.end, 0.0)
        if layer.size:
            change = self._rounded_weights({layer: errors.weight_probe})
            (of_weights,) = self.runner.follow(change, start, [stop], 1, self.batches)
        if not errors.kernel_probe.integer and math.isfinite(of_weights.size):
            share = errors.of_weights[errors.kernel_probe] / (errors.of_weights[errors.weight_probe] or 1)
            return _Probed(
                errors, of_weights, {errors.kernel_probe: Reach(of_weights.cut, of_weights.size * share)}
            )

        run_kernel = partial(self._run_kernel, layer, start, stop)
        first = run_kernel(errors.kernel_probe)
        of_kernels = {errors.kernel_probe: first}
        # Clipping is missed by the estimates from calibration's samples, and says nothing of other kernels.
        are_comparable = errors.weight_probe.bits < 8 and first.cut == of_weights.cut
        if are_comparable and first.size > tuning.CLIPPING_RATIO * of_weights.size:
            others = [recipe for recipe in kernel_probes(recipes) if recipe not in of_kernels]
            of_kernels |= {recipe: run_kernel(recipe) for recipe in others}
        return _Probed(errors, of_weights, of_kernels)

    def gain(self, probed: Mapping[Layer, _Probed], start: int) -> list[Reach]:
        """Disturb a slice's layers at once, and measure the error where theirs were and some way beyond."""
        unfinished = [layer for layer in probed if probed[layer].of_weights.cut < self.runner.end]
        if not unfinished:
            return []
        change = self._rounded_weights({layer: probed[layer].errors.weight_probe for layer in unfinished})
        near = start + self._slices_to_mix
        return self.runner.follow(
            change, start, [near, near + self._slices_to_follow], min(self.batches, 2), self.batches
        )

    def _run_kernel(self, layer: Layer, start: int, stop: int, recipe: Recipe) -> Reach:
        """Errors at 8 bits are spread evenly, so half of the batches will do for them."""
        sharing = [layer, *recipe.kernel.partners(layer, self.smoothed)]
        choices = {each.name: recipe for each in sharing}

        def change(part: Slice) -> onnx.ModelProto | None:
            if not part.holds(layer):
                return None
            return rewrite(part.proto, choices, self.rounding.encode, self.smoothed, self.target, alone=True)

        (reach,) = self.runner.follow(change, start, [stop], 1, math.ceil(self.batches / 2))
        return Reach(reach.cut, reach.size / len(sharing))

    def _rounded_weights(self, recipes: Mapping[Layer, Recipe]) -> Change:
        """Float compute on rounded weights. Several layers' errors are scaled down to add up to one's."""
        damping = np.float32(len(recipes) ** 0.5)
        prepared = self.smoothed.prepared

        def weights(layer: Layer) -> Array:
            disturbed = self.rounding.encode(layer, recipes[layer]).restore()
            exact = prepared.matrix(layer)
            disturbed = disturbed - exact
            disturbed /= damping
            disturbed += exact
            return layer.from_matrix(disturbed).astype(f"f{layer.itemsize}", copy=False)

        stored = cache(lambda layer: store_tensor(weights(layer), prepared.scratch))

        def tensor(layer: Layer) -> ir.TensorProtocol:
            return stored(layer) if layer.size > _MOST_EMBEDDED_WEIGHTS else ir.Tensor(weights(layer))

        def change(part: Slice) -> onnx.ModelProto | None:
            held = {layer.weight: layer for layer in recipes if part.holds(layer)}
            if not held:
                return None
            return serialized.with_weights(part.proto, held, lambda name: tensor(held[name]))

        return change


def _loss_from_error(followed: Sequence[Sequence[Reach]], end: int) -> Callable[[Reach], float]:
    """Make the function from an error at a cut to the metric's loss.

    Args:
        followed: Errors, each measured at one cut and at a later one.
        end: The last cut, where an error is the loss itself.
    """
    gains = {end: 1.0}

    def loss_of(reach: Reach) -> float:
        if not reach.size:
            return reach.size
        inner_cuts = [cut for cut in gains if cut != end]
        if reach.cut == end or not inner_cuts:
            return reach.size
        nearest = min(inner_cuts, key=lambda cut: abs(cut - reach.cut))
        return reach.size * gains[nearest]

    for near, far in sorted(followed, key=lambda pair: -pair[0].cut):  # each gain comes from those after it
        if 0 < near.size < math.inf and 0 < loss_of(far) < math.inf:
            gains.setdefault(near.cut, loss_of(far) / near.size)
    return loss_of
