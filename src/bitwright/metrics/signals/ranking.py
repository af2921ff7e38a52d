"""Lines up the rows that a TopK picked, since rows of near-equal scores swap places between two models."""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from bitwright.metrics.evidence import Evidence
from bitwright.records import Array, Tensors

_LEAST_MEASURES = 3  # in a row. With fewer it is a score and its label, whose order is the answer
_MOST_ROWS = 1000  # of a sample. By hand: it bounds the time of matching
_SAME_ROW = 0.25  # by hand: rows that are further apart than half their spread are not one
_MOST_MEDIAN_GAPS = 25  # nor are those that are five times as far apart as most partners
# A row may slip out if it stood within so many deviations of the scores' moves from the last. Two rows move
# for that, so it is about three and a half deviations of their difference.
_SLIP_DEVIATIONS = 5


class Ranking:
    """Outputs of the shape [samples, rows, ...], whose rows are in the order of one column: their score."""

    def __init__(self, outputs: Sequence[str], score_column: int, deviations: Array) -> None:
        self.outputs = tuple(outputs)
        self._score_column = score_column
        self._deviations = deviations

    def lined_up(self, baseline: Tensors, outputs: Tensors) -> Tensors:
        """Return a candidate's outputs, with each row in the place of the float model's row that it matches.

        A row at the end of the list may also slip out for another of about its score. That is no error in
        anything but the score, so there the rest of the float model's row stands in.
        """
        expected = _table(baseline, self.outputs)
        found = _table(outputs, self.outputs)
        if found.shape != expected.shape or not np.isfinite(found).all() or not np.isfinite(expected).all():
            return outputs
        lined = np.stack([self._line_up(*sample) for sample in zip(expected, found, strict=True)])

        result = dict(outputs)
        start = 0
        for name in self.outputs:
            array = outputs[name]
            stop = start + array[0, 0].size
            result[name] = lined[..., start:stop].reshape(array.shape).astype(array.dtype)
            start = stop
        return result

    def _line_up(self, expected: Array, found: Array) -> Array:
        """Both are [rows, columns], of one sample."""
        distances = cdist(expected / self._deviations, found / self._deviations, "sqeuclidean")
        distances /= expected.shape[1]
        # Far rows cost alike, so that one without a partner does not pull the others from theirs.
        capped = np.minimum(distances, _SAME_ROW) + 1e-6 * distances
        places, partners = linear_sum_assignment(capped)
        lined = found[partners]
        gaps = distances[places, partners]
        is_matched = gaps <= min(_SAME_ROW, _MOST_MEDIAN_GAPS * np.median(gaps))
        if not is_matched.any():
            return np.asarray(lined)

        scores = expected[:, self._score_column]
        moves = lined[:, self._score_column] - scores
        reach = _SLIP_DEVIATIONS * np.sqrt(np.mean(moves[is_matched] ** 2))
        has_slipped = ~is_matched & (scores - scores[-1] <= reach)
        others = np.arange(expected.shape[1]) != self._score_column
        return np.where(has_slipped[:, None] & others, expected, lined)


def _table(outputs: Tensors, names: Sequence[str]) -> Array:
    """[samples, rows, columns]."""
    parts = [outputs[name].reshape(*outputs[name].shape[:2], -1) for name in names]
    return np.concatenate(parts, axis=-1, dtype=np.float64)


def find_ranking(names: Sequence[str], evidence: Evidence) -> Ranking | None:
    """Find those of the outputs that hold rows from one TopK, if there are any."""
    ranked = [name for name in names if evidence.spec(name).ranked and _has_rows(name, evidence)]
    if len({evidence.outputs[0][name].shape[1] for name in ranked}) != 1:
        return None
    seen = np.concatenate([_table(outputs, ranked) for outputs in evidence.outputs])
    if not np.isfinite(seen).all():
        return None
    is_measure = (seen != np.rint(seen)).any(axis=(0, 1))
    steps = np.diff(seen, axis=1)
    is_score = is_measure & (steps <= 0).all(axis=(0, 1)) & (steps < 0).any(axis=(0, 1))
    if is_measure.sum() < _LEAST_MEASURES or not is_score.any():
        return None
    deviations = seen.std(axis=(0, 1))
    return Ranking(ranked, int(is_score.argmax()), np.where(deviations > 0, deviations, 1))


def _has_rows(name: str, evidence: Evidence) -> bool:
    arrays = evidence.all_of(name)
    first = arrays[0]
    has_one_shape = all(array.shape[1:] == first.shape[1:] for array in arrays)
    is_numeric = first.dtype.kind in "iuf" and first.size > 0
    return is_numeric and has_one_shape and first.ndim >= 2 and 1 < first.shape[1] <= _MOST_ROWS
