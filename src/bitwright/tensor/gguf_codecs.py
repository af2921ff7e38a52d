"""Quantizes by GGUF's own rounding rules, which are those of ggml's reference quantizers.

Each encoder takes values (block, 32), and returns their scales (block, 1) and codes (block, 32).
"""

import numpy as np
from numpy.typing import ArrayLike

from bitwright.support.errors import InputError
from bitwright.tensor.arrays import Floats
from bitwright.tensor.checks import first_index, not_finite, real_array
from bitwright.tensor.encoding import warn_of_scales
from bitwright.tensor.formats import QuantValue
from bitwright.tensor.qparams import QParamsArray
from bitwright.tensor.qtensor import NdArrayQTensor, wrap
from bitwright.tensor.scheme import GGUF_BLOCK, GGUF_SCHEMES, fits_gguf
from bitwright.tensor.stored import Stored

# The blocks that are encoded at a time. Chosen by hand, to keep NumPy's temporaries in the cache.
_CHUNK_BLOCKS = 2**12
_E2M1_MIDPOINTS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5)
_E2M1_SIGN = np.uint8(8)
_MXFP4_LEAST_EXPONENT = -127  # that of UE8M0
_MXFP4_GREATEST_EXPONENT = 125  # that of float32, less that of E2M1


def _encode_q8_0(values: Floats) -> tuple[np.ndarray, np.ndarray]:
    import gguf  # which is slow to import

    # It loops over rows, so it gets only one.
    blocks = gguf.quantize(values.ravel(), gguf.GGMLQuantizationType.Q8_0).reshape(len(values), -1)
    return blocks[:, :2].view(np.float16), blocks[:, 2:]


def _encode_q4_0(values: Floats) -> tuple[np.ndarray, np.ndarray]:
    """Map each block's extreme value to -8, so the scale has a sign. `gguf` overflows on subnormal scales."""
    extreme_columns = np.abs(values).argmax(axis=1, keepdims=True)
    scales = np.take_along_axis(values, extreme_columns, axis=1) / np.float32(-8)
    inverses = np.nan_to_num(1 / scales, posinf=0, neginf=0)
    unsigned = (values * inverses + np.float32(8.5)).astype(np.int8)
    return scales, np.minimum(unsigned, 15) - np.int8(8)


def _encode_mxfp4(values: Floats) -> tuple[np.ndarray, np.ndarray]:
    """Round ties towards 0, and take the exponent from a float32 logarithm. `gguf` takes 9 times as long."""
    peaks = np.abs(values).max(axis=1, keepdims=True)
    exponents = np.floor(np.log2(peaks)) - QuantValue.E2M1.emax
    exponents = np.clip(exponents, _MXFP4_LEAST_EXPONENT, _MXFP4_GREATEST_EXPONENT)
    scales = np.ldexp(np.float32(1), exponents.astype(np.int32))
    magnitudes = np.abs(values / scales)
    codes = np.zeros(values.shape, np.uint8)
    for midpoint in _E2M1_MIDPOINTS:
        codes += (magnitudes > midpoint).view(np.uint8)
    is_negative = (values < 0) & (codes > 0)
    return scales, codes + _E2M1_SIGN * is_negative.view(np.uint8)


_ENCODERS = {"q8_0": _encode_q8_0, "q4_0": _encode_q4_0, "mxfp4": _encode_mxfp4}


def quantize_gguf(x: ArrayLike, format: str) -> NdArrayQTensor:
    """Quantize an array exactly as GGUF does, to the same bytes as the `gguf` package.

    Args:
        x: Real values, (..., a multiple of 32).
        format: "q8_0", "q4_0" or "mxfp4", in any letter case.

    Returns:
        A tensor that `save_tensors` can write to a .gguf file.

    Raises:
        InputError: The format is unknown, the rows are not whole blocks, a value is not finite, or a block
            is too large for the format's float16 scale.

    Warns:
        BitwrightWarning: Some blocks are too small for a float16 scale, and become zeros.
    """
    name = str(format).lower()
    array = real_array(x, "The tensor")
    if name not in GGUF_SCHEMES:
        raise InputError(
            f"{format!r} is not a GGUF format that bitwright has. Choose from {', '.join(GGUF_SCHEMES)}."
        )
    if not fits_gguf(array.shape):
        raise InputError(
            f"GGUF needs rows of a multiple of {GGUF_BLOCK} values, and the shape is {array.shape}. Pad them."
        )
    return wrap(encode(array, name))


def encode(array: np.ndarray, name: str, what: str = "The tensor") -> Stored:
    """Quantize an array that `fits_gguf` to the format of this name. A warning begins with `what`."""
    scheme = GGUF_SCHEMES[name]
    blocks = array.reshape(-1, GGUF_BLOCK)
    scales = np.empty((len(blocks), 1), scheme.scale.dtype)
    codes = np.empty(blocks.shape, np.uint8)
    with np.errstate(all="ignore"):
        for start in range(0, len(blocks), _CHUNK_BLOCKS):
            chunk = slice(start, start + _CHUNK_BLOCKS)
            values = blocks[chunk].astype(np.float32)
            if not np.isfinite(values).all():
                raise not_finite(array, "The tensor")
            scales[chunk], codes[chunk] = _ENCODERS[name](values)
    qparams = QParamsArray(scales.reshape(scheme.grid_shape(array.shape)))
    overflowed = ~np.isfinite(qparams.scales)
    if overflowed.any():
        raise InputError(
            f"Block {first_index(overflowed)} is too large for the float16 scale of {name}. Use mxfp4."
        )
    underflowed = blocks[scales[:, 0] == 0].any(axis=1)
    warn_of_scales(what, scheme.scale, too_small=int(underflowed.sum()), too_large=0, blocks=len(blocks))
    return Stored.from_bytes(codes.reshape(array.shape), scheme, qparams)
