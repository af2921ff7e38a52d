"""Safetensors files, memory-mapped when read and streamed when written.

The `safetensors` package cannot stand in. For NumPy it fails on FP8, copies what it reads, tells no offsets
to map, and writes only tensors that are all in memory at once.

A quantized tensor NAME is the arrays NAME (its codes), NAME:scales and, if affine, NAME:zero_points. The
metadata key `bitwright` holds an index of their schemes and shapes, as JSON.
"""

import json
import math
import mmap
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import BinaryIO

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

from bitwright.support.errors import InputError
from bitwright.tensor.arrays import Shape, frozen, round_up
from bitwright.tensor.files.entries import (
    MOST_HEADER_BYTES,
    Archive,
    DamagedError,
    Entry,
    Tensor,
    checked_shape,
    explaining_errors,
    is_wide_float,
    raw_bytes,
    require,
)
from bitwright.tensor.formats import QuantMode
from bitwright.tensor.parts import checked_qparams
from bitwright.tensor.qparams import ZERO_POINT_TYPES, QParamsArray
from bitwright.tensor.scheme import QuantScheme
from bitwright.tensor.stored import Stored, store_layout

JsonObject = dict[str, object]

VERSION = 1
_METADATA_KEY = "__metadata__"
_INDEX_KEY = "bitwright"
_SCALES_SUFFIX = ":scales"
_ZERO_POINTS_SUFFIX = ":zero_points"
_LENGTH_BYTES = 8  # the header's length, with which the file starts
_DATA_ALIGNMENT = 64
_DTYPES: dict[str, np.dtype] = {
    "I8": np.dtype(np.int8),
    "I16": np.dtype(np.int16),
    "I32": np.dtype(np.int32),
    "I64": np.dtype(np.int64),
    "U8": np.dtype(np.uint8),
    "U16": np.dtype(np.uint16),
    "U32": np.dtype(np.uint32),
    "U64": np.dtype(np.uint64),
    "F16": np.dtype(np.float16),
    "F32": np.dtype(np.float32),
    "F64": np.dtype(np.float64),
    "BOOL": np.dtype(bool),
    "C64": np.dtype(np.complex64),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "F8_E4M3FNUZ": np.dtype(ml_dtypes.float8_e4m3fnuz),
    "F8_E5M2FNUZ": np.dtype(ml_dtypes.float8_e5m2fnuz),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
}
_TYPE_NAMES = {dtype.name: name for name, dtype in _DTYPES.items()}
# These hold the place of what is not known until an array has been written. Nothing takes more room.
_LONGEST_TYPE_NAME = max(_DTYPES, key=len)
_LONGEST_OFFSET = 2**52


def _type_in_file(dtype: np.dtype) -> np.dtype:
    """Return the type that codes or scales are written as. Any reader can load small floats as bits."""
    if dtype.itemsize == 1 and dtype != np.int8:
        return np.dtype(np.uint8)
    return dtype


