"""The tensors of GGUF files, versions 2 and 3, little-endian. Metadata is neither read nor written."""

import math
import mmap
import struct
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from bitwright.errors import InputError
from bitwright.tensor.files import archive
from bitwright.tensor.files.archive import Archive, Entry, checked_shape, reading, require
from bitwright.tensor.gguf_codecs import BLOCK, CODECS, Codec, fits
from bitwright.tensor.qtensor import NdArrayQTensor
from bitwright.tensor.scheme import Shape

MAGIC = b"GGUF"
_VERSION = 3
_ALIGNMENT = 32
_MOST_AXES = 4
_MOST_NAME_BYTES = 63
_MOST_NESTING = 16
_UINT32, _STRING, _ARRAY = 4, 8, 9
_VALUE_BYTES = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}
_PLAIN: dict[int, Any] = {
    0: "f4",
    1: "f2",
    24: "i1",
    25: "i2",
    26: "i4",
    27: "i8",
    28: "f8",
    30: ml_dtypes.bfloat16,
}
_NUMBERS = {np.dtype(dtype).name: number for number, dtype in _PLAIN.items()}
_BY_NUMBER = {codec.number: codec for codec in CODECS.values()}


class _Cursor:
    def __init__(self, data: mmap.mmap) -> None:
        self.data, self.at = data, 0

    def take(self, size: int) -> bytes:
        self.at += size
        require(
            self.at <= min(len(self.data), archive.MOST_HEADER_BYTES), "its header is cut short or too long"
        )
        return self.data[self.at - size : self.at]

    def number(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def text(self) -> str:
        return self.take(self.number(8)).decode(errors="backslashreplace")

    def skip(self, kind: int, count: int = 1, depth: int = 0) -> None:
        if kind in _VALUE_BYTES:
            self.take(count * _VALUE_BYTES[kind])
            return
        require(kind in (_STRING, _ARRAY) and depth < _MOST_NESTING, "its metadata cannot be read")
        for _ in range(count):
            if kind == _STRING:
                self.take(self.number(8))
            else:
                self.skip(self.number(4), self.number(8), depth + 1)


def read(path: Path) -> Archive:
    with reading(path, "GGUF"):
        mapping = archive.map_file(path)
        cursor, alignment = _Cursor(mapping), _ALIGNMENT
        require(cursor.take(4) == MAGIC, "it does not start with GGUF")
        if (version := cursor.number(4)) not in (2, _VERSION):
            raise InputError(f"{path} has GGUF version {version}. This release reads 2 and 3, little-endian.")
        count = cursor.number(8)
        for _ in range(cursor.number(8)):
            key, kind = cursor.text(), cursor.number(4)
            if (key, kind) == ("general.alignment", _UINT32):
                alignment = cursor.number(4)
            else:
                cursor.skip(kind)
        require(alignment, "its alignment is 0")
        listed = {}
        for _ in range(count):
            name, rank = cursor.text(), cursor.number(4)
            require(rank <= archive.MOST_AXES and name not in listed, f"{name!r} is listed wrongly")
            shape = checked_shape([cursor.number(8) for _ in range(rank)][::-1], name)
            listed[name] = shape, cursor.number(4), cursor.number(8)
        data = np.frombuffer(mapping, np.uint8)[cursor.at + -cursor.at % alignment :]
        entries = {
            name: _entry(path, name, shape, kind, data[at:]) for name, (shape, kind, at) in listed.items()
        }
    return Archive(entries, {}, mapping)


def _size(shape: Shape, number: int) -> int:
    if number in _PLAIN:
        return math.prod(shape) * int(np.dtype(_PLAIN[number]).itemsize)
    return math.prod(shape) // BLOCK * _BY_NUMBER[number].block_bytes


def _entry(path: Path, name: str, shape: Shape, number: int, data: NDArray[np.uint8]) -> Entry:
    if number not in _PLAIN and number not in _BY_NUMBER:
        return Entry(shape, np.dtype(np.float32), partial(_refuse, path, name, number))
    size = _size(shape, number)
    require(size <= data.size, f"it is cut short at {name!r}")
    if number in _PLAIN:
        array = data[:size].view(_PLAIN[number]).reshape(shape)
        return Entry(shape, array.dtype, array.view)
    require(fits(shape), f"the rows of {name!r} are not whole blocks")
    codec = _BY_NUMBER[number]
    return Entry(
        shape, np.dtype(np.float32), partial(_load, path, name, codec, data[:size], shape), codec.scheme
    )


def _refuse(path: Path, name: str, number: int) -> NdArrayQTensor:
    raise InputError(
        f"{path}: {name!r} has GGUF type {number}, which is not a plain type, Q8_0, Q4_0 or MXFP4. "
        "Load the other tensors by name, or read this one with the gguf package."
    )


def _load(path: Path, name: str, codec: Codec, data: NDArray[np.uint8], shape: Shape) -> NdArrayQTensor:
    tensor = codec.from_blocks(data, shape)
    with reading(path, "GGUF"), np.errstate(invalid="ignore"):
        require(np.isfinite(tensor.qparams.scales).all(), f"a scale of {name!r} is not finite")
    return tensor


def _type_number(name: str, entry: Entry) -> int:
    if len(entry.shape) > _MOST_AXES or len(name.encode(errors="replace")) > _MOST_NAME_BYTES:
        raise InputError(
            f"GGUF allows {_MOST_AXES} axes and names of {_MOST_NAME_BYTES} bytes, so not {name!r}. "
            "Rename or reshape it, or write safetensors."
        )
    if entry.scheme is None:
        if entry.dtype.name not in _NUMBERS:
            raise InputError(f"{name!r} holds {entry.dtype} values, which GGUF cannot. Write safetensors.")
        return _NUMBERS[entry.dtype.name]
    for codec in CODECS.values():
        if codec.holds(entry.scheme, entry.shape):
            return codec.number
    raise InputError(
        f"GGUF has no format for {name!r} ({entry.scheme}, shape {entry.shape}). "
        "Use quantize_gguf, or safetensors."
    )


def write(file: BinaryIO, entries: Mapping[str, Entry], metadata: Mapping[str, str]) -> None:
    numbers = {name: _type_number(name, entry) for name, entry in entries.items()}
    file.write(MAGIC + struct.pack("<IQQ", _VERSION, len(entries), 0))
    offset = 0
    for name, entry in entries.items():
        text, rank = name.encode(errors="replace"), len(entry.shape)
        file.write(
            struct.pack(
                f"<Q{len(text)}sI{rank}QIQ", len(text), text, rank, *entry.shape[::-1], numbers[name], offset
            )
        )
        offset += -(-_size(entry.shape, numbers[name]) // _ALIGNMENT) * _ALIGNMENT
    file.write(bytes(-file.tell() % _ALIGNMENT))
    for name, entry in entries.items():
        tensor = entry.load()
        array = _BY_NUMBER[numbers[name]].to_blocks(tensor) if isinstance(tensor, NdArrayQTensor) else tensor
        file.write(archive.raw_bytes(array))
        file.write(bytes(-file.tell() % _ALIGNMENT))
