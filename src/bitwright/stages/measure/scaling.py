"""Estimates every recipe's loss from the two or three that were probed.

Rounded weights and rounded activations harm the output in different ways, so each gets a run. A run gives the
gain from the layer's own error to the model's loss, and the other recipes scale by it.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from bitwright import tuning
from bitwright.recipes.catalog import FLOAT, IN_FLOAT, Recipe
from bitwright.recipes.kernels.base import Kernel
from bitwright.recipes.rounding import Rounding
from bitwright.recipes.smoothed import Smoothed
from bitwright.records import Layer


@dataclass(frozen=True)
class Losses:
    """One layer's, each with that layer alone changed."""

    probed: Recipe
    """The 8-bit recipe that gives its sensitivity."""
    loss: float
    """That recipe's."""
    by_recipe: Mapping[Recipe, float]


@dataclass(frozen=True)
class LocalErrors:
    """In a layer's own output, estimated without running the model."""

    of_activations: Mapping[Kernel, float]
    of_weights: Mapping[Recipe, float]
    kernel_probe: Recipe
    """The 8-bit recipe to run."""
    weight_probe: Recipe
    """The recipe whose weights are run with float compute: of 4 bits, if those are offered."""


def kernel_probes(recipes: Sequence[Recipe]) -> list[Recipe]:
    """Those that a run may be spent on. A rotated input loses little, and is scaled from another kernel's."""
    at_eight_bits = [recipe for recipe in recipes if recipe.integer and recipe.bits == 8]
    on_grid = [recipe for recipe in at_eight_bits if recipe.on_grid and not recipe.kernel.rotates]
    return on_grid or at_eight_bits


def local_errors(
    layer: Layer, recipes: Sequence[Recipe], rounding: Rounding, smoothed: Smoothed
) -> LocalErrors:
    """Estimate each recipe's error from the statistics, and pick the two to probe."""
    if layer.product:
        integer = recipes[-1]
        return LocalErrors({integer.kernel: 1.0}, dict.fromkeys(recipes, 0.0), integer, integer)
    kernels = {recipe.kernel for recipe in recipes}
    of_activations = {kernel: kernel.activation_error(layer, smoothed) for kernel in kernels}
    of_weights = rounding.errors(layer, [*recipes, IN_FLOAT[8]])

    # Wide activations lose too little to scale others' from. A target may offer a table only unfolded.
    narrow = [recipe for recipe in kernel_probes(recipes) if not recipe.kernel.is_wide]
    in_float = [recipe for recipe in recipes if recipe.bits == 8 and not recipe.integer]
    possible = narrow or in_float[:1] or [IN_FLOAT[8]]
    fastest = possible[0]
    finest = possible[-1]
    is_too_coarse = (
        of_activations[fastest.kernel] > tuning.FASTEST_KERNEL_WITHIN * of_activations[finest.kernel]
    )
    kernel_probe = finest if is_too_coarse else fastest
    at_four_bits = [recipe for recipe in recipes if recipe.bits == 4 and recipe.kernel == kernel_probe.kernel]
    weight_probe = at_four_bits[0] if at_four_bits else kernel_probe
    return LocalErrors(of_activations, of_weights, kernel_probe, weight_probe)


def scale_losses(
    recipes: Sequence[Recipe], errors: LocalErrors, weights_loss: float, kernel_losses: Mapping[Recipe, float]
) -> Losses:
    """Estimate the loss of each recipe. One that cannot be estimated is left out.

    Args:
        recipes: Those offered to the layer.
        errors: Its local errors.
        weights_loss: What its weight probe lost.
        kernel_losses: What each 8-bit recipe that was run lost.
    """
    probed = errors.kernel_probe
    best = min(kernel_losses, key=kernel_losses.__getitem__)
    if kernel_losses[probed] > tuning.FASTEST_KERNEL_WITHIN * kernel_losses[best]:
        probed = best
    loss = kernel_losses[probed]

    of_weights = errors.of_weights
    gain = _ratio(weights_loss, of_weights[errors.weight_probe])
    if not math.isfinite(gain) and math.isfinite(loss):  # 4 bits break the model outright, and 8 do not
        gain = _ratio(loss, of_weights[probed])
        of_weights = {recipe: error if recipe.bits >= 8 else math.inf for recipe, error in of_weights.items()}

    activations_alone: dict[Kernel, float] = {}
    for recipe, total in kernel_losses.items():
        rest = max(total - gain * of_weights[recipe], tuning.LEAST_FOR_ACTIVATIONS * total)
        activations_alone[recipe.kernel] = rest if math.isfinite(gain) else math.inf

    def activations_loss(kernel: Kernel) -> float:
        if kernel in activations_alone:
            return activations_alone[kernel]
        unit = errors.of_activations[probed.kernel]
        relative = errors.of_activations[kernel] / unit if unit else 1
        return activations_alone[probed.kernel] * relative

    estimates = {FLOAT: 0.0}
    for recipe in recipes:
        estimate = gain * of_weights[recipe] if of_weights[recipe] else 0.0
        if recipe.integer:
            estimate += activations_loss(recipe.kernel)
        # No change at all at 4 bits means that the data did not reach the layer, not that it is harmless.
        is_untested = recipe.bits < 8 and weights_loss == 0
        if math.isfinite(estimate) and not is_untested:
            estimates[recipe] = estimate
    return Losses(probed, loss, estimates)


def _ratio(loss: float, error: float) -> float:
    return loss / error if error else 0.0
