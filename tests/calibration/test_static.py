"""The fixed range of an activation, judged on values that calibration did not see."""

import numpy as np
import pytest

from bitwright.calibration.activations import Sample
from bitwright.calibration.static import Activation


def calibrated_on(rows):
    sample = Sample(rows.min(axis=0), rows.max(axis=0), rows, np.array(len(rows)))
    return Activation.of(sample).params


def share_lost(params, rows):
    restored = params.dequantize(params.quantize(rows))
    return np.square(restored - rows).sum() / np.square(rows).sum()


def normal(seed):
    return np.random.default_rng(seed).standard_normal((1024, 256), np.float32)


def seldom_firing(seed):
    """The output of a Relu that is 0 for 99 values in 100."""
    return np.maximum(normal(seed) - 2.33, 0)


@pytest.mark.parametrize("strength", [1, 2])
def test_neurons_that_seldom_fire_may_fire_harder_on_new_data(strength):
    params = calibrated_on(seldom_firing(0))
    assert share_lost(params, strength * seldom_firing(1)) < 5e-4


def test_a_dense_tensor_spends_its_codes_on_the_values_that_were_seen():
    rows = normal(0)
    assert calibrated_on(rows).max < 1.1 * rows.max()


def test_a_range_that_rounds_coarsely_already_is_not_widened():
    rows = normal(0)
    rows[0, 0] = 20
    assert calibrated_on(rows).max < 1.1 * rows.max()


def test_a_neuron_that_fired_only_outside_the_kept_rows_gets_a_finite_range():
    rows = np.zeros((8, 2), np.float32)
    sample = Sample(np.zeros(2), np.array([0.0, 5.0]), rows, np.array(10_000))
    assert 5 <= Activation.of(sample).params.max < 6
