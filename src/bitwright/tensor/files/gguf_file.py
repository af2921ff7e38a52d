"""The tensors of GGUF files, through the `gguf` package. Metadata is carried over as bytes.

A block is a scale and then 32 codes. In the 4-bit formats, byte `i` holds codes `i` and `i + 16`.
"""

import math
import struct
from collections import Counter
from collections.abc import Mapping
from contextlib import closing
from functools import partial
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
from gguf import GGMLQuantizationType as GgmlType
from gguf import LlamaFileType
from numpy.typing import NDArray

from bitwright.support.errors import InputError
from bitwright.tensor.arrays import Shape
from bitwright.tensor.files.entries import (
    Archive,
    DamagedError,
    Entry,
    GgufFields,
    checked_shape,
    explaining_errors,
    raw_bytes,
    require,
)
from bitwright.tensor.files.gguf_package import Reader, Writer, encoded_uint32
from bitwright.tensor.formats import QuantValue
from bitwright.tensor.qparams import QParamsArray
from bitwright.tensor.scheme import GGUF_BLOCK, GGUF_SCHEMES, QuantScheme, fits_gguf
from bitwright.tensor.stored import Stored

# The format's limits.
_MOST_AXES = 4
_MOST_NAME_BYTES = 63

_PLAIN_DTYPES: dict[int, np.dtype] = {
    GgmlType.I8: np.dtype(np.int8),
    GgmlType.I16: np.dtype(np.int16),
    GgmlType.I32: np.dtype(np.int32),
    GgmlType.I64: np.dtype(np.int64),
    GgmlType.F16: np.dtype(np.float16),
    GgmlType.F32: np.dtype(np.float32),
    GgmlType.F64: np.dtype(np.float64),
    GgmlType.BF16: np.dtype(ml_dtypes.bfloat16),
}
_PLAIN_TYPES = {dtype.name: ggml_type for ggml_type, dtype in _PLAIN_DTYPES.items()}
_SCHEMES = {GgmlType[name.upper()]: scheme for name, scheme in GGUF_SCHEMES.items()}
# The 4-bit formats, with the bits of each byte that differ from our codes. Q4_0 holds each code plus 8.
_FOUR_BIT_FLIPS = {GgmlType.Q4_0: np.uint8(0x88), GgmlType.MXFP4: np.uint8(0)}
_E2M1_NEGATIVE_ZERO = 8
# The codes of a symmetric range are those of the full range too.
_FULL_RANGES = {QuantValue.Q8S: QuantValue.Q8F, QuantValue.Q4S: QuantValue.Q4F}
_FILE_TYPES = {
    GgmlType.F32: LlamaFileType.ALL_F32,
    GgmlType.F16: LlamaFileType.MOSTLY_F16,
    GgmlType.BF16: LlamaFileType.MOSTLY_BF16,
    GgmlType.Q8_0: LlamaFileType.MOSTLY_Q8_0,
    GgmlType.Q4_0: LlamaFileType.MOSTLY_Q4_0,
    GgmlType.MXFP4: 38,  # MOSTLY_MXFP4_MOE, which older releases of the package lack
}


