"""The error that each recipe leaves in a layer's own output, estimated without running the model."""

from collections.abc import Iterable

import numpy as np

from bitwright.calibration.activations import row_weights
from bitwright.recipes.context import Context
from bitwright.recipes.plan import HALF, INTEGER_KERNELS, Recipe
from bitwright.records.batch import Array
from bitwright.records.layer import Layer
from bitwright.tensor.rounding import to_codes
from bitwright.weights.blocks import BLOCK
from bitwright.weights.gptq import Feedback

_COLUMNS = 96
_TABLE_ROWS = 1024
# At the lowest widths feedback moves weights by much of their size, and layers' errors more than add up.
_OVERLOAD = {2: 2.0, 3: 1.4}


def weight_errors(layer: Layer, recipes: Iterable[Recipe], context: Context) -> dict[Recipe, float]:
    """Each recipe rounds a sample of the weights; the pivots of XᵀX say what feedback would leave of it."""
    weights, pivots = context.prepared.matrix(layer), context.feedback(layer)[0].pivots
    if layer.sites:
        weights = weights[:, :: max(layer.columns // _COLUMNS, 1)][:, :_COLUMNS]
    else:
        weights, pivots = (x[:: max(layer.rows // _TABLE_ROWS, 1)] for x in (weights, pivots))
    weights = np.ascontiguousarray(weights)
    errors: dict[Recipe, float] = {}
    for recipe in recipes:
        alike = Recipe(recipe.bits, "static") if recipe.kernel in INTEGER_KERNELS else recipe
        if recipe.bits >= 16:
            lossy = recipe == HALF and not context.prepared.half
            errors[recipe] = (
                lossy * 2.0**-22 / 6 * float(pivots @ np.square(weights, dtype=np.float64).sum(axis=1))
            )
        elif alike in errors:
            errors[recipe] = errors[alike]
        else:
            factors = context.factors(layer, recipe)
            factors = np.ones(len(weights), np.float32) if factors is None else factors
            scaled, left = weights * factors[:, None], pivots / factors**2
            restored = context.encode(layer, recipe, scaled, Feedback.none(left)).restore()
            error = float(left @ np.square(restored - scaled, dtype=np.float64).sum(axis=1))
            errors[recipe] = errors[alike] = error * (_OVERLOAD.get(recipe.bits, 1) if layer.sites else 1)
    return errors


def _symmetric_error(x: Array) -> Array:
    step = np.maximum(np.abs(x).max(axis=-1, keepdims=True), 1e-20) / 127
    return np.asarray(to_codes(x, step, -127, 127) * step - x)


def activation_errors(layer: Layer, kernels: Iterable[str], context: Context) -> dict[str, float]:
    """Each kernel rounds the sampled rows of input, and the weights carry each channel's error on."""
    if layer.kind == "conv":
        return {kernel: float(kernel != "float") for kernel in kernels}
    errors = {"float": 0.0}
    if set(kernels) == {"float"}:
        return errors
    seen = context.statistics.channels(layer.inputs)
    factors = context.smoothing.get(layer.source, np.ones(layer.rows, np.float32))
    x, params = seen.sample / factors, context.input_params(layer)
    step = max(float(max((seen.high / factors).max(), 0) - min((seen.low / factors).min(), 0)), 1e-20) / 255
    blocks = np.pad(seen.sample, ((0, 0), (0, -layer.rows % BLOCK))).reshape(len(x), -1, BLOCK)
    rounding = {
        "static": (params.dequantize(params.quantize(x)) - x) * factors,
        "dynamic": (to_codes(x, step, -255, 255) * step - x) * factors,
        "token": _symmetric_error(x) * factors,
        "nbits": _symmetric_error(blocks).reshape(len(x), -1)[:, : layer.rows],
    }
    weights = context.prepared.matrix(layer)
    by_row, by_channel = (
        row_weights(seen.sample) ** 2,
        np.einsum("kn,kn->k", weights, weights, dtype=np.float64),
    )
    return errors | {
        k: float(by_row @ np.square(e, dtype=np.float64) @ by_channel) for k, e in rounding.items()
    }
