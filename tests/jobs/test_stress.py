"""The budget holds on inputs that the model accepts and the samples do not show."""

import numpy as np
import onnx
import pytest
from graphs import Net, error, mlp, relative, run, session

import bitwright
from bitwright import BitwrightWarning, BudgetError, Plan
from bitwright.backends import Footprint
from bitwright.backends.onnx_runtime.backend import OnnxRuntime
from bitwright.backends.onnx_runtime.session import OrtSession
from bitwright.bundles.card import model_card

START, END, POSITIONS = 1, 2, 96


def inputs_of(result):
    return {each["name"]: each for each in result.report["coverage"]["inputs"]}


def encoder():
    """Its later positions are far larger than its first, so a range fitted to short texts clips them."""
    net = Net()
    ids = net.input("input_ids", "N", "T", dtype=np.int64)
    mask = net.op("Cast", net.input("attention_mask", "N", "T", dtype=np.int64), to=onnx.TensorProto.FLOAT)
    places = net.op("Range", np.int64(0), net.op("Gather", net.op("Shape", ids), np.int64(1)), np.int64(1))
    table = net.random(POSITIONS, 64) * np.linspace(0.2, 8, POSITIONS, dtype=np.float32)[:, None]
    x = net.op("Add", net.op("Gather", net.random(60, 64), ids), net.op("Gather", table, places))
    x = net.op("Mul", net.linear(x, 64, 256, name="up"), net.op("Unsqueeze", mask, np.array([2])))
    return net.output(x, "N", "T", 256).model()


def texts(count, shortest, longest, seed=0):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(shortest, longest + 1, (count, 1))
    mask = np.arange(longest) < lengths
    ids = np.where(np.arange(longest) == lengths - 1, END, rng.integers(3, 60, mask.shape)) * mask
    ids[:, 0] = START
    return {"input_ids": ids, "attention_mask": mask.astype(np.int64)}


@pytest.fixture
def fed(monkeypatch):
    """The inputs of every run, by the stage that made it."""
    found, stage, call = {}, [""], OrtSession.__call__

    def spy(session, tensors):
        found.setdefault(stage[-1], []).append(dict(tensors))
        return call(session, tensors)

    monkeypatch.setattr(OrtSession, "__call__", spy)
    found["progress"] = lambda name, *_: stage.append(name)
    return found


def test_short_samples_give_a_result_that_holds_at_the_models_limit(no_benchmark, fed):
    model, data, long = encoder(), texts(128, 5, 10), texts(16, POSITIONS, POSITIONS, seed=1)
    options = {"metric": "error", "prefer": "speed", "tune_for": "vnni"}
    narrow = bitwright.quantize(model, data, stress=False, **options)
    assert error(model, narrow.model, long) > 0.15
    assert list(inputs_of(narrow)) == ["held-out samples"]
    result = bitwright.quantize(model, data, progress=fed["progress"], **options)
    assert error(model, result.model, long) < 0.03
    assert inputs_of(result)["long inputs"]["lengths"][1] == POSITIONS
    assert f"to {POSITIONS} tokens" in str(result)
    for batch in fed["run on held-out data: long inputs"]:
        (ids,) = batch["input_ids"]
        assert (ids[0], ids[-1], ids[1:-1].min() > END, batch["attention_mask"].all()) == (
            START,
            END,
            True,
            True,
        )
    assert max(x["input_ids"].shape[1] for x in fed["calibrate"] if "input_ids" in x) == POSITIONS


def test_a_stated_length_is_the_limit_and_long_samples_get_short_ones(no_benchmark):
    options = {"metric": "error", "plan": Plan({"up": "8bit-token"})}
    stated = bitwright.quantize(encoder(), texts(64, 5, 10), max_length=40, **options)
    assert inputs_of(stated)["long inputs"]["lengths"][1] == 40
    found = inputs_of(bitwright.quantize(encoder(), texts(96, 80, POSITIONS), **options))
    assert list(found) == ["held-out samples", "short inputs"]
    assert found["short inputs"]["lengths"] == [10, 18]


