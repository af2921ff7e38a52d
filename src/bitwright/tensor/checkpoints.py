"""Shrinks a checkpoint's weights, and restores them, one tensor at a time."""

import logging
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from bitwright.support.errors import InputError
from bitwright.support.files import PathLike, check_writable
from bitwright.tensor import encoding, gguf_codecs
from bitwright.tensor.arrays import Shape
from bitwright.tensor.files.archive import open_archive, write_archive
from bitwright.tensor.files.entries import Archive, Entry, Tensor, is_wide_float
from bitwright.tensor.files.keep import kept_names
from bitwright.tensor.formats import float_info
from bitwright.tensor.scheme import GGUF_SCHEMES, QuantScheme, as_scheme, fits_gguf
from bitwright.tensor.stored import Stored

# The block of a scheme that is given as text and names none. It is that of GGUF's and the OCP MX formats.
_DEFAULT_BLOCK = 32
# The values whose noise is summed at a time. Chosen by hand, to keep float64 temporaries in the cache.
_CHUNK_VALUES = 2**16
_UNPACK_TYPES = ("float32", "float16", "bfloat16")
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TensorReport:
    """What `pack` or `unpack` did to one tensor.

    Attributes:
        name: Its name in the checkpoint.
        shape: Its shape, before any flattening to a matrix.
        stored_as: Its scheme in the new file, or the name of its plain type.
        bytes_before: Its size as it was read.
        bytes_after: Its size as it was written.
        snr_db: The signal-to-noise ratio over all its values, in decibels. It is infinite if nothing was
            lost, and None unless the tensor was just quantized.
    """

    name: str
    shape: Shape
    stored_as: str
    bytes_before: int
    bytes_after: int
    snr_db: float | None


@dataclass(frozen=True)
class CheckpointReport:
    """What `pack` or `unpack` did to a file.

    Attributes:
        tensors: A report on each tensor, in the file's order.
        bytes_before: The size of the file that was read.
        bytes_after: The size of the file that was written.
    """

    tensors: tuple[TensorReport, ...]
    bytes_before: int
    bytes_after: int


def pack(
    weights: PathLike,
    output: PathLike,
    scheme: QuantScheme | str = "q8f",
    *,
    keep: Iterable[str] = (),
    on_tensor: Callable[[TensorReport], None] | None = None,
) -> CheckpointReport:
    """Quantize each float tensor of two or more axes in a checkpoint, and copy the rest.

    If some tensors are FP8 or integer codes already, their scales stay exact too. From GGUF to GGUF, the
    model's metadata is kept, and so are the tensors that llama.cpp needs in floats.

    Args:
        weights: A safetensors, .npz or GGUF file.
        output: The file to write: GGUF if the name ends in .gguf, and else safetensors.
        scheme: A scheme, or text such as "q4f,scale=f16". As text it has packed codes and blocks of 32
            unless it says otherwise. It may also be one of GGUF's, which leave alone tensors whose rows are
            not a multiple of 32: "q8_0", "q4_0", and "mxfp4" when `output` ends in .gguf.
        keep: The names of tensors to leave as they are, or patterns such as "*.embed*".
        on_tensor: Called with each tensor's report, as soon as that tensor is done.

    Returns:
        The sizes of both files, and each tensor's sizes and signal-to-noise ratio.

    Raises:
        InputError: The file cannot be read or has nothing to pack, a pattern matches no tensor, a tensor is
            not finite, or the output's format cannot hold the scheme.
        OutputError: The output cannot be written.
    """
    suffix = Path(output).suffix.lower()
    if suffix == ".npz":
        raise InputError(f"{output}: an .npz file cannot hold packed tensors. Write .safetensors or .gguf.")
    to_gguf = suffix == ".gguf"
    scheme, codec = _choose_scheme(scheme, to_gguf)
    patterns = [keep] if isinstance(keep, str) else keep
    check_writable(output, [weights])
    with open_archive(weights) as source:
        kept = kept_names(source, patterns, to_gguf)
        targets = _packing_targets(source, kept, scheme, codec, to_gguf)
        if not targets:
            condition = " with rows of a multiple of 32" if codec else ""
            raise InputError(
                f"{weights} has nothing to pack: no float tensor of two or more axes{condition} is left. "
                "If it is packed already, unpack it first."
            )
        reports = _write_converted(source, output, targets, codec, on_tensor)
    return CheckpointReport(reports, Path(weights).stat().st_size, Path(output).stat().st_size)


def unpack(
    packed: PathLike,
    output: PathLike,
    dtype: str | None = None,
    *,
    on_tensor: Callable[[TensorReport], None] | None = None,
) -> CheckpointReport:
    """Restore each quantized tensor of a checkpoint to floats, in the shape that it had, and copy the rest.

    Args:
        packed: A file from `pack`, or a GGUF file.
        output: The file to write: GGUF if the name ends in .gguf, .npz if it ends in .npz, and else
            safetensors.
        dtype: "float32", "float16" or "bfloat16". By default each tensor gets the type that it had.
        on_tensor: Called with each tensor's report, as soon as that tensor is done.

    Returns:
        The sizes of both files, and of each tensor.

    Raises:
        InputError: The file cannot be read or has no quantized tensor, or `dtype` is unknown.
        OutputError: The output cannot be written.
    """
    if dtype is not None and dtype not in _UNPACK_TYPES:
        raise InputError(f"{dtype!r} is not a type to unpack to. Choose from {', '.join(_UNPACK_TYPES)}.")
    check_writable(output, [packed])
    with open_archive(packed) as source:
        targets = _unpacking_targets(source, dtype, to_npz=Path(output).suffix.lower() == ".npz")
        if not targets:
            raise InputError(
                f"{packed} has no quantized tensor. Name a file from `bitwright pack`, or a GGUF file."
            )
        reports = _write_converted(source, output, targets, None, on_tensor)
    return CheckpointReport(reports, Path(packed).stat().st_size, Path(output).stat().st_size)


