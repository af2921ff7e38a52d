"""Keeps Newton's steps from growing without bound.

A step is a leaf's gradient over its hessian. Where the hessian is near 0, as with a rare class, the step
lands far beyond the loss's minimum. The hessian is smaller still there, so the next step is longer.
"""

import math
from collections.abc import Callable

import numpy as np

from bitwright.boost.arrays import Array
from bitwright.boost.settings import Settings

# The objectives whose scores are log odds or log means.
_LOGARITHMIC = ("binary", "multiclass", "lambdarank", "poisson", "tweedie")
# Their longest step. A step of d changes the hessian by a factor of about exp(d) at most, so Newton's
# estimate holds up to about 1. Half of that did better on the `rare` benchmark, and no worse on `accuracy`.
_LOGARITHMIC_STEP = 0.5
# The share of a step at which its slope is tested. Set by hand: a whole Newton step may end on the minimum
# itself, where the slope's sign is noise.
_TESTED_SHARE = 0.99
_MOST_HALVINGS = 200  # from the largest float32 to nothing


def largest_step(settings: Settings) -> float:
    """Return the most that one tree may add to a score, after the learning rate. It may be infinite."""
    if settings.max_delta_step == 0:
        return math.inf
    if settings.max_delta_step is not None:
        return float(settings.learning_rate * settings.max_delta_step)
    if settings.objective in _LOGARITHMIC:
        return max(_LOGARITHMIC_STEP, settings.learning_rate)
    return math.inf


def needs_backtracking(settings: Settings) -> bool:
    """Return whether a user's objective has no cap on its steps, since its scores may be of any scale."""
    return settings.max_delta_step is None and settings.objective not in _LOGARITHMIC


def backtrack(steps: Array, slopes_after: Callable[[Array], Array]) -> Array:
    """Halve each leaf's step until it stops short of that leaf's minimum.

    Args:
        steps: (leaf) Newton's steps.
        slopes_after: From (leaf) steps to each leaf's sum of gradients once they are taken.

    Returns:
        (leaf) steps. No step is cut to under half the median of the sound ones: where a loss couples rows, as
        Cox's does, the other leaves' steps can turn a short step's slope however short it is.
    """
    for _ in range(_MOST_HALVINGS):
        is_downhill = slopes_after(_TESTED_SHARE * steps) * steps < 0
        harmless_length = np.median(np.abs(steps[is_downhill])) if is_downhill.any() else 0.0
        is_too_long = ~is_downhill & (np.abs(steps) > harmless_length)
        if not is_too_long.any():
            break
        steps = np.where(is_too_long, steps / 2, steps)
    return steps