def accumulator():
    """Of a series of any length. What its layer reads grows with every step."""
    net = Net()
    total = net.op("CumSum", net.op("Abs", net.input("x", "N", "T", 64)), np.int64(1))
    return net.output(net.linear(total, 64, 128, name="up"), "N", "T", 128)


def test_a_wide_bound_on_a_few_long_inputs_gets_a_second_look(no_benchmark):
    net = Net()
    steps = net.input("x", "N", "T", 64)
    lateness = net.op("CumSum", net.op("Abs", steps), np.int64(1))
    shared = net.op("MatMul", lateness, np.ones((64, 1), np.float32) / 64)  # it is the same for all symbols
    hidden = net.op("Add", steps, net.op("Mul", net.op("Mul", shared, shared), np.float32(0.02)))
    weight = net.random(64, 32)
    net.output(net.op("MatMul", hidden, weight - weight.mean(0), name="up"), "N", "T", 32)
    data = {"x": net.random(48, 20, 64)}

    def checked(budget):
        options = {"metric": "ctc", "blank": 0, "plan": Plan({"up": "8bit-token"}), "max_drop": budget}
        return inputs_of(bitwright.quantize(net.model(), data, **options))

    at_ease = checked(90)
    (own,), (long,) = (at_ease[name]["judges"] for name in ("held-out samples", "long inputs"))
    least, most = max(own["upper_bound"], long["drop"] / 1.5), long["upper_bound"] / 1.5
    assert least < most
    in_doubt = checked((least + most) / 2)
    assert in_doubt["long inputs"]["samples"] == at_ease["long inputs"]["samples"] + 16


def test_a_series_is_checked_at_four_times_its_length(no_benchmark):
    net = accumulator()
    options = {"metric": "error", "plan": Plan({"up": "8bit-static"}), "max_drop": 20}
    data, long = {"x": net.random(64, 10, 64)}, {"x": net.random(4, 40, 64)}
    assert (
        error(net.model(), bitwright.quantize(net.model(), data, stress=False, **options).model, long) > 0.2
    )
    result = bitwright.quantize(net.model(), data, **options)
    assert error(net.model(), result.model, long) < 0.05
    assert inputs_of(result)["long inputs"]["lengths"] == [20, 40]


def test_a_stream_is_checked_on_four_times_its_steps(no_benchmark):
    net = Net()
    state = net.op("Add", net.input("h", 1, 64), net.op("Abs", net.input("x", 1, 64)))
    net.output(state, 1, 64, name="h_next").output(net.linear(state, 64, 128, name="up"), 1, 128)
    options = {"metric": "error", "state": {"h_next": "h"}, "plan": Plan({"up": "8bit-static"})}
    data = {"x": net.random(64, 64)}
    assert bitwright.quantize(net.model(), data, 20, stress=False, **options).report["passed"]
    with pytest.raises(BudgetError, match="on a long stream"):
        bitwright.quantize(net.model(), data, 20, **options)
    result = bitwright.quantize(net.model(), data, 20, **options | {"plan": Plan({"up": "8bit-token"})})
    assert inputs_of(result)["a long stream"]["lengths"] == [256, 256]


def test_errors_build_up_even_where_the_data_supplies_the_state(no_benchmark):
    net = Net()
    x = net.input("x", "N", 64)
    state = net.op("Add", net.input("h", "N", 64), net.linear(x, 64, 64, name="up"))
    net.output(state, "N", 64, name="h_next")
    data = {"x": 1 + 0.1 * net.random(128, 64), "h": net.random(128, 64)}
    with pytest.warns(BitwrightWarning, match="--state h_next=h"):
        result = bitwright.quantize(net.model(), data, 1e6, metric="error", plan=Plan({"up": "8bit-float"}))
    assert inputs_of(result)["a long stream"]["lengths"][0] >= 64


