"""Inputs and outputs that are not plain floats of a fixed shape: defaults, NaN, bytes and lists."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from graphs import Net, mlp, relative, run, session
from onnx import TensorProto, helper

import bitwright
from bitwright import InputError
from bitwright.graph import serialized
from bitwright.graph.analysis.signature import signature_of
from bitwright.graph.passes.defaults import optional_inputs

pytestmark = pytest.mark.filterwarnings("ignore:The result is slower")


def quantized(net, data=None):
    result = bitwright.quantize(net.model(), data or net.data(), effort="quick")
    onnx.checker.check_model(result.model)
    assert result.report["size"]["smaller"] > 2.5
    return result


def signature(net):
    return signature_of(net.model(), Path("model.onnx"))


def with_defaults():
    """A gain, and a style that is first read after the model's first slice."""
    net = Net()
    x = net.input("x", "N", 64)
    samples = net.data()
    gain = net.weight(np.ones(1, np.float32), net.input("gain", 1))
    style = net.weight(np.zeros((1, 64), np.float32), net.input("style", 1, 64))
    x = net.op("Mul", net.linear(x, 64, 64), gain)
    for _ in range(9):
        x = net.norm(net.op("Add", x, net.linear(x, 64, 64)), 64)
    styled = net.op("Add", x, net.linear(net.op("Relu", net.linear(style, 64, 64)), 64, 64))
    return net.output(net.linear(net.op("Mul", styled, gain), 64, 64), "N", 64), samples


def test_an_input_with_a_default_stays_an_input():
    net, samples = with_defaults()
    result = quantized(net, samples)
    assert [value.name for value in result.model.graph.input] == ["x", "gain", "style"]
    overrides = {"gain": np.float32([3]), "style": net.random(1, 64)}
    for feed in (samples, samples | overrides):
        assert relative(run(result.model, feed), run(net.model(), feed)) < 0.075


def test_the_data_may_override_a_default():
    net = Net()
    x = net.input("x", "N", 64)
    samples = net.data() | {"gain": np.array(8, np.float32), "shift": net.random(96, 64)}
    gain = net.weight(1.0, net.input("gain"))
    shift = net.weight(np.zeros((1, 64), np.float32), net.input("shift", "N", 64))
    x = net.op("Add", net.op("Mul", x, gain), shift)
    net.output(net.linear(net.op("Relu", net.linear(x, 64, 128)), 128, 64), "N", 64)
    result = quantized(net, samples)
    assert relative(run(result.model, samples), run(net.model(), samples)) < 0.05
    assert result.report["layers"][1]["activations"]["extremes"][1] > 16


def test_weights_that_an_exporter_listed_are_not_inputs():
    net = mlp()
    samples = net.data()
    for tensor in net.weights[:-2]:  # as if an optimizer had made the last layer anew
        net.input(tensor.name, *tensor.dims)
    assert optional_inputs(serialized.view(net.model())) == []
    net.weight(np.zeros(0, np.float32), net.input("extra", "count"))
    assert [value.name for value in quantized(net, samples).model.graph.input] == ["x", "extra"]


GUARDS = {
    "IsNaN": lambda net, x: net.op("Where", net.op("IsNaN", net.op("Mul", x, 2.0)), 0.0, x),
    "Equal": lambda net, x: net.op("Where", net.op("Equal", x, x), x, 0.0),
    "Imputer": lambda net, x: net.op(
        "Imputer", x, imputed_value_floats=[0.5], replaced_value_float=np.nan, domain="ai.onnx.ml"
    ),
}


@pytest.mark.parametrize("guard", GUARDS.values(), ids=GUARDS)
def test_nan_that_the_graph_expects_is_data(guard):
    net = Net()
    net.output(net.linear(guard(net, net.input("x", "N", 128)), 128, 96), "N", 96)
    gaps = {"x": np.where(net.rng.random((96, 128)) < 0.2, np.nan, net.random(96, 128))}
    result = quantized(net, gaps)
    assert result.report["data"]["skipped"] == 0
    assert relative(run(result.model, gaps), run(net.model(), gaps)) < 0.075
    with pytest.raises(InputError, match="not finite"):
        quantized(net, {"x": np.nan_to_num(gaps["x"], nan=np.inf)})


def test_a_guard_behind_a_product_expects_nothing_of_the_input():
    net = Net()
    net.output(GUARDS["IsNaN"](net, net.linear(net.input("x", "N", 8), 8, 8)), "N", 8)
    assert not signature(net).inputs[0].takes_nan


