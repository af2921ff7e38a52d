"""Fits each layer of a plan again, on the inputs that the quantized layers before it really give."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from bitwright.backends import REFERENCE, Session
from bitwright.calibration.activations import MAX_HESSIAN_WIDTH, row_weights
from bitwright.calibration.rows import finite, layer_rows
from bitwright.model.slices import Slice, cut
from bitwright.recipes.catalog import Choices, Recipe
from bitwright.recipes.kernels.base import Encoded
from bitwright.recipes.rewrite import Encode, rewrite, unpacking
from bitwright.recipes.rounding import Rounding
from bitwright.recipes.smoothed import Smoothed
from bitwright.recipes.targets import Target
from bitwright.records import Array, Batch, Layer, Tensors
from bitwright.support.events import track
from bitwright.support.scratch import DiskCache
from bitwright.support.threads import in_parallel
from bitwright.weights.qep import compensated


class _AtCut(NamedTuple):
    """One batch's tensors between two slices."""

    in_float: Tensors
    in_plan: Tensors


def refit(
    choices: Choices, rounding: Rounding, smoothed: Smoothed, target: Target, batches: Sequence[Batch]
) -> Encode:
    """Round each layer in turn for the errors of those before it (QEP, Arai and Ichikawa 2025).

    Args:
        choices: The plan.
        rounding: Encodes weights.
        smoothed: The float model.
        target: Where the plan will run.
        batches: To fit on. With none, or no layer under 8 bits, nothing is fitted.

    Returns:
        What gives the weights. They suit this plan alone.
    """
    if not batches or all(recipe.bits >= 8 for recipe in choices.values()):
        return rounding.encode
    prepared = smoothed.prepared
    batches = prepared.driver.self_contained(prepared.open_reference, batches)
    indices = range(len(batches))
    waiting: DiskCache[int, _AtCut] = prepared.scratch.cache()
    for index, batch in enumerate(batches):
        waiting[index] = _AtCut(batch.inputs, batch.inputs)
    fitted: dict[str, Encoded] = {}

    def encode(layer: Layer, recipe: Recipe) -> Encoded:
        return fitted.get(layer.name) or rounding.encode(layer, recipe)

    slices = cut(prepared, at_every_layer=True)
    for part in track(slices, "fit to the plan"):
        layers = [layer for layer in prepared.layers if layer.name in choices and part.holds(layer)]
        for layer in layers:
            recipe = choices[layer.name]
            if _can_fit(layer, recipe, part) and smoothed.observed(layer):
                rows = np.concatenate(
                    list(in_parallel(partial(_rows, layer, part, waiting, batches), indices))
                )
                if len(rows):
                    fitted[layer.name] = _fit(layer, recipe, rows, prepared.matrix(layer), rounding)
        if part is not slices[-1]:
            own = {layer.name: choices[layer.name] for layer in layers}
            planned = rewrite(part.proto, own, unpacking(encode), smoothed, target, alone=True)
            sessions = [REFERENCE.load(model, prepared.scratch) for model in (part.proto, planned)]
            list(in_parallel(partial(_advance, part, sessions, waiting), indices))
    return encode


def _can_fit(layer: Layer, recipe: Recipe, part: Slice) -> bool:
    """Only a layer with one use, at the start of its slice, has one input that is at hand."""
    has_one_use = len(layer.sites) == 1 and not layer.lookups and layer.kind in ("matmul", "conv")
    return has_one_use and recipe.storage.quantized and layer.inputs[0] in part.takes()


def _advance(part: Slice, sessions: Sequence[Session], waiting: DiskCache[int, _AtCut], index: int) -> None:
    after = []
    for session, before in zip(sessions, waiting[index], strict=True):
        tensors = dict(part.with_feeds(before))
        tensors |= session(tensors)
        after.append({name: tensors[name] for name in part.carried - part.finished})
    waiting[index] = _AtCut(*after)


def _rows(
    layer: Layer, part: Slice, waiting: DiskCache[int, _AtCut], batches: Sequence[Batch], index: int
) -> Array:
    """[count, 2 * width]: the layer's input at the same positions, in the float model and in the plan."""
    sides = []
    for tensors in waiting[index]:
        given = part.with_feeds(tensors)[layer.inputs[0]]
        sides.append(layer_rows(layer, given, batches[index], len(batches), np.random.default_rng(index)))
    in_float, in_plan = sides
    if len(in_float) != len(in_plan):  # a length that depends on the values
        return np.hstack([in_float[:0], in_float[:0]])
    return finite(np.hstack([in_float, in_plan]))


def _fit(layer: Layer, recipe: Recipe, rows: Array, weights: Array, rounding: Rounding) -> Encoded:
    in_float, in_plan = np.hsplit(rows, 2)
    float_mean = in_float.mean(axis=0, dtype=np.float64).reshape(-1, layer.rows)
    plan_mean = in_plan.mean(axis=0, dtype=np.float64).reshape(-1, layer.rows)
    has_groups = in_float.shape[1] != layer.rows
    if not has_groups and layer.rows <= MAX_HESSIAN_WIDTH:  # or else only its bias is fitted
        damping = row_weights(in_float)[:, None]
        weights = compensated(weights, in_float * damping, in_plan * damping)
    return rounding.encode_for_inputs(layer, recipe, weights, float_mean, plan_mean)
