"""Every recipe, as the runtime really runs it."""

import platform
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from graphs import Net, error, kernels, language_model, mlp, recurrent, relative, replay, resnet, run
from onnx.reference import ReferenceEvaluator

import bitwright
from bitwright.backends.openvino.session import openvino as without_telemetry

MOST_ERROR = {8: 0.035, 6: 0.055, 5: 0.09, 4: 0.17, 3: 0.3, 2: 0.55}
FLOAT_KERNELS = {"MatMul", "Gemm", "FusedGemm", "FusedMatMul", "Conv", "FusedConv"}


@pytest.mark.parametrize(
    ("recipe", "kernel"),
    [
        *((f"{bits}bit-static", "MatMulIntegerToFloat") for bits in MOST_ERROR),
        ("8bit-token", "MatMulIntegerToFloat"),
        ("4bit-dynamic", "DynamicQuantizeMatMul"),
        ("8bit-nbits", "MatMulNBits"),
        ("6bit-nbits", "MatMulNBits"),
        ("4bit-nbits", "MatMulNBits"),
    ],
)
def test_products_run_on_integer_kernels(recipe, kernel):
    net, bits = mlp(), int(recipe[0])
    result, inputs = replay(net, recipe), net.data(16)
    found = kernels(result.model)
    assert found[kernel] == 3
    assert not found.keys() & {*FLOAT_KERNELS, "Gather", "Cast"}, "unpacking must fold away at load"
    assert error(net.model(), result.model, inputs) < MOST_ERROR[bits]
    assert relative(run(result.model, inputs, optimize=False), run(result.model, inputs)) < 0.015
    assert result.model.ByteSize() < net.model().ByteSize() * (bits + 1.2) / 32
    onnx.checker.check_model(result.model, full_check=True)


@pytest.mark.parametrize("bits", [8, 5, 4])
def test_a_convolutional_net_stays_integer_from_end_to_end(bits):
    net = resnet()
    result = replay(net, f"{bits}bit-static")
    found = kernels(result.model)
    assert (found["QLinearConv"], found["QLinearAdd"]) == (6, 2)
    assert (found["QuantizeLinear"], found["DequantizeLinear"]) == (1, 1)
    assert error(net.model(), result.model, net.data(8)) < MOST_ERROR[bits]


def test_relu6_depthwise_and_grouped_convolutions_fuse():
    net = Net()
    x = net.op("Clip", net.op("Mul", net.conv(net.input("x", "N", 8, 9, 9), 48, 8, 3, 3), 4.0), 0.0, 6.0)
    x = net.op("Clip", net.conv(x, 48, 1, 3, 3, group=48, auto_pad="SAME_UPPER", strides=[2, 2]), 0.0, 6.0)
    net.output(net.conv(x, 32, 12, 2, 2, group=4, dilations=[2, 2]), "N", 32, 2, 2)
    result = replay(net, "8bit-static")
    assert kernels(result.model)["QLinearConv"] == 3
    assert error(net.model(), result.model, net.data(8)) < 0.03


@pytest.mark.parametrize(
    ("recipe", "most"), [("float16", 1e-3), ("8bit-float", 0.01), ("6bit-float", 0.03), ("3bit-float", 0.25)]
)
def test_small_storage_with_float_compute(recipe, most):
    net = resnet()
    result = replay(net, recipe)
    assert set(kernels(result.model)) <= set(kernels(net.model()))
    assert 0 < error(net.model(), result.model, net.data(8)) < most


@pytest.mark.parametrize(
    "recipe", ["8bit-token", "5bit-static", "6bit-rotated", "4bit-nbits", "6bit-nbits", "4bit-float"]
)
def test_a_tied_embedding_is_stored_once(recipe):
    net, bits = language_model(), int(recipe[0])
    result = replay(net, recipe)
    assert result.model.ByteSize() < net.model().ByteSize() * (bits + 1.6) / 32
    assert error(net.model(), result.model, net.data(8)) < MOST_ERROR[bits]


def test_rotation_tames_outliers_that_move_between_channels():
    net = Net()
    net.output(net.linear(net.input("x", "N", 512), 512, 64), "N", 64)
    x = net.random(256, 512)
    x[np.arange(256), net.rng.integers(0, 512, 256)] *= 60
    token, rotated = (replay(net, f"8bit-{kernel}", {"x": x}).model for kernel in ("token", "rotated"))
    assert error(net.model(), rotated, {"x": x}) < 0.5 * error(net.model(), token, {"x": x})


