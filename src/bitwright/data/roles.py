"""Inputs with a conventional meaning: tokens, masks, positions and caches."""

import re
from collections.abc import Iterable, Sequence

import numpy as np

from bitwright.data.samples import Flags
from bitwright.records import Array, Signature, Tensors, TensorSpec
from bitwright.support.errors import InputError

PAIR_SCORE = "pair_score"
"""The output that a language model gains when it is a reranker."""
_CACHE = re.compile(r"(past_key_values?|past_(key|value)s?|past|present\w*?)[._]\d+")
_SEGMENT_NAMES = ("token_type_ids", "segment_ids", "token_type")
# The narrowest output for each token that counts as a vocabulary. By hand: a narrower one is taken for tags.
_LEAST_VOCABULARY = 32
# A mask that is added to attention scores hides a position with this value or less. It is BERT's.
_HIDDEN_SCORE = -1e4


def is_cache(name: str) -> bool:
    """Tell whether this is the name of a decoder's key/value cache, going in or coming out."""
    return _CACHE.match(name) is not None


def is_segments(name: str) -> bool:
    """Tell whether this input says which text of a pair each token belongs to."""
    return name.lower().split(":")[0] in _SEGMENT_NAMES


def is_derived(name: str) -> bool:
    """Tell whether `complete` can make this input when the data lacks it."""
    return is_cache(name) or is_segments(name) or name in ("position_ids", "use_cache_branch")


def is_named_mask(name: str) -> bool:
    """Tell whether an input's name calls it a mask."""
    return "mask" in name.lower()


def quoted(names: Iterable[object], most: int = 8) -> str:
    """List the first `most` names for a message, as in `'a', 'b', ...`, or say `none`."""
    shown = [repr(name) for name in names]
    if len(shown) > most:
        shown = [*shown[:most], "..."]
    return ", ".join(shown) or "none"


def fixed(spec: TensorSpec, axis: int) -> int | None:
    """Return the length of an axis if the model fixes it, or None if the axis is free or absent."""
    if spec.shape is None or not -len(spec.shape) <= axis < len(spec.shape):
        return None
    length = spec.shape[axis]
    if isinstance(length, int) and length > 0:
        return length
    return None


def _may_hold_tokens(spec: TensorSpec) -> bool:
    is_integer_matrix = spec.dtype.kind in "iu" and (spec.shape is None or len(spec.shape) == 2)
    return is_integer_matrix and not is_named_mask(spec.name) and not is_derived(spec.name)


def token_input(signature: Signature) -> TensorSpec | None:
    """Find the input that takes token ids, as [samples, tokens]: `input_ids`, or the first that could."""
    candidates = [spec for spec in signature.inputs if _may_hold_tokens(spec)]
    for spec in candidates:
        if spec.name == "input_ids":
            return spec
    return next(iter(candidates), None)


def vocabulary(signature: Signature) -> int | None:
    """Return the width of a model's output for each token, if it is wide enough to be a vocabulary."""
    widths = [fixed(spec, 2) or 0 for spec in signature.outputs if spec.shape and len(spec.shape) == 3]
    widest = max(widths, default=0)
    if token_input(signature) and widest >= _LEAST_VOCABULARY:
        return widest
    return None


def fits(shape: Sequence[int | str | None] | None, spec: TensorSpec) -> bool:
    """Tell whether a shape agrees with a spec in its rank, and in each length that both of them fix."""
    if shape is None or spec.shape is None:
        return True
    if len(shape) != len(spec.shape):
        return False
    return all(fixed(spec, axis) in (None, size) for axis, size in enumerate(shape) if isinstance(size, int))


