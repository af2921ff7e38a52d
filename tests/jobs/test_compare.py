import json
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from jobs.nets import damaged, mlp, mlp_tensors, mlp_weights, model, node, renamed

import bitwright
from bitwright.backends.timing import latencies
from bitwright.report.comparison_summary import summarize_comparison


@pytest.fixture(autouse=True)
def _short_timing(monkeypatch):
    monkeypatch.setattr("bitwright.stages.compare.pair.latencies", lambda runs: latencies(runs, 0.01))


def compare(a, b, data, **options):
    found = bitwright.compare(a, b, data, metric=options.pop("metric", "error"), **options)
    assert json.loads(json.dumps(found, allow_nan=False)) == found
    assert summarize_comparison(found).startswith("Drop")
    return found


def by_name(found):
    return {row["name"]: row for row in found["divergence"]["tensors"]}


def decibels(a, b):
    return 10 * np.log10((a**2).sum() / ((a - b) ** 2).sum())


def test_a_model_equals_itself_on_all_the_samples(mlp_file, rows):
    found = compare(mlp_file, mlp_file, rows)
    assert (found["format"], found["version"]) == ("bitwright-comparison", 1)
    assert (found["accuracy"]["drop"], found["accuracy"]["samples"]) == (0, 120)
    assert found["size"]["a_bytes"] == found["size"]["b_bytes"] == mlp_file.stat().st_size
    assert found["divergence"]["first"] is None
    assert found["divergence"]["largest_jumps"] == []
    assert list(by_name(found)) == [*list(mlp_tensors(mlp_weights(), rows["x"]))[:10], "y"]


@pytest.mark.parametrize("opset", [9, 17])
def test_the_ratios_and_the_drop_agree_with_numpy(rows, opset):
    found = compare(mlp(opset=opset), mlp(damaged(2), opset), rows, samples_per_run=30)
    a, b = mlp_tensors(mlp_weights(), rows["x"]), mlp_tensors(damaged(2), rows["x"])
    for name in ("m2", "r2", "y"):
        assert by_name(found)[name]["raw_snr_db"] == pytest.approx(decibels(a[name], b[name]), abs=0.3)
    by_channel = np.sqrt(((a["y"] - b["y"]) ** 2).mean(0)) / a["y"].std(0)
    assert found["accuracy"]["drop"] == pytest.approx(100 * np.sqrt((by_channel**2).mean()), rel=0.05)
    assert found["accuracy"]["upper_bound"] > found["accuracy"]["drop"]


def test_the_first_difference_and_the_largest_jump_are_told_apart(rows):
    apart = compare(mlp(), mlp(damaged(2, weights=damaged(0, 0.005))), rows)["divergence"]
    assert (apart["first"], apart["largest_jumps"][0]) == ("m0", "m2")


@pytest.mark.parametrize(
    "rename",
    [
        lambda names: {name: f"t{i}" for i, name in enumerate(names)},
        lambda names: dict(zip(names, names[3:] + names[:3], strict=True)),
    ],
    ids=["new names", "the same names for other tensors"],
)
def test_renamed_tensors_are_matched_by_their_values(rows, rename):
    b, names = renamed(mlp(damaged(2, 0.05)), rename)
    found = compare(mlp(), b, rows)
    assert {name: row["match"] for name, row in by_name(found).items()} == names | {"y": "y"}
    assert found["divergence"]["first"] == "m2"


def test_rescaled_and_shifted_channels_are_no_divergence(rows):
    weights, factors = damaged(3), np.geomspace(0.05, 20, 32, dtype=np.float32)
    weights |= {"w1": weights["w1"] * factors, "b1": weights["b1"] * factors}
    weights["w2"] = weights["w2"] / factors[:, None]
    found = compare(mlp(), mlp(weights), rows)
    assert by_name(found)["r1"]["raw_snr_db"] < 0
    assert by_name(found)["r1"]["snr_db"] == 100
    assert found["divergence"]["first"] == found["divergence"]["largest_jumps"][0] == "m3"


def test_a_shifted_output_is_still_named(rows):
    weights = mlp_weights()
    assert compare(mlp(), mlp(weights | {"b3": weights["b3"] + 1}), rows)["divergence"]["first"] == "y"


def test_static_quantization_by_onnx_runtime(cnn_file, static_cnn, images):
    found = compare(cnn_file, static_cnn, images, samples_per_run=10)
    assert all(25 < by_name(found)[name]["snr_db"] < 60 for name in ("r0", "r1", "r2", "y"))
    a, b = (ort.InferenceSession(path).run(None, images)[0] for path in (cnn_file, static_cnn))
    assert found["divergence"]["outputs"][0]["snr_db"] == pytest.approx(decibels(a, b), abs=0.01)
    assert found["size"]["smaller"] == cnn_file.stat().st_size / static_cnn.stat().st_size


