import numpy as np
import pytest

from bitwright.weights.smoothing import Consumer, choose_factors


def factors_for(x, weights, tokens):
    low, high, channel = x.min(axis=0), x.max(axis=0), np.arange(x.shape[1])[:, None]
    consumer = Consumer(weights, channel, low, high, x, per_token=False, tokens=tokens)
    return choose_factors([consumer], np.maximum(high, -low), 10**6, worth=1)


@pytest.mark.parametrize(("firing", "amplified"), [(1.0, True), (0.004, False)])
def test_small_channels_are_amplified_unless_they_seldom_fire(firing, amplified):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((4000, 64)) * (rng.random((4000, 64)) < firing) * np.geomspace(0.05, 20, 64)
    factors = factors_for(x, rng.choice([-1.0, 1.0], (64, 32)), tokens=True)
    assert factors[-4:].min() > 1.5, "large channels are scaled down either way"
    assert (factors.min() < 0.9) == amplified
