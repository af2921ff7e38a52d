"""Safetensors files, memory-mapped when read and streamed when written.

The `safetensors` package cannot stand in. For NumPy it fails on FP8, copies what it reads, tells no offsets
to map, and writes only tensors that are all in memory at once.

A quantized tensor NAME is the arrays NAME (its codes), NAME:scales and, if affine, NAME:zero_points. The
metadata key `bitwright` holds schemes and shapes as JSON.
"""

import json
import math
import mmap
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from bitwright.support.errors import InputError
from bitwright.tensor.files.entries import (
    MOST_HEADER_BYTES,
    Archive,
    DamagedError,
    Entry,
    Tensor,
    checked_shape,
    is_float,
    raw_bytes,
    reading,
    require,
)
from bitwright.tensor.formats import QuantMode
from bitwright.tensor.qparams import QParamsArray, frozen
from bitwright.tensor.scheme import QuantScheme, Shape
from bitwright.tensor.stored import Stored, store_layout
from bitwright.tensor.strategy import checked_qparams

VERSION = 1
_KEY, _METADATA = "bitwright", "__metadata__"
_SCALES, _ZERO_POINTS = ":scales", ":zero_points"
_DTYPES: dict[str, np.dtype[Any]] = {
    **{f"{kind.upper()}{8 * size}": np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)},
    **{f"F{8 * size}": np.dtype(f"f{size}") for size in (2, 4, 8)},
    "BOOL": np.dtype(bool),
    "C64": np.dtype(np.complex64),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "F8_E4M3FNUZ": np.dtype(ml_dtypes.float8_e4m3fnuz),
    "F8_E5M2FNUZ": np.dtype(ml_dtypes.float8_e5m2fnuz),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
}
_NAMES = {dtype.name: name for name, dtype in _DTYPES.items()}


