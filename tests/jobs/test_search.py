"""The budget, the config and the flags all act on the plan."""

import numpy as np
import pytest
from graphs import Net, error, kernels, mlp, relative, resnet, run

import bitwright
from bitwright import AnalysisConfig, BudgetError, InputError, NormalizationFactors
from bitwright.backends.cost_model import processor_class
from bitwright.backends.onnx_runtime.session import OrtSession
from bitwright.data.arrays import keys as array_keys
from bitwright.data.arrays import samples as arrays
from bitwright.data.split import open_data
from bitwright.records.data_options import DataOptions
from bitwright.records.signature import Signature, TensorSpec


def lopsided():
    """Two parallel layers of one shape: 'large' makes nearly all of the output."""
    net = Net()
    x = net.input("x", "N", 8, 256)
    parts = [
        net.op("MatMul", x, net.random(256, 256, scale=s), name=n) for n, s in (("small", 0.02), ("large", 1))
    ]
    return net.output(net.op("Add", *parts), "N", 8, 256)


def quantize(net, *arguments, **options):
    return bitwright.quantize(net.model(), net.data(), *arguments, metric="error", **options)


def bits(result):
    return {row["name"]: row["bits"] for row in result.report["layers"]}


@pytest.mark.parametrize("make", [mlp, resnet])
def test_speed_means_integer_kernels_within_the_budget(make):
    net = make()
    result = quantize(net, 8, prefer="speed", tune_for="vnni")
    found = kernels(result.model)
    assert found["MatMulIntegerToFloat"] + found["QLinearConv"] == len(result.plan.layers)
    inputs = net.data()
    made, wanted = (np.moveaxis(run(model, inputs), 1, 0) for model in (result.model, net.model()))
    by_channel = np.array([relative(x - y.mean(), y - y.mean()) for x, y in zip(made, wanted, strict=True)])
    assert result.report["accuracy"]["drop"] == pytest.approx(100 * np.sqrt(np.mean(by_channel**2)), rel=0.25)
    assert result.report["accuracy"]["drop"] <= result.report["accuracy"]["upper_bound"] <= 8


def test_where_memory_is_the_limit_time_follows_the_bytes_read(monkeypatch):
    monkeypatch.setattr("bitwright.stages.measure.latency._CACHE_BYTES", 0)
    monkeypatch.setitem(processor_class("avx2").nanoseconds, "byte", 1e6)
    result = quantize(lopsided(), 5, tune_for="avx2")
    (chosen,) = (point for point in result.report["front"] if point["chosen"])
    assert chosen["estimated_faster"] == pytest.approx(4, rel=0.01)


def test_a_looser_budget_buys_a_smaller_file():
    net = lopsided()
    results = {budget: quantize(net, budget, prefer="size", config="aggressive") for budget in (1, 4, 15)}
    sizes = [result.model.ByteSize() for result in results.values()]
    assert sizes[0] > sizes[1] > sizes[2]
    for budget, result in results.items():
        assert 0.3 * budget < 100 * error(net.model(), result.model, net.data()) < budget
        assert bits(result)["small"] < bits(result)["large"]


def test_sensitivity_is_the_drop_with_that_layer_alone_at_8_bits():
    net = lopsided()
    data = net.data()
    found = bitwright.analyze(net.model(), data, metric="error")
    for row in found["layers"]:
        alone = bitwright.quantize(
            net.model(), data, 50, metric="error", plan=bitwright.Plan({row["name"]: "8bit-static"})
        )
        assert row["sensitivity"] == pytest.approx(error(net.model(), alone.model, net.data()), rel=0.2)
    assert len(found["front"]) > 3
    assert found["front"][0]["estimated_smaller"] < max(
        point["estimated_smaller"] for point in found["front"]
    )


@pytest.mark.parametrize(
    ("thresholds", "level", "recipes"),
    [
        ((1, 0.003, 1), "critical", {"float"}),
        ((0.003, 1, 0.003), "high", {"8bit-float"}),
        ((1, 1, 0.003), "moderate", {"8bit-static"}),
        ((1, 1, 1), "low", {"4bit-static", "3bit-static", "5bit-static"}),
    ],
)
def test_thresholds_are_guard_rails(thresholds, level, recipes):
    result = quantize(lopsided(), 20, config=AnalysisConfig.with_sensitivity_thresholds(*thresholds))
    small, large = sorted(result.report["layers"], key=lambda row: row["sensitivity"])
    assert (large["name"], large["class"], small["class"]) == ("large", level, "low")
    assert large["recipe"] in recipes
    assert small["bits"] < 8


