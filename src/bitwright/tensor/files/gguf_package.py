"""The `gguf` package's reader and writer, adapted to carry metadata as the bytes that the file holds."""

import struct
from pathlib import Path

import gguf
import numpy as np
from gguf import GGUFValueType

from bitwright.tensor.files.entries import MOST_HEADER_BYTES, GgufFields, require

_ALIGNMENT_KEY = b"general.alignment"
_TYPE_BYTES = 4  # before each value
_LENGTH_BYTES = 8  # before each string, and after the type of an array's items


def encoded_uint32(value: int) -> bytes:
    """Encode a number as a value of `GgufFields`."""
    return struct.pack("<II", GGUFValueType.UINT32, value)


class Reader(gguf.GGUFReader):  # type: ignore[misc]
    """The package's reader, less two steps that do not suit real files.

    Attributes:
        encoded_fields: The metadata, as `GgufFields`.
        tensor_fields: The header's description of each tensor.
    """

    def _build_fields(self, offset: int, count: int) -> int:
        """Only find the values. The package makes objects of a vocabulary's tokens: over 15 times slower."""
        self.encoded_fields: dict[bytes, memoryview] = {}
        for _ in range(count):
            key_end = self._skip(offset, GGUFValueType.STRING)
            key = self.data.base[offset + _LENGTH_BYTES : key_end]
            (value_type,) = struct.unpack_from("<I", self.data, key_end)
            value_start = key_end + _TYPE_BYTES
            if key == _ALIGNMENT_KEY and value_type == GGUFValueType.UINT32:
                (self.alignment,) = struct.unpack_from("<I", self.data, value_start)
                require(self.alignment.bit_count() == 1, "its alignment is not a power of two")
            offset = self._skip(value_start, value_type)
            self.encoded_fields[key] = memoryview(self.data)[key_end:offset]
        return offset

    def _skip(self, offset: int, value_type: int, count: int = 1) -> int:
        """Return the offset after `count` values of this type."""
        data = self.data.base
        require(offset + count <= min(len(data), MOST_HEADER_BYTES), "its header is cut short or too long")
        if value_type == GGUFValueType.STRING:
            for _ in range(count):
                (length,) = struct.unpack_from("<Q", data, offset)
                offset += _LENGTH_BYTES + length
        elif value_type == GGUFValueType.ARRAY:
            for _ in range(count):
                item_type, length = struct.unpack_from("<IQ", data, offset)
                offset = self._skip(offset + _TYPE_BYTES + _LENGTH_BYTES, item_type, length)
        else:
            offset += count * np.dtype(self.gguf_scalar_to_np[value_type]).itemsize
        return offset

    def _build_tensors(self, start: int, fields: list[gguf.ReaderField]) -> None:
        """Only list them. The package refuses the whole file for one tensor of a newer or retired type."""
        self.tensor_fields = fields


class Writer(gguf.GGUFWriter):  # type: ignore[misc]
    """The package's writer, with metadata that is encoded already. Its own could not write an empty array."""

    def __init__(self, path: Path, fields: GgufFields) -> None:
        super().__init__(path, arch="")
        self.kv_data = [dict(fields)]
        if _ALIGNMENT_KEY in fields:
            type_and_value = bytes(fields[_ALIGNMENT_KEY][:8]).ljust(
                8
            )  # a value of another type may be shorter
            value_type, alignment = struct.unpack("<II", type_and_value)
            if value_type == GGUFValueType.UINT32:
                self.data_alignment = alignment

    def write_kv_data_to_file(self) -> None:
        for key, value in self.kv_data[0].items():
            self.fout[0].writelines([struct.pack("<Q", len(key)), key, value])
        self.state = gguf.WriterState.KV_DATA