def read(path: Path) -> Archive:
    """Map a file, check its header, and describe its tensors."""
    with explaining_errors(path, "safetensors"), path.open("rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        header_length = int.from_bytes(mapping[:_LENGTH_BYTES], "little")
        most_length = min(len(mapping) - _LENGTH_BYTES, MOST_HEADER_BYTES)
        require(header_length <= most_length, "its header has an impossible length")
        data_start = _LENGTH_BYTES + header_length
        header = _parse_object(mapping[_LENGTH_BYTES:data_start], "its header")
        metadata = _checked_metadata(header.pop(_METADATA_KEY, None))
        data = np.frombuffer(mapping, np.uint8)[data_start:]
        arrays = {name: _mapped_array(data, name, description) for name, description in header.items()}
        require(sum(array.nbytes for array in arrays.values()) <= data.size, "its tensors overlap")
        quantized = {}
        if _INDEX_KEY in metadata:
            for name, description in _parse_index(path, metadata.pop(_INDEX_KEY)).items():
                quantized[name] = _quantized_entry(path, name, description, arrays)
    entries = {}
    for name in header:
        if name in quantized:
            entries[name] = quantized[name]
        elif name in arrays:
            # The format lets a tensor start at any byte. One that is not aligned is copied when it is loaded.
            array = arrays[name]
            entries[name] = Entry(array.shape, array.dtype, partial(frozen, array))
    return Archive(entries, metadata, mapping)


def _parse_object(text: str | bytes, what: str) -> JsonObject:
    try:
        parsed = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise DamagedError(f"{what} is not JSON") from error
    if not isinstance(parsed, dict):
        raise DamagedError(f"{what} is not a JSON object")
    return parsed


def _checked_metadata(metadata: object) -> dict[str, str]:
    if not metadata:
        return {}
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise DamagedError("its metadata is not text")
    return metadata


def _checked_description(description: object, name: str) -> tuple[JsonObject, np.dtype, Shape]:
    """Return what the header or the index says of a tensor, and the type and shape that are part of it."""
    if not isinstance(description, dict):
        raise DamagedError(f"{name!r} is not described")
    type_name = description.get("dtype")
    if not isinstance(type_name, str) or type_name not in _DTYPES:
        raise DamagedError(f"{name!r} has the unknown type {type_name!r}")
    return description, _DTYPES[type_name], checked_shape(description.get("shape"), name)


def _mapped_array(data: NDArray[np.uint8], name: str, description: object) -> np.ndarray:
    fields, dtype, shape = _checked_description(description, name)
    offsets = fields.get("data_offsets")
    if not isinstance(offsets, list) or [type(offset) for offset in offsets] != [int, int]:
        raise DamagedError(f"{name!r} has no offsets")
    start, stop = offsets
    require(0 <= start <= stop <= data.size, f"it is cut short at {name!r}")
    require(stop - start == math.prod(shape) * dtype.itemsize, f"{name!r} does not fill its place")
    return data[start:stop].view(dtype).reshape(shape)


def _parse_index(path: Path, text: str) -> JsonObject:
    """Return the description of each quantized tensor, by name."""
    index = _parse_object(text, "its list of quantized tensors")
    version = index.get("version")
    if type(version) is int and version > VERSION:
        raise InputError(
            f"{path} has format version {version}, and this release reads up to {VERSION}. Upgrade bitwright."
        )
    tensors = index.get("tensors")
    if version != VERSION or not isinstance(tensors, dict):
        raise DamagedError("its list of quantized tensors is incomplete")
    return tensors


def _take_part(arrays: dict[str, np.ndarray], name: str, shape: Shape, *dtypes: DTypeLike) -> np.ndarray:
    require(name in arrays, f"{name!r} is missing")
    array = arrays.pop(name)
    require(array.shape == shape and array.dtype in dtypes, f"{name!r} does not fit its scheme")
    return array


def _quantized_entry(path: Path, name: str, description: object, arrays: dict[str, np.ndarray]) -> Entry:
    """Describe a quantized tensor, and take its parts out of `arrays`."""
    fields, dtype, shape = _checked_description(description, name)
    original_shape = checked_shape(fields.get("original_shape", shape), name)
    same_size = math.prod(original_shape) == math.prod(shape)
    require(same_size and is_wide_float(dtype), f"{name!r} is described wrongly")
    try:
        scheme = QuantScheme.parse(str(fields.get("scheme")))
    except InputError as error:
        raise DamagedError(f"{name!r} has an unknown scheme") from error

    store_shape, store_type = store_layout(scheme, shape)
    codes = _take_part(arrays, name, store_shape, _type_in_file(store_type)).view(store_type)
    grid = scheme.grid_shape(shape)
    scale_type = scheme.scale.dtype
    scales = _take_part(arrays, name + _SCALES_SUFFIX, grid, _type_in_file(scale_type)).view(scale_type)
    zero_points = None
    if scheme.mode is QuantMode.AFFINE:
        zero_points = _take_part(arrays, name + _ZERO_POINTS_SUFFIX, grid, *ZERO_POINT_TYPES)

    def load() -> Stored:
        try:
            qparams = checked_qparams(QParamsArray(scales, zero_points), scheme, shape)
        except InputError as error:
            raise InputError(f"{path}, tensor {name!r}: {error} Copy or export the file again.") from error
        return Stored(codes, scheme, qparams, shape)

    return Entry(shape, dtype, load, scheme, original_shape)


def write(file: BinaryIO, entries: Mapping[str, Entry], metadata: Mapping[str, str]) -> None:
    """Load and write one tensor at a time, and then the header."""
    header = _planned_header(entries, metadata)
    data_start = round_up(_LENGTH_BYTES + len(_compact_json(header)), _DATA_ALIGNMENT)
    file.seek(data_start)
    for name, entry in entries.items():
        for part_name, array in _parts(name, entry.load()).items():
            offset = file.tell() - data_start
            file.write(raw_bytes(array).data)
            header[part_name]["dtype"] = _TYPE_NAMES[array.dtype.name]
            header[part_name]["data_offsets"] = [offset, offset + array.nbytes]
    header_length = data_start - _LENGTH_BYTES
    file.seek(0)
    file.write(header_length.to_bytes(_LENGTH_BYTES, "little"))
    file.write(_compact_json(header).encode().ljust(header_length))


def _compact_json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


def _planned_header(entries: Mapping[str, Entry], metadata: Mapping[str, str]) -> dict[str, JsonObject]:
    """Make the header with room for any offset, and for the type of zero points, which are not known yet."""
    header: dict[str, JsonObject] = {_METADATA_KEY: dict(metadata)}
    index = {}
    for name, entry in entries.items():
        if entry.dtype.name not in _TYPE_NAMES:
            raise InputError(
                f"{name!r} holds {entry.dtype} values, which safetensors cannot. Convert it or leave it out."
            )
        if entry.scheme is not None:
            index[name] = _index_description(entry)
        for part_name, shape in _part_shapes(name, entry).items():
            if part_name in header:
                raise InputError(
                    f"The name {part_name!r} would be used twice in the file. Rename that tensor."
                )
            offsets = [_LONGEST_OFFSET, _LONGEST_OFFSET]
            header[part_name] = {"dtype": _LONGEST_TYPE_NAME, "shape": shape, "data_offsets": offsets}
    if index:
        header[_METADATA_KEY][_INDEX_KEY] = _compact_json({"version": VERSION, "tensors": index})
    return header


def _index_description(entry: Entry) -> JsonObject:
    description: JsonObject = {
        "scheme": str(entry.scheme),
        "shape": entry.shape,
        "dtype": _TYPE_NAMES[entry.dtype.name],
    }
    if entry.original_shape not in (None, entry.shape):
        description["original_shape"] = entry.original_shape
    return description


def _part_shapes(name: str, entry: Entry) -> dict[str, Shape]:
    """Return the shape of each array that `_parts` will give, without loading the tensor."""
    if entry.scheme is None:
        return {name: entry.shape}
    store_shape, _ = store_layout(entry.scheme, entry.shape)
    grid = entry.scheme.grid_shape(entry.shape)
    shapes = {name: store_shape, name + _SCALES_SUFFIX: grid}
    if entry.scheme.mode is QuantMode.AFFINE:
        shapes[name + _ZERO_POINTS_SUFFIX] = grid
    return shapes


def _parts(name: str, tensor: Tensor) -> dict[str, np.ndarray]:
    """Return the arrays that a tensor is written as, by name."""
    if not isinstance(tensor, Stored):
        return {name: tensor}
    parts = {name: tensor.codes, name + _SCALES_SUFFIX: tensor.qparams.scales}
    if tensor.qparams.zero_points is not None:
        parts[name + _ZERO_POINTS_SUFFIX] = tensor.qparams.zero_points
    return {part_name: array.view(_type_in_file(array.dtype)) for part_name, array in parts.items()}
