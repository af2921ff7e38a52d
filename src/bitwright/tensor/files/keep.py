"""Finds the tensors of a checkpoint that `pack` must leave as they are."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

from bitwright.support.errors import InputError
from bitwright.tensor.files.entries import Archive, Entry, is_wide_float

# As in `weight_scale_inv` (FP8), `scales` and `zeros` (GPTQ), `biases` (MLX) and `absmax` (bitsandbytes).
_QPARAMS_NAME = re.compile(r"(scale|zero|biases|absmax)[^./]*$", re.IGNORECASE)
# The tensors that llama.cpp's own quantizer leaves, most of which its operators can read only as floats.
_LLAMA_CPP_FLOATS = re.compile(
    r"\.(?!weight$)[^.]*$|_norm\.|ffn_gate_inp|position_embd|token_types|patch_embd|rel_pos|attn_rel_b"
    r"|ssm_conv1d|shortconv\.conv|altup|laurel|per_layer_model_proj"
    r"|time_mix_(first|lerp|(decay_)?[wvag][0-2])"
)


def kept_names(source: Archive, patterns: Iterable[str], to_gguf: bool) -> set[str]:
    """Name the tensors that stay as they are.

    Args:
        source: The checkpoint.
        patterns: The user's names, or patterns as in `fnmatch`.
        to_gguf: Whether the output is a GGUF file.

    Raises:
        InputError: A pattern matches no tensor.
    """
    kept = _foreign_qparams(source)
    for pattern in patterns:
        kept |= _matching(source, pattern)
    if to_gguf:
        kept |= _floats_for_llama_cpp(source)
    return kept


def _matching(source: Archive, pattern: str) -> set[str]:
    matches = {name for name in source.entries if name == pattern or fnmatchcase(name, pattern)}
    if not matches:
        example = next(iter(source.entries), "")
        raise InputError(f"No tensor's name matches {pattern!r} (one is {example!r}). Use * for any text.")
    return matches


def _may_hold_codes(entry: Entry) -> bool:
    """Say whether a tensor is a matrix of FP8, or of integers of up to 32 bits."""
    if len(entry.shape) < 2 or entry.dtype.itemsize > 4:
        return False
    return not is_wide_float(entry.dtype) and entry.dtype != bool


def _foreign_qparams(source: Archive) -> set[str]:
    """Name the scales and zero points of matrices that another tool quantized. Only their names tell."""
    if not any(map(_may_hold_codes, source.entries.values())):
        return set()
    return {name for name in source.entries if _QPARAMS_NAME.search(name)}


def _floats_for_llama_cpp(source: Archive) -> set[str]:
    """Name the tensors that a GGUF model, or a part of a split one, needs in floats to run."""
    is_model = b"general.architecture" in source.gguf_fields or b"split.no" in source.gguf_fields
    if not is_model:
        return set()
    return {name for name in source.entries if _LLAMA_CPP_FLOATS.search(name)}
