"""What a job is scored by, and what it says when the budget is not confirmed or not kept."""

import inspect
import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from graphs import Net, mlp, session, write
from onnx import TensorProto, helper
from scipy.stats import pearsonr

import bitwright
from bitwright import BitwrightWarning, BudgetError, InputError, Plan
from bitwright.data.split import open_data
from bitwright.records.settings import EFFORTS
from bitwright.report.html import render_html
from bitwright.stages import benchmark
from bitwright.stages.verify import held_out

EIGHT = Plan(dict.fromkeys(("up", "middle", "down"), "8bit-static"))
ML = "ai.onnx.ml"


pytestmark = pytest.mark.usefixtures("no_benchmark")


def trunk(width=64):
    net = Net()
    return net, net.op("Relu", net.linear(net.input("x", "N", width), width, 128, name="up"))


def two_heads():
    net, hidden = trunk(256)  # wide enough for packing to pay
    net.output(net.op("Mul", net.linear(hidden, 128, 32, name="classes"), 6.0), "N", 32, name="logits")
    return net.output(net.op("Add", net.linear(hidden, 128, 32, name="measures"), 1013.0), "N", 32)


def over_spread(net, result, inputs):
    wanted, found = (session(model).run(["y"], inputs)[0] for model in (net.model(), result.model))
    return 100 * np.sqrt((((wanted - found) ** 2).mean(0) / wanted.var(0)).mean())


def test_a_regression_beside_classes_keeps_its_own_budget():
    net = two_heads()
    result = bitwright.quantize(net.model(), net.data(256), prefer="size", config="aggressive", max_drop=2)
    classes, rest = result.report["accuracy"]["judges"]
    assert [(x["metric"], x["outputs"], x["budget"]) for x in (classes, rest)] == [
        ("class", ["logits"], 2),
        ("error", ["y"], 5),
    ]
    assert result.report["accuracy"]["drop"] == classes["drop"] <= 2
    assert 2.5 < over_spread(net, result, net.data(1000)) == pytest.approx(rest["drop"], rel=0.15)
    assert (
        f"{rest['drop']:.2f}% error, relative to the output's spread, in y "
        f"(90% upper bound {rest['upper_bound']:.2f}%); budget 5%" in str(result)
    )
    assert 'id="criteria"' in render_html(result.report)
    ruined = Plan({"measures": "2bit-static"})
    with pytest.raises(BudgetError, match=r"by the error metric on 'y'.*5% \(--max-error\)"):
        bitwright.quantize(net.model(), net.data(), plan=ruined)
    assert (
        bitwright.quantize(net.model(), net.data(), plan=ruined, max_error=90).plan.settings["max_error"]
        == 90
    )


@pytest.mark.parametrize(("op", "metric_names"), [("Sigmoid", "class"), ("HardSigmoid", "class,error")])
def test_the_graph_is_evidence_and_several_metrics_are_replayed(op, metric_names):
    net, hidden = trunk()
    score = net.op("MatMul", hidden, net.random(128, 1, scale=0.3) * np.float32([[0]] * 120 + [[1]] * 8))
    net.output(
        net.op("Reshape", net.op(op, net.op("Sub", score, net.op("ReduceMean", score))), np.array([-1])), "N"
    )
    result = bitwright.quantize(net.model(), data := net.data(), plan=Plan({"up": "8bit-float"}))
    assert result.plan.settings["metric"] == metric_names
    assert ("--metric class or --metric error" in str(result)) == ("," in metric_names)
    assert (
        bitwright.quantize(net.model(), data, plan=result.plan).report["accuracy"]
        == result.report["accuracy"]
    )


def zipmap(net, hidden):
    names = ["b", "c", "a"]
    chances = net.op("Softmax", net.op("Mul", net.linear(hidden, 128, 3), 8.0), axis=1)
    label = net.op(
        "ArrayFeatureExtractor", np.array(names, object), net.op("ArgMax", chances, axis=1), domain=ML
    )
    net.output(net.op("Reshape", label, np.array([-1])), "N", dtype=object, name="label")
    net.nodes.append(helper.make_node("ZipMap", [chances], ["y"], classlabels_strings=names, domain=ML))
    return helper.make_map_type_proto(
        TensorProto.STRING, helper.make_tensor_type_proto(TensorProto.FLOAT, [])
    )


