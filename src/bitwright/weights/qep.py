"""Quantization error propagation (Arai and Ichikawa 2025): weights that make up for errors in their input."""

import numpy as np
from scipy.linalg import lapack

from bitwright import tuning
from bitwright.records import Array

# Added to each input's norm, as a share of the median, so that rare inputs change little. Set by hand.
_NORM_FLOOR = 0.05


def compensated(weights: Array, wanted: Array, given: Array) -> Array:
    """Move weights so that their product with disturbed inputs comes nearer to the float model's.

    It is a ridge regression. The fewer samples there are for each row of weights, the less is changed.

    Args:
        weights: [rows, columns].
        wanted: [samples, rows]: the layer's inputs in the float model.
        given: [samples, rows]: its inputs when the layers before it are quantized.

    Returns:
        [rows, columns]. `weights` itself if the inputs are all zero or not finite, or there is no solution.
    """
    norms = np.sqrt(np.einsum("ij,ij->j", given, given))
    if not norms.any() or not np.isfinite(norms).all():
        return weights
    norms += np.float32(_NORM_FLOOR) * np.median(norms[norms > 0])
    normalized = given / norms
    hessian = normalized.T @ normalized
    hessian[np.diag_indices_from(hessian)] += tuning.REFIT_RIDGE + len(weights) / len(given)
    right_side = normalized.T @ ((wanted - given) @ weights)
    _, change, failed = lapack.sposv(hessian.T, right_side, overwrite_a=True)
    del right_side  # it is as large as the weights
    if failed:
        return weights
    return np.asarray(weights + np.float32(tuning.REFIT_STRENGTH) * change / norms[:, None])
