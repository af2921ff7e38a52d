"""Whether an edited float model still computes the same."""

import math

import numpy as np

from bitwright.records import Array, Tensors


def _differs_by_a_few_entries(wanted: Array, found: Array, tolerance: float) -> bool:
    """Whether these are one list of the values over a threshold, but for a few that stood right at it."""
    if wanted.ndim != found.ndim or np.count_nonzero(np.subtract(wanted.shape, found.shape)) != 1:
        return False
    if abs(found.size - wanted.size) > tolerance * wanted.size:
        return False
    before = float(np.linalg.norm(wanted.astype(np.float64)))
    after = float(np.linalg.norm(found.astype(np.float64)))
    return abs(after - before) <= tolerance * before


def disagreement(expected: Tensors, found: Tensors, half: bool) -> str | None:
    """How the worst output changed, if that is more than reordering float arithmetic may cause."""
    tolerance = 3e-2 if half else 2e-3  # set by hand, far over each precision's own rounding
    worst = (0.0, "")
    for name, wanted in expected.items():
        if wanted.dtype.kind in "fV" and wanted.size:
            if _differs_by_a_few_entries(wanted, found[name], tolerance):
                continue
            if wanted.shape != found[name].shape:
                return f"The output {name!r} changed its shape"
            finite = np.isfinite(wanted)
            want, got = wanted[finite].astype(np.float64), found[name][finite].astype(np.float64)
            error = float(np.linalg.norm(got - want) / max(float(np.linalg.norm(want)), 1e-30))
            worst = max(worst, (error if math.isfinite(error) else math.inf, name))
    return f"The output {worst[1]!r} changed by {worst[0]:.1%}" if worst[0] > tolerance else None
