"""GPTQ (Frantar et al. 2022): each row of weights is rounded knowing the errors of the rows before it.

It is written in the form of LDLQ (Chee et al. 2023), which needs no inverse. Weights are [rows, columns],
with a row for each input and a column for each output.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.linalg import lapack

from bitwright import tuning
from bitwright.records import Array
from bitwright.support.events import fall_back
from bitwright.tensor.kernels.jit import inline

Rounder = Callable[[Array, Array, Array, Array], None]
"""Rounds a chunk of rows in turn, and calls `feed` before each. Its arguments are:

rows: [chunk]: the rows' numbers in the matrix.
targets: [chunk, columns]: their weights, plus their shares of the errors of earlier chunks.
errors: [chunk, columns]: at first their weights. The rounder subtracts what each row became.
spread: [chunk, chunk]: their part of `Gptq.spread`, which may be empty.
"""

# The rows that get the errors of all earlier batches in one large product: the paper's lazy batch update.
_BATCH_ROWS = 256
# The rows of a batch that get the errors of its earlier rows in one small product. Both sizes are for speed.
_CHUNK_ROWS = 16
# Added to the Hessian's diagonal, as a share of its median, so that unseen inputs still count. Set by hand.
_DIAGONAL_FLOOR = 0.003


@inline
def feed(targets: Array, errors: Array, spread: Array, step: int) -> Array:
    """Add to one row of a chunk, in place, its share of the errors of the chunk's earlier rows.

    Args:
        targets: [chunk, columns], as a `Rounder` is given it.
        errors: [chunk, columns], likewise.
        spread: [chunk, chunk], or empty.
        step: The row's place in the chunk.

    Returns:
        [columns]: the values to round.
    """
    values: Array = targets[step]
    earlier_rows = step if len(spread) else 0
    for earlier in range(earlier_rows):
        share = spread[step, earlier]
        error = errors[earlier]
        for column in range(len(values)):
            values[column] += share * error[column]
    return values


@dataclass(frozen=True, eq=False)
class Gptq:
    """The order in which to round a layer's rows, and how each row's error is passed on to later ones.

    Attributes:
        order: [rows]: the rows by falling Hessian diagonal (activation order), so that the most rows are left
            to make up for the largest inputs.
        pivots: [rows]: for each row, in its place in the matrix, the squared output error that a unit of its
            rounding error leaves.
        spread: [rows, rows]: at [i, j], the share of the error of the j-th row to be rounded that goes to the
            i-th. Empty if no errors are passed on.
    """

    order: Array
    pivots: Array
    spread: Array

    @classmethod
    def none(cls, pivots: Array) -> "Gptq":
        """Round to nearest, and pass no errors on. `pivots` is [rows]: how much each row's error counts."""
        return cls(np.arange(len(pivots)), pivots, np.empty((0, 0), np.float32))

    @classmethod
    def solve(cls, hessian: Array, samples: int, what: str = "a layer") -> "Gptq":
        """Factor a layer's Hessian. If that fails, report a fallback and round to nearest.

        Args:
            hessian: [rows, rows]: the mean of XᵀX. Its diagonal alone, [rows], gives rounding to nearest.
            samples: The number of rows of X.
            what: The layer, as the fallback's message names it.
        """
        diagonal = hessian if hessian.ndim == 1 else np.diagonal(hessian)
        if not diagonal.any():
            return cls.none(np.ones(len(diagonal), np.float32))
        diagonal = diagonal + np.float32(_DIAGONAL_FLOOR) * np.median(diagonal[diagonal > 0])
        if hessian.ndim == 1:
            return cls.none(diagonal)

        # LDLQ rounds the factor's last row first, so the rows are factored in the reverse of their order.
        rising = np.argsort(diagonal, kind="stable")
        deviations = np.sqrt(diagonal[rising])
        correlation = hessian.take(rising, 0).take(rising, 1) / deviations[:, None]
        correlation /= deviations
        damping = min(
            tuning.LEAST_DAMPING + tuning.DAMPING_GROWTH * len(hessian) / samples, tuning.MOST_DAMPING
        )
        np.fill_diagonal(correlation, 1 + damping)
        upper, failed = lapack.spotrf(correlation.T, overwrite_a=True, clean=True)
        if failed:
            fall_back(__name__, f"The Hessian of {what} has no Cholesky factor, so GPTQ is left out there.")
            return cls.none(diagonal)

        # From the Cholesky factor of the correlations to the LDL factors of the Hessian.
        upper *= deviations
        pivot_roots = np.diagonal(upper).copy()
        upper /= pivot_roots[:, None]
        pivots = np.empty_like(diagonal)
        pivots[rising] = pivot_roots**2
        return cls(rising[::-1].copy(), pivots, np.ascontiguousarray(upper[::-1, ::-1]))

    def rescaled(self, factors: Array) -> "Gptq":
        """Return the solution for weights whose rows are multiplied by `factors`, [rows]."""
        spread = self.spread
        if spread.size:
            ordered_factors = factors[self.order]
            spread = spread * ordered_factors[:, None] / ordered_factors
        return Gptq(self.order, self.pivots / factors / factors, spread)

    def round(self, weights: Array, rounder: Rounder) -> None:
        """Hand every row to `rounder`, in order and a chunk at a time.

        Args:
            weights: [rows, columns]. They are not changed.
            rounder: Chooses each row's codes, and stores them.
        """
        errors = weights[self.order]
        if not self.spread.size:
            rounder(self.order, errors.copy(), errors, self.spread)
            return
        for batch_start in range(0, len(weights), _BATCH_ROWS):
            batch = slice(batch_start, min(batch_start + _BATCH_ROWS, len(weights)))
            batch_targets = errors[batch] + self.spread[batch, :batch_start] @ errors[:batch_start]
            for chunk_start in range(batch.start, batch.stop, _CHUNK_ROWS):
                chunk = slice(chunk_start, chunk_start + _CHUNK_ROWS)
                rounded = slice(batch_start, chunk_start)
                correction = self.spread[chunk, rounded] @ errors[rounded]
                offset = chunk_start - batch_start
                targets = batch_targets[offset : offset + _CHUNK_ROWS] + correction
                spread = np.ascontiguousarray(self.spread[chunk, chunk])
                rounder(self.order[chunk], targets, errors[chunk], spread)
