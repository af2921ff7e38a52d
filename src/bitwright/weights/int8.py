"""Rounds weights to the int8 codes that integer kernels read.

Without VNNI, x86 kernels add the products of rows 2i and 2i+1 with uint8 activations in 16 bits. That sum
cannot saturate if the two codes add up to at most 128 either way, which is what `paired` enforces.
"""

from dataclasses import dataclass

import numpy as np

from bitwright.records import Array
from bitwright.tensor.kernels.jit import inline, kernel, round_code
from bitwright.tensor.qparams import QParamsArray
from bitwright.tensor.qtensor import NdArrayQTensor
from bitwright.tensor.scheme import QuantScheme
from bitwright.weights.gptq import Gptq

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

    def partner(self, codes: Array, row: int) -> Array:
        """The codes that share a sum with this row's: zeros if there are none yet."""
        other: Array = codes[row ^ 1] if self.paired and row ^ 1 < len(codes) else np.zeros_like(codes[row])
        return other


@inline
def room(partner: int) -> tuple[np.float32, np.float32]:
    """The least and the greatest code that may stand beside `partner`."""
    return np.float32(max(-127, -PAIR_LIMIT - partner)), np.float32(min(127, PAIR_LIMIT - partner))


@kernel
def _round_row(values: Array, scale: Array, partner: Array, codes: Array) -> Array:
    restored = np.empty_like(values)
    for n in range(len(values)):
        low, high = room(partner[n])
        code = round_code(values[n], scale[n], low, high)
        codes[n] = np.int8(code)
        restored[n] = code * scale[n]
    return restored


def by_column(codes: Array, scale: Array) -> NdArrayQTensor:
    """The tensor of int8 `codes`, [rows, columns], with a `scale` for each column."""
    return NdArrayQTensor(codes, QuantScheme("q8f", block=(-1, 1)), QParamsArray(scale))


def round_int8(weights: Array, grid: Grid, gptq: Gptq) -> NdArrayQTensor:
    """[rows, columns] in and out."""
    codes = np.zeros(weights.shape, np.int8)
    gptq.round(
        weights,
        lambda row, values: _round_row(values, grid.scale, grid.partner(codes, row), codes[row]),
    )
    return by_column(codes, grid.scale)
