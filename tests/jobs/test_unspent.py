"""A search that leaves nearly all of its budget unspent says first what stopped it."""

import pytest
from graphs import Net, mlp

import bitwright
from bitwright import tuning
from bitwright.recipes.catalog import FLOAT

pytestmark = [
    pytest.mark.filterwarnings("ignore::bitwright.BitwrightWarning"),
    pytest.mark.usefixtures("no_benchmark"),
]


def quantized(net, budget, samples=96, metric="error", **options):
    return bitwright.quantize(
        net.model(), net.data(samples), budget, metric=metric, effort="quick", **options
    )


@pytest.mark.parametrize(
    ("budget", "options", "cause", "words"),
    [
        (90, {"prefer": "speed"}, "smallest", "no plan on offer is clearly smaller"),
        (20, {"samples": 24, "metric": "accuracy"}, "bound", "More data gives a smaller file"),
        (90, {"config": "conservative"}, "config", "the config ranks plans"),
    ],
)
def test_the_summary_leads_with_the_cause(budget, options, cause, words):
    result = quantized(mlp(), budget, **options)
    assert result.report["accuracy"]["stopped_by"] == cause
    assert str(result).startswith("Stopped")
    assert words in str(result).splitlines()[0]


def test_a_budget_that_is_put_to_use_needs_no_excuse():
    result = quantized(mlp(), 5)
    assert result.report["accuracy"]["stopped_by"] is None
    assert str(result).startswith("Drop")


def mostly_without_integer_kernels():
    """A product, and a GRU's weights, which can only be widened at load."""
    net = Net()
    x = net.op("Transpose", net.linear(net.input("x", "N", 4, 256), 256, 256, name="product"), perm=[1, 0, 2])
    weights = (net.random(1, 384, rows, scale=rows**-0.5) for rows in (256, 128))
    states = net.op("GRU", x, *weights, hidden_size=128)
    return net.output(net.op("Transpose", states, perm=[2, 0, 1, 3]), "N", 4, 1, 128)


def test_a_large_model_stays_larger_rather_than_grow_heavier_and_says_so(monkeypatch):
    free = quantized(mostly_without_integer_kernels(), 5)
    monkeypatch.setattr(tuning, "HELD_TO_FLOAT_BYTES", 1000)
    held = quantized(mostly_without_integer_kernels(), 5)
    assert str(FLOAT) in held.plan.layers.values()
    assert str(FLOAT) not in free.plan.layers.values()
    assert (free.report["accuracy"]["held_to_float"], held.report["accuracy"]["held_to_float"]) == (
        False,
        True,
    )
    assert "heavier or slower than the float model. --prefer size" in str(held)
