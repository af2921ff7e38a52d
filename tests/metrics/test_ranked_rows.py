"""Rows that a TopK picked are matched before the error metric compares them."""

import numpy as np
import pytest
from graphs import Net
from scoring import Case

import bitwright

RNG = np.random.default_rng(0)
ROWS = np.concatenate([RNG.normal(size=(32, 200, 4)), RNG.exponential(size=(32, 200, 1))], -1)


def best(rows, layout):
    order = np.argsort(-rows[..., 4], axis=1)[:, :40]
    return layout(np.take_along_axis(rows, order[..., None], 1))


def case_of(layout):
    outputs = best(ROWS, layout)
    return Case("error", outputs, ranked=set(outputs))


def joined(rows):
    return {"rows": rows}


def apart(rows):
    return {"points": rows[..., :4], "scores": rows[..., 4]}


@pytest.mark.parametrize("layout", [joined, apart])
@pytest.mark.parametrize("noise", [0, 0.01, 0.04, 0.1])
def test_the_error_is_the_noise_and_not_the_swaps(layout, noise):
    found = best(ROWS + np.random.default_rng(1).normal(0, noise, ROWS.shape), layout)
    assert case_of(layout).score(found).drop == pytest.approx(100 * noise, rel=0.35)
    if noise:
        assert Case("error", best(ROWS, layout)).score(found).drop > 300 * noise, "place by place"


@pytest.mark.parametrize("layout", [joined, apart])
def test_wrong_rows_are_not_excused(layout):
    rng = np.random.default_rng(1)
    noisy = ROWS + rng.normal(0, 0.02, ROWS.shape)
    elsewhere = np.concatenate([rng.normal(size=(32, 200, 4)), noisy[..., 4:]], -1)
    assert case_of(layout).score(best(elsewhere, layout)).drop > 30
    noisy[np.arange(32), ROWS[..., 4].argmax(1), 4] = 0
    assert case_of(layout).score(best(noisy, layout)).drop > 15, "each sample lost its best row"
    assert case_of(layout).score(best(ROWS * np.nan, layout)).failure


def test_the_order_of_a_classifiers_best_classes_still_counts():
    classes = np.argsort(-ROWS[..., 4], axis=1)[:, :5]
    outputs = {"scores": np.take_along_axis(ROWS[..., 4], classes, 1), "classes": classes}
    swapped = outputs | {"classes": classes[:, ::-1]}
    assert Case("error", outputs, ranked=set(outputs)).score(swapped).drop == pytest.approx(80)


@pytest.mark.filterwarnings("ignore::bitwright.BitwrightWarning")
def test_a_model_that_ends_in_top_k_shrinks():
    net = Net()
    hidden = net.op("Relu", net.linear(net.input("x", "N", 100, 96), 96, 256))
    rows = net.linear(net.op("Relu", net.linear(hidden, 256, 128)), 128, 5)
    scores = net.op("Slice", rows, [4], [5], [2])
    _, order = net.op("TopK", scores, [30], axis=1, outputs=2)
    net.output(net.op("GatherElements", rows, net.op("Tile", order, [1, 1, 5]), axis=1), "N", 30, 5)
    result = bitwright.quantize(net.model(), net.data(), metric="error", effort="quick")
    assert result.report["size"]["smaller"] > 3