@pytest.mark.parametrize("half_first", [False, True])
def test_half_precision_inputs_and_outputs(rows, half_first):
    pair = mlp(), mlp(dtype=np.float16)
    found = compare(*pair[:: -1 if half_first else 1], rows)
    assert 0 < found["accuracy"]["drop"] < 0.5
    assert all(50 < row["snr_db"] < 80 for row in by_name(found).values())
    assert len(by_name(found)) == 11


def test_our_own_result_has_the_drop_of_its_report(mlp_file, tmp_path):
    rows = {"x": np.random.default_rng(1).standard_normal((600, 32), np.float32)}
    plan = bitwright.Plan({"m1_node": "4bit-static", "m2_node": "8bit-static"})
    result = bitwright.quantize(mlp_file, rows, 50, metric="error", plan=plan)
    found = compare(mlp_file, result.save(tmp_path / "q.onnx"), rows)
    assert found["accuracy"]["drop"] == pytest.approx(result.report["accuracy"]["drop"], rel=0.2)
    assert found["divergence"]["largest_jumps"][0] in ("m1", "a1")
    assert by_name(found)["m0"]["snr_db"] == 100


def test_a_batch_size_that_only_b_fixes(rows):
    assert compare(mlp(), mlp(batch=1), rows)["accuracy"]["drop"] < 1e-3


def test_outputs_that_are_not_finite_are_a_finding(rows):
    weights = mlp_weights()
    weights["w3"][0, 0] = np.nan
    found = compare(mlp(), mlp(weights), rows)
    assert found["accuracy"]["drop"] is None
    assert "not finite" in found["accuracy"]["failure"]
    assert (found["divergence"]["first"], by_name(found)["m3"]["snr_db"]) == ("m3", None)


def test_both_models_get_the_same_random_numbers(rows):
    def noisy(name):
        nodes = [node("MatMul", ["x", "w0"], "m"), node("RandomNormalLike", ["m"], name)]
        nodes += [node("RandomUniformLike", ["m"], "k"), node("Sum", ["m", name, "k"], "y")]
        return model(nodes, {"x": ["n", 32]}, {"y": ["n", 32]}, {"w0": mlp_weights()["w0"]})

    found = compare(noisy("a"), noisy("z"), rows)
    assert (found["accuracy"]["drop"], found["divergence"]["first"]) == (0, None)


@pytest.mark.parametrize("as_node", [False, True])
def test_a_pruned_model_with_sparse_weights(rows, as_node):
    weights = mlp_weights()
    pruned = weights["w1"] * (np.abs(weights["w1"]) > np.median(np.abs(weights["w1"])))
    dense = mlp(weights | {"w1": pruned})
    indices = np.argwhere(pruned) if as_node else np.flatnonzero(pruned)
    values = onnx.numpy_helper.from_array(pruned[pruned != 0], "w1")
    tensor = onnx.helper.make_sparse_tensor(values, onnx.numpy_helper.from_array(indices), pruned.shape)
    sparse = mlp()
    sparse.graph.initializer.remove(next(x for x in sparse.graph.initializer if x.name == "w1"))
    if as_node:
        sparse.graph.node.insert(0, node("Constant", [], "w1", sparse_value=tensor))
    else:
        sparse.graph.sparse_initializer.append(tensor)
    found = compare(mlp(), sparse, rows)["divergence"]
    assert found["first"] == "m1"
    assert found == compare(mlp(), dense, rows)["divergence"]


def test_each_streaming_model_runs_on_its_own_state(rows):
    def leaky(keep):
        nodes = [node("Mul", ["h", "keep"], "kept"), node("Add", ["kept", "x"], "h_next")]
        nodes.append(node("Neg", ["h_next"], "y"))
        shapes = {"x": [1, 32], "h": [1, 32]}, {"y": [1, 32], "h_next": [1, 32]}
        return model(nodes, *shapes, {"keep": np.float32(keep)})

    found = compare(leaky(0.9), leaky(0.8), rows, state=["h_next=h"])
    a, b = (
        np.array([keep ** np.arange(n)[::-1] @ rows["x"][:n] for n in range(1, 121)]) for keep in (0.9, 0.8)
    )
    assert found["accuracy"]["samples"] == 120
    assert found["accuracy"]["drop"] == pytest.approx(
        100 * np.linalg.norm(a - b) / np.linalg.norm(a), rel=0.1
    )
    assert by_name(found)["y"]["raw_snr_db"] == pytest.approx(decibels(a[:32], b[:32]), abs=0.01)


