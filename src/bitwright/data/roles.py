"""Inputs with a conventional meaning: tokens, masks, positions and caches."""

import re
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from bitwright.records import Array, Signature, Tensors, TensorSpec
from bitwright.support.errors import InputError

PAIR_SCORE = "pair_score"  # the output that a language model gains when it is a reranker
_CACHE = re.compile(r"(past_key_values?|past_(key|value)s?|past|present\w*?)[._]\d+")
_SEGMENTS = ("token_type_ids", "segment_ids", "token_type")
_LEAST_VOCABULARY = 32  # by hand: a narrower output for each token is taken for tags


def is_cache(name: str) -> bool:
    """Whether this is a decoder's key/value cache, going in or coming out."""
    return _CACHE.match(name) is not None


def is_segments(name: str) -> bool:
    return name.lower().split(":")[0] in _SEGMENTS


def is_derived(name: str) -> bool:
    """Whether `complete` can make this input when the data lacks it."""
    return is_cache(name) or is_segments(name) or name in ("position_ids", "use_cache_branch")


def quoted(names: Iterable[object], most: int = 8) -> str:
    shown = [repr(name) for name in names]
    return ", ".join(shown[:most] + ["..."] * (len(shown) > most)) or "none"


def fixed(spec: TensorSpec, axis: int) -> int | None:
    """The length of an axis, if the model fixes it."""
    if spec.shape is None or not -len(spec.shape) <= axis < len(spec.shape):
        return None
    length = spec.shape[axis]
    return length if isinstance(length, int) and length > 0 else None


def token_input(signature: Signature) -> TensorSpec | None:
    ids = [x for x in signature.inputs if x.dtype.kind in "iu" and (x.shape is None or len(x.shape) == 2)]
    found = [spec for spec in ids if "mask" not in spec.name.lower() and not is_derived(spec.name)]
    return next((spec for spec in found if spec.name == "input_ids"), found[0] if found else None)


def vocabulary(signature: Signature) -> int | None:
    """The width of a model's output for each token, if it is wide enough to be a vocabulary."""
    widths = [fixed(spec, 2) or 0 for spec in signature.outputs if spec.shape and len(spec.shape) == 3]
    return max(widths) if token_input(signature) and max(widths, default=0) >= _LEAST_VOCABULARY else None


def fits(shape: Sequence[int | str | None] | None, spec: TensorSpec) -> bool:
    """Whether the ranks agree, and each length that both sides fix."""
    if shape is None or spec.shape is None:
        return True
    lengths = ((size, fixed(spec, axis)) for axis, size in enumerate(shape) if isinstance(size, int))
    return len(shape) == len(spec.shape) and all(wanted in (None, size) for size, wanted in lengths)


def zeros(spec: TensorSpec, *lengths: int) -> Array:
    """A first state or cache. Its free axes take the last of these lengths."""
    shape = [fixed(spec, axis) for axis in range(len(spec.shape or ()))]
    if spec.shape is None or shape.count(None) > len(lengths):
        raise InputError(f"The model does not fix the shape of {spec.name!r}. Put it in the data.")
    free = iter(lengths[len(lengths) - shape.count(None) :])
    return np.zeros([size or next(free) for size in shape], spec.dtype)


def complete(signature: Signature, given: Tensors) -> dict[str, Array]:
    """All the model's inputs, in order, with those that follow from the tokens filled in."""
    lead = token_input(signature)
    tokens = given[lead.name] if lead and lead.name in given else next(iter(given.values()))
    inputs = {}
    for spec in signature.taking(given).inputs:
        if spec.name in given:
            inputs[spec.name] = given[spec.name]
        elif is_cache(spec.name):
            inputs[spec.name] = zeros(spec, len(tokens), 0)
        elif spec.name == "position_ids":
            attended = given.get("attention_mask", np.ones(tokens.shape[:2], bool)) != 0
            places = np.maximum(np.cumsum(attended, axis=-1) - 1, 0)
            inputs[spec.name] = places[..., -tokens.shape[-1] :].astype(spec.dtype)
        elif spec.name == "use_cache_branch":
            inputs[spec.name] = np.zeros([1] * len(spec.shape or ()), spec.dtype)
        else:
            inputs[spec.name] = np.zeros(tokens.shape[:2], spec.dtype)
    return inputs


def _real_positions(name: str, array: Array) -> NDArray[np.bool_] | None:
    """The real positions, if these [samples, positions] are a padding mask of any usual convention."""
    named, zero = "mask" in name.lower(), np.asarray(array == 0)
    if array.dtype.kind == "f" and (zero | (array <= -1e4)).all() and (named or not zero.all()):
        keep = zero  # added to the attention scores
    elif not (zero | (array == 1)).all() or (array.dtype.kind == "f" and not named):
        return None
    else:
        keep = zero if named and "pad" in name.lower() and zero[:, 0].all() else ~zero
    steps = np.diff(keep.astype(np.int8), axis=1)
    padded_after, padded_before = (steps <= 0).all(), (steps >= 0).all()
    if named:
        return keep if keep.any() and (padded_after or padded_before) else None
    return keep if padded_after and keep[:, 0].all() else None


def find_mask(inputs: Tensors) -> NDArray[np.bool_] | None:
    """[samples, positions], False for padding, from whichever input is a mask over another."""
    for name in sorted(inputs, key=lambda name: "mask" not in name.lower()):
        array = inputs[name]
        if array.ndim < 2 or not array.size or array.dtype.kind not in "biuf" or is_derived(name):
            continue
        rows = array.reshape(len(array), -1)
        if rows.shape[1] != array.shape[-1] or (keep := _real_positions(name, rows)) is None:
            continue
        others = [other.shape[:2] for key, other in inputs.items() if key != name and not is_cache(key)]
        if keep.shape in others:
            return keep
        if name == "attention_mask" and "input_ids" in inputs:  # it covers the cache too
            return keep[:, -inputs["input_ids"].shape[-1] :]
    return None
