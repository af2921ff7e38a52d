"""Weights that are fitted to a whole plan."""

from dataclasses import replace

import numpy as np
import pytest
from graphs import deep, error, kernels, replay, resnet

from bitwright.records.settings import EFFORTS
from bitwright.weights.qep import compensated

pytestmark = pytest.mark.usefixtures("no_benchmark")


def test_weights_move_halfway_to_the_least_squares_fit():
    rng = np.random.default_rng(0)
    wanted, weights = rng.standard_normal((20_000, 24), np.float32), rng.standard_normal((24, 8), np.float32)
    given = wanted @ (np.eye(24, dtype=np.float32) + rng.standard_normal((24, 24), np.float32) / 40)
    best = np.linalg.lstsq(given, wanted @ weights)[0]
    moved = compensated(weights, wanted, given) - weights
    assert np.linalg.norm(moved - (best - weights) / 2) < 0.1 * np.linalg.norm(moved)
    np.testing.assert_array_equal(compensated(weights, wanted, wanted), weights)
    np.testing.assert_array_equal(compensated(weights, wanted, 0 * given), weights)


@pytest.mark.parametrize("make", [deep, resnet])
def test_the_same_recipes_lose_less(make, monkeypatch):
    net = make()
    data = net.data(256)
    fitted = replay(net, "3bit-static", data, effort="thorough").model
    monkeypatch.setitem(EFFORTS, "thorough", replace(EFFORTS["thorough"], refit=0))
    alone = replay(net, "3bit-static", data, effort="thorough").model
    assert kernels(fitted) == kernels(alone)
    assert error(net.model(), fitted, fresh := net.data(256)) < 0.98 * error(net.model(), alone, fresh)
