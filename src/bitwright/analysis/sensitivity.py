"""Runs the model with one layer quantized, starting from the float activations before that layer."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from bitwright.analysis import local
from bitwright.cluster import Cluster
from bitwright.metrics import Metric
from bitwright.recipes.context import Context
from bitwright.recipes.plan import FLOAT, Recipe
from bitwright.recipes.rewrite import rewrite
from bitwright.records.batch import Batch, Tensors
from bitwright.records.layer import Layer
from bitwright.records.progress import Progress
from bitwright.runtime.session import RunError, Session
from bitwright.runtime.slices import Slice
from bitwright.threads import in_parallel

_NARROW = Recipe(4)
_STATIC_WITHIN = 8
"""A layer is probed with a static range unless that rounds this many times worse than per-token ones."""


@dataclass(frozen=True)
class Losses:
    probed: Recipe
    loss: float
    by_recipe: Mapping[Recipe, float]


def _advance(session: Session, part: Slice, tensors: Tensors) -> Tensors:
    return {name: x for name, x in {**tensors, **session(tensors)}.items() if name in part.carried}


def _losses(
    layer: Layer, menu: Sequence[Recipe], context: Context, probe: Callable[[Recipe, bool], float]
) -> Losses:
    """Rounded weights and rounded activations harm the output in different ways, so each gets a run.

    A run gives the gain from the layer's local error to the model's loss, and the other recipes scale by it.
    """
    kernels = {recipe.kernel for recipe in menu}
    by_kernel = local.activation_errors(layer, kernels, context)
    by_weights = local.weight_errors(layer, dict.fromkeys([*menu, Recipe(8), _NARROW]), context)
    kernel = "static" if "static" in kernels else "float"
    if "token" in kernels and by_kernel["static"] > _STATIC_WITHIN * by_kernel["token"]:
        kernel = "token"
    probed = Recipe(8, kernel)
    stored = _NARROW if any(recipe.bits < 8 for recipe in menu) else Recipe(8)
    stored_loss = probe(stored, stored == _NARROW)
    gain = stored_loss / by_weights[stored] if by_weights[stored] else 0.0
    loss = stored_loss if probed == stored else probe(probed, False)
    if not math.isfinite(gain) and math.isfinite(loss):  # 4 bits break the model outright, and 8 do not
        gain = loss / by_weights[probed] if by_weights[probed] else 0.0
        by_weights = {r: error if r.bits >= 8 else math.inf for r, error in by_weights.items()}
    # What the activations alone cost. The floor covers a probe that came out low by chance.
    rounding = max(loss - gain * by_weights[probed], loss / 4) if math.isfinite(gain) else math.inf
    estimates = {FLOAT: 0.0}
    for recipe in menu:
        estimate = gain * by_weights[recipe] if by_weights[recipe] else 0.0
        if recipe.integer:
            estimate += rounding * (by_kernel[recipe.kernel] / by_kernel[kernel] if by_kernel[kernel] else 1)
        # No change at all at 4 bits means that the data did not reach the layer, not that it is harmless.
        untested = recipe.bits < 8 and stored_loss == 0
        if math.isfinite(estimate) and not untested:
            estimates[recipe] = estimate
    return Losses(probed, loss, estimates)


class _Prober:
    """Holds the probe batches' float activations at the start of one slice."""

    def __init__(
        self, context: Context, slices: Sequence[Slice], metric: Metric, batches: Sequence[Batch]
    ) -> None:
        self.context, self.slices, self.metric = context, slices, metric
        self.sessions = [Session.of(part.proto, context.prepared.store) for part in slices]
        self.batches = list(batches)
        self.start, self.states = 0, [batch.inputs for batch in self.batches]
        # The slices' own answers are the baseline, so that float rounding between graphs is not counted.
        outputs = in_parallel(lambda tensors: self._finish(self.sessions, tensors), self.states)
        self.references = [metric.reference(b, found) for b, found in zip(self.batches, outputs, strict=True)]

    def _finish(self, sessions: Sequence[Session], tensors: Tensors) -> Tensors:
        for session, part in zip(sessions, self.slices[self.start :], strict=True):
            tensors = _advance(session, part, tensors)
        return tensors

    def step(self) -> None:
        session, part = self.sessions.pop(0), self.slices[self.start]
        self.states = list(in_parallel(lambda tensors: _advance(session, part, tensors), self.states))
        self.start += 1

    def loss(self, layer: Layer, recipe: Recipe, thorough: bool) -> float:
        store, count = (
            self.context.prepared.store,
            len(self.batches) if thorough else -(-len(self.batches) // 2),
        )
        total = 0.0
        try:
            sessions = [
                Session.of(rewrite(part.proto, {layer.name: recipe}, self.context, alone=True), store)
                if part.holds(layer)
                else session
                for part, session in zip(self.slices[self.start :], self.sessions, strict=True)
            ]
            for batch, reference, tensors in zip(
                self.batches[:count], self.references, self.states, strict=False
            ):
                total += batch.size * self.metric.loss(batch, reference, self._finish(sessions, tensors))
        except RunError:  # the float model ran, so it is this recipe that the runtime cannot do here
            return math.inf
        return total / sum(batch.size for batch in self.batches[:count])


def measure_losses(
    context: Context,
    slices: Sequence[Slice],
    metric: Metric,
    batches: Sequence[Batch],
    menus: Mapping[str, Sequence[Recipe]],
    cluster: Cluster,
    progress: Progress,
) -> dict[str, Losses]:
    """Ranks share out the layers."""
    layers = [layer for layer in context.prepared.layers if len(menus[layer.name]) > 1]
    mine, prober = layers[cluster.rank :: cluster.size], _Prober(context, slices, metric, batches)
    found: dict[str, Losses] = {}

    def measure(layer: Layer) -> Losses:
        return _losses(
            layer, menus[layer.name], context, lambda recipe, full: prober.loss(layer, recipe, full)
        )

    progress("measure sensitivity", 0, len(mine))
    for part in slices:
        here = [layer for layer in mine if layer.name not in found and part.holds(layer)]
        for layer, losses in zip(here, in_parallel(measure, here), strict=True):
            found[layer.name] = losses
            progress("measure sensitivity", len(found), len(mine))
        if len(found) == len(mine):
            break
        prober.step()
    return {name: losses for rank in cluster.allgather(found) for name, losses in rank.items()}
