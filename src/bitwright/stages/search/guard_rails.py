"""The config's guard rails: what each layer's sensitivity allows."""

from collections.abc import Callable
from dataclasses import replace

from bitwright.recipes.catalog import Recipe
from bitwright.recipes.costs import LayerCosts, Verdict
from bitwright.records import AnalysisConfig

# A layer's activations stay in float if its sensitivity is over the first, which is the default float
# threshold, and its weights alone lose less than the second share of that. Set by hand.
_RUINOUS = 0.05
_WEIGHTS_SHARE = 0.25


def classify_layer(layer: LayerCosts, drop: Callable[[float], float], config: AnalysisConfig) -> Verdict:
    """Decide which of a layer's recipes the search may choose from.

    Where no 8-bit range can hold a layer's activations, as with one huge bias, its 8-bit form is that with
    float compute, and its weights can still shrink.

    Args:
        layer: Its measured losses.
        drop: Turns a loss into a share of the metric.
        config: The thresholds.
    """
    recipes = tuple(layer.costs)
    if layer.pinned:
        return Verdict(None, "pinned", f"Keep in float: {layer.pinned}.", recipes)
    sensitivity = drop(layer.loss)
    at_eight_bits = layer.of_weights_alone(8)
    if sensitivity > _RUINOUS and at_eight_bits:
        of_weights_alone = drop(at_eight_bits.loss)
        if of_weights_alone < _WEIGHTS_SHARE * sensitivity:
            verdict = _by_thresholds(_with_float_compute(recipes), of_weights_alone, config, layer.unchanged)
            harm = f"lose {sensitivity:.0%}" if sensitivity < 1 else "ruin the output"
            advice = f"8-bit activations would {harm}, so they stay in float. {verdict.advice}"
            return replace(verdict, advice=advice)
    return _by_thresholds(recipes, sensitivity, config, layer.unchanged)


def _by_thresholds(
    recipes: tuple[Recipe, ...], sensitivity: float, config: AnalysisConfig, unchanged: Recipe
) -> Verdict:
    if sensitivity > config.fp32_threshold:
        advice = f"Keep in float: over the float threshold of {config.fp32_threshold:g}."
        only_recipe = unchanged if unchanged in recipes else recipes[0]
        return Verdict(sensitivity, "critical", advice, (only_recipe,))
    may_narrow = sensitivity < config.aggressive_threshold
    allowed = tuple(recipe for recipe in recipes if may_narrow or recipe.bits >= 8)
    if sensitivity > config.sensitivity_threshold:
        advice = f"Keep its activations in float: over the threshold of {config.sensitivity_threshold:g}."
        return Verdict(sensitivity, "high", advice, _with_float_compute(allowed))
    if not may_narrow:
        advice = f"Go no lower than 8 bits: not under the threshold of {config.aggressive_threshold:g}."
        return Verdict(sensitivity, "moderate", advice, allowed)
    return Verdict(sensitivity, "low", "May go under 8 bits.", allowed)


def _with_float_compute(recipes: tuple[Recipe, ...]) -> tuple[Recipe, ...]:
    return tuple(recipe for recipe in recipes if recipe.keeps_activations)
