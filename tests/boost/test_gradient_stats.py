import copy
import dataclasses
import pickle

import numpy as np
import pytest

from bitwright import GradientStats, InputError


def test_worked_example():
    stats = GradientStats(2, 1)
    assert stats.scales() == (1, 0.25)
    grad, hess = stats.quantize([-2, -1.5, 0.5, 1.2], [1, 0.375, 0.125, 0.6], rounding="nearest")
    assert grad.tolist() == [-2, -2, 0, 1]
    assert hess.tolist() == [4, 2, 0, 2]


def test_is_a_frozen_value():
    stats = GradientStats.collect([-3, 1], [0.5, 2])
    assert stats == GradientStats(3, 2) == pickle.loads(pickle.dumps(stats)) == copy.deepcopy(stats)
    assert repr(GradientStats()) == "GradientStats(max_abs_grad=0.0, max_hess=0.0)"
    assert stats.merge(GradientStats(1, 5), GradientStats.collect([], [])) == GradientStats(3, 5)
    with pytest.raises(dataclasses.FrozenInstanceError):
        stats.max_hess = 1


def test_zero_maxima_and_constant_hessians():
    assert GradientStats().scales(64) == (1, 1)
    stats = GradientStats(1, 0.3)
    assert stats.scales(8, constant_hessian=True) == (0.25, 0.3)
    assert stats.quantize([1, 0], [0.3, 0.3], 8, constant_hessian=True)[1].tolist() == [1, 1]


@pytest.mark.parametrize(
    "call",
    [
        lambda: GradientStats(np.nan, 1),
        lambda: GradientStats(1, np.inf),
        lambda: GradientStats(-1, 1),
        lambda: GradientStats("1", 1),
        lambda: GradientStats.collect([1, np.nan], [1, 1]),
        lambda: GradientStats.collect([1], [1, 1]),
        lambda: GradientStats.collect([1], [-1]),
        lambda: GradientStats(1, 1).quantize([np.inf], [1]),
        lambda: GradientStats(1, 1).quantize([1], [1], rounding="up"),
        lambda: GradientStats.pack([40000], [1]),
        *[lambda bins=bins: GradientStats().scales(bins) for bins in (0, 3, 66, 4.0)],
    ],
)
def test_bad_input_is_refused(call):
    with pytest.raises(InputError):
        call()


@pytest.mark.parametrize("size", [1e-60, 1.0, 1e60])
def test_stochastic_rounding_is_unbiased_and_independent(size):
    count, stats = 200_000, GradientStats(2 * size, size)
    grad, hess = stats.quantize(np.full(count, -0.3 * size), np.full(count, 0.4 * size), seed=1)
    assert (set(grad), set(hess)) == ({-1, 0}, {1, 2})
    assert grad.mean() == pytest.approx(-0.3, abs=0.005)
    assert hess.mean() == pytest.approx(1.6, abs=0.005)
    later = stats.quantize(np.full(count, -0.3 * size), np.zeros(count), seed=1, iteration=1)[0]
    for other in (hess, later, np.roll(grad, 1)):
        assert abs(np.corrcoef(grad, other)[0, 1]) < 0.01


@pytest.mark.parametrize("first", [0, 2**32 - 500])
def test_codes_depend_on_the_global_row_only(first):
    grad, hess = np.random.default_rng(0).random((2, 1001))
    stats = GradientStats.collect(grad, hess)
    whole = stats.quantize(grad, hess, seed=7, first_row=first)
    parts = [
        stats.quantize(grad[a:b], hess[a:b], seed=7, first_row=first + a) for a, b in [(0, 613), (613, 1001)]
    ]
    assert np.array_equal(whole, np.concatenate(parts, axis=1))


@pytest.mark.parametrize("bins", [2, 4, 64])
@pytest.mark.parametrize("sign", [-1, 1])
def test_a_word_holds_its_rows_at_the_extremes(bins, sign):
    rows = GradientStats.rows_per_word(bins)
    assert (rows, GradientStats.rows_per_word(bins, 64)) == (32767 // bins, (2**31 - 1) // bins)
    words = GradientStats.pack(np.full(rows, sign * bins // 2), np.full(rows, bins))
    assert GradientStats.unpack(words.sum(dtype=np.int32)) == (sign * rows * bins // 2, rows * bins)
