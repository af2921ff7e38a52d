"""Fits each layer of a plan again, on the inputs that the quantized layers before it really give."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from bitwright.backends.onnx_runtime.session import Session
from bitwright.calibration.activations import MAX_HESSIAN_WIDTH, row_weights
from bitwright.calibration.rows import finite, layer_rows
from bitwright.metrics.task import Task
from bitwright.model.running import record_feeds
from bitwright.model.slices import Slice, cut
from bitwright.recipes.catalog import Choices, Recipe
from bitwright.recipes.encoder import Encoder
from bitwright.recipes.kernels.base import Encoded
from bitwright.recipes.rewrite import rewrite
from bitwright.records import Array, Batch, Layer, Settings, Tensors
from bitwright.support.events import track
from bitwright.support.threads import in_parallel
from bitwright.weights.qep import compensated

Pair = tuple[Tensors, Tensors]
"""One batch's tensors at a cut: in the float model, and in the plan."""


def refit(
    encoder: Encoder, choices: Choices, batches: Sequence[Batch], task: Task, settings: Settings
) -> dict[str, Encoded]:
    """By layer name. These weights suit this plan alone. There are none unless the effort pays for them."""
    prepared, fitted = encoder.smoothed.prepared, dict[str, Encoded]()
    if not settings.work.refit or not any(recipe.bits < 8 for recipe in choices.values()):
        return fitted
    scratch, pairs = prepared.scratch, prepared.scratch.cache()
    load = partial(Session.of, prepared.reference, scratch)
    batches = record_feeds(load, task.affordable(batches, settings.work.refit), task.state)
    for index, batch in enumerate(batches):
        pairs[index] = batch.inputs, batch.inputs

    def advance(part: Slice, sessions: Sequence[Session], index: int) -> None:
        after = [{**tensors, **run(tensors)} for run, tensors in zip(sessions, pairs[index], strict=True)]
        pairs[index] = [{name: tensors[name] for name in part.carried - part.finished} for tensors in after]

    def rows(layer: Layer, index: int) -> Array:
        """[count, 2 * width]: the same positions in both models."""
        taken = [
            layer_rows(layer, x[layer.inputs[0]], batches[index], len(batches), np.random.default_rng(index))
            for x in pairs[index]
        ]
        return finite(np.hstack(taken)) if len(taken[0]) == len(taken[1]) else np.hstack([taken[0][:0]] * 2)

    parts = cut(prepared, at_every_layer=True)
    for part in track(parts, "fit to the plan"):
        held = [layer for layer in prepared.layers if layer.name in choices and part.holds(layer)]
        given = {value.name for value in part.proto.graph.input}
        for layer in held:
            alone = len(layer.sites) == 1 and not layer.lookups and layer.kind in ("matmul", "conv")
            if alone and choices[layer.name].storage.quantized and layer.inputs[0] in given:
                both = np.concatenate(list(in_parallel(partial(rows, layer), range(len(batches)))))
                if len(both) and encoder.smoothed.observed(layer):
                    fitted[layer.name] = _fit(encoder, layer, choices[layer.name], *np.hsplit(both, 2))
        if part is not parts[-1]:
            own = {layer.name: choices[layer.name] for layer in held}
            planned = rewrite(part.proto, own, encoder, fitted=fitted, unpacked=True, alone=True)
            sessions = [Session.of(model, scratch) for model in (part.proto, planned)]
            list(in_parallel(partial(advance, part, sessions), range(len(batches))))
    return fitted


def _fit(encoder: Encoder, layer: Layer, recipe: Recipe, wanted: Array, given: Array) -> Encoded:
    weights = encoder.smoothed.prepared.matrix(layer)
    means = [rows.mean(axis=0, dtype=np.float64).reshape(-1, layer.rows) for rows in (wanted, given)]
    if wanted.shape[1] == layer.rows <= MAX_HESSIAN_WIDTH:  # else it has groups, and only its bias is fitted
        share = row_weights(wanted)[:, None]
        weights = compensated(weights, wanted * share, given * share)
    return encoder.refitted(layer, recipe, weights, *means)
