"""A language model that is called once for each new token, with a cache of the earlier ones."""

import numpy as np

from bitwright.data.arrays.layout import batch_axis
from bitwright.data.roles import fixed, is_cache, token_input, zeros
from bitwright.graph import branches
from bitwright.model.drivers.base import Call, Driver
from bitwright.records import Array, Batch, DataOptions, Signature, Tensors, TensorSpec

_TYPICAL_PAST = 128  # tokens in the cache when a step is timed


class DecodingLoop(Driver):
    """It is scored on whole texts, as one call each, and timed on one step of its loop."""

    @classmethod
    def suits(cls, signature: Signature, batch: Batch, options: DataOptions) -> bool:
        return has_growing_cache(signature)

    def call_to_time(self, signature: Signature, batch: Batch, batch_size: int) -> Call:
        step = cached_step(signature, batch)
        assert step is not None
        traced = None
        if branches.is_merged(self.graphs[0].proto) and not branches.is_cached_step(batch.inputs):
            traced = cached_step(signature, batch, past=0)
        return Call(step, is_cached_step=True, traced=traced)


def cached_step(signature: Signature, batch: Batch, past: int = _TYPICAL_PAST) -> Tensors | None:
    """Make the inputs for one new token of one sequence.

    Args:
        signature: The model's.
        batch: Gives the token, and the inputs that are neither tokens nor cache.
        past: How many tokens the cache holds.

    Returns:
        The inputs, or None if the model has no cache that grows.
    """
    tokens = token_input(signature)
    if tokens is None or not has_growing_cache(signature):
        return None
    step: dict[str, Array] = {}
    for spec in signature.inputs:
        given = batch.inputs[spec.name]
        if is_cache(spec.name):
            step[spec.name] = _empty_cache(signature, spec, given, past)
        elif spec.name == "attention_mask":
            step[spec.name] = np.ones((1, past + 1), spec.dtype)
        elif spec.name == "position_ids":
            step[spec.name] = np.full((1, 1), past, spec.dtype)
        elif spec.name == branches.FLAG:
            step[spec.name] = np.ones_like(given)
        elif given.shape == batch.inputs[tokens.name].shape:
            step[spec.name] = given[:1, :1].copy()
        elif batch_axis(signature, spec) == 0:
            step[spec.name] = given[:1]
        else:
            step[spec.name] = given
    return step


def has_growing_cache(signature: Signature) -> bool:
    """Tell whether a graph can be called for one new token, with the cache of all before it."""
    tokens = token_input(signature)
    caches = [spec for spec in signature.inputs if is_cache(spec.name)]
    if tokens is None or not caches:
        return False
    takes_one_token = fixed(tokens, 0) in (None, 1) and fixed(tokens, 1) in (None, 1)
    has_fixed_length = any(fixed(spec, -2) for spec in caches)
    needs_encoder = any(".encoder." in spec.name for spec in caches)
    return takes_one_token and not has_fixed_length and not needs_encoder


def _empty_cache(signature: Signature, spec: TensorSpec, given: Array, past: int) -> Array:
    """Zeros for one sequence of `past` tokens, which lie along the second axis from the end."""
    if batch_axis(signature, spec) == 0 and given.ndim > 2:
        return np.zeros((1, *given.shape[1:-2], past, given.shape[-1]), spec.dtype)
    return zeros(spec, 1, past)
