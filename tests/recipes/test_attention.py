"""Attention's own products on the int8 kernel."""

import numpy as np
import pytest
from graphs import Net, error, kernels, relative, run

import bitwright
from bitwright.report.html import render_html

BOTH = dict.fromkeys(("scores", "context"), "8bit-attention")


def attention(tokens, width=128, dtype=np.float32, mask=None):
    net = Net(dtype=dtype)
    x, heads = net.input("x", "N", tokens, width), np.array([0, 0, 2, width // 2])
    q, k, v = (
        net.op("Transpose", net.op("Reshape", net.linear(x, width, width), heads), perm=order)
        for order in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
    )
    scores = net.op("Div", net.op("MatMul", q, k, name="scores"), 6.0)
    shares = net.op("Softmax", scores if mask is None else net.op("Add", scores, mask))
    mixed = net.op("Transpose", net.op("MatMul", shares, v, name="context"), perm=[0, 2, 1, 3])
    return net.output(net.op("Add", x, net.op("Reshape", mixed, np.array([0, 0, width]))), "N", tokens, width)


def quantize(net, *arguments, **options):
    return bitwright.quantize(net.model(), net.data(16), *arguments, metric="error", **options)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_plan_puts_both_on_the_kernel(dtype):
    net = attention(16, dtype=dtype)
    result, inputs = quantize(net, 5, plan=bitwright.Plan(BOTH)), net.data(4)
    ran = kernels(result.model)
    assert (ran["MatMulIntegerToFloat"], ran["Div"]) == (2, 0)
    assert 1e-3 < error(net.model(), result.model, inputs) < 0.02
    assert relative(run(result.model, {"x": inputs["x"][:1]}), run(result.model, inputs)[:1]) < 1e-3


def test_the_search_picks_it_for_long_sequences():
    result = quantize(attention(1024), 5, prefer="speed", tune_for="vnni", effort="quick")
    assert result.plan.layers["scores"] == "8bit-attention"
    row = next(row for row in result.report["layers"] if row["name"] == "scores")
    assert row["bytes_before"] == 0 < row["sensitivity"]
    assert "long enough" in render_html(result.report)


def test_short_sequences_are_not_offered_it():
    assert not quantize(attention(16), 5, prefer="speed", tune_for="vnni").plan.layers.keys() & BOTH


def test_a_product_has_no_weights_to_store():
    with pytest.raises(bitwright.InputError, match="Use one of: float, float16, 8bit-attention"):
        quantize(attention(16), plan=bitwright.Plan({"scores": "4bit-static"}))


@pytest.mark.parametrize(("diagonal", "floors"), [(1, 1), (14, 0)])
@pytest.mark.parametrize("low", [-np.inf, -3e38, -1e4])
def test_largely_masked_scores_get_a_floor_that_changes_no_output(diagonal, floors, low, no_benchmark):
    net = attention(16, mask=np.triu(np.full((16, 16), low, np.float32), diagonal))
    model = quantize(net, 1, plan=bitwright.Plan({})).model
    large = {"x": 10 * net.data(3)["x"]}
    assert kernels(model)["ReduceMax"] == floors
    assert relative(run(model, large), run(net.model(), large)) < 1e-4
