"""What there is to say of each layer, and of what stays in float."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict

from bitwright.recipes.catalog import Choices, Recipe
from bitwright.recipes.smoothed import Smoothed
from bitwright.records import Layer
from bitwright.records.findings import FloatPart, InputSummary, LayerSummary, QuantizedLayer

_HALF_BYTES = 2
_LAST_UINT8_CODE = 255
_OUTSIDE_THE_LAYERS = "Biases, norms and the graph itself: too small to gain from quantizing."


def summarize_layers(smoothed: Smoothed) -> tuple[LayerSummary, ...]:
    """Describe each layer of a model that has no plan yet, in graph order."""
    return tuple(_summary(layer, smoothed, None) for layer in smoothed.prepared.layers)


def quantized_layers(
    smoothed: Smoothed, choices: Choices, reasons: Mapping[str, str]
) -> tuple[QuantizedLayer, ...]:
    """Describe each layer of a result, in graph order.

    Args:
        smoothed: The float model.
        choices: The result's plan.
        reasons: Why the search gave each layer its recipe, by name. A replay has none.
    """
    layers = []
    for layer in smoothed.prepared.layers:
        recipe = choices[layer.name]
        reason = reasons.get(layer.name, "The plan says so.")
        why_pinned = smoothed.prepared.pinned.get(layer.name)
        if why_pinned:
            reason = f"Kept in float: {why_pinned}."
        summary = _summary(layer, smoothed, recipe)
        nbytes = recipe.nbytes(layer)
        layers.append(QuantizedLayer(summary, str(recipe), recipe.bits, recipe.kernel.name, nbytes, reason))
    return tuple(layers)


def left_in_float(layers: Sequence[QuantizedLayer], float_bits: float, nbytes: int) -> tuple[FloatPart, ...]:
    """Group the layers that did not shrink by their reasons, and end with what lies outside all layers.

    Args:
        layers: Those of the result.
        float_bits: The width of the float model's weights.
        nbytes: The size of the result.
    """
    by_reason: dict[str, list[QuantizedLayer]] = {}
    for layer in layers:
        if layer.bits >= float_bits and layer.summary.float_bytes:
            by_reason.setdefault(layer.reason, []).append(layer)
    parts = []
    for reason, group in by_reason.items():
        names = tuple(layer.summary.name for layer in group)
        parts.append(FloatPart(reason, sum(layer.nbytes for layer in group), names))
    outside = max(nbytes - sum(layer.nbytes for layer in layers), 0)
    return (*parts, FloatPart(_OUTSIDE_THE_LAYERS, outside, ()))


def _summary(layer: Layer, smoothed: Smoothed, recipe: Recipe | None) -> LayerSummary:
    prepared = smoothed.prepared
    graph_file = None
    if layer.graph:
        graph_file = f"{prepared.graph_of(layer).role.stem}.onnx"
    itemsize = _HALF_BYTES if prepared.half else layer.itemsize
    return LayerSummary(
        name=layer.name,
        node=layer.aliases[0],
        graph_file=graph_file,
        op=layer.op,
        shape=() if layer.product else layer.shape,
        float_bytes=layer.size * itemsize,
        is_smoothed=_is_smoothed(layer, smoothed, recipe),
        activations=_input_summary(layer, smoothed),
    )


def _is_smoothed(layer: Layer, smoothed: Smoothed, recipe: Recipe | None) -> bool:
    """Factors that were folded into the graph always apply. Others take a Mul, which some recipes lack."""
    if any(name in smoothed.statistics.factors for name in layer.inputs):
        return True
    may_have_mul = recipe is None or recipe.on_grid
    return may_have_mul and layer.source in smoothed.factors


def _input_summary(layer: Layer, smoothed: Smoothed) -> InputSummary | None:
    if not smoothed.observed(layer):
        return None
    activation = smoothed.input_of(layer)
    counts, edges = activation.histogram
    lowest = activation.params.dequantize(0)
    highest = activation.params.dequantize(_LAST_UINT8_CODE)
    return InputSummary(
        counts=tuple(counts.tolist()),
        histogram_range=(float(edges[0]), float(edges[-1])),
        extremes=(activation.stats.min, activation.stats.max),
        clip_points=(float(lowest), float(highest)),
        stats=asdict(activation.stats),
    )
