"""Reference implementations of the tensor's kernels, a block at a time. They share no code with them."""

import math

import ml_dtypes
import numpy as np
import pytest

from bitwright import QuantScheme

INTEGERS = {
    "q8f": (-128, 127),
    "q8s": (-127, 127),
    "q4f": (-8, 7),
    "q4s": (-7, 7),
    "q2f": (-2, 1),
    "q2s": (-1, 1),
}
FLOATS = {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2, "e2m1": ml_dtypes.float4_e2m1fn}
MAY_CLAMP = pytest.mark.filterwarnings("ignore:The tensor has scales too")
VALUES = [*INTEGERS, *FLOATS, "nf4"]
SCALES = {
    "f32": np.float32,
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "ue4m3": ml_dtypes.float8_e4m3fn,
    "ue8m0": ml_dtypes.float8_e8m0fnu,
}
LARGEST = {"e4m3": 448, "e5m2": 57344, "e2m1": 6, "nf4": 1}
EMAX = {"q8": 6, "q4": 2, "q2": 0, "e4": 8, "e5": 15, "e2": 2, "nf": -1}


def normal_float_table():
    """QLoRA's construction, which gives its table to about seven digits."""
    from scipy.stats import norm

    offset = 0.9677083
    levels = [*-norm.ppf(np.linspace(offset, 0.5, 8)[:-1]), 0, *norm.ppf(np.linspace(offset, 0.5, 9)[:-1])]
    return np.sort(levels) / max(levels)


def block_scale(block, value, scale_type, affine):
    low, high = float(block.min()), float(block.max())
    peak = max(-low, high)
    if peak == 0:
        return np.float32(1)
    span = INTEGERS[value][1] - INTEGERS[value][0] if value in INTEGERS else 2 * LARGEST[value]
    scale = np.float32(((high - low) / span or peak) if affine else 2 * peak / span)
    if scale_type == "ue8m0":
        exponent = math.ceil(math.log2(scale)) if affine else math.floor(math.log2(peak)) - EMAX[value[:2]]
        scale = np.float32(2.0**exponent)
    info = ml_dtypes.finfo(SCALES[scale_type])
    return np.float32(
        np.clip(scale, float(info.smallest_subnormal), float(info.max)).astype(SCALES[scale_type])
    )


def round_trip(x, scheme, table):
    """The dequantized values, and each block's scale and zero point."""
    x = np.asarray(x, np.float32)
    value, affine = scheme.value.value, scheme.mode.value == "affine"
    block = (
        [-1] * x.ndim if scheme.block is None else ([1] * x.ndim + list(scheme.block))[len(scheme.block) :]
    )
    sizes = [max(n, 1) if size == -1 else size for size, n in zip(block, x.shape, strict=True)]
    out, qparams = np.empty_like(x), []
    for cell in np.ndindex(*[-(-n // size) for n, size in zip(x.shape, sizes, strict=True)]):
        where = tuple(slice(i * size, (i + 1) * size) for i, size in zip(cell, sizes, strict=True))
        scale, zero = block_scale(x[where], value, scheme.scale.value, affine), 0
        y = x[where] / scale
        if value in INTEGERS:
            low, high = INTEGERS[value]
            zero = low - int(np.rint(x[where].min() / scale)) if affine else 0
            steps = np.clip(np.rint(y).astype(np.float64) + zero, low, high) - zero
        elif value in FLOATS:
            steps = np.clip(y, -LARGEST[value], LARGEST[value]).astype(FLOATS[value])
        else:
            steps = table[np.abs(np.clip(y, -1, 1)[..., None] - table.astype(np.float64)).argmin(-1)]
        out[where] = np.float32(steps) * scale
        qparams.append((float(scale), zero))
    return out, qparams


def random_scheme(rng, rank, **fixed):
    value = str(rng.choice(VALUES))
    sizes = [-1, 1, 2, 3, 5, 16, 32]
    block = [int(n) for n in rng.choice(sizes, rng.integers(rank + 1))] or None
    mode = rng.choice(["symmetric", "affine"]) if value in INTEGERS else "symmetric"
    return QuantScheme(value, rng.choice(list(SCALES)), rng.choice(["native", "u32"]), block, mode, **fixed)


def random_array(rng, rank):
    """Sometimes empty, strided, partly zero, or of another float type."""
    shape = [int(n) for n in rng.integers(rng.random() > 0.1, 6, rank)]
    if rank and rng.random() < 0.6:
        shape[-1] = int(rng.choice([16, 31, 32, 33, 64, 70]))
    x = np.asarray(rng.standard_normal(shape) * 10.0 ** rng.integers(-3, 3) * (rng.random(shape) > 0.2))
    x = x.astype([np.float32, np.float16, ml_dtypes.bfloat16, np.float64][rng.integers(4)])
    return [x, x.T, np.flip(x), np.repeat(x, 2, -1)[..., ::2]][rng.integers(4)] if rank else x