def tensors(net, hidden):
    net.nodes.append(helper.make_node("SequenceConstruct", [hidden, net.linear(hidden, 128, 128)], ["y"]))
    return helper.make_tensor_type_proto(TensorProto.FLOAT, None)


@pytest.mark.parametrize(
    ("ending", "criteria"),
    [(zipmap, [("class", ["y"]), ("agreement", ["label"])]), (tensors, [("error", ["y"])])],
)
def test_a_list_as_an_output_is_checked_and_keeps_its_type(ending, criteria, tmp_path):
    net, hidden = trunk()
    net.outputs += [helper.make_value_info("y", helper.make_sequence_type_proto(ending(net, hidden)))]
    result = bitwright.quantize(model := net.model(), data := net.data(), effort="quick")
    assert [(x["metric"], x["outputs"]) for x in result.report["accuracy"]["judges"]] == criteria
    onnx.checker.check_model(saved := onnx.load(result.save(tmp_path / "q.onnx")))
    assert saved.graph.output[-1].type == model.graph.output[-1].type
    assert isinstance(session(saved).run(["y"], data)[0], list)
    assert 0 < bitwright.compare(model, result, data)["accuracy"]["drop"] < 10
    assert bitwright.inspect(model)["layers"]


def correlation(model, samples):
    found = np.concatenate([model(batch)["y"][:, 0] for batch in samples])
    return pearsonr(found, np.concatenate([batch["label"] for batch in samples]))[0]


def test_evaluate_steers_the_search_and_a_plan_never_runs_it():
    net = mlp()
    data, fresh = net.data(256), net.data(2000)
    for each in (data, fresh):
        each["label"] = session(net.model()).run(None, each)[0][:, 0]
    result = bitwright.quantize(
        net.model(), data, 2, evaluate=correlation, prefer="size", config="aggressive"
    )
    kept = pearsonr(session(result.model).run(None, {"x": fresh["x"]})[0][:, 0], fresh["label"])[0]
    assert 0.97 < kept < 0.999
    assert result.report["accuracy"]["details"]["float_score"] == pytest.approx(1)
    with pytest.raises(InputError, match="function correlation"):
        bitwright.quantize(net.model(), data, plan=result.plan)
    assert bitwright.quantize(net.model(), data, plan=result.plan, evaluate=correlation).report["budget"] == 2
    with pytest.raises(InputError, match="not built in"):
        bitwright.quantize(net.model(), data, plan=Plan({}, {"metric": "mine.py:function"}))


def test_a_plan_keeps_its_metric_and_budget(tmp_path):
    net = mlp()
    model, data = net.model(), net.data()
    bitwright.quantize(model, data, 3, metric="class", plan=EIGHT).plan.save(path := tmp_path / "plan")

    def checks(plan=path, **options):
        report = bitwright.quantize(model, data, plan=plan, **options).report
        return report["metric"]["name"], report["budget"], report["settings"]["strict"]

    assert checks() == ("class", 3, False)
    assert checks(max_drop=4) == ("class", 4, False)
    assert checks(metric="error") == ("error", 5, False)
    assert checks(Path(__file__).parent / "fixtures" / "v2.plan.json") == ("error", 7.5, True)
    assert checks(bitwright.quantize(model, data, plan=EIGHT, max_size="1MB").plan) == (
        "error",
        None,
        False,
    )


def test_an_older_plan_is_held_to_what_it_was_made_for(tmp_path):
    current = Path(__file__).parent / "fixtures" / "v3.plan.json"
    older = json.loads(current.read_text()) | {"version": 2}
    del older["settings"]["stress"]
    (tmp_path / "plan").write_text(json.dumps(older))
    net = mlp()
    for plan, metrics, stress in (
        (current, ["search", "similarity"], True),
        (tmp_path / "plan", ["similarity"], False),
    ):
        report = bitwright.quantize(net.model(), net.data(), plan=plan).report
        assert [criterion["metric"] for criterion in report["accuracy"]["judges"]] == metrics
        assert report["settings"]["stress"] == stress