def test_padding_is_left_out():
    def embedder(table):
        net = model(
            [node("Gather", ["table", "input_ids"], "y")], {}, {"y": ["n", "t", 16]}, {"table": table}
        )
        for name in ("input_ids", "attention_mask"):
            net.graph.input.append(
                onnx.helper.make_tensor_value_info(name, onnx.TensorProto.INT64, ["n", "t"])
            )
        return net

    rng = np.random.default_rng(0)
    table, mask = rng.standard_normal((100, 16), np.float32), np.arange(12) < rng.integers(3, 12, (40, 1))
    data = {"input_ids": rng.integers(1, 100, (40, 12)) * mask, "attention_mask": mask.astype(np.int64)}
    found = compare(embedder(table), embedder(np.vstack([table[:1] + 5, table[1:]])), data)
    assert (found["divergence"]["first"], found["divergence"]["outputs"][0]["snr_db"]) == (None, 100)


def _single(op="Relu", x="x", y="y", shape=("n", 32), out=("n", 32), **attributes):
    return model([node(op, [x], y, **attributes)], {x: shape}, {y: out}, {})


@pytest.mark.parametrize(
    ("b", "words"),
    [
        (_single(x="z"), r"inputs differ: A has \['x'\] and B has \['z'\]"),
        (_single(y="z"), r"outputs differ: A has \['y'\] and B has \['z'\]"),
        (_single(shape=("n", 16)), r"input 'x' is float32 \['n', 32\] in A and float32 \['n', 16\] in B"),
        (_single(out=("n", 32, 1)), "output 'y' is"),
        (_single("ReduceMax", out=None, axes=[1]), "B does not answer as A does.*shape"),
        (_single("NoSuchOperator"), "Model B: ONNX Runtime .* cannot load"),
        ("missing.onnx", "no file or folder missing.onnx"),
    ],
)
def test_models_that_do_not_fit_are_refused(rows, b, words):
    with pytest.raises(bitwright.InputError, match=words):
        compare(mlp(), b, rows)


@pytest.mark.parametrize("option", [{"prefer": "size"}, {"colour": 1}, {"metric": "x"}, {"threads": 0}])
def test_bad_options_are_refused(rows, option):
    with pytest.raises(bitwright.InputError):
        compare(mlp(), mlp(), rows, **option)


def test_the_command(mlp_file, rows, tmp_path):
    np.savez(tmp_path / "data.npz", **rows)
    onnx.save(mlp(damaged(1)), tmp_path / "b.onnx")
    command = [sys.executable, "-m", "bitwright", "compare", mlp_file, "b.onnx", "--data", "data.npz"]
    flags = ["--json", "--batch-size", "5", "--threads", "2", "--metric", "error", "--seed", "3"]
    found = json.loads(subprocess.run(command + flags, cwd=tmp_path, capture_output=True, check=True).stdout)
    assert (found["speed"]["input_shapes"], found["speed"]["threads"]) == ({"x": [5, 32]}, 2)
    assert found["speed"]["faster"] == found["speed"]["a_seconds"] / found["speed"]["b_seconds"]
    assert "First    m1 (MatMul), at " in summarize_comparison(found)
    onnx.save(_single(x="z"), tmp_path / "b.onnx")
    failed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (failed.returncode, failed.stdout) == (2, "")
    assert failed.stderr.startswith("error: The models' inputs differ")


def test_a_loss_that_only_the_fused_kernel_has_is_pointed_out():
    """Full-range codes saturate the int8 kernel of x86 without VNNI. Elsewhere there must be no note."""
    rng = np.random.default_rng(0)
    codes, data = rng.integers(90, 128, (64, 32), np.int8), {"x": rng.uniform(0.5, 1, (40, 64)).astype("f")}
    shapes = {"x": ["n", 64]}, {"y": ["n", 32]}
    a = model([node("MatMul", ["x", "w"], "y")], *shapes, {"w": codes / np.float32(255)})
    nodes = [node("QuantizeLinear", ["x", "s", "z"], "q"), node("DequantizeLinear", ["q", "s", "z"], "d")]
    nodes += [node("DequantizeLinear", ["codes", "s", "wz"], "w"), node("MatMul", ["d", "w"], "y")]
    b = model(nodes, *shapes, {"codes": codes, "s": np.float32(1 / 255), "z": np.uint8(0), "wz": np.int8(0)})
    real = ort.InferenceSession(b.SerializeToString()).run(None, data)[0]
    saturates = decibels(data["x"] @ codes / 255, real) < 30
    found = compare(a, b, data)
    assert by_name(found)["y"]["raw_snr_db"] > 50
    assert any("fused kernel" in note for note in found["warnings"]) == saturates
    assert (found["accuracy"]["drop"] > 3) == saturates
