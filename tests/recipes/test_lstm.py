"""An LSTM's two weights go on the int8 kernel together."""

import pytest
from graphs import Net, error, kernels, recurrent

import bitwright


def quantize(net, *arguments, **options):
    return bitwright.quantize(net.model(), net.data(), *arguments, metric="error", **options)


@pytest.mark.parametrize("inputs", [3, 16, 48], ids=["no layer", "one scale", "a scale for each gate"])
def test_the_search_picks_it_for_speed(inputs):
    net = recurrent(inputs=inputs, directions=1, hidden=128)
    result = quantize(net, 5, prefer="speed", stress=False)
    assert set(result.plan.layers.values()) == {"8bit-dynamic"}
    assert kernels(result.model)["DynamicQuantizeLSTM"] == 1
    assert error(net.model(), result.model, net.data(8)) < 0.03


def test_it_works_inside_a_branch():
    inner, net = recurrent(), Net(prefix="outer")
    net.inputs, inner.inputs, other = inner.inputs, [], Net(prefix="else")
    other.output(other.op("Unsqueeze", "x", [2]), "N", 12, 1, 48, name="same")
    taken = net.op("Greater", net.op("ReduceMax", "x", keepdims=0), 0.0)
    net.output(
        net.op("If", taken, then_branch=inner.graph(), else_branch=other.graph()),
        "N",
        12,
        "D",
        "H",
        name="out",
    )
    result = quantize(net, 5, prefer="speed", stress=False)
    assert set(result.plan.layers.values()) == {"8bit-dynamic"}
    assert error(net.model(), result.model, net.data(8)) < 0.03


def test_one_weight_cannot_have_it_alone():
    assert quantize(recurrent(), 5, prefer="speed", keep_float="r").plan.layers == {
        "w": "8bit-float",
        "r": "float",
    }
    with pytest.raises(bitwright.InputError, match="Give both one kernel"):
        quantize(recurrent(), plan=bitwright.Plan({"w": "8bit-dynamic", "r": "8bit-float"}))
