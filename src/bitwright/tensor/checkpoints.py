"""Shrinks a checkpoint's weights, and restores them, one tensor at a time."""

import logging
import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bitwright.support.errors import InputError
from bitwright.support.files import PathLike, check_writable
from bitwright.tensor import gguf_codecs, stored
from bitwright.tensor.files.archive import open_archive, write_archive
from bitwright.tensor.files.entries import Archive, Entry, Tensor, is_float
from bitwright.tensor.formats import float_info
from bitwright.tensor.scheme import GGUF_SCHEMES, QuantScheme, Shape, as_scheme, fits_gguf
from bitwright.tensor.stored import Stored

_BLOCK = 32  # as in GGUF's and the OCP MX formats
_CHUNK = 2**16  # values at a time, which keeps float64 temporaries in the cache
_FLOATS = ("float32", "float16", "bfloat16")
# As in `weight_scale_inv` (FP8), `scales` and `zeros` (GPTQ), `biases` (MLX) and `absmax` (bitsandbytes).
_QPARAMS_NAME = re.compile(r"(scale|zero|biases|absmax)[^./]*$", re.IGNORECASE)
# The tensors that llama.cpp's own quantizer leaves, most of which its operators can read only as floats.
_LLAMA_CPP_FLOATS = re.compile(
    r"\.(?!weight$)[^.]*$|_norm\.|ffn_gate_inp|position_embd|token_types|patch_embd|rel_pos|attn_rel_b"
    r"|ssm_conv1d|shortconv\.conv|altup|laurel|per_layer_model_proj"
    r"|time_mix_(first|lerp|(decay_)?[wvag][0-2])"
)
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TensorReport:
    name: str
    shape: Shape
    stored_as: str
    """A scheme, or a plain type."""
    bytes_before: int
    bytes_after: int
    snr_db: float | None
    """Signal to noise over all the values. Infinite if nothing was lost, None unless just quantized."""


@dataclass(frozen=True)
class CheckpointReport:
    tensors: tuple[TensorReport, ...]
    bytes_before: int
    """Of the whole file."""
    bytes_after: int


OnTensor = Callable[[TensorReport], None]


def pack(
    weights: PathLike,
    output: PathLike,
    scheme: QuantScheme | str = "q8f",
    *,
    keep: Iterable[str] = (),
    on_tensor: OnTensor | None = None,
) -> CheckpointReport:
    """Quantize each float tensor of two or more axes, except those whose names match a pattern in `keep`.

    If some tensors are FP8 or integer codes already, their scales stay exact too.

    From GGUF to GGUF, the model's metadata is kept, and so are the tensors that llama.cpp needs in floats.

    A scheme given as text has packed codes and blocks of 32 unless it says otherwise. It may also be one of
    GGUF's: "q8_0", "q4_0", and "mxfp4" when `output` ends in .gguf.
    """
    suffix = Path(output).suffix.lower()
    if suffix == ".npz":
        raise InputError(f"{output}: an .npz file cannot hold packed tensors. Write .safetensors or .gguf.")
    chosen, codec = _choose(scheme, suffix == ".gguf")
    check_writable(output, [weights])
    with open_archive(weights) as source:
        kept, plan = _matching(source, [keep] if isinstance(keep, str) else keep), {}
        kept |= _foreign_qparams(source)
        if suffix == ".gguf":
            kept |= _floats_for_llama_cpp(source)
        for name, entry in source.entries.items():
            is_matrix = len(entry.shape) > 1 and entry.least_bytes
            if is_matrix and is_float(entry.dtype) and not entry.scheme and name not in kept:
                shape = entry.shape if suffix == ".gguf" else _matrix_shape(entry.shape, chosen)
                if not codec or fits_gguf(shape):
                    plan[name] = replace(entry, shape=shape, scheme=chosen, original_shape=entry.shape)
                else:
                    _log.info("%r is left as it is: %s needs rows of a multiple of 32.", name, codec)
        if not plan:
            raise InputError(
                f"{weights} has nothing to pack: no float tensor of two or more axes"
                f"{' with rows of a multiple of 32' if codec else ''} is left. "
                "If it is packed already, unpack it first."
            )
        return _convert(weights, output, source, plan, codec, on_tensor)


def unpack(
    packed: PathLike, output: PathLike, dtype: str | None = None, *, on_tensor: OnTensor | None = None
) -> CheckpointReport:
    """Restore each quantized tensor to the shape it had, and to its own float type or to `dtype`."""
    if dtype is not None and dtype not in _FLOATS:
        raise InputError(f"{dtype!r} is not a type to unpack to. Choose from {', '.join(_FLOATS)}.")
    check_writable(output, [packed])
    with open_archive(packed) as source:
        plan = {}
        for name, entry in source.entries.items():
            if entry.scheme is not None:
                shape = entry.shape if entry.original_shape is None else entry.original_shape
                target = entry.dtype if dtype is None else np.dtype(dtype)
                if target.name == "bfloat16" and Path(output).suffix.lower() == ".npz":
                    _log.info("%r is restored to float32, since .npz cannot hold bfloat16.", name)
                    target = np.dtype(np.float32)
                plan[name] = Entry(shape, target, entry.load)
        if not plan:
            raise InputError(
                f"{packed} has no quantized tensor. Name a file from `bitwright pack`, or a GGUF file."
            )
        return _convert(packed, output, source, plan, None, on_tensor)