def test_by_default_a_row_gets_the_same_answer_beside_a_huge_or_infinite_one(no_benchmark):
    net = mlp()
    data = {"x": net.data(256)["x"] * np.exp(net.random(256, 1))}  # which a fixed range suits least
    result = bitwright.quantize(net.model(), data, metric="error", prefer="speed", tune_for="vnni")
    assert result.report["coverage"]["any_batch"]
    assert all(recipe.startswith("8bit") for recipe in result.plan.layers.values())
    x = net.data(3)["x"] * np.float32([[1], [1e6], [np.inf]])
    assert relative(run(result.model, {"x": x})[:1], run(result.model, {"x": x[:1]})) < 1e-5


def test_a_plan_with_one_range_for_a_batch_is_checked_on_large_ones(no_benchmark):
    net = mlp()
    data = {"x": net.data(1024)["x"] * np.exp(net.random(1024, 1))}
    options = {"metric": "error", "plan": Plan({"up": "8bit-dynamic"})}
    with pytest.warns(BitwrightWarning, match="depends on the others"):
        found = inputs_of(bitwright.quantize(net.model(), data, 50, **options))
        stated = inputs_of(bitwright.quantize(net.model(), data, 50, stress=False, batch_size=64, **options))
    assert [x["large batches"]["batch_size"] for x in (found, stated)] == [256, 64]
    small, large = (each["judges"][0]["drop"] for each in found.values())
    assert large > 2 * small
    with pytest.raises(BudgetError, match="on large batches"):
        bitwright.quantize(net.model(), data, 1.2 * small, **options)


def test_empty_inputs_are_tried_in_a_fresh_process(monkeypatch):
    net = accumulator()
    options = {"metric": "error", "plan": Plan({"up": "8bit-token"}), "max_drop": 20}
    result = bitwright.quantize(net.model(), data := {"x": net.random(32, 6, 64)}, **options)
    assert result.report["coverage"]["empty_inputs"] == ["an empty batch", "a sequence of length 0"]
    shapes = iter([[[[0, 6, 128]], None], [None, None]])
    monkeypatch.setattr(OnnxRuntime, "footprint", lambda *_: (Footprint(), next(shapes)))
    with pytest.raises(BudgetError, match="fails on an empty batch"):
        bitwright.quantize(net.model(), data, **options)


def test_a_softmax_of_an_older_opset_still_takes_an_empty_sequence(no_benchmark):
    net = Net(opset=11)
    x = net.linear(net.input("x", "N", "T", 64), 64, 128, name="up")
    scores = net.op("MatMul", x, net.op("Transpose", x, perm=[0, 2, 1]))
    shape = net.op("Abs", net.op("Shape", scores))
    unranked = net.op("Reshape", scores, net.op("Compress", shape, np.ones(3, bool)))
    net.output(net.op("Softmax", net.op("Mul", unranked, 0.01), axis=2), "N", "T", "T")
    data = {"x": net.random(32, 6, 64)}
    model = bitwright.quantize(net.model(), data, 20, metric="error", plan=Plan({"up": "8bit-token"})).model
    assert error(net.model(), model, data) < 0.02
    assert session(model).run(None, {"x": data["x"][:, :0]})[0].shape == (32, 0, 0)


def test_the_summary_and_the_card_say_what_was_checked_and_repeat_each_warning(no_benchmark, tmp_path):
    data = texts(24, 5, 10)
    np.savez(tmp_path / "first.npz", **data)
    np.savez(tmp_path / "private.npz", other=np.zeros(3))
    with pytest.warns(BitwrightWarning):
        result = bitwright.quantize(encoder(), tmp_path, metric="error", stress=False)
    assert str(result).startswith("Drop     ")
    assert len(result.report["warnings"]) >= 2
    assert all(f"Warning  {warning}" in str(result) for warning in result.report["warnings"])
    card = model_card("model", None, "", result.report)
    assert card.count("**Warning:**") == len(result.report["warnings"]) + 1  # it has no bound, too
    assert "without stress samples" in card
    shortest, longest = inputs_of(result)["held-out samples"]["lengths"]
    assert f"6 held-out samples ({shortest} to {longest} tokens" in card
    assert "private" in str(result)
    assert "private" not in card