def test_efficiency_weights_and_caps_act():
    def smaller(**fields):
        config = AnalysisConfig(1, 1, 1, 20, **fields)
        return quantize(lopsided(), config=config).report["size"]["smaller"]

    accurate = smaller(efficiency_weights=bitwright.EfficiencyWeights(1, 0, 0))
    capped = smaller(normalization_factors=NormalizationFactors(6, 10))
    assert accurate < 4.1 < 6 <= capped < 7 < 8 <= smaller()


def test_default_budgets():
    assert quantize(mlp()).report["budget"] == 5
    net = mlp()
    assert bitwright.quantize(net.model(), net.data(), metric="embedding").report["budget"] == 1
    assert quantize(lopsided(), config="conservative").report["budget"] == 2


def test_max_size_gives_the_most_accurate_model_that_fits():
    results = [
        quantize(lopsided(), max_size=size, config=AnalysisConfig(1, 1, 1, 50)) for size in ("70kB", 100_000)
    ]
    assert 60_000 < results[0].model.ByteSize() <= 70_000 < results[1].model.ByteSize() <= 100_000
    assert results[1].report["accuracy"]["drop"] < results[0].report["accuracy"]["drop"]
    assert quantize(lopsided(), max_size="0.2 MB").report["budget"] is None
    with pytest.raises(BudgetError, match="smallest allowed takes"):
        quantize(lopsided(), max_size=1000)


def test_keep_float():
    result = quantize(mlp(), keep_float=["mid*"])
    assert [name for name, recipe in result.plan.layers.items() if recipe == "float"] == ["middle"]
    assert result.report["size"]["left_in_float"][0]["bytes"] == 256 * 192 * 4
    assert "mid*" in str(result)
    with pytest.raises(InputError, match="No layer matches"):
        quantize(mlp(), keep_float="nothing")


def test_an_impossible_budget_gives_the_closest_figure():
    with pytest.raises(BudgetError, match="The closest loses") as caught:
        quantize(mlp(), 1e-5)
    assert 1e-5 < caught.value.closest < 0.1


def held_out_ids(data):
    spec = TensorSpec("x", np.dtype("float32"), ("N", 128))
    with open_data(data, Signature((spec,), (spec,)), DataOptions(), 0) as split:
        return np.concatenate([batch.ids for batch in split.held_out])


@pytest.mark.parametrize("job", [bitwright.quantize, bitwright.analyze])
def test_no_held_out_sample_is_run_before_the_candidates_are_fixed(job, monkeypatch):
    """Whatever the search learns of the data, it learns by running a model on it."""
    net, fed, verifying, call = mlp(), {False: set(), True: set()}, [], OrtSession.__call__
    data = net.data(64)
    held_out = {row.tobytes() for row in data["x"][held_out_ids(data)]}

    def spy(session, tensors):
        fed[bool(verifying)].update(row.tobytes() for row in tensors.get("x", ()))
        return call(session, tensors)

    def progress(stage, done, total):
        assert not (verifying and stage.startswith("try plan"))
        verifying.extend([True] * (stage == "run on held-out data"))

    monkeypatch.setattr(OrtSession, "__call__", spy)
    job(net.model(), data, 10, metric="error", prefer="size", progress=progress)
    assert len(fed[False] & {row.tobytes() for row in data["x"]}) == 48
    assert not fed[False] & held_out
    assert job is bitwright.analyze or fed[True] >= held_out


def test_held_out_samples_shape_nothing_and_decide_the_verdict(monkeypatch):
    keys = array_keys.sample_keys  # by sign alone, so that a larger sample stays on its side
    monkeypatch.setattr(arrays, "sample_keys", lambda given: keys({"x": np.sign(given["x"])}))
    net = mlp()
    data = net.data(64)
    held_out = held_out_ids(data)
    plan = bitwright.Plan(dict.fromkeys(("up", "middle", "down"), "8bit-static"))
    clean = bitwright.quantize(net.model(), data, 1000, metric="error", plan=plan)
    data["x"][held_out] *= 30
    shifted = bitwright.quantize(net.model(), data, 1000, metric="error", plan=plan)
    assert shifted.model == clean.model
    assert shifted.report["accuracy"]["drop"] > 10 * clean.report["accuracy"]["drop"]
    with pytest.raises(BudgetError):
        bitwright.quantize(net.model(), data, 5, metric="error", plan=plan)


def test_a_vector_does_not_depend_on_its_batch_neighbours():
    net = mlp()
    model, x = bitwright.quantize(net.model(), net.data(), metric="embedding").model, net.data(4)["x"]
    x[1:] *= 50
    np.testing.assert_allclose(run(model, {"x": x})[:1], run(model, {"x": x[:1]}), atol=1e-5)