@pytest.mark.parametrize("bits", [8, 6, 5, 4, 3, 2])
def test_tables_unpack_only_the_rows_looked_up(bits):
    net = Net()
    table = net.random(900, 70) + net.random(70, scale=3)
    net.output(net.op("Gather", table, net.input("ids", "N", "T", dtype=np.int64)), "N", "T", 70)
    result = replay(net, f"{bits}bit-float", {"ids": net.rng.integers(0, 900, (40, 5))})
    ids = {"ids": np.arange(-900, 900).reshape(3, -1)}
    assert error(net.model(), result.model, ids) < max(2.0**-bits * 0.55, 0.008)
    assert kernels(result.model)["Cast"]


@pytest.mark.parametrize(
    ("make", "recipe"),
    [(mlp, "8bit-static"), (mlp, "3bit-static"), (resnet, "4bit-static"), (language_model, "5bit-static")],
)
def test_the_onnx_target_runs_elsewhere(make, recipe):
    openvino = without_telemetry()
    net = make(0)
    net.opset = 19  # the first for which the reference evaluator has DequantizeLinear
    model, inputs = replay(net, recipe, target="onnx").model, net.data(4)
    assert (
        {node.domain for node in model.graph.node} == {""} == {entry.domain for entry in model.opset_import}
    )
    assert {"QuantizeLinear", "DequantizeLinear"} <= {node.op_type for node in model.graph.node}
    wanted, core = run(model, inputs), openvino.Core()
    assert relative(ReferenceEvaluator(model).run(None, inputs)[0], wanted) < 0.01
    compiled = core.compile_model(
        core.read_model(model.SerializeToString()), "CPU", {"INFERENCE_PRECISION_HINT": "f32"}
    )
    assert relative(compiled(inputs)[0], wanted) < 0.03


def test_the_output_is_a_drop_in_with_the_lowest_versions():
    net = mlp(opset=11)
    model = net.model()
    model.doc_string, model.producer_name = "about", "someone's exporter"
    onnx.helper.set_model_props(model, {"labels": "a,b"})
    before = model.SerializeToString()
    result = bitwright.quantize(model, net.data(), 5, metric="error")
    assert model.SerializeToString() == before
    made = result.model
    assert (made.graph.input, made.graph.output) == (model.graph.input, model.graph.output)
    assert (made.doc_string, made.producer_name) == ("about", "someone's exporter")
    assert model.metadata_props[0] in made.metadata_props
    assert result.report["runtime"] | {"verified_with": ""} == {
        "oldest": "1.15",
        "opset": 13,
        "ir_version": 7,
        "name": "ONNX Runtime",
        "verified_with": "",
        "device": None,
    }


def test_an_older_runtime_limits_the_recipes():
    assert replay(mlp(), "4bit-nbits", runtime="1.17").report["runtime"]["oldest"] == "1.17"
    with pytest.raises(bitwright.InputError, match="cannot have the recipe 8bit-nbits"):
        replay(mlp(), "8bit-nbits", runtime="1.17")
    with pytest.raises(bitwright.InputError, match=r"opset 21.*needs ONNX Runtime 1.18"):
        replay(mlp(opset=21), "8bit-static", runtime="1.17")


def test_smoothing_folds_into_the_norm_and_gelu_fuses():
    net, gain = Net(), np.ones(128, np.float32)
    gain[[3, 77]] = 60
    normed = net.norm(net.input("x", "N", 6, 128), 128, gain)
    x = net.op("MatMul", normed, net.random(128, 128, scale=0.1) / gain[:, None])
    half = net.op("Mul", 0.5, net.op("Add", net.op("Erf", net.op("Div", x, 2**0.5)), 1.0))
    net.output(net.linear(net.op("Mul", x, half), 128, 64), "N", 6, 64)
    result = replay(net, "8bit-static")
    assert kernels(result.model) == {
        "LayerNormalization": 1,
        "QuantizeLinear": 2,
        "MatMulIntegerToFloat": 2,
        "Gelu": 1,
    }
    assert error(net.model(), result.model, net.data(8)) < 0.035


def test_bias_correction_removes_the_mean_error():
    net = Net()
    net.output(net.conv(net.input("x", "N", 64, 8, 8), 64, 1, 3, 3, group=64), "N", 64, 6, 6)
    data = {"x": 5 + net.random(96, 64, 8, 8, scale=0.1)}
    difference = run(replay(net, "3bit-float", data).model, data) - run(net.model(), data)
    assert np.abs(difference.mean((0, 2, 3))).mean() < 0.1 * difference.std((0, 2, 3)).mean()


