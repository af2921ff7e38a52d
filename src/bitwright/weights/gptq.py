"""GPTQ (Frantar et al. 2022): each row of weights is rounded knowing the errors of the rows before it.

It is written in the form of LDLQ (Chee et al. 2023), which needs no inverse.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.linalg import lapack

from bitwright.records import Array
from bitwright.support.events import fall_back
from bitwright.tensor.kernels.jit import inline

Rounder = Callable[[Array, Array, Array, Array], None]
"""Rounds some rows in turn, given their numbers, the values wanted, `errors` and their part of `spread`.

It calls `feed` before each row. `errors` comes holding the rows' weights, and it subtracts what they became.
"""
_PANEL, _CHUNK = 256, 16  # rows whose earlier errors arrive in one matrix product


@inline
def feed(wanted: Array, errors: Array, spread: Array, step: int) -> Array:
    """[columns]: a row's values, once it has its share of the errors before it in its chunk."""
    values: Array = wanted[step]
    for earlier in range(step if len(spread) else 0):
        share, error = spread[step, earlier], errors[earlier]
        for column in range(len(values)):
            values[column] += share * error[column]
    return values


@dataclass(frozen=True, eq=False)
class Gptq:
    order: Array
    """[rows]: the rows, loudest input first, so that the most rows are left to make up for it."""
    pivots: Array
    """[rows]: for each row in its own place, the output error that a unit of its rounding error leaves."""
    spread: Array
    """[rows, rows]: the share of the j-th rounded row's error that goes to the i-th. Empty for none."""

    @classmethod
    def none(cls, pivots: Array) -> "Gptq":
        return cls(np.arange(len(pivots)), pivots, np.empty((0, 0), np.float32))

    @classmethod
    def solve(cls, hessian: Array, samples: int, what: str = "a layer") -> "Gptq":
        """`hessian` is the mean of XᵀX, [rows, rows], or only its diagonal."""
        energy = hessian if hessian.ndim == 1 else np.diagonal(hessian)
        if not energy.any():
            return cls.none(np.ones(len(energy), np.float32))
        energy = energy + np.float32(0.003) * np.median(energy[energy > 0])  # unseen inputs still count
        if hessian.ndim == 1:
            return cls.none(energy)
        # With few samples to a row, correlations are partly chance, and following them would overfit.
        # The least damping is the paper's 1%; its growth was chosen by hand.
        damping = min(0.01 + 0.1 * len(hessian) / samples, 0.5)
        backwards = np.argsort(energy, kind="stable")
        root = np.sqrt(energy[backwards])
        correlation = hessian.take(backwards, 0).take(backwards, 1) / root[:, None]
        correlation /= root
        np.fill_diagonal(correlation, 1 + damping)
        upper, failed = lapack.spotrf(correlation.T, overwrite_a=True, clean=True)
        if failed:
            fall_back(__name__, f"The Hessian of {what} has no Cholesky factor, so GPTQ is left out there.")
            return cls.none(energy)
        upper *= root
        diagonal = np.diagonal(upper).copy()
        upper /= diagonal[:, None]
        pivots = np.empty_like(energy)
        pivots[backwards] = diagonal**2
        return cls(backwards[::-1].copy(), pivots, np.ascontiguousarray(upper[::-1, ::-1]))

    def rescaled(self, factors: Array) -> "Gptq":
        """The same for weights whose rows are multiplied by `factors`."""
        ordered = factors[self.order]
        spread = self.spread * ordered[:, None] / ordered if self.spread.size else self.spread
        return Gptq(self.order, self.pivots / factors / factors, spread)

    def round(self, weights: Array, rounder: Rounder) -> None:
        """Hand the rows of `weights`, [rows, columns], to `rounder`."""
        errors = weights[self.order]
        if not self.spread.size:
            rounder(self.order, errors.copy(), errors, self.spread)
            return
        for start in range(0, len(weights), _PANEL):  # large products are the efficient ones
            metric_set = slice(start, start + _PANEL)
            wanted = errors[metric_set] + self.spread[metric_set, :start] @ errors[:start]
            for first in range(start, min(metric_set.stop, len(weights)), _CHUNK):
                rows = slice(first, first + _CHUNK)
                values = (
                    wanted[first - start :][:_CHUNK] + self.spread[rows, start:first] @ errors[start:first]
                )
                rounder(self.order[rows], values, errors[rows], np.ascontiguousarray(self.spread[rows, rows]))
