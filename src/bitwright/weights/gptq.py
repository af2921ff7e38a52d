"""Error feedback: each row of weights is rounded knowing the errors of the rows before it.

This is GPTQ (Frantar et al. 2022) in the form of LDLQ (Chee et al. 2023), which needs no inverse.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.linalg import lapack

from bitwright.records.batch import Array

Rounder = Callable[[int, Array], Array]
"""Given a row's number and the values wanted for it, records codes and returns what they stand for."""
_CHUNK = 64


@dataclass(frozen=True, eq=False)
class Feedback:
    order: Array
    """The rows, loudest input first, so that the most rows are left to make up for it."""
    pivots: Array
    """For each row in its own place, the output error that a unit of its rounding error leaves."""
    spread: Array
    """[i, j] is the share of the j-th rounded row's error that goes to the i-th. Empty for no feedback."""

    @classmethod
    def none(cls, pivots: Array) -> "Feedback":
        return cls(np.arange(len(pivots)), pivots, np.empty((0, 0), np.float32))

    @classmethod
    def solve(cls, gram: Array, samples: int) -> "Feedback":
        energy = gram if gram.ndim == 1 else np.diagonal(gram)
        if not energy.any():
            return cls.none(np.ones(len(energy), np.float32))
        energy = energy + np.float32(0.003) * np.median(energy[energy > 0])  # unseen inputs still count
        if gram.ndim == 1:
            return cls.none(energy)
        # With few samples to a row, correlations are partly chance, and following them would overfit.
        damping = min(0.01 + 0.1 * len(gram) / samples, 0.5)
        backwards = np.argsort(energy, kind="stable")
        root = np.sqrt(energy[backwards])
        correlation = gram.take(backwards, 0).take(backwards, 1) / root[:, None]
        correlation /= root
        np.fill_diagonal(correlation, 1 + damping)
        upper, failed = lapack.spotrf(correlation.T, overwrite_a=True, clean=True)
        if failed:
            return cls.none(energy)
        upper *= root
        diagonal = np.diagonal(upper).copy()
        upper /= diagonal[:, None]
        pivots = np.empty_like(energy)
        pivots[backwards] = diagonal**2
        return cls(backwards[::-1].copy(), pivots, np.ascontiguousarray(upper[::-1, ::-1]))

    def rescaled(self, factors: Array) -> "Feedback":
        """The same for weights whose rows are multiplied by `factors`."""
        ordered = factors[self.order]
        spread = self.spread * ordered[:, None] / ordered if self.spread.size else self.spread
        return Feedback(self.order, self.pivots / factors**2, spread)

    def round(self, weights: Array, rounder: Rounder) -> None:
        if not self.spread.size:
            for row, values in enumerate(weights):
                rounder(row, values)
            return
        errors = np.empty_like(weights)
        for start in range(0, len(weights), _CHUNK):
            rows = self.order[start : start + _CHUNK]
            wanted = weights[rows] + self.spread[start : start + _CHUNK, :start] @ errors[:start]
            for step, row in enumerate(rows.tolist(), start):
                values = wanted[step - start] + self.spread[step, start:step] @ errors[start:step]
                errors[step] = weights[row] - rounder(row, values)