def _choose(scheme: QuantScheme | str, to_gguf: bool) -> tuple[QuantScheme, str | None]:
    """The scheme, and the name of the GGUF codec whose rounding applies, if any."""
    name = scheme.strip().lower() if isinstance(scheme, str) else ""
    if name in GGUF_SCHEMES and (to_gguf or name != "mxfp4"):
        return GGUF_SCHEMES[name], name
    if to_gguf:
        raise InputError(
            f"A GGUF file cannot hold the scheme {scheme}. Choose from {', '.join(GGUF_SCHEMES)}."
        )
    return (QuantScheme.parse(name, store="u32", block=_BLOCK) if name else as_scheme(scheme)), None


def _matching(source: Archive, patterns: Iterable[str]) -> set[str]:
    kept = set()
    for pattern in patterns:
        found = {name for name in source.entries if name == pattern or fnmatchcase(name, pattern)}
        if not found:
            example = next(iter(source.entries), "")
            raise InputError(
                f"No tensor's name matches {pattern!r} (one is {example!r}). Use * for any text."
            )
        kept |= found
    return kept


def _foreign_qparams(source: Archive) -> set[str]:
    """The scales and zero points of matrices that another tool quantized. Only their names tell."""
    narrow = (e for e in source.entries.values() if len(e.shape) > 1 and e.dtype.itemsize <= 4)
    if all(is_float(entry.dtype) or entry.dtype == bool for entry in narrow):
        return set()
    return set(filter(_QPARAMS_NAME.search, source.entries))


def _floats_for_llama_cpp(source: Archive) -> set[str]:
    """The tensors that a GGUF model, or a part of a split one, needs in floats to run."""
    if not source.gguf_fields.keys() & {b"general.architecture", b"split.no"}:
        return set()
    return set(filter(_LLAMA_CPP_FLOATS.search, source.entries))


def _matrix_shape(shape: Shape, scheme: QuantScheme) -> Shape:
    """A convolution's short last axis would be mostly padding and scales, so each filter becomes one row."""
    if shape[-1] < _BLOCK and len(scheme.block or ()) <= 2:
        return shape[0], math.prod(shape[1:])
    return shape


def _converted(name: str, tensor: Tensor, target: Entry, codec: str | None) -> Tensor:
    """A float tensor quantized, or a quantized one restored, as `target` describes it."""
    if isinstance(tensor, Stored):
        values = tensor.dequantize().reshape(target.shape)
        if target.dtype.itemsize < 4:  # the lowest code may lie just beyond the type's range
            largest = float(float_info(target.dtype).max)
            np.clip(values, -largest, largest, out=values)
        return values.astype(target.dtype, copy=False)
    array, scheme, what = tensor.reshape(target.shape), as_scheme(target.scheme), f"The tensor {name!r}"
    try:
        return gguf_codecs.encode(array, codec, what) if codec else stored.quantize(array, scheme, what=what)
    except InputError as error:
        raise InputError(
            f"Cannot pack {name!r}, as shape {array.shape}: {error} Or keep it as it is (--keep)."
        ) from error


def _snr_db(original: NDArray[Any], quantized: Stored) -> float:
    before, after = original.reshape(-1), quantized.dequantize().reshape(-1)
    signal = noise = 0.0
    for start in range(0, before.size, _CHUNK):
        exact = before[start : start + _CHUNK].astype(np.float64)
        error = exact - after[start : start + _CHUNK]
        signal, noise = signal + float(np.square(exact).sum()), noise + float(np.square(error).sum())
    return 10 * math.log10(signal / noise) if signal and noise else math.inf


def _convert(
    path: PathLike,
    output: PathLike,
    source: Archive,
    plan: dict[str, Entry],
    codec: str | None,
    on_tensor: OnTensor | None,
) -> CheckpointReport:
    """Write every tensor of `source`, converting those in `plan` as the writer asks for each."""
    reports = []

    def load(name: str) -> Tensor:
        source.release()
        before = source.entries[name].load()
        after = _converted(name, before, plan[name], codec) if name in plan else before
        stored_as = str(after.scheme) if isinstance(after, Stored) else after.dtype.name
        snr = _snr_db(before, after) if isinstance(after, Stored) and not isinstance(before, Stored) else None
        shape = max(before.shape, after.shape, key=len)
        reports.append(TensorReport(name, shape, stored_as, before.nbytes, after.nbytes, snr))
        if on_tensor:
            on_tensor(reports[-1])
        return after

    planned = {name: replace(e, load=partial(load, name)) for name, e in (source.entries | plan).items()}
    check_writable(output, needs_bytes=sum(entry.least_bytes for entry in planned.values()))
    write_archive(output, planned, source.metadata, source.gguf_fields)
    return CheckpointReport(tuple(reports), Path(path).stat().st_size, Path(output).stat().st_size)