RUN_ELSEWHERE = """
import sys, numpy as np, onnxruntime as ort
for stem in sys.argv[1:]:
    session = ort.InferenceSession(stem + ".onnx", providers=["CPUExecutionProvider"])
    np.save(stem + ".out.npy", session.run(None, {"x": np.load(stem + ".npy")})[0])
"""


@pytest.mark.skipif(
    not shutil.which("qemu-x86_64") or platform.machine() != "x86_64", reason="needs qemu-user on x86-64"
)
def test_nothing_saturates_on_avx2_without_vnni(tmp_path):
    """Weights of one size and activations near the top of their range are the worst case."""
    expected = {}
    for shape in ((96, 64), (32, 3, 3, 3), (32, 16, 3, 3), (32, 6, 1, 1), (32, 1, 3, 3)):
        net = Net()
        weights = np.sign(net.random(*shape)) + net.random(*shape, scale=0.05)
        if len(shape) == 2:
            net.output(net.op("MatMul", net.input("x", "N", 96), weights), "N", 64)
        else:
            x = net.input("x", "N", 32 if shape[1] == 1 else shape[1], 6, 6)
            net.output(net.op("Conv", x, weights, group=32 if shape[1] == 1 else 1), "N", 32, "H", "W")
        data = {"x": 1 - np.abs(net.data()["x"]) / 10}
        for cpu, recipe in (("any", "8bit-static"), ("any", "6bit-static"), ("vnni", "8bit-static")):
            stem = tmp_path / f"{cpu}-{recipe}-{'x'.join(map(str, shape))}"
            made = replay(net, recipe, data, cpu=cpu).model
            onnx.save(made, f"{stem}.onnx")
            np.save(stem, data["x"])
            expected[stem] = run(net.model(), data)
    for inputs in (4, 16, 48):
        net, stem = recurrent(inputs=inputs, directions=1), tmp_path / f"any-lstm-{inputs}"
        for weight in net.weights[:2]:
            weight.CopyFrom(onnx.numpy_helper.from_array(np.sign(net.random(*weight.dims)) / 16, weight.name))
        data = {"x": 1 - np.abs(net.data()["x"]) / 10}
        plan = bitwright.Plan(dict.fromkeys(["lstm1"] if inputs == 4 else "wr", "8bit-dynamic"))
        onnx.save(bitwright.quantize(net.model(), data, 100, metric="error", plan=plan).model, f"{stem}.onnx")
        np.save(stem, data["x"])
        expected[stem] = run(net.model(), data)
    command = ["qemu-x86_64", "-cpu", "Haswell", sys.executable, "-c", RUN_ELSEWHERE, *map(str, expected)]
    subprocess.run(command, check=True, capture_output=True)
    errors = {stem.name: relative(np.load(f"{stem}.out.npy"), wanted) for stem, wanted in expected.items()}
    assert max(value for name, value in errors.items() if name.startswith("any")) < 0.04, errors
    assert errors["vnni-8bit-static-96x64"] > 0.15, "the emulated processor must show the fault"


@pytest.mark.heavy
@pytest.mark.parametrize("release", ["1.15", "1.17"])
def test_an_older_release_runs_the_file(tmp_path, release):
    python = tmp_path / "venv" / "bin" / "python"
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    subprocess.run([python, "-m", "pip", "install", "-q", f"onnxruntime=={release}.1", "numpy<2"], check=True)
    cases = [(mlp, "8bit-token"), (mlp, "3bit-static"), (mlp, "6bit-float"), (resnet, "5bit-static")]
    expected = {}
    for number, (make, recipe) in enumerate(cases + [(mlp, "4bit-nbits")] * (release == "1.17")):
        net = make()
        model, inputs = replay(net, recipe, runtime=release).model, net.data(4)
        onnx.save(model, tmp_path / f"{number}.onnx")
        np.save(tmp_path / f"{number}", inputs["x"])
        expected[tmp_path / f"{number}"] = run(model, inputs)
    subprocess.run([python, "-c", RUN_ELSEWHERE, *expected], check=True)
    for stem, wanted in expected.items():
        assert relative(np.load(f"{stem}.out.npy"), wanted) < 0.015