def _as_filed(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Floats of one byte are filed as their bits, which every reader can load."""
    return np.dtype(np.uint8) if dtype.itemsize == 1 and dtype != np.int8 else dtype


def _object(text: Any, what: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise DamagedError(f"{what} is not JSON") from error
    require(isinstance(value, dict), f"{what} is not a JSON object")
    return dict(value)


def _dtype(described: Any, name: str) -> np.dtype[Any]:
    require(isinstance(described, dict), f"{name!r} is not described")
    code = described.get("dtype")
    require(isinstance(code, str) and code in _DTYPES, f"{name!r} has the unknown type {code!r}")
    return _DTYPES[code]


def _array(data: NDArray[np.uint8], name: str, described: Any) -> NDArray[Any]:
    dtype, shape = _dtype(described, name), checked_shape(described.get("shape"), name)
    span = described.get("data_offsets")
    require(isinstance(span, list) and [type(end) for end in span] == [int, int], f"{name!r} has no offsets")
    require(0 <= span[0] <= span[1] <= data.size, f"it is cut short at {name!r}")
    require(span[1] - span[0] == math.prod(shape) * dtype.itemsize, f"{name!r} does not fill its place")
    return data[span[0] : span[1]].view(dtype).reshape(shape)


def read(path: Path) -> Archive:
    with reading(path, "safetensors"), path.open("rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        length = int.from_bytes(mapping[:8], "little")
        require(length <= min(len(mapping) - 8, MOST_HEADER_BYTES), "its header has an impossible length")
        header = _object(mapping[8 : 8 + length], "its header")
        metadata = header.pop(_METADATA, None) or {}
        is_text = isinstance(metadata, dict) and all(isinstance(each, str) for each in metadata.values())
        require(is_text, "its metadata is not text")
        data = np.frombuffer(mapping, np.uint8)[8 + length :]
        arrays = {name: _array(data, name, described) for name, described in header.items()}
        require(sum(array.nbytes for array in arrays.values()) <= data.size, "its tensors overlap")
        packed = _packed_entries(path, metadata.pop(_KEY), arrays) if _KEY in metadata else {}
    # The format lets a tensor start at any byte. One that is not aligned is copied when it is loaded.
    entries = {name: Entry(a.shape, a.dtype, partial(frozen, a)) for name, a in arrays.items()} | packed
    return Archive({name: entries[name] for name in header if name in entries}, metadata, mapping)


def _packed_entries(path: Path, text: str, arrays: dict[str, NDArray[Any]]) -> dict[str, Entry]:
    """Take each quantized tensor's parts out of `arrays`."""
    index = _object(text, "its list of quantized tensors")
    version, tensors = index.get("version"), index.get("tensors")
    if type(version) is int and version > VERSION:
        raise InputError(
            f"{path} has format version {version}, and this release reads up to {VERSION}. Upgrade bitwright."
        )
    require(version == VERSION and isinstance(tensors, dict), "its list of quantized tensors is incomplete")
    return {name: _packed_entry(path, name, each, arrays) for name, each in index["tensors"].items()}


def _packed_entry(path: Path, name: str, described: Any, arrays: dict[str, NDArray[Any]]) -> Entry:
    dtype, shape = _dtype(described, name), checked_shape(described.get("shape"), name)
    original = checked_shape(described.get("original_shape", shape), name)
    require(math.prod(original) == math.prod(shape) and is_float(dtype), f"{name!r} is described wrongly")
    try:
        scheme = QuantScheme.parse(str(described.get("scheme")))
    except InputError as error:
        raise DamagedError(f"{name!r} has an unknown scheme") from error

    def part(suffix: str, expected: Shape, *dtypes: Any) -> NDArray[Any]:
        require(name + suffix in arrays, f"{name + suffix!r} is missing")
        array = arrays.pop(name + suffix)
        require(
            array.shape == expected and array.dtype in dtypes, f"{name + suffix!r} does not fit its scheme"
        )
        return array

    (stored_shape, stored_type), grid = store_layout(scheme, shape), scheme.grid_shape(shape)
    codes = part("", stored_shape, _as_filed(stored_type)).view(stored_type)
    scales = part(_SCALES, grid, _as_filed(scheme.scale.dtype)).view(scheme.scale.dtype)
    zero_points = part(_ZERO_POINTS, grid, "i1", "i2", "i4") if scheme.mode is QuantMode.AFFINE else None

    def load() -> Stored:
        try:
            qparams = checked_qparams(QParamsArray(scales, zero_points), scheme, shape)
        except InputError as error:
            raise InputError(f"{path}, tensor {name!r}: {error} Copy or export the file again.") from error
        return Stored(codes, scheme, qparams, shape)

    return Entry(shape, dtype, load, scheme, original)


def _planned_header(entries: Mapping[str, Entry], metadata: Mapping[str, str]) -> dict[str, Any]:
    """The header with room for any offset, and for the type of zero points, which are not known yet."""
    header: dict[str, Any] = {_METADATA: dict(metadata)}
    packed: dict[str, Any] = {}
    for name, entry in entries.items():
        if (type_name := _NAMES.get(entry.dtype.name)) is None:
            raise InputError(
                f"{name!r} holds {entry.dtype} values, which safetensors cannot. Convert it or leave it out."
            )
        parts = {name: entry.shape}
        if entry.scheme is not None:
            packed[name] = {"scheme": str(entry.scheme), "shape": entry.shape, "dtype": type_name}
            if entry.original_shape not in (None, entry.shape):
                packed[name]["original_shape"] = entry.original_shape
            grid = entry.scheme.grid_shape(entry.shape)
            parts = {name: store_layout(entry.scheme, entry.shape)[0], name + _SCALES: grid}
            parts |= {name + _ZERO_POINTS: grid} if entry.scheme.mode is QuantMode.AFFINE else {}
        for part, shape in parts.items():
            if part in header:
                raise InputError(f"The name {part!r} would be used twice in the file. Rename that tensor.")
            header[part] = {"dtype": max(_DTYPES, key=len), "shape": shape, "data_offsets": [2**52] * 2}
    if packed:
        header[_METADATA][_KEY] = json.dumps({"version": VERSION, "tensors": packed}, separators=(",", ":"))
    return header


def write(file: BinaryIO, entries: Mapping[str, Entry], metadata: Mapping[str, str]) -> None:
    """Load and write one tensor at a time, and then the header."""
    header = _planned_header(entries, metadata)
    start = -(-(8 + len(json.dumps(header, separators=(",", ":")))) // 64) * 64
    file.seek(start)
    for name, entry in entries.items():
        for part, array in _parts(name, entry.load()).items():
            offset = file.tell() - start
            file.write(raw_bytes(array).data)
            header[part].update(dtype=_NAMES[array.dtype.name], data_offsets=[offset, offset + array.nbytes])
    file.seek(0)
    file.write((start - 8).to_bytes(8, "little"))
    file.write(json.dumps(header, separators=(",", ":")).encode().ljust(start - 8))


def _parts(name: str, tensor: Tensor) -> dict[str, NDArray[Any]]:
    if not isinstance(tensor, Stored):
        return {name: tensor}
    parts = {"": tensor.codes, _SCALES: tensor.qparams.scales, _ZERO_POINTS: tensor.qparams.zero_points}
    return {name + suffix: a.view(_as_filed(a.dtype)) for suffix, a in parts.items() if a is not None}
