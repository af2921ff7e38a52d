"""The config's guard rails: what each layer's sensitivity allows."""

from bitwright.records.config import AnalysisConfig
from bitwright.records.findings import Finding, Verdict
from bitwright.records.plan import Recipe


def judge(
    finding: Finding, sensitivity: float, config: AnalysisConfig, pinned: str, plain: Recipe
) -> Verdict:
    """`plain` is the recipe that leaves a layer as it is."""
    recipes = tuple(finding.costs)
    if pinned:
        return Verdict(sensitivity, "pinned", f"Keep in float: {pinned}.", recipes)
    if sensitivity > config.fp32_threshold:
        advice = f"Keep in float: over the float threshold of {config.fp32_threshold:g}."
        return Verdict(sensitivity, "critical", advice, (plain,) if plain in recipes else recipes[:1])
    narrow = sensitivity < config.aggressive_threshold
    allowed = tuple(recipe for recipe in recipes if narrow or recipe.bits >= 8)
    if sensitivity > config.sensitivity_threshold:
        advice = f"Keep its activations in float: over the threshold of {config.sensitivity_threshold:g}."
        return Verdict(sensitivity, "high", advice, tuple(recipe for recipe in allowed if not recipe.integer))
    if not narrow:
        advice = f"Go no lower than 8 bits: not under the threshold of {config.aggressive_threshold:g}."
        return Verdict(sensitivity, "moderate", advice, allowed)
    return Verdict(sensitivity, "low", "May go under 8 bits.", allowed)
