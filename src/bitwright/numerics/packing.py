"""Several narrow codes to a byte, the first in the lowest bits, as ONNX stores them."""

import numpy as np
from numpy.typing import NDArray

from bitwright.errors import InputError


def _per_byte(bits: int) -> int:
    if bits not in (1, 2, 4, 8):
        raise InputError(f"Codes of {bits} bits do not fill a byte evenly. Use 1, 2, 4 or 8.")
    return 8 // bits


def pack_bits(codes: NDArray[np.uint8], bits: int) -> NDArray[np.uint8]:
    """Pack the low `bits` of each code along the last axis, padding the last byte with zeros."""
    per_byte = _per_byte(bits)
    low = codes.astype(np.uint8, copy=False) & np.uint8(2**bits - 1)
    packed = low[..., ::per_byte].copy()
    for place in range(1, per_byte):
        part = low[..., place::per_byte]
        packed[..., : part.shape[-1]] |= part * np.uint8(1 << place * bits)
    return packed


def unpack_bits(packed: NDArray[np.uint8], bits: int, count: int | None = None) -> NDArray[np.uint8]:
    """Undo `pack_bits`. `count` is the length of the last axis before padding."""
    per_byte = _per_byte(bits)
    codes = np.empty((*packed.shape[:-1], packed.shape[-1] * per_byte), np.uint8)
    for place in range(per_byte):
        codes[..., place::per_byte] = (packed >> np.uint8(place * bits)) & np.uint8(2**bits - 1)
    return codes[..., :count]