def test_strict_needs_the_bound_and_the_samples_needed_can_be_scored(monkeypatch):
    net = mlp()
    model, data = net.model(), net.data()

    def accuracy(budget=50, **options):
        result = bitwright.quantize(model, data, budget, plan=EIGHT, **options)
        return result.report["accuracy"], str(result)

    drop, upper = map(accuracy()[0].get, ("drop", "upper_bound"))
    found, text = accuracy(halfway := drop + (upper - drop) / 1.999)
    assert found["samples_needed"] == 4 * found["samples"]
    assert f"About {4 * found['samples']} held-out samples" in text
    with pytest.raises(BudgetError, match="its upper bound"):
        accuracy(halfway, strict=True)
    assert accuracy(upper, strict=True)[0]["bound_within_budget"]
    found, text = accuracy(drop + (upper - drop) / 50)
    assert (found["samples_needed"], found["settled_by"], "No effort" in text) == (None, None, True)
    monkeypatch.setitem(EFFORTS, "normal", replace(EFFORTS["normal"], verification=0.005))
    found, text = accuracy(halfway)
    assert (found["samples_needed"], found["settled_by"]["effort"]) == (None, "thorough")
    assert "only --effort thorough" in text
    assert inspect.signature(open_data).parameters["max_held_out"].default == held_out.MOST_HELD_OUT


@pytest.mark.filterwarnings("ignore:There are only")
def test_three_held_out_samples_give_no_bound():
    net = mlp()
    result = bitwright.quantize(net.model(), data := net.data(12), 20, plan=EIGHT)
    assert [result.report["accuracy"][key] for key in ("samples", "upper_bound", "samples_needed")] == [
        3,
        None,
        None,
    ]
    assert "(no bound)" in str(result)
    with pytest.raises(BudgetError, match="too few samples"):
        bitwright.quantize(net.model(), data, 20, plan=EIGHT, strict=True)


def test_a_slower_result_and_stray_labels_are_warned_of(monkeypatch):
    monkeypatch.setattr(benchmark, "latencies", lambda runs: [1.0, 2.0])
    net = mlp()
    with pytest.warns(BitwrightWarning) as caught:
        result = bitwright.quantize(
            net.model(), net.data() | {"label": np.full(96, 96)}, metric="class", plan=EIGHT
        )
    labels, slower = result.report["warnings"]
    assert [str(each.message) for each in caught] == [labels, slower]
    assert "label 96" in labels
    assert "slower than the float model here: 0.50x" in slower
    assert f"Warning  {labels}\nWarning  {slower}" in str(result)


def command(*arguments):
    done = subprocess.run(
        [sys.executable, "-m", "bitwright", *map(str, arguments), "--json"], capture_output=True
    )
    return done.returncode, json.loads(done.stdout)


def test_json_on_exit_1_and_compare_as_a_gate(tmp_path):
    net = mlp()
    model, data = write(tmp_path, net)
    EIGHT.save(plan := tmp_path / "plan")
    code, report = command("quantize", model, "--data", data, "--plan", plan, "--max-drop", 0.1)
    assert (code, report["format"], report["passed"], report["budget"]) == (1, "bitwright-report", False, 0.1)
    assert report["closest"] == report["accuracy"]["drop"] == report["ladder"][0]["drop"] > 0.1
    result = bitwright.quantize(model, data, plan=EIGHT)
    assert [bitwright.compare(model, result, data, budget)["passed"] for budget in (5, None)] == [True, None]
    (tmp_path / "mine.py").write_text(
        "def peak(model, samples):\n"
        "    return -sum(abs(model(x)['y'] - x['x'][:, :96]).sum() for x in samples)\n"
    )
    flags = ["--data", data, "--max-drop", 0, "--strict", "--evaluate", tmp_path / "mine.py:peak"]
    code, found = command("compare", model, result.save(tmp_path / "q.onnx"), *flags)
    assert (code, found["passed"], found["metric"]["name"]) == (1, False, "peak")
