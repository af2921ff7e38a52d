"""GGUF's block formats, which round by rules of their own (those of ggml's reference quantizers).

A block is a scale and then 32 codes. In the 4-bit formats, byte `i` holds codes `i` and `i + 16`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bitwright.errors import InputError
from bitwright.tensor.checks import first_index, not_finite, real_array
from bitwright.tensor.formats import QuantMode, QuantValue
from bitwright.tensor.qparams import QParamsArray
from bitwright.tensor.qtensor import NdArrayQTensor, unwrap, wrap
from bitwright.tensor.scheme import QuantScheme, Shape
from bitwright.tensor.stored import Stored

BLOCK = 32
_CHUNK = 2**12  # blocks at a time, which keeps NumPy's temporaries in the cache
Floats = NDArray[np.float32]
Encoded = tuple[NDArray[Any], NDArray[Any]]


def _reciprocal(scales: Floats) -> Floats:
    inverse = np.float32(1) / scales
    return np.where(np.isfinite(inverse), inverse, np.float32(0))


def _encode_q8_0(x: Floats) -> Encoded:
    scales = np.abs(x).max(axis=1, keepdims=True) / np.float32(127)
    steps = (x * _reciprocal(scales)).astype(np.float64)
    return scales, np.trunc(steps + np.copysign(0.5, steps)).astype(np.int8)


def _encode_q4_0(x: Floats) -> Encoded:
    """The extreme value maps to -8, so the scale has a sign."""
    scales = np.take_along_axis(x, np.abs(x).argmax(axis=1, keepdims=True), axis=1) / np.float32(-8)
    return scales, np.minimum((x * _reciprocal(scales) + np.float32(8.5)).astype(np.int8), 15) - np.int8(8)


def _encode_mxfp4(x: Floats) -> Encoded:
    """Ties go towards 0, and the exponent comes from a float32 logarithm."""
    exponents = np.clip(np.floor(np.log2(np.abs(x).max(axis=1, keepdims=True))) - 2, -127, 125)
    scales = np.ldexp(np.float32(1), exponents.astype(np.int32))
    size = np.abs(x / scales)
    codes = sum((size > middle).view(np.uint8) for middle in (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5))
    return scales, np.asarray(codes + np.uint8(8) * ((x < 0) & (codes > 0)))


@dataclass(frozen=True)
class Codec:
    name: str
    number: int
    """The format's number in a GGUF file."""
    scheme: QuantScheme
    encode: Callable[[Floats], Encoded]

    @property
    def block_bytes(self) -> int:
        return self.scheme.scale.dtype.itemsize + BLOCK * self.scheme.value.bits // 8

    @property
    def _flip(self) -> np.uint8:
        """Q4_0 files hold each code plus 8."""
        return np.uint8(0x88 if self.scheme.value is QuantValue.Q4F else 0)

    def holds(self, scheme: QuantScheme, shape: Shape) -> bool:
        own = self.scheme
        value = QuantValue[scheme.value.name.replace("S", "F")]
        same = (value, scheme.scale, scheme.mode) == (own.value, own.scale, QuantMode.SYMMETRIC)
        return same and fits(shape) and scheme.block_shape(shape) == own.block_shape(shape)

    def tensor(self, scales: NDArray[Any], codes: NDArray[Any], shape: Shape) -> NdArrayQTensor:
        qparams = QParamsArray(scales.reshape(self.scheme.grid_shape(shape)))
        return wrap(Stored.from_bytes(codes.view(np.uint8).reshape(shape), self.scheme, qparams))

    def from_blocks(self, data: NDArray[np.uint8], shape: Shape) -> NdArrayQTensor:
        head, codes = np.hsplit(data.reshape(-1, self.block_bytes), [self.scheme.scale.dtype.itemsize])
        if self.scheme.value.bits == 4:
            codes = codes ^ self._flip
            codes = np.concatenate([codes & np.uint8(15), codes >> np.uint8(4)], axis=1)
        if self.scheme.value is QuantValue.E2M1:
            codes[codes == 8] = 0  # GGUF has no negative zero
        return self.tensor(head.copy().view(self.scheme.scale.dtype), np.array(codes), shape)

    def to_blocks(self, tensor: NdArrayQTensor) -> NDArray[np.uint8]:
        codes = unwrap(tensor).to_bytes().reshape(-1, BLOCK)
        if self.scheme.value.bits == 4:
            codes = ((codes[:, :16] & np.uint8(15)) | (codes[:, 16:] << np.uint8(4))) ^ self._flip
        return np.concatenate([tensor.qparams.scales.reshape(-1, 1).view(np.uint8), codes], axis=1)


CODECS = {
    codec.name: codec
    for codec in (
        Codec("q8_0", 8, QuantScheme("q8f", "f16", block=BLOCK), _encode_q8_0),
        Codec("q4_0", 2, QuantScheme("q4f", "f16", "u32", BLOCK), _encode_q4_0),
        Codec("mxfp4", 39, QuantScheme.parse("mxfp4"), _encode_mxfp4),
    )
}


def fits(shape: Shape) -> bool:
    return bool(shape) and shape[-1] % BLOCK == 0


def quantize_gguf(x: ArrayLike, format: str) -> NdArrayQTensor:
    """Quantize exactly as GGUF's "q8_0", "q4_0" or "mxfp4" does."""
    codec, array = CODECS.get(str(format).lower()), real_array(x, "The tensor")
    if codec is None:
        raise InputError(
            f"{format!r} is not a GGUF format that bitwright has. Choose from {', '.join(CODECS)}."
        )
    if not fits(array.shape):
        raise InputError(
            f"GGUF needs rows of a multiple of {BLOCK} values, and the shape is {array.shape}. Pad them."
        )
    rows = array.reshape(-1, BLOCK)
    scales, codes = np.empty((len(rows), 1), codec.scheme.scale.dtype), np.empty(rows.shape, np.uint8)
    with np.errstate(all="ignore"):
        for start in range(0, len(rows), _CHUNK):
            part = slice(start, start + _CHUNK)
            values = rows[part].astype(np.float32)
            if not np.isfinite(values).all():
                raise not_finite(array, "The tensor")
            scales[part], codes[part] = codec.encode(values)
    tensor = codec.tensor(scales, codes, array.shape)
    if (bad := ~np.isfinite(tensor.qparams.scales)).any():
        raise InputError(
            f"Block {first_index(bad)} is too large for the float16 scale of {codec.name}. Use mxfp4."
        )
    return tensor