def _byte_size(shape: Shape, ggml_type: int) -> int:
    block_values, block_bytes = gguf.GGML_QUANT_SIZES[ggml_type]
    return int(math.prod(shape) // block_values * block_bytes)


def read(path: Path) -> Archive:
    """Map a file and describe its tensors. One of an unknown type is refused only when it is loaded."""
    with explaining_errors(path, "GGUF"):
        try:
            reader = Reader(path)
        except (ValueError, LookupError, ArithmeticError, RecursionError, struct.error) as error:
            raise DamagedError(f"its header cannot be read ({error})") from error
        require(reader.byte_order == "I", "it is big-endian")
        data = np.asarray(reader.data)[reader.data_offset :]
        entries = {}
        for field in reader.tensor_fields:
            lengths, types, offsets = (part.tolist() for part in field.parts[-3:])
            require(offsets and field.name not in entries, f"{field.name!r} is listed wrongly")
            shape = checked_shape(lengths[::-1], field.name)
            entries[field.name] = _entry(path, field.name, shape, types[0], data[offsets[0] :])
    return Archive(entries, mapping=reader.data.base, gguf_fields=reader.encoded_fields)


def _entry(path: Path, name: str, shape: Shape, ggml_type: int, data: NDArray[np.uint8]) -> Entry:
    """Describe the tensor at the start of `data`."""
    if ggml_type not in _PLAIN_DTYPES and ggml_type not in _SCHEMES:
        return Entry(shape, np.dtype(np.float32), partial(_refuse, path, name, ggml_type))
    size = _byte_size(shape, ggml_type)
    require(size <= data.size, f"it is cut short at {name!r}")
    if ggml_type in _PLAIN_DTYPES:
        return Entry.of(data[:size].view(_PLAIN_DTYPES[ggml_type]).reshape(shape))
    require(fits_gguf(shape), f"the rows of {name!r} are not whole blocks")
    load = partial(_from_blocks, path, name, ggml_type, data[:size], shape)
    return Entry(shape, np.dtype(np.float32), load, _SCHEMES[ggml_type])


def _refuse(path: Path, name: str, ggml_type: int) -> Stored:
    raise InputError(
        f"{path}: {name!r} has GGUF type {ggml_type}, which is not a plain type, Q8_0, Q4_0 or MXFP4. "
        "Load the other tensors by name, or read this one with the gguf package."
    )


def _from_blocks(path: Path, name: str, ggml_type: int, data: NDArray[np.uint8], shape: Shape) -> Stored:
    scheme = _SCHEMES[ggml_type]
    blocks = data.reshape(-1, _byte_size((GGUF_BLOCK,), ggml_type))
    scale_bytes, codes = np.hsplit(blocks, [scheme.scale.dtype.itemsize])
    if ggml_type in _FOUR_BIT_FLIPS:
        codes = codes ^ _FOUR_BIT_FLIPS[ggml_type]
        codes = np.hstack([codes & 15, codes >> 4])
    if scheme.value is QuantValue.E2M1:
        codes[codes == _E2M1_NEGATIVE_ZERO] = 0  # GGUF has no negative zero
    scales = scale_bytes.copy().view(scheme.scale.dtype).reshape(scheme.grid_shape(shape))
    with explaining_errors(path, "GGUF"), np.errstate(invalid="ignore"):
        require(np.isfinite(scales).all(), f"a scale of {name!r} is not finite")
    return Stored.from_bytes(np.array(codes).reshape(shape), scheme, QParamsArray(scales))


def write(path: Path, entries: Mapping[str, Entry], fields: GgufFields) -> None:
    """Write the header with this metadata, and then load and write one tensor at a time."""
    types = {name: _ggml_type(name, entry) for name, entry in entries.items()}
    with closing(Writer(path, _updated_fields(fields, entries, types))) as writer:
        for name, entry in entries.items():
            encodable_name = name.encode(errors="replace").decode()
            size = _byte_size(entry.shape, types[name])
            writer.add_tensor_info(encodable_name, entry.shape, entry.dtype, size, types[name])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        writer.write_padding(writer.fout[0], writer.fout[0].tell())  # even if no tensor follows
        for name, entry in entries.items():
            tensor = entry.load()
            array = _to_blocks(tensor, types[name]) if isinstance(tensor, Stored) else tensor
            writer.write_tensor_data(raw_bytes(array))


def _to_blocks(tensor: Stored, ggml_type: int) -> NDArray[np.uint8]:
    codes: np.ndarray = tensor.to_bytes().reshape(-1, GGUF_BLOCK)
    if ggml_type in _FOUR_BIT_FLIPS:
        low, high = np.hsplit(codes, 2)
        codes = ((low & 15) | (high << 4)) ^ _FOUR_BIT_FLIPS[ggml_type]
    scale_bytes = tensor.qparams.scales.reshape(-1, 1).view(np.uint8)
    return np.hstack([scale_bytes, codes])


def _can_store(gguf_scheme: QuantScheme, scheme: QuantScheme, shape: Shape) -> bool:
    return (
        _FULL_RANGES.get(scheme.value, scheme.value) is gguf_scheme.value
        and scheme.scale is gguf_scheme.scale
        and scheme.mode is gguf_scheme.mode
        and fits_gguf(shape)
        and scheme.block_shape(shape) == gguf_scheme.block_shape(shape)
    )


def _ggml_type(name: str, entry: Entry) -> int:
    """Find the type that holds a tensor exactly, or say why there is none."""
    if len(entry.shape) > _MOST_AXES or len(name.encode(errors="replace")) > _MOST_NAME_BYTES:
        raise InputError(
            f"GGUF allows {_MOST_AXES} axes and names of {_MOST_NAME_BYTES} bytes, so not {name!r}. "
            "Rename or reshape it, or write safetensors."
        )
    if entry.scheme is None:
        if entry.dtype.name not in _PLAIN_TYPES:
            raise InputError(f"{name!r} holds {entry.dtype} values, which GGUF cannot. Write safetensors.")
        return _PLAIN_TYPES[entry.dtype.name]
    for ggml_type, gguf_scheme in _SCHEMES.items():
        if _can_store(gguf_scheme, entry.scheme, entry.shape):
            return int(ggml_type)
    raise InputError(
        f"GGUF has no format for {name!r} ({entry.scheme}, shape {entry.shape}). "
        "Use quantize_gguf, or safetensors."
    )


def _updated_fields(fields: GgufFields, entries: Mapping[str, Entry], types: Mapping[str, int]) -> GgufFields:
    """Return a model's metadata, with the keys that describe its tensors' types made true of the new ones."""
    if b"general.architecture" not in fields:  # bare tensors, or a later part of a split model
        return fields
    value_counts = Counter[int]()
    for name, entry in entries.items():
        value_counts[types[name]] += math.prod(entry.shape)
    quantized_types = [ggml_type for ggml_type in value_counts if ggml_type in _SCHEMES]
    candidates = quantized_types or list(value_counts)
    commonest = max(candidates, key=lambda ggml_type: value_counts[ggml_type], default=None)
    updated = dict(fields)
    if commonest in _FILE_TYPES:
        updated[b"general.file_type"] = encoded_uint32(_FILE_TYPES[commonest])
    if quantized_types:
        updated[b"general.quantization_version"] = encoded_uint32(gguf.GGML_QUANT_VERSION)
    return updated
