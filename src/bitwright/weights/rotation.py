"""Spreads an outlier over its neighbours with a Hadamard matrix (QuaRot, Ashkboos et al. 2024)."""

import numpy as np

from bitwright.records import Array

BLOCK = 32  # on SmolLM2's activations, 64 leaves a fifth less error, for twice the work
_FOUR = (1 - 2 * np.eye(4)) / 2  # its rows have equal sums, so a common offset stays spread out too
FACTORS = tuple(x.astype(np.float32) for x in (_FOUR, np.kron(_FOUR, [[1, 1], [1, -1]]) / 2**0.5))
"""The matrix is their Kronecker product. It is symmetric, and its own inverse."""
_MATRIX = np.kron(*FACTORS)


def rotate(x: Array) -> Array:
    """[..., width], in blocks along the last axis. Doing it twice gives `x` again."""
    return np.asarray(x.reshape(-1, BLOCK) @ _MATRIX).reshape(x.shape)


def rotate_rows(weights: Array) -> Array:
    """[rows, columns] that give the same product from a rotated input."""
    return np.asarray(_MATRIX @ weights.reshape(-1, BLOCK, weights.shape[1])).reshape(weights.shape)


def rotate_hessian(hessian: Array) -> Array:
    """That of the rotated input: [rows, rows], or only the diagonal."""
    if hessian.ndim == 1:
        return np.repeat(hessian.reshape(-1, BLOCK).mean(axis=1), BLOCK)
    return rotate_rows(rotate(hessian))
