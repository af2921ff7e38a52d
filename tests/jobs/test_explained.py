"""Layers go by their authors' names, with a loss for each width, and the front can be replayed."""

import pytest
from graphs import Net

import bitwright
from bitwright import InputError, Plan
from bitwright.graph.analysis.names import SCOPES
from bitwright.report.heat import heat_map

pytestmark = pytest.mark.usefixtures("no_benchmark")
NAMES = [f"blocks.{block}.{role}" for block in range(2) for role in ("up", "down")]


def exported(source):
    """As exporters leave a model: the authors' names survive only in one place."""
    net = Net()
    x = net.input("x", "N", 192)
    for number, name in enumerate(NAMES):
        weight = net.random(192, 192, scale=0.1)
        weight = net.weight(weight, f"model.{name}.weight" if source == "weight" else f"val_{number}")
        node = f"/{name.replace('.', '/', 1)}/MatMul" if source == "path" else f"node_MatMul_{number}"
        x = net.op("MatMul", x, weight, name=node)
        if source == "metadata":
            net.nodes[-1].metadata_props.add(key=SCOPES, value=repr(["", "blocks", name, "linear"]))
        bias = net.weight(net.random(192, scale=0.1), f"{name}.bias" if source == "bias" else None)
        x = net.op("Tanh", net.op("Add", x, bias))
    return net.output(x, "N", 192)


@pytest.mark.parametrize("source", ["weight", "bias", "metadata", "path"])
def test_layers_have_their_authors_names(source):
    assert [layer["name"] for layer in bitwright.inspect(exported(source).model())["layers"]] == NAMES


def test_the_exporters_names_still_work():
    net = exported("bias")
    model, data = net.model(), net.data()
    plan = Plan({"node_MatMul_0": "8bit-static", "node_MatMul_1": "8bit-static"} | {NAMES[2]: "6bit-static"})
    result = bitwright.quantize(model, data, 50, plan=plan, keep_float=["node_MatMul_1", "1.up"])
    assert result.plan.layers == dict.fromkeys(NAMES, "float") | {NAMES[0]: "8bit-static"}
    with pytest.raises(InputError, match="another recipe"):
        bitwright.quantize(model, data, plan=Plan({"node_MatMul_0": "float", NAMES[0]: "8bit-static"}))


def test_each_width_has_a_loss_and_each_point_of_the_front_a_plan(tmp_path):
    net = exported("bias")
    found = bitwright.analyze(model := net.model(), data := net.data(), 10, metric="error", plans=tmp_path)
    drops = {x["bits"]: x["sensitivity"] for x in found["layers"][1]["by_width"]}
    assert sorted(drops, key=drops.get) == [8, 6, 5, 4, 3, 2]
    alone = bitwright.quantize(model, data, 90, metric="error", plan=Plan({NAMES[1]: "3bit-float"}))
    assert 100 * drops[3] == pytest.approx(alone.report["accuracy"]["drop"], rel=0.3)
    heat = heat_map(found["layers"])
    assert (list(heat["blocks"]), heat["roles"], heat["others"]) == (
        ["blocks.0", "blocks.1"],
        ["up", "down"],
        [],
    )
    assert len(list(tmp_path.iterdir())) == len(found["front"]) > 3
    number, point = max(enumerate(found["front"], 1), key=lambda pair: pair[1]["estimated_smaller"])
    replayed = bitwright.quantize(model, data, 100, plan=tmp_path / f"{number}.plan.json").report
    assert replayed["size"]["smaller"] == pytest.approx(point["estimated_smaller"], rel=0.1)
    assert replayed["accuracy"]["drop"] == pytest.approx(point["estimated_drop"], rel=0.3)