def _choose_scheme(scheme: QuantScheme | str, to_gguf: bool) -> tuple[QuantScheme, str | None]:
    """Return the scheme, and the name of the GGUF codec whose rounding applies, if any."""
    text = scheme.strip().lower() if isinstance(scheme, str) else ""
    if text in GGUF_SCHEMES and (to_gguf or text != "mxfp4"):
        return GGUF_SCHEMES[text], text
    if to_gguf:
        raise InputError(
            f"A GGUF file cannot hold the scheme {scheme}. Choose from {', '.join(GGUF_SCHEMES)}."
        )
    if text:
        return QuantScheme.parse(text, store="u32", block=_DEFAULT_BLOCK), None
    return as_scheme(scheme), None


def _packing_targets(
    source: Archive, kept: set[str], scheme: QuantScheme, codec: str | None, to_gguf: bool
) -> dict[str, Entry]:
    """Describe what each tensor that is to be quantized will become."""
    targets = {}
    for name, entry in source.entries.items():
        is_matrix = len(entry.shape) > 1 and entry.least_bytes > 0
        is_float = entry.scheme is None and is_wide_float(entry.dtype)
        if name in kept or not is_matrix or not is_float:
            continue
        shape = entry.shape if to_gguf else _packed_shape(entry.shape, scheme)
        if codec and not fits_gguf(shape):
            _log.info("%r is left as it is: %s needs rows of a multiple of 32.", name, codec)
            continue
        targets[name] = replace(entry, shape=shape, scheme=scheme, original_shape=entry.shape)
    return targets


def _packed_shape(shape: Shape, scheme: QuantScheme) -> Shape:
    """Make each filter of a convolution one row: its short last axis would be mostly padding and scales."""
    block_suits_matrix = scheme.block is None or len(scheme.block) <= 2
    if shape[-1] < _DEFAULT_BLOCK and block_suits_matrix:
        return shape[0], math.prod(shape[1:])
    return shape


def _unpacking_targets(source: Archive, dtype: str | None, to_npz: bool) -> dict[str, Entry]:
    """Describe what each quantized tensor will become."""
    targets = {}
    for name, entry in source.entries.items():
        if entry.scheme is None:
            continue
        shape = entry.shape if entry.original_shape is None else entry.original_shape
        float_type = entry.dtype if dtype is None else np.dtype(dtype)
        if to_npz and float_type.name == "bfloat16":
            _log.info("%r is restored to float32, since .npz cannot hold bfloat16.", name)
            float_type = np.dtype(np.float32)
        targets[name] = Entry(shape, float_type, entry.load)
    return targets


def _write_converted(
    source: Archive,
    output: PathLike,
    targets: dict[str, Entry],
    codec: str | None,
    on_tensor: Callable[[TensorReport], None] | None,
) -> tuple[TensorReport, ...]:
    """Write every tensor of `source`, converting those in `targets` as the writer asks for each."""
    reports = []

    def load_converted(name: str) -> Tensor:
        source.release()
        before = source.entries[name].load()
        if name not in targets:
            after = before
        elif isinstance(before, Stored):
            after = _restored(before, targets[name])
        else:
            after = _quantized(name, before, targets[name], codec)
        report = _tensor_report(name, before, after)
        reports.append(report)
        if on_tensor:
            on_tensor(report)
        return after

    entries = {}
    for name, entry in (source.entries | targets).items():
        entries[name] = replace(entry, load=partial(load_converted, name))
    check_writable(output, needs_bytes=sum(entry.least_bytes for entry in entries.values()))
    write_archive(output, entries, source.metadata, source.gguf_fields)
    return tuple(reports)


def _restored(tensor: Stored, target: Entry) -> np.ndarray:
    values = tensor.dequantize().reshape(target.shape)
    if target.dtype.itemsize < 4:  # the lowest code may lie just beyond the type's range
        largest = float(float_info(target.dtype).max)
        np.clip(values, -largest, largest, out=values)
    return values.astype(target.dtype, copy=False)


def _quantized(name: str, array: np.ndarray, target: Entry, codec: str | None) -> Stored:
    array = array.reshape(target.shape)
    what = f"The tensor {name!r}"
    try:
        if codec:
            return gguf_codecs.encode(array, codec, what)
        return encoding.quantize(array, as_scheme(target.scheme), what)
    except InputError as error:
        raise InputError(
            f"Cannot pack {name!r}, as shape {array.shape}: {error} Or keep it as it is (--keep)."
        ) from error


def _tensor_report(name: str, before: Tensor, after: Tensor) -> TensorReport:
    snr_db = None
    if isinstance(after, Stored) and not isinstance(before, Stored):
        snr_db = _snr_db(before, after)
    stored_as = str(after.scheme) if isinstance(after, Stored) else after.dtype.name
    unflattened_shape = max(before.shape, after.shape, key=len)
    return TensorReport(name, unflattened_shape, stored_as, before.nbytes, after.nbytes, snr_db)


def _snr_db(original: np.ndarray, quantized: Stored) -> float:
    before = original.reshape(-1)
    after = quantized.dequantize().reshape(-1)
    signal = 0.0
    noise = 0.0
    for start in range(0, before.size, _CHUNK_VALUES):
        chunk = slice(start, start + _CHUNK_VALUES)
        exact = before[chunk].astype(np.float64)
        error = exact - after[chunk]
        signal += float(np.square(exact).sum())
        noise += float(np.square(error).sum())
    if signal == 0 or noise == 0:
        return math.inf
    return 10 * math.log10(signal / noise)
