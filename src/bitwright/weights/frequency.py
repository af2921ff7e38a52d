"""How often each row of a vocabulary is read, and the width that it earns by that."""

import numpy as np

from bitwright.records import Array

WIDTHS = (8, 4, 3, 2)
"""The widths that a row can have. The last is the floor."""

# The bands of neighbouring ids, each of which has its own rate of unseen rows. Set by hand.
_BANDS = 64
# Added to each band's count of rows that were seen once, so that no band is ruled out. Set by hand.
_BAND_PRIOR = 0.25
# How each band's count is averaged with those of its neighbours. Set by hand.
_BAND_SMOOTHING = (0.25, 0.5, 0.25)
# Zipf's law is shifted by the number of rows over this, which flattens its head. Set by hand.
_ROWS_PER_ZIPF_SHIFT = 20
# Taken off the count of each row that was seen, as in absolute discounting. Set by hand.
_DISCOUNT = 0.6
# The part of the unseen rows' share that goes by Zipf's law. This and the next were fitted on sentences, and
# checked on text of another kind: see benchmarks/ablations.py.
_ZIPF_SHARE = 0.25
# The power that tempers counts.
_TEMPER = 0.6


def _expected_unseen_counts(counts: Array) -> Array:
    """Return [rows]: the count that each row deserves even if it was never seen."""
    rows = len(counts)
    ids = np.arange(rows)
    band_of_row = ids * _BANDS // rows
    seen_once = np.bincount(band_of_row, counts == 1) + _BAND_PRIOR
    band_rates = np.convolve(seen_once, _BAND_SMOOTHING, "same") / np.bincount(band_of_row)
    zipf = 1 / (ids + rows / _ROWS_PER_ZIPF_SHIFT)
    by_band = (1 - _ZIPF_SHARE) * band_rates[band_of_row]
    by_zipf = _ZIPF_SHARE * band_rates.mean() * zipf / zipf.mean()
    return np.asarray(by_band + by_zipf)


def frequencies(ids: Array, rows: int) -> Array:
    """Estimate how much each row of a vocabulary matters, from a sample of the rows that were read.

    Most rows are never seen. Good and Turing's rule gives them the share of the rows that were seen once,
    here in bands of neighbouring ids, since tokenizers number their tokens from the common to the rare. Part
    of that share goes by Zipf's law alone, for text of another kind. Rare words carry more of a text's
    meaning than their count says, so counts are tempered.

    Args:
        ids: The rows that were read, in any shape. Negative ids count from the end.
        rows: The size of the vocabulary.

    Returns:
        float32 [rows], with a mean of 1.
    """
    counts = np.bincount(ids.astype(np.int64).ravel() % rows, minlength=rows)
    smoothed = np.maximum(counts - _DISCOUNT, 0) + _expected_unseen_counts(counts)
    tempered = smoothed**_TEMPER
    return np.asarray(tempered / tempered.mean(), np.float32)


def widths(frequency: Array, mean_bits: float) -> Array:
    """Share out bits between rows so as to leave the least error, given that each bit quarters a row's.

    Args:
        frequency: [rows]: how much each row's error counts.
        mean_bits: The most that the mean width may be.

    Returns:
        [rows]: one of `WIDTHS` for each.
    """
    rows = len(frequency)
    rising_widths = np.array(WIDTHS[::-1])
    step_bits = np.diff(rising_widths)
    gain_per_bit = -np.diff(4.0**-rising_widths) / step_bits
    gains = frequency[:, None] * gain_per_bit  # [rows, steps]

    # Every row starts at the floor. The best steps up are taken until the bits are spent.
    best_first = np.argsort(-gains, axis=None, kind="stable")
    row, step = np.unravel_index(best_first, gains.shape)
    spare_bits = (mean_bits - rising_widths[0]) * rows
    is_taken = np.cumsum(step_bits[step]) <= spare_bits
    steps_taken = np.bincount(row[is_taken], minlength=rows)
    return np.asarray(rising_widths[steps_taken])
