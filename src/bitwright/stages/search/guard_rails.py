"""The config's guard rails: what each layer's sensitivity allows."""

from collections.abc import Callable
from dataclasses import replace

from bitwright.recipes.catalog import IN_FLOAT, Recipe
from bitwright.recipes.costs import LayerCosts, Verdict
from bitwright.records import AnalysisConfig

_RUINOUS = 0.05  # the default float threshold


def classify_layer(layer: LayerCosts, drop: Callable[[float], float], config: AnalysisConfig) -> Verdict:
    """`drop` turns a loss into a share of the metric.

    Where no 8-bit range can hold a layer's activations, as with one huge bias, its 8-bit form is that with
    float compute, and its weights can still shrink.
    """
    recipes, sensitivity, stored = tuple(layer.costs), drop(layer.loss), layer.costs.get(IN_FLOAT[8])
    if layer.pinned:
        return Verdict(None, "pinned", f"Keep in float: {layer.pinned}.", recipes)
    if sensitivity > _RUINOUS and stored and drop(stored.loss) < sensitivity / 4:
        verdict = _by_thresholds(
            tuple(r for r in recipes if not r.integer), drop(stored.loss), config, layer.unchanged
        )
        cost = f"lose {sensitivity:.0%}" if sensitivity < 1 else "ruin the output"
        return replace(
            verdict, advice=f"8-bit activations would {cost}, so they stay in float. {verdict.advice}"
        )
    return _by_thresholds(recipes, sensitivity, config, layer.unchanged)


def _by_thresholds(
    recipes: tuple[Recipe, ...], sensitivity: float, config: AnalysisConfig, unchanged: Recipe
) -> Verdict:
    if sensitivity > config.fp32_threshold:
        advice = f"Keep in float: over the float threshold of {config.fp32_threshold:g}."
        return Verdict(sensitivity, "critical", advice, (unchanged,) if unchanged in recipes else recipes[:1])
    narrow = sensitivity < config.aggressive_threshold
    allowed = tuple(recipe for recipe in recipes if narrow or recipe.bits >= 8)
    if sensitivity > config.sensitivity_threshold:
        advice = f"Keep its activations in float: over the threshold of {config.sensitivity_threshold:g}."
        return Verdict(sensitivity, "high", advice, tuple(recipe for recipe in allowed if not recipe.integer))
    if not narrow:
        advice = f"Go no lower than 8 bits: not under the threshold of {config.aggressive_threshold:g}."
        return Verdict(sensitivity, "moderate", advice, allowed)
    return Verdict(sensitivity, "low", "May go under 8 bits.", allowed)
