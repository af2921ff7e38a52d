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
from typing import Any

import gguf
import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from bitwright.support.errors import InputError
from bitwright.tensor.files.entries import (
    MOST_HEADER_BYTES,
    Archive,
    DamagedError,
    Entry,
    GgufFields,
    checked_shape,
    raw_bytes,
    reading,
    require,
)
from bitwright.tensor.formats import QuantValue
from bitwright.tensor.qparams import QParamsArray
from bitwright.tensor.scheme import GGUF_BLOCK, GGUF_SCHEMES, Shape, fits_gguf
from bitwright.tensor.stored import Stored

_MOST_AXES, _MOST_NAME_BYTES = 4, 63  # the format's limits
_Kind, _Value = gguf.GGMLQuantizationType, gguf.GGUFValueType
_PLAIN: dict[int, np.dtype[Any]] = {
    **{_Kind[f"I{8 * size}"]: np.dtype(f"i{size}") for size in (1, 2, 4, 8)},
    **{_Kind[f"F{8 * size}"]: np.dtype(f"f{size}") for size in (2, 4, 8)},
    _Kind.BF16: np.dtype(ml_dtypes.bfloat16),
}
_KINDS = {dtype.name: kind for kind, dtype in _PLAIN.items()}
_SCHEMES = {_Kind[name.upper()]: scheme for name, scheme in GGUF_SCHEMES.items()}
_FLIP = {_Kind.Q4_0: np.uint8(0x88), _Kind.MXFP4: np.uint8(0)}  # Q4_0 files hold each code plus 8
_ALIGNMENT = b"general.alignment"
_FILE_TYPES = {
    _Kind.F32: gguf.LlamaFileType.ALL_F32,
    _Kind.F16: gguf.LlamaFileType.MOSTLY_F16,
    _Kind.BF16: gguf.LlamaFileType.MOSTLY_BF16,
    _Kind.Q8_0: gguf.LlamaFileType.MOSTLY_Q8_0,
    _Kind.Q4_0: gguf.LlamaFileType.MOSTLY_Q4_0,
    _Kind.MXFP4: 38,  # MOSTLY_MXFP4_MOE, which older releases of the package lack
}


class _Reader(gguf.GGUFReader):  # type: ignore[misc]
    """The package's reader, less two steps that do not suit real files."""

    def _build_fields(self, at: int, count: int) -> int:
        """Only find the values. The package makes objects of a vocabulary's tokens: over 15 times slower."""
        self.encoded_fields: dict[bytes, memoryview] = {}
        for _ in range(count):
            end = self._skip(at, _Value.STRING)
            key, (kind,) = self.data.base[at + 8 : end], struct.unpack_from("<I", self.data, end)
            if (key, kind) == (_ALIGNMENT, _Value.UINT32):
                (self.alignment,) = struct.unpack_from("<I", self.data, end + 4)
                require(self.alignment.bit_count() == 1, "its alignment is not a power of two")
            at = self._skip(end + 4, kind)
            self.encoded_fields[key] = memoryview(self.data)[end:at]
        return at

    def _skip(self, at: int, kind: int, count: int = 1) -> int:
        data = self.data.base
        require(at + count <= min(len(data), MOST_HEADER_BYTES), "its header is cut short or too long")
        if kind == _Value.STRING:
            for _ in range(count):
                at += 8 + struct.unpack_from("<Q", data, at)[0]
        elif kind == _Value.ARRAY:
            for _ in range(count):
                at = self._skip(at + 12, *struct.unpack_from("<IQ", data, at))
        else:
            at += count * np.dtype(self.gguf_scalar_to_np[kind]).itemsize
        return at

    def _build_tensors(self, start: int, fields: Any) -> None:
        """Only list them. The package refuses the whole file for one tensor of a newer or retired type."""
        self.listed = fields


class _Writer(gguf.GGUFWriter):  # type: ignore[misc]
    """The package's writer, with metadata that is encoded already. It could not write an empty array."""

    def __init__(self, path: Path, fields: GgufFields) -> None:
        super().__init__(path, arch="")
        self.kv_data = [dict(fields)]
        if _ALIGNMENT in fields:
            kind, alignment = struct.unpack("<II", bytes(fields[_ALIGNMENT][:8]).ljust(8))
            if kind == _Value.UINT32:
                self.data_alignment = alignment

    def write_kv_data_to_file(self) -> None:
        for key, value in self.kv_data[0].items():
            self.fout[0].writelines([struct.pack("<Q", len(key)), key, value])
        self.state = gguf.WriterState.KV_DATA


def read(path: Path) -> Archive:
    with reading(path, "GGUF"):
        try:
            reader = _Reader(path)
        except (ValueError, LookupError, ArithmeticError, RecursionError, struct.error) as error:
            raise DamagedError(f"its header cannot be read ({error})") from error
        require(reader.byte_order == "I", "it is big-endian")
        data, entries = np.asarray(reader.data)[reader.data_offset :], {}
        for field in reader.listed:
            *_, lengths, kind, offset = (part.tolist() for part in field.parts)
            require(offset and field.name not in entries, f"{field.name!r} is listed wrongly")
            shape = checked_shape(lengths[::-1], field.name)
            entries[field.name] = _entry(path, field.name, shape, kind[0], data[offset[0] :])
    return Archive(entries, {}, reader.data.base, reader.encoded_fields)


