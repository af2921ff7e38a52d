"""Spreads an outlier over its neighbours with a Hadamard matrix (QuaRot, Ashkboos et al. 2024)."""

import numpy as np

from bitwright.records import Array

BLOCK = 32
"""The channels that are mixed. On SmolLM2's activations, 64 leaves a fifth less error, for twice the work."""

# Its rows have equal sums, so a common offset stays spread out too.
_HADAMARD_4 = (1 - 2 * np.eye(4)) / 2
_HADAMARD_8 = np.kron(_HADAMARD_4, [[1, 1], [1, -1]]) / 2**0.5
FACTORS = (_HADAMARD_4.astype(np.float32), _HADAMARD_8.astype(np.float32))
"""[4, 4] and [8, 8]. The rotation is their Kronecker product. It is symmetric, and its own inverse."""
_ROTATION = np.kron(*FACTORS)


def rotate(activations: Array) -> Array:
    """Rotate each `BLOCK` channels of [..., channels]. Doing it twice gives the same values again."""
    blocks = activations.reshape(-1, BLOCK)
    return np.asarray(blocks @ _ROTATION).reshape(activations.shape)


def rotate_rows(weights: Array) -> Array:
    """Return the weights, [rows, columns], that give the same product from a rotated input."""
    blocks = weights.reshape(-1, BLOCK, weights.shape[1])
    return np.asarray(_ROTATION @ blocks).reshape(weights.shape)


def rotate_hessian(hessian: Array) -> Array:
    """Return the Hessian of the rotated input. Both are [rows, rows], or both only the diagonal, [rows]."""
    if hessian.ndim == 1:
        block_means = hessian.reshape(-1, BLOCK).mean(axis=1)
        return np.repeat(block_means, BLOCK)
    return rotate_rows(rotate(hessian))
