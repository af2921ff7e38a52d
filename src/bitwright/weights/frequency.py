"""How often each row of a vocabulary is read, and the width that it earns by that."""

import numpy as np

from bitwright.records import Array

WIDTHS = (8, 4, 3, 2)  # the last is the floor
_BANDS = 64
# Fitted on sentences, and checked on text of another kind: see benchmarks/ablations.py.
_BY_ORDER, _TEMPER = 0.25, 0.6


def frequencies(ids: Array, rows: int) -> Array:
    """[rows], with a mean of 1, from a sample of the `ids` that were read.

    Most rows are never seen. Good and Turing's rule gives them the share of the rows that were seen once,
    here in bands of neighbouring ids, since tokenizers number their tokens from the common to the rare. Part
    of that share goes by Zipf's law alone, for text of another kind. Rare words carry more of a text's
    meaning than their count says, so counts are tempered.
    """
    counts, band = (
        np.bincount(ids.astype(np.int64).ravel() % rows, minlength=rows),
        np.arange(rows) * _BANDS // rows,
    )
    once = np.convolve(np.bincount(band, counts == 1) + 0.25, (0.25, 0.5, 0.25), "same") / np.bincount(band)
    zipf = 1 / (np.arange(rows) + rows / 20)
    unseen = (1 - _BY_ORDER) * once[band] + _BY_ORDER * once.mean() * zipf / zipf.mean()
    found = (np.maximum(counts - 0.6, 0) + unseen) ** _TEMPER
    return np.asarray(found / found.mean(), np.float32)


def widths(frequency: Array, mean_bits: float) -> Array:
    """[rows]: the widths of that mean which leave the least error, as each bit quarters a row's."""
    choices = np.array(WIDTHS[::-1])
    # What a row gains for each bit of each step up. The best steps are taken until the bits are spent.
    gains = frequency[:, None] * (-np.diff(4.0**-choices) / np.diff(choices))
    row, step = np.unravel_index(np.argsort(-gains, axis=None, kind="stable"), gains.shape)
    taken = np.cumsum(np.diff(choices)[step]) <= (mean_bits - choices[0]) * len(frequency)
    return np.asarray(choices[np.bincount(row[taken], minlength=len(frequency))])