def _size(shape: Shape, kind: int) -> int:
    values, size = gguf.GGML_QUANT_SIZES[kind]
    return int(math.prod(shape) // values * size)


def _entry(path: Path, name: str, shape: Shape, kind: int, data: NDArray[np.uint8]) -> Entry:
    if kind not in _PLAIN and kind not in _SCHEMES:
        return Entry(shape, np.dtype(np.float32), partial(_refuse, path, name, kind))
    size = _size(shape, kind)
    require(size <= data.size, f"it is cut short at {name!r}")
    if kind in _PLAIN:
        return Entry.of(data[:size].view(_PLAIN[kind]).reshape(shape))
    require(fits_gguf(shape), f"the rows of {name!r} are not whole blocks")
    load = partial(_load, path, name, kind, data[:size], shape)
    return Entry(shape, np.dtype(np.float32), load, _SCHEMES[kind])


def _refuse(path: Path, name: str, kind: int) -> Stored:
    raise InputError(
        f"{path}: {name!r} has GGUF type {kind}, which is not a plain type, Q8_0, Q4_0 or MXFP4. "
        "Load the other tensors by name, or read this one with the gguf package."
    )


def _load(path: Path, name: str, kind: int, data: NDArray[np.uint8], shape: Shape) -> Stored:
    scheme = _SCHEMES[kind]
    head, codes = np.hsplit(data.reshape(-1, _size((GGUF_BLOCK,), kind)), [scheme.scale.dtype.itemsize])
    if kind in _FLIP:
        codes = codes ^ _FLIP[kind]
        codes = np.hstack([codes & 15, codes >> 4])
    if scheme.value is QuantValue.E2M1:
        codes[codes == 8] = 0  # GGUF has no negative zero
    scales = head.copy().view(scheme.scale.dtype).reshape(scheme.grid_shape(shape))
    with reading(path, "GGUF"), np.errstate(invalid="ignore"):
        require(np.isfinite(scales).all(), f"a scale of {name!r} is not finite")
    return Stored.from_bytes(np.array(codes).reshape(shape), scheme, QParamsArray(scales))


def _blocks(tensor: Stored, kind: int) -> NDArray[np.uint8]:
    codes: NDArray[Any] = tensor.to_bytes().reshape(-1, GGUF_BLOCK)
    if kind in _FLIP:
        codes = ((codes[:, :16] & 15) | (codes[:, 16:] << 4)) ^ _FLIP[kind]
    return np.hstack([tensor.qparams.scales.reshape(-1, 1).view(np.uint8), codes])


def _kind(name: str, entry: Entry) -> int:
    if len(entry.shape) > _MOST_AXES or len(name.encode(errors="replace")) > _MOST_NAME_BYTES:
        raise InputError(
            f"GGUF allows {_MOST_AXES} axes and names of {_MOST_NAME_BYTES} bytes, so not {name!r}. "
            "Rename or reshape it, or write safetensors."
        )
    if entry.scheme is None:
        if entry.dtype.name not in _KINDS:
            raise InputError(f"{name!r} holds {entry.dtype} values, which GGUF cannot. Write safetensors.")
        return _KINDS[entry.dtype.name]
    scheme, shape = entry.scheme, entry.shape
    value = QuantValue[scheme.value.name.replace("S", "F")]
    for kind, own in _SCHEMES.items():
        same = (value, scheme.scale, scheme.mode) == (own.value, own.scale, own.mode)
        if same and fits_gguf(shape) and scheme.block_shape(shape) == own.block_shape(shape):
            return int(kind)
    raise InputError(
        f"GGUF has no format for {name!r} ({scheme}, shape {shape}). Use quantize_gguf, or safetensors."
    )


def _uint32(value: int) -> bytes:
    return struct.pack("<II", _Value.UINT32, value)


def _updated(fields: GgufFields, entries: Mapping[str, Entry], kinds: Mapping[str, int]) -> GgufFields:
    """A model's metadata, with the keys that describe its tensors' types made true of the new ones."""
    if b"general.architecture" not in fields:  # bare tensors, or a later part of a split model
        return fields
    updated = dict(fields)
    counts = Counter[int]()
    for name, entry in entries.items():
        counts[kinds[name]] += math.prod(entry.shape)
    quantized = [kind for kind in counts if kind in _SCHEMES]
    commonest = max(quantized or counts, key=lambda kind: counts[kind], default=None)
    if commonest in _FILE_TYPES:
        updated[b"general.file_type"] = _uint32(_FILE_TYPES[commonest])
    if quantized:
        updated[b"general.quantization_version"] = _uint32(gguf.GGML_QUANT_VERSION)
    return updated


def write(path: Path, entries: Mapping[str, Entry], fields: GgufFields) -> None:
    kinds = {name: _kind(name, entry) for name, entry in entries.items()}
    with closing(_Writer(path, _updated(fields, entries, kinds))) as writer:
        for name, entry in entries.items():
            text, size = name.encode(errors="replace").decode(), _size(entry.shape, kinds[name])
            writer.add_tensor_info(text, entry.shape, entry.dtype, size, kinds[name])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        writer.write_padding(writer.fout[0], writer.fout[0].tell())  # even if no tensor follows
        for name, entry in entries.items():
            tensor = entry.load()
            array = _blocks(tensor, kinds[name]) if isinstance(tensor, Stored) else tensor
            writer.write_tensor_data(raw_bytes(array))