def zeros(spec: TensorSpec, *lengths: int) -> Array:
    """Make a first state or cache, in the input's shape and type.

    Args:
        spec: The input.
        lengths: Lengths for its free axes, in order. If it has fewer free axes, they take the last lengths.

    Raises:
        InputError: If its rank is unknown, or it has more free axes than there are lengths.
    """
    shape = [fixed(spec, axis) for axis in range(len(spec.shape or ()))]
    free_count = shape.count(None)
    if spec.shape is None or free_count > len(lengths):
        raise InputError(f"The model does not fix the shape of {spec.name!r}. Put it in the data.")
    free_lengths = iter(lengths[len(lengths) - free_count :])
    return np.zeros([size or next(free_lengths) for size in shape], spec.dtype)


def _derive(spec: TensorSpec, tokens: Array, given: Tensors) -> Array:
    if is_cache(spec.name):
        return zeros(spec, len(tokens), 0)
    if spec.name == "position_ids":
        attended = given.get("attention_mask", np.ones(tokens.shape[:2], bool)) != 0
        positions: Array = np.maximum(np.cumsum(attended, axis=-1) - 1, 0)
        return positions[..., -tokens.shape[-1] :].astype(spec.dtype)
    if spec.name == "use_cache_branch":
        return np.zeros([1] * len(spec.shape or ()), spec.dtype)
    return np.zeros(tokens.shape[:2], spec.dtype)


def complete(signature: Signature, given: Tensors) -> dict[str, Array]:
    """Return all the model's inputs in order, deriving those that `given` lacks from its tokens.

    Positions count the attended tokens, caches are empty, and every token is in the first segment.
    """
    token_spec = token_input(signature)
    tokens = next(iter(given.values()))
    if token_spec and token_spec.name in given:
        tokens = given[token_spec.name]
    inputs = {}
    for spec in signature.taking(given).inputs:
        if spec.name in given:
            inputs[spec.name] = given[spec.name]
        else:
            inputs[spec.name] = _derive(spec, tokens, given)
    return inputs


def _unmasked(name: str, values: Array) -> Flags | None:
    """[samples, positions]: what these values let through, if they are a mask of any usual convention."""
    is_named = is_named_mask(name)
    is_float = values.dtype.kind == "f"
    is_zero: Flags = np.asarray(values == 0)
    is_additive = is_float and (is_zero | (values <= _HIDDEN_SCORE)).all()
    if is_additive and (is_named or not is_zero.all()):
        return is_zero
    is_binary = (is_zero | (values == 1)).all()
    if not is_binary or (is_float and not is_named):
        return None
    ones_mark_padding = is_named and "pad" in name.lower() and is_zero[:, 0].all()
    return is_zero if ones_mark_padding else ~is_zero


def _real_positions(name: str, array: Array) -> Flags | None:
    """[samples, positions]: False for padding, if this input masks the positions at one end."""
    if array.ndim < 2 or not array.size or array.dtype.kind not in "biuf" or is_derived(name):
        return None
    rows = array.reshape(len(array), -1)
    if rows.shape[1] != array.shape[-1]:
        return None
    real = _unmasked(name, rows)
    if real is None:
        return None
    changes = np.diff(real.astype(np.int8), axis=1)
    is_padded_after = (changes <= 0).all()
    is_padded_before = (changes >= 0).all()
    if is_named_mask(name):
        is_padding = real.any() and (is_padded_after or is_padded_before)
    else:
        is_padding = is_padded_after and real[:, 0].all()
    return real if is_padding else None


def find_mask(inputs: Tensors) -> Flags | None:
    """Find the padding of a batch, from whichever of its inputs is a mask over another.

    Returns:
        [samples, positions], False for padding; or None if no input is such a mask.
    """
    named_masks_first = sorted(inputs, key=lambda name: not is_named_mask(name))
    for name in named_masks_first:
        real = _real_positions(name, inputs[name])
        if real is None:
            continue
        other_shapes = [array.shape[:2] for key, array in inputs.items() if key != name and not is_cache(key)]
        if real.shape in other_shapes:
            return real
        if name == "attention_mask" and "input_ids" in inputs:  # it covers the cache too
            return real[:, -inputs["input_ids"].shape[-1] :]
    return None
