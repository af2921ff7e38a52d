"""Quantizes by GGUF's own rounding rules, which are those of ggml's reference quantizers."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bitwright.support.errors import InputError
from bitwright.tensor.checks import first_index, not_finite, real_array
from bitwright.tensor.qparams import QParamsArray
from bitwright.tensor.qtensor import NdArrayQTensor, wrap
from bitwright.tensor.scheme import GGUF_BLOCK, GGUF_SCHEMES, fits_gguf
from bitwright.tensor.stored import Stored, warn_of_scales

_CHUNK = 2**12  # blocks at a time, which keeps NumPy's temporaries in the cache
Floats = NDArray[np.float32]
Encoded = tuple[NDArray[Any], NDArray[Any]]
"""The scales (block, 1) and codes (block, 32) of values (block, 32)."""


def _encode_q8_0(x: Floats) -> Encoded:
    import gguf  # which is slow to import

    blocks = gguf.quantize(x.ravel(), gguf.GGMLQuantizationType.Q8_0).reshape(len(x), -1)  # it loops by rows
    return blocks[:, :2].view(np.float16), blocks[:, 2:]


def _encode_q4_0(x: Floats) -> Encoded:
    """The extreme value maps to -8, so the scale has a sign. `gguf` overflows on subnormal scales."""
    scales = np.take_along_axis(x, np.abs(x).argmax(axis=1, keepdims=True), axis=1) / np.float32(-8)
    inverse = np.nan_to_num(1 / scales, posinf=0, neginf=0)
    return scales, np.minimum((x * inverse + np.float32(8.5)).astype(np.int8), 15) - np.int8(8)


def _encode_mxfp4(x: Floats) -> Encoded:
    """Ties go towards 0, and the exponent comes from a float32 logarithm. `gguf` takes 9 times as long."""
    exponents = np.clip(np.floor(np.log2(np.abs(x).max(axis=1, keepdims=True))) - 2, -127, 125)
    scales = np.ldexp(np.float32(1), exponents.astype(np.int32))
    size = np.abs(x / scales)
    codes = sum((size > middle).view(np.uint8) for middle in (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5))
    return scales, np.asarray(codes + np.uint8(8) * ((x < 0) & (codes > 0)))


_ENCODERS = {"q8_0": _encode_q8_0, "q4_0": _encode_q4_0, "mxfp4": _encode_mxfp4}


def quantize_gguf(x: ArrayLike, format: str) -> NdArrayQTensor:
    """Quantize exactly as GGUF's "q8_0", "q4_0" or "mxfp4" does. `x` is (..., a multiple of 32)."""
    name, array = str(format).lower(), real_array(x, "The tensor")
    if name not in GGUF_SCHEMES:
        raise InputError(
            f"{format!r} is not a GGUF format that bitwright has. Choose from {', '.join(GGUF_SCHEMES)}."
        )
    if not fits_gguf(array.shape):
        raise InputError(
            f"GGUF needs rows of a multiple of {GGUF_BLOCK} values, and the shape is {array.shape}. Pad them."
        )
    return wrap(encode(array, name))


def encode(array: NDArray[Any], name: str, what: str = "The tensor") -> Stored:
    """`array` fits the GGUF format of this name."""
    scheme, rows = GGUF_SCHEMES[name], array.reshape(-1, GGUF_BLOCK)
    scales, codes = np.empty((len(rows), 1), scheme.scale.dtype), np.empty(rows.shape, np.uint8)
    with np.errstate(all="ignore"):
        for start in range(0, len(rows), _CHUNK):
            part = slice(start, start + _CHUNK)
            values = rows[part].astype(np.float32)
            if not np.isfinite(values).all():
                raise not_finite(array, "The tensor")
            scales[part], codes[part] = _ENCODERS[name](values)
    qparams = QParamsArray(scales.reshape(scheme.grid_shape(array.shape)))
    if (bad := ~np.isfinite(qparams.scales)).any():
        raise InputError(f"Block {first_index(bad)} is too large for the float16 scale of {name}. Use mxfp4.")
    lost = rows[scales[:, 0] == 0].any(axis=1)
    warn_of_scales(what, scheme.scale, int(lost.sum()), 0, len(rows))
    return Stored.from_bytes(codes.reshape(array.shape), scheme, qparams)
