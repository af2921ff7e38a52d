"""Turns plain values into bytes, and back. Unlike a pickle, a message cannot make its reader run code."""

from typing import Any

import msgpack
import numpy as np

from bitwright.support.errors import InputError

# What MessagePack has no type for.
_TUPLE = 0
_ARRAY = 1
_OBJECT_ARRAY = 2
_LONG_INTEGER = 3


def pack(value: object) -> bytes:
    """Encode None, a number, text, bytes or an array, or a list, tuple or dict of those.

    Raises:
        InputError: If the value holds anything else.
    """
    return bytes(msgpack.packb(value, default=_simplified, strict_types=True, unicode_errors="surrogatepass"))


def unpack(message: bytes) -> Any:
    """Decode the result of `pack`. A named tuple comes back as a plain one, and arrays are read-only."""
    return msgpack.unpackb(message, ext_hook=_restored, strict_map_key=False, unicode_errors="surrogatepass")


def _simplified(value: object) -> object:
    if isinstance(value, tuple):
        return msgpack.ExtType(_TUPLE, pack(list(value)))
    if isinstance(value, np.ndarray) and value.dtype.hasobject:
        return msgpack.ExtType(_OBJECT_ARRAY, pack([value.shape, value.ravel().tolist()]))
    if isinstance(value, np.ndarray):
        return msgpack.ExtType(_ARRAY, pack([value.shape, value.dtype.str, value.tobytes()]))
    if type(value) is int:
        return msgpack.ExtType(_LONG_INTEGER, pack(hex(value)))
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, dict):
        return dict(value)
    raise InputError(
        f"Workers cannot exchange {value!r:.60}, of type {type(value).__name__}. Give numbers or text."
    )


def _restored(code: int, message: bytes) -> object:
    contents = unpack(message)
    if code == _TUPLE:
        return tuple(contents)
    if code == _LONG_INTEGER:
        return int(contents, 16)
    if code == _OBJECT_ARRAY:
        shape, items = contents
        return np.fromiter(items, object).reshape(shape)
    shape, dtype, cells = contents
    return np.frombuffer(cells, dtype).reshape(shape)
