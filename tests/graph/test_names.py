"""Layers are named from the user's file, and plans that hold the names which passes made up still replay."""

from pathlib import Path

import numpy as np
import pytest
from graphs import Net
from onnx import helper, numpy_helper

import bitwright
from bitwright import Plan
from bitwright.graph import prepare

pytestmark = pytest.mark.usefixtures("no_benchmark")
FIXTURES = Path(__file__).with_name("fixtures")
WIDTH = 48


def dense_function():
    inner = Net(1, prefix="inner.")
    weight = inner.op("Constant", value=numpy_helper.from_array(inner.random(WIDTH, WIDTH, scale=0.1)))
    result = inner.op("MatMul", "in", weight, name="")
    return helper.make_function("mine", "Dense", ["in"], [result], inner.nodes, [helper.make_opsetid("", 17)])


def unnamed_model():
    """No node has a name, and a pass rebuilds each layer in another way."""
    net = Net()
    x = net.input("x", "N", WIDTH)
    data = net.data(64)

    def weight(name, owner=net):
        return owner.weight(net.random(WIDTH, WIDTH, scale=0.1), name)

    x = net.op("Gemm", x, weight("plain"))
    x = net.op("Gemm", net.op("Transpose", x), weight("transposed"), transA=1, transB=1)
    x = net.op("Gemm", x, weight("val_7"), net.weight(net.random(WIDTH), "fc.bias"), transB=1)
    x = net.op("Einsum", x, weight("projection"), equation="nd,de->ne")
    x = net.op("Dense", x, domain="mine")
    branches = {}
    for key in ("then_branch", "else_branch"):
        branch = Net(prefix=key)
        product = branch.op("MatMul", x, weight("inside", branch), name="")
        branches[key] = branch.output(product, "N", WIDTH, name=key).graph()
    is_positive = net.op("Greater", net.op("ReduceMax", "x", keepdims=0), 0.0)
    model = net.output(net.op("If", is_positive, **branches), "N", WIDTH).model()
    for node in model.graph.node:
        node.name = ""
    model.functions.append(dense_function())
    return model, data


NAMES = ["plain", "transposed", "fc", "projection", "inner.constant0.0", "inside", "inside#2"]


def names_of(model):
    return [layer["name"] for layer in bitwright.inspect(model)["layers"]]


def test_layers_go_by_the_names_in_the_users_file():
    model, _ = unnamed_model()
    assert names_of(model) == NAMES


def test_one_more_pass_changes_no_name(monkeypatch):
    lift_constants = prepare.lift_constants

    def with_a_pass_before(editor):
        editor.constant(np.zeros(1))
        lift_constants(editor)

    monkeypatch.setattr(prepare, "lift_constants", with_a_pass_before)
    model, _ = unnamed_model()
    assert names_of(model) == NAMES


def test_a_name_of_the_users_stays_though_it_looks_made_up():
    model, _ = unnamed_model()
    model.graph.node[0].name = "q0"
    assert names_of(model) == ["q0", *NAMES[1:]]


def test_a_plan_of_version_3_with_made_up_names_replays(tmp_path):
    model, data = unnamed_model()
    old = Plan.load(FIXTURES / "made_up_names.v3.plan.json")
    assert {"q0", "q4", "q18"} < set(old.layers)
    result = bitwright.quantize(model, data, plan=old)
    assert list(result.plan.layers.items()) == list(zip(NAMES, old.layers.values(), strict=True))
    in_file = ["plain", "transposed", "val_7", *NAMES[3:]]
    assert [layer["node"] for layer in result.report["layers"]] == in_file

    result.plan.save(tmp_path / "plan.json")
    assert bitwright.quantize(model, data, plan=tmp_path / "plan.json").model == result.model
