"""Whether an edited float model still computes the same."""

import math

import numpy as np

from bitwright.records import Tensors


def disagreement(expected: Tensors, found: Tensors, half: bool) -> str | None:
    """How the worst output changed, if that is more than reordering float arithmetic may cause."""
    worst = (0.0, "")
    for name, wanted in expected.items():
        if wanted.dtype.kind in "fV" and wanted.size:
            if wanted.shape != found[name].shape:
                return f"The output {name!r} changed its shape"
            finite = np.isfinite(wanted)
            want, got = wanted[finite].astype(np.float64), found[name][finite].astype(np.float64)
            error = float(np.linalg.norm(got - want) / max(float(np.linalg.norm(want)), 1e-30))
            worst = max(worst, (error if math.isfinite(error) else math.inf, name))
    tolerance = 3e-2 if half else 2e-3  # set by hand, far over each precision's own rounding
    return f"The output {worst[1]!r} changed by {worst[0]:.1%}" if worst[0] > tolerance else None
