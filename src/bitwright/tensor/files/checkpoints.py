"""Shrinks a checkpoint's weights, and restores them, one tensor at a time."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from bitwright.errors import InputError
from bitwright.files import PathLike, check_writable
from bitwright.tensor import gguf_codecs
from bitwright.tensor.files.archive import Archive, Entry, Tensor, is_float
from bitwright.tensor.files.named import open_archive, write_archive
from bitwright.tensor.formats import float_info
from bitwright.tensor.qtensor import NdArrayQTensor
from bitwright.tensor.scheme import QuantScheme, Shape, as_scheme

_SHORTEST_ROW = 32
_CHUNK = 2**16
_FLOATS: dict[str, Any] = {"float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}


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
_Convert = Callable[[Tensor], Tensor]


def pack(
    weights: PathLike,
    output: PathLike,
    scheme: QuantScheme | str = "q8f",
    *,
    keep: Iterable[str] = (),
    on_tensor: OnTensor | None = None,
) -> CheckpointReport:
    """Quantize each float tensor of two or more axes, except those whose names match a pattern in `keep`.

    A scheme given as text has packed codes and blocks of 32 unless it says otherwise. It may also be one of
    GGUF's: "q8_0", "q4_0", and "mxfp4" when `output` ends in .gguf.
    """
    suffix = Path(output).suffix.lower()
    if suffix == ".npz":
        raise InputError(f"{output}: an .npz file cannot hold packed tensors. Write .safetensors or .gguf.")
    chosen, codec = _choose(scheme, suffix == ".gguf")
    check_writable(output, [weights])
    source = open_archive(weights)
    kept = _matching(source, [keep] if isinstance(keep, str) else keep)
    encode = (
        partial(gguf_codecs.quantize_gguf, format=codec)
        if codec
        else partial(NdArrayQTensor.quantize, scheme=chosen)
    )
    plan: dict[str, tuple[Entry, _Convert]] = {}
    for name, entry in source.entries.items():
        if (
            name in kept
            or entry.scheme
            or not is_float(entry.dtype)
            or len(entry.shape) < 2
            or not entry.float_bytes
        ):
            continue
        shape = entry.shape if suffix == ".gguf" else _matrix_shape(entry.shape, chosen)
        if not codec or gguf_codecs.fits(shape):
            plan[name] = (
                replace(entry, shape=shape, scheme=chosen, original_shape=entry.shape),
                partial(_encode, encode, name, shape),
            )
    if not plan:
        raise InputError(
            f"{weights} has nothing to pack: no float tensor of two or more axes"
            f"{' with rows of a multiple of 32' if codec else ''} is left. "
            "If it is packed already, unpack it first."
        )
    return _convert(weights, output, source, plan, on_tensor)


def unpack(
    packed: PathLike, output: PathLike, dtype: str | None = None, *, on_tensor: OnTensor | None = None
) -> CheckpointReport:
    """Restore each quantized tensor to the shape it had, and to its own float type or to `dtype`."""
    if dtype is not None and dtype not in _FLOATS:
        raise InputError(f"{dtype!r} is not a type to unpack to. Choose from {', '.join(_FLOATS)}.")
    check_writable(output, [packed])
    source = open_archive(packed)
    plan: dict[str, tuple[Entry, _Convert]] = {}
    for name, entry in source.entries.items():
        if entry.scheme is not None:
            shape = entry.shape if entry.original_shape is None else entry.original_shape
            target = entry.dtype if dtype is None else np.dtype(_FLOATS[dtype])
            if target.name == "bfloat16" and Path(output).suffix.lower() == ".npz":
                target = np.dtype(np.float32)
            plan[name] = Entry(shape, target, entry.load), partial(_decode, shape, target)
    if not plan:
        raise InputError(
            f"{packed} has no quantized tensor. Name a file from `bitwright pack`, or a GGUF file."
        )
    return _convert(packed, output, source, plan, on_tensor)


def _choose(scheme: QuantScheme | str, to_gguf: bool) -> tuple[QuantScheme, str | None]:
    """The scheme, and the name of the GGUF codec whose rounding applies, if any."""
    name = scheme.strip().lower() if isinstance(scheme, str) else ""
    if name in gguf_codecs.CODECS and (to_gguf or name != "mxfp4"):
        return gguf_codecs.CODECS[name].scheme, name
    if to_gguf:
        raise InputError(
            f"A GGUF file cannot hold the scheme {scheme}. Choose from {', '.join(gguf_codecs.CODECS)}."
        )
    return (QuantScheme.parse(name, store="u32", block=32) if name else as_scheme(scheme)), None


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


def _matrix_shape(shape: Shape, scheme: QuantScheme) -> Shape:
    """A convolution's short last axis would be mostly padding and scales, so each filter becomes one row."""
    if shape[-1] < _SHORTEST_ROW and len(scheme.block or ()) <= 2:
        return shape[0], math.prod(shape[1:])
    return shape


def _encode(encode: _Convert, name: str, shape: Shape, tensor: Tensor) -> Tensor:
    try:
        return encode(tensor.reshape(shape))
    except InputError as error:
        raise InputError(
            f"Cannot pack {name!r}, as shape {shape}: {error} Or keep it as it is (--keep)."
        ) from error


def _decode(shape: Shape, dtype: np.dtype[Any], tensor: Tensor) -> Tensor:
    values = np.asarray(tensor).reshape(shape)
    if dtype.itemsize < 4:  # the lowest code may lie just beyond the type's range
        largest = float(float_info(dtype).max)
        np.clip(values, -largest, largest, out=values)
    return values.astype(dtype, copy=False)


def _snr_db(original: NDArray[Any], quantized: NdArrayQTensor) -> float:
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
    plan: dict[str, tuple[Entry, _Convert]],
    on_tensor: OnTensor | None,
) -> CheckpointReport:
    """Write every tensor of `source`, converting those in `plan` as the writer asks for each."""
    reports = []

    def load(name: str) -> Tensor:
        source.release()
        before = source.entries[name].load()
        after = plan[name][1](before) if name in plan else before
        stored_as, snr = after.dtype.name, None
        if isinstance(after, NdArrayQTensor):
            stored_as = str(after.scheme)
            snr = None if isinstance(before, NdArrayQTensor) else _snr_db(before, after)
        shape = max(before.shape, after.shape, key=len)
        reports.append(TensorReport(name, shape, stored_as, before.nbytes, after.nbytes, snr))
        if on_tensor:
            on_tensor(reports[-1])
        return after

    planned = source.entries | {name: entry for name, (entry, _) in plan.items()}
    least = sum(
        math.prod(e.shape) * e.scheme.stored_bits // 8 if e.scheme else e.float_bytes
        for e in planned.values()
    )
    check_writable(output, needs_bytes=least)
    write_archive(
        output,
        {name: replace(entry, load=partial(load, name)) for name, entry in planned.items()},
        source.metadata,
    )
    return CheckpointReport(tuple(reports), Path(path).stat().st_size, Path(output).stat().st_size)
