"""The mean average precision that a detector can be expected to lose, where there are no labels.

Each of the float model's boxes is taken to be a real object with the chance that its score stands for. A box
of the candidate has the chance of the float box that it matches, and none if it is new. So a doubtful box
that comes or goes costs little, a sure one costs much, and so does ranking the one over the other.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bitwright.metrics.arrays import Floats
from bitwright.metrics.detection.boxes import SAME_OBJECT, Boxes, overlaps
from bitwright.records import Array

# A class counts in full from so many objects on, and by their number below that. Otherwise one doubtful box
# of a class that is hardly there would weigh as much as a whole class. By hand.
_WHOLE_CLASS = 10


class Ranking(NamedTuple):
    """A model's boxes in one or more images. Each field is [boxes]."""

    scores: Floats
    classes: Array
    chances: Floats  # that each is a real object


class Rankings(NamedTuple):
    in_float: Ranking
    in_candidate: Ranking


def rank(in_float: Boxes, chances: Floats, in_candidate: Boxes) -> Rankings:
    """Give each of the candidate's boxes in turn the chance of the surest float box left that it matches."""
    same_class = in_candidate.classes[:, None] == in_float.classes
    matches = same_class & (overlaps(in_candidate.corners, in_float.corners) >= SAME_OBJECT)
    inherited = np.zeros(len(in_candidate.scores))
    unclaimed = chances.copy()
    for row in np.flatnonzero(matches.any(axis=1)):
        offered = matches[row] * unclaimed
        surest = offered.argmax()
        inherited[row] = offered[surest]
        unclaimed[surest] -= offered[surest]
    return Rankings(
        Ranking(in_float.scores, in_float.classes, chances),
        Ranking(in_candidate.scores, in_candidate.classes, inherited),
    )


def expected_share_lost(images: Sequence[Rankings]) -> float:
    """Compute the share of the float model's expected mAP that the candidate loses. NaN without any box."""
    in_float = _surest_first([image.in_float for image in images])
    in_candidate = _surest_first([image.in_candidate for image in images])
    before = 0.0
    after = 0.0
    for class_number in np.unique(in_float.classes):
        chances = in_float.chances[in_float.classes == class_number]
        weight = 1 / max(chances.sum(), _WHOLE_CLASS)
        before += weight * _summed_precision(chances)
        after += weight * _summed_precision(in_candidate.chances[in_candidate.classes == class_number])
    return 1 - after / before if before else np.nan


def _surest_first(rankings: Sequence[Ranking]) -> Ranking:
    joined = Ranking._make(map(np.concatenate, zip(*rankings, strict=True)))
    order = np.argsort(-joined.scores, kind="stable")
    return Ranking._make(field[order] for field in joined)


def _summed_precision(chances: Floats) -> float:
    """Add up the precision to expect at each real object, given the boxes' chances in their ranks' order."""
    real_ones_before = chances.cumsum() - chances
    precision_if_real = (real_ones_before + 1) / np.arange(1, len(chances) + 1)
    return float(chances @ precision_if_real)
