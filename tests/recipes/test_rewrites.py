"""What the runtime makes of a result: exact rewrites, and nothing left to unpack on each call."""

import numpy as np
import onnx
import pytest
from graphs import Net, deep, error, kernels, optimized, relative, replay, run

import bitwright
from bitwright import Plan, tuning
from bitwright.graph.passes import gates

pytestmark = pytest.mark.usefixtures("no_benchmark")


def rewritten(net):
    return bitwright.quantize(net.model(), net.data(), 1, metric="error", plan=Plan({})).model


def rows_multiplied(model, inputs):
    """By each MatMul, for one sample."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    products = [node.output[0] for node in model.graph.node if node.op_type == "MatMul"]
    del model.graph.output[:]
    found = []
    for name in products:
        model.graph.output.insert(0, onnx.ValueInfoProto(name=name))
        found.append(run(model, inputs).shape[1])
    return found


@pytest.mark.parametrize(
    ("row", "also", "wanted"), [(0, False, [9, 1, 1]), (-1, False, [9, 1, 1]), (0, True, [9, 9, 9])]
)
def test_only_the_rows_that_an_output_needs_are_computed(row, also, wanted):
    net = Net()
    x = net.op("Softmax", net.linear(net.input("x", "N", 9, 64), 64, 64), axis=1)  # which mixes the rows
    x = net.norm(net.op("Add", x, net.linear(net.op("Relu", net.linear(x, 64, 96)), 96, 64)), 64)
    net.output(net.op("Gather", x, np.array(row), axis=1), "N", 64)
    if also:
        net.output(x, "N", 9, 64, name="every_row")
    model, inputs = rewritten(net), net.data(3)
    assert rows_multiplied(model, inputs) == wanted
    assert relative(run(model, inputs), run(net.model(), inputs)) < 1e-5


@pytest.mark.parametrize(
    ("equation", "x", "weight", "y"),
    [
        ("btd,de->bte", (5, 64), (64, 96), (5, 96)),
        ("...d,hed->...he", (5, 64), (4, 24, 64), (5, 4, 24)),
        ("bthe,hed->btd", (5, 4, 24), (4, 24, 64), (5, 64)),
    ],
)
def test_a_projection_by_einsum_gets_an_integer_kernel(equation, x, weight, y):
    net = Net()
    net.output(net.op("Einsum", net.input("x", "N", *x), net.random(*weight), equation=equation), "N", *y)
    inputs = net.data(3)
    assert relative(run(rewritten(net), inputs), wanted := run(net.model(), inputs)) < 1e-5
    options = {"metric": "error", "prefer": "speed", "batch_size": 64, "tune_for": "vnni"}
    model = bitwright.quantize(net.model(), net.data(), **options).model
    assert kernels(model)["MatMulIntegerToFloat"] == 1
    assert relative(run(model, inputs), wanted) < 0.03


@pytest.mark.parametrize("recipe", ["3bit-static", "4bit-token", "5bit-float"])
def test_weights_unpack_in_stages_and_none_is_left_for_a_call(recipe, monkeypatch):
    monkeypatch.setattr(tuning, "LEAST_WEIGHTS_PER_STAGE", 1)
    net = deep()
    result, at_once = (replay(net, recipe, data, runtime=x) for data in [net.data()] for x in (None, "1.16"))
    assert sum(map(gates.is_gate, result.model.graph.node)) >= 6
    assert [x.report["runtime"]["oldest"] for x in (result, at_once)] == ["1.17", "1.15"]
    assert kernels(result.model) == kernels(at_once.model)
    assert not kernels(result.model).keys() & {"SkipLayerNormalization", "If", "Gather", "Cast"}
    graph = optimized(result.model).graph
    constants = {tensor.name for tensor in graph.initializer} | {""}
    assert not [node for node in graph.node if constants >= set(node.input)]
    np.testing.assert_array_equal(run(result.model, inputs := net.data(2)), run(at_once.model, inputs))


def test_estimates_count_the_rows_that_the_float_model_computes_for_nothing():
    net = Net()
    x = net.op("Softmax", net.linear(net.input("x", "N", 64, 64), 64, 64), axis=1)
    x = net.linear(net.op("Relu", net.linear(x, 64, 1024)), 1024, 64)
    net.output(net.op("Gather", x, np.array(0), axis=1), "N", 64)
    front = bitwright.analyze(net.model(), net.data(), metric="error", tune_for="avx512")["front"]
    assert min(point["estimated_faster"] for point in front) > 4  # int8 alone gives under 2


def test_inspect_sees_the_layers_behind_the_stages_of_unpacking(monkeypatch):
    monkeypatch.setattr(tuning, "LEAST_WEIGHTS_PER_STAGE", 1)
    layers = bitwright.inspect(replay(deep(), "3bit-static").model)["layers"]
    assert [layer["op"] for layer in layers] == ["MatMulIntegerToFloat"] * 10


def test_a_tied_embedding_that_is_stored_as_its_head_reads_it_is_one_matmul_layer():
    net = Net()
    head = net.weight(net.random(64, 500, scale=0.125))
    table = net.op("Transpose", head, perm=[1, 0])
    hidden = net.op("Tanh", net.op("Gather", table, net.input("ids", "N", "T", dtype=np.int64)))
    net.output(net.op("MatMul", hidden, head, name="head"), "N", "T", 500)
    data = {"ids": net.rng.integers(500, size=(64, 8))}

    result = replay(net, "8bit-nbits", data)
    assert [(layer["name"], layer["op"]) for layer in result.report["layers"]] == [("head", "MatMul")]
    assert result.report["size"]["smaller"] > 3.3
    assert error(net.model(), result.model, data) < 0.02