def test_a_guard_inside_a_function():
    inner = Net(prefix="inner")
    flags = inner.op("IsNaN", "given")
    net = Net()
    net.output(net.op("Gaps", net.input("x", "N", 8), domain="own"), "N", 8, dtype=bool)
    model = net.model()
    model.functions.append(helper.make_function("own", "Gaps", ["given"], [flags], inner.nodes, []))
    assert signature_of(model, Path("model.onnx")).inputs[0].takes_nan


def test_a_float_cast_to_bytes_is_a_measure():
    net = Net()
    levels = net.op("Add", net.op("Mul", net.linear(net.input("x", "N", 128), 128, 96), 40.0), 128.0)
    pixels = net.op("Cast", net.op("Clip", levels, 0.0, 255.0), to=TensorProto.UINT8)
    net.output(net.op("Reshape", pixels, np.array([-1, 8, 12])), "N", 8, 12, dtype=np.uint8)
    result = quantized(net)
    fresh = net.data(500)
    wanted, found = (run(model, fresh).astype(float) for model in (net.model(), result.model))
    error = 100 * np.sqrt(np.mean((found - wanted) ** 2)) / wanted.std()
    assert result.report["accuracy"]["details"]["error:y"] == pytest.approx(error, rel=0.2)


@pytest.mark.parametrize(
    "labels",
    [
        lambda net, x: net.op("ArgMax", x, axis=1),
        lambda net, x: net.op("Mul", net.op("Cast", net.op("Greater", x, 0.0), to=TensorProto.FLOAT), 255.0),
        lambda net, x: net.op("ReduceSum", net.op("Mul", net.op("Round", x), net.random(8))),
    ],
)
def test_a_decision_cast_to_bytes_is_not(labels):
    net = Net()
    scores = net.linear(net.input("x", "N", 8), 8, 8)
    net.output(net.op("Cast", labels(net, scores), to=TensorProto.UINT8), dtype=np.uint8)
    assert not signature(net).outputs[0].rounded


def test_a_list_of_the_weights_over_zero():
    net = Net()
    scores = net.op("Sub", net.linear(net.input("x", "N", 128), 128, 256), 1.0)
    weights = net.op("Reshape", scores, np.array([-1]))
    kept = net.op("Greater", weights, 0.0)
    places = net.op("NonZero", kept)
    net.output(net.op("Reshape", places, net.op("Shape", net.op("Compress", weights, kept))), "K", dtype=int)
    net.output(net.op("Compress", weights, kept), "K", name="weights")
    result = quantized(net)
    fresh = net.data(500)
    dense = np.zeros((2, 500 * 256))
    for vector, model in zip(dense, (net.model(), result.model), strict=True):
        places, weights = session(model).run(None, fresh)
        vector[places] = weights
    assert result.report["accuracy"]["drop"] == pytest.approx(100 * relative(dense[1], dense[0]), rel=0.2)


def test_picking_by_an_input_or_scattering_back_makes_no_list():
    net = Net()
    scores = net.linear(net.input("x", "N", 8), 8, 8)
    net.output(net.op("Compress", scores, net.input("mask", "N", dtype=bool), axis=0), name="masked")
    places = net.op("Transpose", net.op("NonZero", net.op("Relu", scores)))
    net.output(net.op("ScatterND", scores, places, net.op("GatherND", scores, places)), name="routed")
    assert [spec.selected for spec in signature(net).outputs] == [False, False]


@pytest.mark.parametrize(("skip", "budget"), [(True, 5), (False, 15)])
def test_a_near_copy_keeps_its_residual(skip, budget):
    net = Net()
    basis = np.linalg.qr(net.random(128, 8))[0].T
    projection = basis.T @ basis

    def noisy(count):
        return {"x": net.random(count, 8, scale=4) @ basis + net.random(count, 128, scale=0.04)}

    x = net.input("x", "N", 128)
    y = net.op("MatMul", x, projection)
    net.output(net.op("Add", x, net.op("Mul", y, 0.02)) if skip else y, "N", 128)
    result = bitwright.quantize(net.model(), noisy(400), effort="quick")
    criterion = result.report["accuracy"]["judges"][1]
    assert (criterion["metric"], criterion["budget"]) == ("residual", budget)
    fresh = noisy(500)
    differences = [run(model, fresh) - fresh["x"] for model in (result.model, net.model())]
    assert 100 * relative(*differences) < 1.1 * budget
