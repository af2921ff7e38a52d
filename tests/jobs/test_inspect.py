import json
import subprocess
import sys
from collections import Counter

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from jobs.nets import cnn, mlp, mlp_weights, model, node, renamed
from onnxruntime.quantization import quantize_dynamic

import bitwright
from bitwright.report.inspection_summary import summarize_inspection


def inspect(net):
    found = bitwright.inspect(net)
    assert json.loads(json.dumps(found, allow_nan=False)) == found
    assert all(line.isprintable() for line in summarize_inspection(found).split("\n"))
    return found


def column(found, key):
    return [row[key] for row in found["layers"]]


def test_a_float_model(mlp_file):
    found = inspect(mlp_file)
    assert (found["format"], found["version"]) == ("bitwright-inspection", 1)
    assert (found["model"]["bytes"], found["model"]["quantized"]) == (mlp_file.stat().st_size, False)
    assert found["inputs"] == [{"name": "x", "type": "float32", "shape": ["n", 32]}]
    assert found["bytes_by_type"] == {"float32": 4 * 4 * 33 * 32}
    assert found["runtime"]["opset"] == 17
    assert column(found, "name") == ["m0_node", "m1_node", "m2_node", "m3_node"]
    assert column(found, "bytes") == [4096] * 4
    assert column(found, "kernel") == ["FusedGemm"] * 3 + ["Gemm"]


@pytest.mark.parametrize("named", [True, False])
def test_layers_have_the_names_that_plans_use(images, named):
    net = cnn() if named else renamed(cnn(), lambda names: {})[0]
    found = inspect(net)
    plan = bitwright.Plan(dict.fromkeys(column(found, "name"), "8bit-float"))
    result = bitwright.quantize(net, images, 50, metric="error", plan=plan)
    assert result.plan.layers == plan.layers
    assert column(found, "compute") == ["float"] * 4
    assert column(found, "kernel")[-1] == "Gemm"


def test_totals_are_the_kernels_that_the_profiler_sees(static_cnn, images, tmp_path):
    options = ort.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    session = ort.InferenceSession(static_cnn, options)
    session.run(None, images)
    events = json.loads((tmp_path / session.end_profiling()).read_text())
    ran = Counter(event["args"]["op_name"] for event in events if event["name"].endswith("_kernel_time"))
    found = inspect(static_cnn)
    assert {kernel["op"]: kernel["count"] for kernel in found["kernels"]} == ran
    assert (found["model"]["quantized"], found["model"]["by_bitwright"]) == (True, False)
    assert column(found, "kernel")[:3] == ["QLinearConv"] * 3
    assert column(found, "type") == ["uint8"] * 4


def test_dynamic_quantization(cnn_file, tmp_path):
    quantize_dynamic(cnn_file, tmp_path / "q.onnx", weight_type=ort.quantization.QuantType.QUInt8)
    found = inspect(tmp_path / "q.onnx")
    assert column(found, "kernel") == ["ConvInteger"] * 3 + ["DynamicQuantizeMatMul"]
    assert found["quantized_in_float"] == []
    assert "ConvInteger is usually slower" in summarize_inspection(found)


def test_our_own_model_and_its_layers_that_run_in_float(mlp_file, rows):
    recipes = {"m0_node": "4bit-static", "m1_node": "5bit-float", "m2_node": "4bit-nbits"}
    result = bitwright.quantize(mlp_file, rows, 90, metric="error", plan=bitwright.Plan(recipes))
    found = inspect(result.model)
    assert found["model"]["by_bitwright"]
    assert column(found, "compute") == ["integer", "float", "integer", "float"]
    assert column(found, "quantized") == [True, True, True, False]
    assert found["quantized_in_float"] == ["m1_node"]
    assert "run in float, so smaller and no faster: m1_node." in summarize_inspection(found)
    assert found["runtime"]["oldest"] == result.report["runtime"]["oldest"]


def test_external_data(tmp_path):
    onnx.save(cnn(), tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    found = inspect(tmp_path / "m.onnx")
    assert found["model"]["files"] == 2
    assert found["model"]["bytes"] == sum(file.stat().st_size for file in tmp_path.iterdir())
    assert found["layers"] == inspect(cnn())["layers"]


def test_a_hub_id(tmp_path, monkeypatch):
    (tmp_path / "onnx").mkdir()
    onnx.save(mlp(), tmp_path / "onnx" / "model.onnx")
    monkeypatch.setattr("bitwright.sources.resolve.download", lambda *_: tmp_path)
    found = inspect("owner/net")
    assert (found["model"]["name"], len(found["layers"])) == ("net", 4)


def test_half_precision():
    found = inspect(mlp(dtype=np.float16))
    assert (column(found, "type"), column(found, "bytes")) == (["float16"] * 4, [2048] * 4)
    assert column(found, "compute") == ["float"] * 4


def test_a_layer_in_a_branch():
    def branch(name):
        nodes = [node("MatMul", ["x", name], f"by_{name}")]
        return model(nodes, {}, {f"by_{name}": ["n", 64]}, {name: np.eye(64, dtype=np.float32)}).graph

    nodes = [
        node("ReduceMax", ["x"], "top", keepdims=0),
        node("Cast", ["top"], "c", to=onnx.TensorProto.BOOL),
    ]
    nodes.append(node("If", ["c"], "y", then_branch=branch("p"), else_branch=branch("q")))
    assert column(inspect(model(nodes, {"x": ["n", 64]}, {"y": ["n", 64]}, {})), "kernel") == ["MatMul"] * 2


def test_a_model_without_weights():
    found = inspect(model([node("Relu", ["x"], "y")], {"x": None}, {"y": None}, {}))
    assert (found["layers"], found["kernels"][0]["op"]) == ([], "Relu")
    assert "no float weights" in found["warnings"][0]


def test_a_model_that_the_runtime_refuses_is_still_listed():
    nodes = [node("MatMul", ["x", "w0"], "\x1b[2Jm"), node("Mystery", ["\x1b[2Jm"], "y")]
    found = inspect(model(nodes, {"x": ["n", 32]}, {"y": ["n", 32]}, mlp_weights()))
    assert (column(found, "kernel"), found["runtime"]["oldest"]) == ([None], None)
    assert "Mystery" in found["warnings"][0]


def test_damaged_files_give_only_our_errors(tmp_path):
    rng, weights = np.random.default_rng(0), {"w": np.zeros((16, 16), np.float32)}
    nodes = [node("MatMul", ["x", "w"], "m"), node("Softmax", ["m"], "y", axis=1)]
    raw = np.frombuffer(
        model(nodes, {"x": ["n", 16]}, {"y": ["n", 16]}, weights).SerializeToString(), np.uint8
    )
    outcomes = Counter()
    for _ in range(300):
        changed = raw.copy()
        changed[rng.choice(np.flatnonzero(raw), 1)] = rng.integers(256)
        (tmp_path / "m.onnx").write_bytes(changed.tobytes())
        try:
            outcomes[inspect(tmp_path / "m.onnx")["format"]] += 1
        except bitwright.InputError:
            outcomes["refused"] += 1
    assert len(outcomes) == 2


def test_the_command(mlp_file):
    command = [sys.executable, "-m", "bitwright", "inspect", mlp_file, "--json"]
    assert json.loads(subprocess.run(command, capture_output=True, check=True).stdout) == inspect(mlp_file)
