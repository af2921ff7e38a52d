"""Rounds weights to the int8 codes that integer kernels read.

Without VNNI, x86 kernels add the products of rows 2i and 2i+1 with uint8 activations in 16 bits. That sum
cannot saturate if the two codes add up to at most 128 either way, which is what `paired` enforces.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from bitwright.records import Array
from bitwright.tensor.kernels.jit import inline, kernel, round_code
from bitwright.tensor.qparams import QParamsArray
from bitwright.tensor.qtensor import NdArrayQTensor
from bitwright.tensor.scheme import QuantScheme
from bitwright.weights.gptq import Gptq, feed

PAIR_LIMIT = 128
_SMALLEST_SCALE = 1e-30


@dataclass(frozen=True, eq=False)
class Grid:
    """The int8 grid of each column."""

    scale: Array
    paired: bool

    @classmethod
    def around(cls, weights: Array, paired: bool, least: Array | float = 0.0) -> "Grid":
        """The finest that holds `weights`, [rows, columns], with no scale under `least`."""
        scale = np.maximum(weights.max(axis=0), -weights.min(axis=0)) / 127
        if paired and len(weights) > 1:
            sums = weights[:-1:2] + weights[1::2]
            scale = np.maximum(scale, np.maximum(sums.max(axis=0), -sums.min(axis=0)) / PAIR_LIMIT)
        return cls(np.maximum(scale, np.maximum(least, _SMALLEST_SCALE)).astype(np.float32), paired)


@inline
def room(partner: int) -> tuple[np.float32, np.float32]:
    """The least and the greatest code that may stand beside `partner`."""
    return np.float32(max(-127, -PAIR_LIMIT - partner)), np.float32(min(127, PAIR_LIMIT - partner))


@inline
def partners(codes: Array, row: int, paired: bool) -> Array:
    """The codes that share a sum with this row's. Rows not yet rounded hold zeros, as does this one."""
    other: Array = codes[row ^ 1 if paired and row ^ 1 < len(codes) else row]
    return other


@kernel
def _round_rows(
    scale: Array, paired: bool, codes: Array, rows: Array, wanted: Array, errors: Array, spread: Array
) -> None:
    for step in range(len(rows)):
        values, own, error = feed(wanted, errors, spread, step), codes[rows[step]], errors[step]
        partner = partners(codes, rows[step], paired).copy()
        for n in range(len(values)):
            low, high = room(partner[n])
            code = round_code(values[n], scale[n], low, high)
            own[n] = np.int8(code)
            error[n] -= code * scale[n]


def by_column(codes: Array, scale: Array) -> NdArrayQTensor:
    """The tensor of int8 `codes`, [rows, columns], with a `scale` for each column."""
    return NdArrayQTensor(codes, QuantScheme("q8f", block=(-1, 1)), QParamsArray(scale))


def round_int8(weights: Array, grid: Grid, gptq: Gptq) -> NdArrayQTensor:
    """[rows, columns] in and out."""
    codes = np.zeros(weights.shape, np.int8)
    gptq.round(weights, partial(_round_rows, grid.scale, grid.paired, codes))
    return by_column(codes, grid.scale)
